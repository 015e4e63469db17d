//! Classifies texts that are already made, clean or attacked.

use crate::defences::Stack;
use crate::prelude::*;
use crate::scorer::tuner::Shard;
use crate::verdicts::deliver;
use std::collections::HashSet;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluate {
    pub stack: Stack,
    pub rows: ScoredShards,
    /// Whether they come with the verdicts of the stack's own prefix, undefended.
    pub has_verdicts: bool,
    /// Of their batches, if the stack has any.
    pub shard: Shard,
    /// A control: only so many per cent of the rows are taken, and the others come from these clean ones.
    pub mixed: Option<(u64, ScoredShards)>,
}

impl Job for Evaluate {
    fn outline(&self) -> Outline<'_> {
        self.stack.outline("evaluate", 1, false)
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, mut rows) = (cx.worker.victim(&self.stack.victim)?, cx.rows(&self.rows)?);
        let (defended, progress) = (self.stack.load(cx, &victim)?, |share| cx.worker.advance(share));
        if let Some((per_cent, clean)) = &self.mixed {
            rows = mixed(rows, cx.rows(clean)?, *per_cent);
        }
        cx.worker.start_computing();

        if let Some(tuner) = &defended.tuner {
            let answers = tuner.score_shard(defended.rewrite(&rows, &|_| cx.worker.go_on())?, self.shard, &progress)?;
            let own = answers.into_iter().map(|(place, answer)| {
                let mut row = rows[place].clone();
                answer.put(&mut row);
                row
            });
            return deliver(cx, &victim, own.collect());
        }
        let mut rows = self.shard.take(rows);
        if !(self.has_verdicts && defended.does_nothing()) {
            let answers = defended.score(rows.iter().map(Query::of).collect(), &progress)?;
            for (row, answer) in rows.iter_mut().zip(answers) {
                // An attack stops just past the boundary. Where the defence changed nothing, rounding must not undo it.
                let is_unchanged = self.has_verdicts && answer.is_direct && answer.texts == Query::of(row).texts;
                if !(is_unchanged && row.status() == Some(Status::Success)) {
                    answer.put(row);
                }
            }
        }
        deliver(cx, &victim, rows)
    }
}

/// A seeded share of the rows attacked, and the rest clean.
fn mixed(attacked: Vec<Scored>, clean: Vec<Scored>, per_cent: u64) -> Vec<Scored> {
    let examples = clean.iter().map(|row| row.example.clone()).collect_vec();
    let count = examples.len().saturating_mul(per_cent as usize).div_ceil(100);
    let chosen: HashSet<u32> = prefixlab_core::sample::draw(&examples, per_cent).take(count).map(|it| it.row).collect();
    let either =
        |(attacked, clean): (Scored, Scored)| if chosen.contains(&clean.example.row) { attacked } else { clean };
    attacked.into_iter().zip(clean).map(either).collect()
}
