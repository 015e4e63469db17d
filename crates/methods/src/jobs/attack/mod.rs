//! Runs an attack against a stack. With no defence in the stack, that is also the static attack on every defence.

mod batches;

use crate::attacks::{Access, AnyAttack, Attacker};
use crate::defences::{Defended, Stack};
use crate::prelude::*;
use crate::scorer::tuner::Shard;
use crate::verdicts::deliver;
use std::collections::HashMap;

/// A defence that answers at random is attacked by the mean of so many answers.
const DRAWS: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttackRows {
    pub stack: Stack,
    pub attack: AnyAttack,
    pub max_queries: Option<usize>,
    pub seed: u64,
    /// The stack's verdicts on the clean rows.
    pub clean: ScoredShards,
    /// Its verdicts on the static attack's texts, which an adaptive attack tries first.
    pub replayed: ScoredShards,
    /// Whether each query of a search tunes its batch afresh, if the stack has batches.
    pub is_exact: bool,
    pub shard: Shard,
}

impl Job for AttackRows {
    fn outline(&self) -> Outline<'_> {
        let outline = self.stack.outline("attack", 1 + self.attack.version(), true);
        Outline { reaches_outside: outline.reaches_outside || self.attack.runs_a_program(), ..outline }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let victim = cx.worker.victim(&self.stack.victim)?;
        let (defended, attacker) = (self.stack.load(cx, &victim)?, self.attack.load(cx, &victim)?);
        let (clean, replayed) = (cx.rows(&self.clean)?, cx.rows(&self.replayed)?);
        cx.worker.start_computing();

        let (progress, go_on) = (|share| cx.worker.advance(share), |_| cx.worker.go_on());
        let draws = if defended.is_random(&replayed, &go_on)? { DRAWS } else { 1 };
        if draws > 1 {
            cx.warn(format!(
                "the defence answers at random, so the attack went by the mean of {DRAWS} answers to each query"
            ));
        }
        let adversary = Adversary { job: self, defended: &defended, attacker, draws, go_on: &go_on };
        let rows = match &defended.tuner {
            Some(tuner) if self.is_exact => {
                let among = tuner.among(&defended.rewrite(&clean, &go_on)?)?;
                adversary.row_by_row(&among, self.shard.take(clean), replayed, &progress)?
            }
            Some(tuner) => adversary.batch_by_batch(tuner, clean, replayed, &progress)?,
            None => adversary.row_by_row(&victim, self.shard.take(clean), replayed, &progress)?,
        };
        deliver(cx, &victim, rows)
    }
}

struct Adversary<'a> {
    job: &'a AttackRows,
    defended: &'a Defended<'a>,
    attacker: Attacker<'a>,
    draws: usize,
    go_on: Progress<'a>,
}

impl Adversary<'_> {
    fn searches(&self) -> bool {
        self.job.attack.access() == Access::Scores
    }

    fn target<'t>(&self, scorer: &'t dyn Scorer, progress: Progress<'t>) -> Target<'t> {
        Target { scorer, max_queries: self.job.max_queries, seed: self.job.seed, progress }
    }

    /// Every query goes through the defence's layers to `inner`.
    fn row_by_row(
        &self,
        inner: &dyn Scorer,
        clean: Vec<Scored>,
        replayed: Vec<Scored>,
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        let mut fooled: HashMap<_, _> =
            replayed.into_iter().filter(|row| !row.is_correct()).map(|row| (row.example.row, row)).collect();
        let (mut done, mut open) = (Vec::new(), Vec::new());
        for clean in clean {
            // A search leaves a row that is wrong already as it is.
            match fooled.remove(&clean.example.row).filter(|_| clean.is_correct() || !self.searches()) {
                Some(row) => done.push(judged(row, &clean)),
                None => open.push(clean),
            }
        }
        let scorer = self.defended.around(inner);
        let mean = Mean { scorer: &scorer, draws: self.draws };
        let mut rows = (self.attacker)(self.defended.pool(&open, self.target(&mean, progress))?)?;
        if self.draws > 1 {
            // The search has picked its texts by their luck too, so a fresh answer decides.
            let is_attacked = |row: &Scored| row.status() != Some(Status::Skipped) || !self.searches();
            let queries = rows.iter().filter(|row| is_attacked(row)).map(Query::of).collect();
            let answers = scorer.score(queries, self.go_on)?;
            rows.iter_mut().filter(|row| is_attacked(row)).zip(answers).for_each(|(row, answer)| answer.put(row));
            rows = rows.into_iter().zip(&open).map(|(row, clean)| judged(row, clean)).collect();
        } else {
            self.defended.trace(&mut rows, self.go_on)?;
        }
        Ok(rows.into_iter().chain(done).collect())
    }
}

/// The row, with the status that its verdict earns it.
fn judged(mut row: Scored, clean: &Scored) -> Scored {
    let status = Status::of(clean.is_correct(), row.is_correct());
    row.attack.iter_mut().for_each(|attack| attack.status = status);
    row.attack
        .iter_mut()
        .filter(|_| status != Status::Failed)
        .for_each(|it| it.remark = it.remark.filter(|it| it.explains_a_success()));
    row
}

struct Mean<'a> {
    scorer: &'a dyn Scorer,
    draws: usize,
}

impl Scorer for Mean<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        if self.draws == 1 {
            return self.scorer.score(queries, progress);
        }
        // One call for each draw, since a program may draw once for all the texts on a line.
        let draws: Vec<_> =
            (0..self.draws).map(|_| self.scorer.score(queries.clone(), &|_| progress(0.0))).try_collect()?;
        let mean = |(place, query): (usize, Query)| {
            Answer::mean(query.texts, &draws.iter().map(|all| all[place].clone()).collect_vec())
        };
        Ok(queries.into_iter().enumerate().map(mean).collect())
    }

    fn depends_on_row(&self) -> bool {
        self.scorer.depends_on_row()
    }
}
