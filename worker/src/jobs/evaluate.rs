use super::{Job, victim::Victim};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_engine::manifold::Manifold;
use prefixlab_engine::robust::RobustPrefix;
use prefixlab_experiment::job::{MANIFOLD, ROWS, SCORED, STEP_SIZE};
use prefixlab_experiment::methods::{Task, Tuning};
use prefixlab_experiment::rows::{Example, Scored};

pub fn plain(job: &mut Job, task: &Task) -> Result<()> {
    let (victim, examples): (_, Vec<Example>) = (Victim::of(job, task)?, job.json(ROWS)?);
    job.start_computing();
    let mut rows = examples
        .into_iter()
        .map(|example| Scored { example, attack: None, probabilities: Vec::new(), cut: false })
        .collect_vec();
    victim.score(rows.iter_mut().collect(), job)?;
    victim.deliver(&rows, job)
}

pub fn robust(job: &mut Job, task: &Task, tuning: Tuning, lr: Option<f64>, shard: usize, shards: usize) -> Result<()> {
    let (victim, all): (_, Vec<Scored>) = (Victim::of(job, task)?, job.shards(SCORED)?);
    let defence = robust_prefix(job, &victim, tuning, lr)?;
    job.start_computing();

    let inputs = by_length(&victim, all)?;
    let batches = tuning.batches(inputs.len()).into_iter().enumerate().skip(shard).step_by(shards).collect_vec();
    let rows = batches
        .iter()
        .flat_map(|(number, rows)| inputs[rows.clone()].iter().map(move |(_, row)| (row.clone(), *number)));
    let mut rows = rows.collect_vec();
    // With no step the defence is off, and scoring again could only let rounding undo an attack.
    if let Some(defence) = &defence {
        let batches = batches.into_iter().map(|(_, rows)| inputs[rows].iter().map(|(ids, _)| &ids[..]).collect());
        let probabilities = defence.classify(&batches.collect_vec(), &|share| job.task.advance(share))?;
        rows.iter_mut().zip(probabilities).for_each(|((row, _), probabilities)| row.probabilities = probabilities);
    }
    let (rows, batches): (Vec<_>, Vec<_>) = rows.into_iter().sorted_by_key(|(row, _)| row.example.row).unzip();
    victim.deliver(&rows, job)?;
    for (prediction, batch) in job.report.predictions.iter_mut().zip(batches) {
        prediction.batch = (defence.is_some() && tuning.batch.0 > 1).then_some(batch);
    }
    Ok(())
}

/// `None` if its step size is 0.
pub fn robust_prefix<'a>(
    job: &Job,
    victim: &'a Victim,
    tuning: Tuning,
    lr: Option<f64>,
) -> Result<Option<RobustPrefix<'a>>> {
    let lr = lr.map_or_else(|| job.json(STEP_SIZE), Ok)?;
    let manifold = Manifold::parse(&job.bytes(MANIFOLD)?, &victim.loaded.model, victim.loaded.weights())?;
    (lr > 0.0).then(|| RobustPrefix::new(&victim.classifier, &victim.prefix, &manifold, tuning, lr)).transpose()
}

/// The rows with their tokens, in the order from which batches are cut.
pub fn by_length(victim: &Victim, rows: Vec<Scored>) -> Result<Vec<(Vec<u32>, Scored)>> {
    let mut inputs: Vec<_> =
        rows.into_iter().map(|row| victim.encode(&row).map(|input| (input.ids, row))).try_collect()?;
    inputs.sort_by_key(|(ids, row)| (ids.len(), row.example.row));
    Ok(inputs)
}
