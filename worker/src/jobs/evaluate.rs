use super::{Job, victim::Victim};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_engine::manifold::Manifold;
use prefixlab_engine::robust::{RobustPrefix, tuning_pass};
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
    let (model, lr) = (&victim.loaded.model, lr.map_or_else(|| job.json(STEP_SIZE), Ok)?);
    let manifold = Manifold::parse(&job.bytes(MANIFOLD)?, model, victim.loaded.weights())?;
    model.prepare(tuning_pass(model, &manifold), true);
    let defence = RobustPrefix::new(&victim.classifier, &victim.prefix, &manifold, tuning, lr)?;
    job.start_computing();

    let mut inputs: Vec<_> =
        all.into_iter().map(|row| victim.encode(&row).map(|input| (input.ids, row))).try_collect()?;
    inputs.sort_by_key(|(ids, row)| (ids.len(), row.example.row));
    let batches =
        tuning.batches(inputs.len()).into_iter().skip(shard).step_by(shards).map(|rows| &inputs[rows]).collect_vec();
    let mut rows = batches.iter().copied().flatten().map(|(_, row)| row.clone()).collect_vec();
    // With no step the defence is off, and scoring again could only let rounding undo an attack.
    if lr > 0.0 {
        let batches = batches.iter().map(|batch| batch.iter().map(|(ids, _)| &ids[..]).collect()).collect_vec();
        let probabilities = defence.classify(&batches, &|share| job.task.advance(share))?;
        rows.iter_mut().zip(probabilities).for_each(|(row, probabilities)| row.probabilities = probabilities);
    }
    rows.sort_by_key(|row| row.example.row);
    victim.deliver(&rows, job)
}
