//! Attacks that see the defence.

use super::evaluate::deliver_batches;
use super::searcher::Searcher;
use super::{Job, victim::Victim};
use crate::defended::Defended;
use crate::fronts::vocabulary;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::{Scored, Status};
use prefixlab_core::task::PromptFormat;
use prefixlab_engine::{prefix::Prefix, robust::RobustPrefix};
use prefixlab_methods::pool::{self, Progress, Query};
use prefixlab_models::Encoded;
use prefixlab_sweep::guard::Guard;
use prefixlab_sweep::job::{CLEAN, SCORED, Search, TRANSFER_ROUNDS};
use prefixlab_sweep::methods::Threat;
use std::collections::HashMap;

pub fn adapt(
    job: &mut Job,
    task: &PromptFormat,
    guard: &Guard,
    (search, max_queries): (&Search, Option<usize>),
    threat: Threat,
    (shard, shards): (usize, usize),
) -> Result<()> {
    let (victim, clean, vocabulary) =
        (Victim::of(job, task)?, job.rows(CLEAN)?, vocabulary(guard, &|name| job.bytes(name))?);
    let defended = Defended::new(&victim, guard, &vocabulary, &|name| job.bytes(name), job.attempt)?;
    let searcher = Searcher::load(job, &victim, search, max_queries)?.through(&defended);
    job.start_computing();

    let progress = |share| job.attempt.advance(share);
    let rows = match &defended.robust {
        Some(robust) if threat == Threat::Transfer => {
            let rows = transfer(job, &defended, robust, &searcher, &clean, (shard, shards))?;
            return deliver_batches(job, &defended, rows);
        }
        Some(robust) => {
            let inputs = defended.encode(&clean)?;
            let batches = defended.batches(&inputs);
            let slots = batches
                .iter()
                .flat_map(|batch| batch.iter().enumerate().map(move |(slot, &place)| (place, (&batch[..], slot))));
            let slots = slots.map(|(place, slot)| (clean[place].example.row, slot)).collect();
            let own = clean.iter().skip(shard).step_by(shards).cloned().collect_vec();
            searcher.run(
                job,
                &mut AmongCompanions { job, defended: &defended, robust, inputs: &inputs, slots },
                &own,
                &progress,
            )?
        }
        None => {
            let own = clean.into_iter().skip(shard).step_by(shards).collect_vec();
            searcher.run(job, &mut Through { job, defended: &defended, prefix: &victim.prefix }, &own, &progress)?
        }
    };
    victim.deliver(&rows, job)
}

/// Each round tunes on the batch as it is attacked so far, and attacks its clean texts against that frozen prefix. The
/// defence then starts from zero on the result.
fn transfer(
    job: &Job,
    defended: &Defended,
    robust: &RobustPrefix,
    searcher: &Searcher,
    clean: &[Scored],
    (shard, shards): (usize, usize),
) -> Result<Vec<(Scored, usize)>> {
    let attacked = job.rows(SCORED)?;
    let batches = defended
        .batches(&defended.encode(&attacked)?)
        .into_iter()
        .enumerate()
        .skip(shard)
        .step_by(shards)
        .collect_vec();
    let (mut all, go_on) = (Vec::new(), |_| job.attempt.go_on());
    for (done, (number, places)) in batches.iter().enumerate() {
        let [mut current, clean] =
            [&attacked[..], clean].map(|rows| places.iter().map(|&place| rows[place].clone()).collect_vec());
        for round in 0..TRANSFER_ROUNDS {
            let inputs = defended.encode(&current)?;
            let tuned = robust.tune(&[inputs.iter().map(|input| &input.ids[..]).collect()], &go_on)?;
            let prefix = Prefix { keys_values: tuned.past_kv, ..defended.victim.prefix };
            let verdicts = defended.each_alone(&prefix, &defended.encode(&clean)?, &go_on)?;
            let start = clean
                .iter()
                .zip(verdicts)
                .map(|(row, probabilities)| Scored { probabilities, ..row.clone() })
                .collect_vec();
            let progress = |share| {
                job.attempt
                    .advance((done as f64 + (round as f64 + share) / TRANSFER_ROUNDS as f64) / batches.len() as f64)
            };
            let found = searcher.run(job, &mut Through { job, defended, prefix: &prefix }, &start, &progress)?;
            // A row that the frozen prefix gets wrong anyway, or that resists it, keeps what it had.
            for (row, mut found) in current.iter_mut().zip(found) {
                let spent = [&row.attack, &found.attack].into_iter().flatten().map(|attack| attack.queries).sum();
                if found.text() != found.example.text {
                    std::mem::swap(row, &mut found);
                }
                row.attack.iter_mut().for_each(|attack| attack.queries = spent);
            }
        }
        let verdicts = defended.classify(&defended.encode(&current)?, &[(0..current.len()).collect()], &go_on)?;
        for ((mut row, clean), probabilities) in current.into_iter().zip(clean).zip(verdicts) {
            row.probabilities = probabilities;
            let status = Status::of(clean.is_correct(), row.is_correct());
            row.attack.iter_mut().for_each(|attack| attack.status = status);
            all.push((row, *number));
        }
    }
    Ok(all)
}

fn encode(defended: &Defended, queries: &[Query]) -> Result<Vec<Encoded>> {
    defended
        .encode_texts(queries.iter().map(|query| [std::slice::from_ref(&query.text), query.others].concat()).collect())
}

/// A defence with no batch state.
struct Through<'a, 'd> {
    job: &'a Job<'a>,
    defended: &'a Defended<'d>,
    prefix: &'a Prefix,
}

impl pool::Victim for Through<'_, '_> {
    fn probabilities(&mut self, queries: &[Query], progress: Progress) -> Result<Vec<Vec<f32>>> {
        // A front end often makes the same input of many texts.
        let inputs = encode(self.defended, queries)?;
        let distinct = inputs.iter().unique_by(|input| &input.ids).cloned().collect_vec();
        let answers = self.job.in_model(|| self.defended.each_alone(self.prefix, &distinct, progress))?;
        let answers: HashMap<_, _> = distinct.iter().map(|input| &input.ids).zip(answers).collect();
        Ok(inputs.iter().map(|input| answers[&input.ids].clone()).collect())
    }
}

/// The whole robust prefix. Each query takes its row's slot in that row's batch of clean rows, and is tuned from zero.
struct AmongCompanions<'a, 'd> {
    job: &'a Job<'a>,
    defended: &'a Defended<'d>,
    robust: &'a RobustPrefix<'a>,
    inputs: &'a [Encoded],
    /// By row: its batch, as places in `inputs`, and its slot there.
    slots: HashMap<u32, (&'a [usize], usize)>,
}

impl pool::Victim for AmongCompanions<'_, '_> {
    fn probabilities(&mut self, queries: &[Query], progress: Progress) -> Result<Vec<Vec<f32>>> {
        let candidates = encode(self.defended, queries)?;
        let batches = queries.iter().zip(&candidates).map(|(query, candidate)| {
            let (places, slot) = self.slots[&query.row];
            let mut batch = places.iter().map(|&place| &self.inputs[place].ids[..]).collect_vec();
            batch[slot] = &candidate.ids;
            (batch, slot)
        });
        let (batches, slots): (Vec<_>, Vec<_>) = batches.unzip();
        self.job.in_model(|| self.robust.classify(&batches, Some(&slots), progress))
    }

    fn depends_on_row(&self) -> bool {
        true
    }
}
