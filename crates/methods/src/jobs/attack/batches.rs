//! The adaptive attack on a prefix that is tuned on each batch.
//!
//! One row moves its batch's offset little. So the attack tunes on the batch as it stands, holds that prefix fixed, and
//! searches on the rows that are still right, past the boundary to a margin. Tuning on the new batch is then the real
//! defence's verdict on all its rows at once, and the prefix for the next round.

use super::{Adversary, Mean, judged};
use crate::prelude::*;
use crate::scorer::tuner::Tuner;
use std::{cell::RefCell, collections::HashMap};

const ROUNDS: usize = 6;
/// By which another class's logit must beat the gold one's. A search that cannot reach one tries the next.
const MARGINS: [f32; 4] = [1.0, 0.5, 0.25, 0.0];

impl Adversary<'_> {
    /// The batches are those of the static texts, and each keeps the version of it that left the fewest rows right.
    pub(super) fn batch_by_batch(
        &self,
        tuner: &Tuner,
        clean: Vec<Scored>,
        replayed: Vec<Scored>,
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        ensure!(clean.len() == replayed.len(), "{} static texts were given for {} rows", replayed.len(), clean.len());
        let inputs = tuner.victim.encode_all(&self.defended.rewrite(&replayed, self.go_on)?)?;
        let (batches, mut all) = (self.job.shard.take(tuner.batches(&inputs).into_iter().enumerate()), Vec::new());
        for (done, (number, places)) in batches.iter().enumerate() {
            let [clean, start] =
                [&clean, &replayed].map(|rows| places.iter().map(|&place| rows[place].clone()).collect_vec());
            let progress = |share| progress((done as f64 + share) / batches.len() as f64);
            let best = if self.searches() {
                self.in_rounds(tuner, &clean, start, &progress)?
            } else {
                let changed = (self.attacker)(self.defended.pool(&clean, self.target(self.defended, &progress))?)?;
                std::cmp::min_by_key(start, changed, |rows| right(rows))
            };
            all.extend(
                best.into_iter()
                    .zip(&clean)
                    .map(|(row, clean)| Scored { batch: tuner.shared(*number), ..judged(row, clean) }),
            );
        }
        Ok(all)
    }

    fn in_rounds(
        &self,
        tuner: &Tuner,
        clean: &[Scored],
        start: Vec<Scored>,
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        let (mut best, mut batch) = (start.clone(), start);
        // What each row's latest search found. Its count of queries includes the earlier ones'.
        let mut searches: Vec<Option<Scored>> = vec![None; batch.len()];
        for round in 0..=ROUNDS {
            let queries = self.defended.rewrite(&batch, self.go_on)?;
            let frozen = tuner.frozen(&queries, self.go_on)?;
            if round > 0 {
                batch.iter_mut().zip(frozen.score(queries, self.go_on)?).for_each(|(row, answer)| answer.put(row));
                best = std::cmp::min_by_key(batch.clone(), best, |rows| right(rows));
            }
            let resists = |slot: usize| searches[slot].as_ref().is_some_and(Scored::is_correct);
            let open = (0..batch.len()).filter(|&slot| batch[slot].is_correct() && !resists(slot)).collect_vec();
            if open.is_empty() || round == ROUNDS {
                break;
            }
            let spent =
                |slot: usize| searches[slot].iter().flat_map(|it| &it.attack).map(|it| it.queries as usize).sum();
            let rows = open.iter().map(|&slot| (clean[slot].clone(), spent(slot))).collect();
            let progress = |share| progress((round as f64 + share) / ROUNDS as f64);
            for (slot, found) in open.into_iter().zip(self.past_the_boundary(&frozen, rows, &progress)?) {
                // A row that resists keeps its text, since every change moves the offset under the other rows.
                if !found.is_correct() {
                    batch[slot] = found.clone();
                }
                searches[slot] = Some(found);
            }
        }
        // A row that is still right shows what it cost, and whether it ran out of queries, in whichever version is kept.
        for (row, search) in best.iter_mut().zip(searches).filter(|(row, _)| row.is_correct()) {
            if let Some((kept, last)) = row.attack.as_mut().zip(search.and_then(|it| it.attack)) {
                (kept.queries, kept.remark) = (last.queries, last.remark.filter(|it| !it.explains_a_success()));
            }
        }
        Ok(best)
    }

    /// Searches from each clean row, which comes with the queries that it has had, to the widest margin that it can reach.
    fn past_the_boundary(
        &self,
        frozen: &dyn Scorer,
        rows: Vec<(Scored, usize)>,
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        let scorer = self.defended.around(frozen);
        let labels = rows.iter().map(|(row, _)| (row.example.row, row.example.label)).collect();
        let mut shifted = Shifted {
            scorer: &Mean { scorer: &scorer, draws: self.draws },
            labels,
            margin: 0.0,
            known: RefCell::default(),
        };
        let (mut found, mut open) = (Vec::<Scored>::new(), (0..rows.len()).collect_vec());
        for margin in MARGINS {
            shifted.margin = margin;
            let mut clean = open.iter().map(|&place| rows[place].0.clone()).collect_vec();
            let answers = shifted.score(clean.iter().map(Query::of).collect(), self.go_on)?;
            clean.iter_mut().zip(answers).for_each(|(row, answer)| answer.put(row));
            // A narrower margin stops earlier on the path that the first search took, so it needs no query of its own.
            let pool = self
                .defended
                .pool(&clean, self.target(&shifted, if found.is_empty() { progress } else { self.go_on }))?;
            let results = (self.attacker)(pool.having_spent(open.iter().map(|&place| rows[place].1)))?;
            for (&place, mut result) in open.iter().zip(results) {
                match found.get_mut(place) {
                    Some(earlier) => {
                        let spent = earlier.attack.iter().chain(&result.attack).map(|attack| attack.queries).max();
                        result.attack.iter_mut().zip(spent).for_each(|(attack, spent)| attack.queries = spent);
                        *earlier = result;
                    }
                    None => found.push(result),
                }
            }
            open.retain(|&place| found[place].is_correct());
        }
        Ok(found)
    }
}

fn right(rows: &[Scored]) -> usize {
    rows.iter().filter(|row| row.is_correct()).count()
}

/// Adds the margin to the logit of each row's gold class, so that any search goes on until it has cleared it.
struct Shifted<'a> {
    scorer: &'a dyn Scorer,
    labels: HashMap<u32, usize>,
    margin: f32,
    known: RefCell<HashMap<Vec<String>, Vec<f32>>>,
}

impl Scorer for Shifted<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        let mut known = self.known.borrow_mut();
        let new = queries.iter().filter(|query| !known.contains_key(&query.texts)).cloned().collect_vec();
        let answers = self.scorer.score(new.clone(), progress)?;
        known.extend(new.into_iter().zip(answers).map(|(query, answer)| (query.texts, answer.probabilities)));
        let shifted = |query: Query| {
            let mut probabilities = known[&query.texts].clone();
            probabilities[self.labels[&query.row]] *= self.margin.exp();
            let sum: f32 = probabilities.iter().sum();
            Answer {
                probabilities: probabilities.iter().map(|p| p / sum).collect(),
                texts: query.texts,
                ..Answer::default()
            }
        };
        Ok(queries.into_iter().map(shifted).collect())
    }

    fn depends_on_row(&self) -> bool {
        true
    }
}
