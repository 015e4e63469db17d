//! Drives the engine's trainer, with checkpoints on the coordinator.

use crate::attempt::Attempt;
use crate::events::Event;
use crate::loaded::Loaded;
use crate::transfer::{Transfer, TransferError};
use anyhow::{Context, Result};
use prefixlab_core::records::TrainingRecord;
use prefixlab_core::training::{Member, Training};
use prefixlab_engine::training::{Trainer, TrainingSetup};
use prefixlab_engine::{classifier::Classifier, prefix::Prefix, stage::RUNS_BEFORE_REPLAY};
use prefixlab_methods::job::{MemberRows, Worker};
use prefixlab_methods::model::TrainedPrefix;
use prefixlab_models::Labelled;
use prefixlab_proto::{Checkpoint, from_worker::Message};
use std::time::Instant;

/// Steps that are taken and thrown away, while kernels are compiled and memory is first touched.
const WARM_UP_STEPS: usize = 2;

pub fn train(
    worker: &dyn Worker,
    checkpoints: Checkpoints,
    loaded: &Loaded,
    labels: &[Vec<u32>],
    members: &[MemberRows],
) -> Result<Vec<TrainedPrefix>> {
    let (classifier, attempt) = (Classifier::new(&loaded.model, labels), checkpoints.attempt);
    let &(first, first_rows, _) = members.first().context("the job has no training")?;
    // A GPU loads its kernels at their first use, which must not count as training.
    if loaded.model.runtime.device.is_cuda() {
        finish(worker, &mut unobserved(&classifier, &of_steps(&first.training, WARM_UP_STEPS), first_rows))?;
    }
    let trainees = members.iter().map(|&(member, train, dev)| TrainingSetup { member, train, dev });
    let mut trainer = Trainer::new(&classifier, trainees.collect());
    checkpoints.resume(&mut trainer)?;
    if let Some(pgd) = first.training.adversary {
        let norm = loaded.model.mean_embedding_norm();
        attempt.log(format!("the radius is {}, and the mean norm of an embedding {norm:.2}", pgd.radius));
    }
    loaded.model.runtime.release_freed_memory();
    worker.start_computing();

    let mut saved = Instant::now();
    while !trainer.is_finished() {
        let should_save =
            || attempt.is_recalled() || saved.elapsed().as_secs_f64() >= attempt.assignment.checkpoint_seconds;
        for (index, evaluation) in trainer.advance(&should_save, &|share| attempt.advance_unless_aborted(share))? {
            let (member, train, _) = members[index];
            attempt.log_evaluation(index, member, &evaluation, member.training.steps_per_epoch(train.len()));
        }
        if should_save() && !trainer.is_finished() {
            checkpoints.save(&trainer)?;
            attempt.go_on()?;
            saved = Instant::now();
        }
    }

    let bytes = |prefix: Prefix| prefix.to_file().to_bytes(loaded.weights());
    let trained = trainer.results().into_iter().enumerate().map(|(index, (prefix, record))| {
        let snapshots = trainer.snapshots(index).map(|(step, snapshot)| Ok((step, bytes(snapshot)?)));
        Ok(TrainedPrefix { record, prefix: bytes(prefix)?, snapshots: snapshots.collect::<Result<_>>()? })
    });
    trained.collect()
}

pub fn time(
    worker: &dyn Worker,
    loaded: &Loaded,
    labels: &[Vec<u32>],
    training: &Training,
    rows: &[Labelled],
) -> Result<TrainingRecord> {
    let (classifier, runtime) = (Classifier::new(&loaded.model, labels), loaded.model.runtime);
    runtime.release_freed_memory();
    runtime.reset_peak_memory();
    finish(worker, &mut unobserved(&classifier, &of_steps(training, WARM_UP_STEPS), rows))?;
    let member = of_steps(training, training.steps(rows.len()));
    let mut trainer = unobserved(&classifier, &member, rows);
    // Graphs are captured in a training's first steps, which would weigh far too much among so few.
    for _ in (0..RUNS_BEFORE_REPLAY).filter(|_| runtime.backend.replays_graphs()) {
        finish(worker, &mut trainer)?;
        trainer.rewind();
    }
    finish(worker, &mut trainer)?;
    Ok(trainer.results().remove(0).1)
}

fn of_steps(training: &Training, steps: usize) -> Member {
    Member { seed: 0, training: Training { epochs: None, max_steps: Some(steps), ..training.clone() } }
}

/// A training with no evaluations on dev rows.
fn unobserved<'a>(classifier: &'a Classifier, member: &'a Member, train: &'a [Labelled]) -> Trainer<'a> {
    Trainer::new(classifier, vec![TrainingSetup { member, train, dev: &[] }])
}

fn finish(worker: &dyn Worker, trainer: &mut Trainer) -> Result<()> {
    while !trainer.is_finished() {
        trainer.advance(&|| false, &|_| worker.go_on())?;
    }
    Ok(())
}

pub struct Checkpoints<'a> {
    pub attempt: &'a Attempt,
    pub transfer: &'a Transfer,
}

impl Checkpoints<'_> {
    /// A checkpoint that has been lost costs its steps, and no more.
    fn resume(&self, trainer: &mut Trainer) -> Result<()> {
        let Some(checkpoint) = &self.attempt.assignment.checkpoint else { return Ok(()) };
        match self.transfer.read(checkpoint.parse()?, self.attempt) {
            Ok(bytes) => trainer.restore(&bytes).map(|()| self.log("resumed", trainer))?,
            Err(error) if matches!(error.downcast_ref(), Some(TransferError::Worker(_))) => return Err(error),
            Err(error) => self.attempt.log(format!("starting over, since the checkpoint is lost: {error:#}")),
        }
        Ok(())
    }

    fn save(&self, trainer: &Trainer) -> Result<()> {
        let digest = self.transfer.upload(&trainer.checkpoint()?, self.attempt)?.to_string();
        self.attempt.tell(Event::Send(Message::Checkpoint(Checkpoint { attempt: self.attempt.id(), digest })));
        self.log("saved a checkpoint", trainer);
        Ok(())
    }

    fn log(&self, what: &str, trainer: &Trainer) {
        let (steps, seconds) = trainer.position();
        self.attempt.log(format!("{what} after step {steps} and {seconds:.3} s of training"));
    }
}
