use super::Job;
use super::victim::Victim;
use crate::defended::Defended;
use crate::fronts::vocabulary;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::{Example, Scored, Status};
use prefixlab_core::task::PromptFormat;
use prefixlab_sweep::guard::{Back, Control, Guard};
use prefixlab_sweep::job::{CLEAN, ROWS, SCORED};
use std::collections::HashSet;

pub fn plain(job: &mut Job, task: &PromptFormat) -> Result<()> {
    let (victim, examples): (_, Vec<Example>) = (Victim::of(job, task)?, job.json(ROWS)?);
    job.start_computing();
    let mut rows = examples
        .into_iter()
        .map(|example| Scored { example, attack: None, probabilities: Vec::new(), cut: false })
        .collect_vec();
    victim.score(rows.iter_mut().collect(), job)?;
    victim.deliver(&rows, job)
}

pub fn defended(
    job: &mut Job,
    task: &PromptFormat,
    guard: &Guard,
    has_plain_prefix: bool,
    (shard, shards): (usize, usize),
) -> Result<()> {
    let (victim, mut all) = (Victim::of(job, task)?, job.rows(SCORED)?);
    let vocabulary = vocabulary(guard, &|name| job.bytes(name))?;
    let defended = Defended::new(&victim, guard, &vocabulary, &|name| job.bytes(name), job.attempt)?;
    if let Back::Tuned { control: Some(Control::Mixed(per_cent)), .. } = guard.back {
        all = mixed(all, job.rows(CLEAN)?, per_cent);
    }
    job.start_computing();

    let inputs = defended.encode(&all)?;
    let (numbers, batches): (Vec<_>, Vec<_>) =
        defended.batches(&inputs).into_iter().enumerate().skip(shard).step_by(shards).unzip();
    let scores_as_undefended = has_plain_prefix && defended.robust.is_none() && !matches!(guard.back, Back::Crops(_));
    let does_nothing = scores_as_undefended && guard.fronts.is_empty();
    let mut probabilities = if does_nothing {
        Vec::new()
    } else {
        defended.classify(&inputs, &batches, &|share| job.attempt.advance(share))?
    }
    .into_iter();
    let mut rows = Vec::new();
    for (number, place) in
        numbers.into_iter().zip(&batches).flat_map(|(number, batch)| batch.iter().map(move |&place| (number, place)))
    {
        let (mut row, scored) = (all[place].clone(), probabilities.next());
        // An attack stops just past the boundary. Where the defence changed nothing, rounding must not undo it.
        let was_fooled = row.attack.as_ref().is_some_and(|attack| attack.status == Status::Success);
        let is_unchanged = scores_as_undefended && was_fooled && victim.encode(&row)?.ids == inputs[place].ids;
        row.probabilities = scored.filter(|_| !is_unchanged).unwrap_or(row.probabilities);
        row.cut |= inputs[place].cut;
        rows.push((row, number));
    }
    deliver_batches(job, &defended, rows)
}

/// Each row comes with the number of its batch.
pub fn deliver_batches(job: &mut Job, defended: &Defended, rows: Vec<(Scored, usize)>) -> Result<()> {
    let (rows, batches): (Vec<_>, Vec<_>) = rows.into_iter().sorted_by_key(|(row, _)| row.example.row).unzip();
    defended.victim.deliver(&rows, job)?;
    let is_shared = defended.robust.is_some() && defended.guard.tuning().is_some_and(|tuning| tuning.batch.0 > 1);
    job.report
        .predictions
        .iter_mut()
        .zip(batches)
        .for_each(|(prediction, batch)| prediction.batch = is_shared.then_some(batch));
    Ok(())
}

/// A seeded share of the rows attacked, and the rest clean.
fn mixed(attacked: Vec<Scored>, clean: Vec<Scored>, per_cent: u64) -> Vec<Scored> {
    let examples = clean.iter().map(|row| row.example.clone()).collect_vec();
    let chosen: HashSet<u32> = prefixlab_core::sample::draw(&examples, per_cent)
        .take((examples.len() * per_cent as usize).div_ceil(100))
        .map(|it| it.row)
        .collect();
    attacked
        .into_iter()
        .zip(clean)
        .map(|(attacked, clean)| if chosen.contains(&clean.example.row) { attacked } else { clean })
        .collect()
}
