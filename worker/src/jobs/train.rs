use super::{Job, victim::labelled};
use crate::events::Event;
use crate::transfer::TransferError;
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::records::{Evaluation, TrainingRecord};
use prefixlab_core::rows::Example;
use prefixlab_core::stats::wilson;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::{Member, Training};
use prefixlab_engine::classifier::{Classifier, Labelled};
use prefixlab_engine::stage::RUNS_BEFORE_REPLAY;
use prefixlab_engine::training::{Trainer, TrainingSetup};
use prefixlab_models::Prompter;
use prefixlab_proto::{Checkpoint, from_worker::Message};
use prefixlab_sweep::job::{DEV, DEV_ACCURACY, PREFIX, SNAPSHOT, TRAIN, numbered};
use std::collections::HashMap;
use std::time::Instant;

/// Steps that are taken and thrown away, while kernels are compiled and memory is first touched.
const WARM_UP_STEPS: usize = 2;

pub fn train(job: &mut Job, task: &PromptFormat, members: &[Member]) -> Result<()> {
    let (loaded, attempt) = (job.loaded()?, job.attempt);
    let (train, dev): (Vec<Example>, Vec<Example>) = (job.json(TRAIN)?, job.json(DEV)?);
    // A prefix's length decides where long texts are cut.
    let (mut rows, mut labels) = (HashMap::new(), Vec::new());
    for training in members.iter().map(|member| &member.training).unique_by(|training| training.length) {
        let encoder = Prompter::new(&loaded.tokenizer, task, training.length, training.answer)?;
        rows.insert(
            training.length,
            (labelled(&encoder.leaving_room_for_labels(), &train, &[])?, labelled(&encoder, &dev, &[])?),
        );
        labels = encoder.labels;
    }
    let classifier = Classifier::new(&loaded.model, &labels);
    // A GPU loads its kernels at their first use, which must not count as training.
    if let (true, Some(first)) = (loaded.model.runtime.device.is_cuda(), members.first()) {
        let warm_up = of_steps(&first.training, WARM_UP_STEPS);
        finish(job, &mut unobserved(&classifier, &warm_up, &rows[&first.training.length].0))?;
    }
    let trainees = members.iter().map(|member| {
        let (train, dev) = &rows[&member.training.length];
        TrainingSetup { member, train, dev }
    });
    let mut trainer = Trainer::new(&classifier, trainees.collect());
    resume(job, &mut trainer)?;
    if let Some(pgd) = members.first().and_then(|member| member.training.adversary) {
        attempt.log(format!(
            "the radius is {}, and the mean norm of an embedding {:.2}",
            pgd.radius,
            loaded.model.mean_embedding_norm()
        ));
    }
    loaded.model.runtime.release_freed_memory();
    job.start_computing();

    let mut saved = Instant::now();
    while !trainer.is_finished() {
        let should_save =
            || attempt.is_recalled() || saved.elapsed().as_secs_f64() >= attempt.assignment.checkpoint_seconds;
        for (member, look) in trainer.advance(&should_save, &|share| attempt.advance_unless_aborted(share))? {
            attempt.log_look(
                describe(&look, &members[member]),
                member,
                &look,
                members[member].training.steps_per_epoch(train.len()),
            );
        }
        if should_save() && !trainer.is_finished() {
            save(job, &trainer)?;
            attempt.go_on()?;
            saved = Instant::now();
        }
    }

    for (index, ((prefix, record), member)) in trainer.results().into_iter().zip(members).enumerate() {
        let (bytes, accuracy) =
            (prefix.to_file().to_bytes(loaded.weights())?, record.dev_accuracy.context("no step was taken")?);
        warn_of_doubts(job, member, accuracy, &rows[&member.training.length]);
        job.report.trainings.push(TrainingRecord { prefix: Some(Digest::of(&bytes)), ..record });
        job.output(numbered(PREFIX, &[index]), bytes);
        job.output_json(numbered(DEV_ACCURACY, &[index]), &accuracy);
        for (step, snapshot) in trainer.snapshots(index) {
            job.output(numbered(SNAPSHOT, &[index, step]), snapshot.to_file().to_bytes(loaded.weights())?);
        }
    }
    Ok(())
}

/// One job times them all, so that they meet the same device and the same rows.
pub fn time(job: &mut Job, task: &PromptFormat, trainings: &[Training]) -> Result<()> {
    let (loaded, examples): (_, Vec<Example>) = (job.loaded()?, job.json(TRAIN)?);
    for training in trainings {
        let encoder = Prompter::new(&loaded.tokenizer, task, training.length, training.answer)?;
        let train = labelled(&encoder.leaving_room_for_labels(), &examples, &[])?;
        let classifier = Classifier::new(&loaded.model, &encoder.labels);
        loaded.model.runtime.release_freed_memory();
        loaded.model.runtime.reset_peak_memory();
        finish(job, &mut unobserved(&classifier, &of_steps(training, WARM_UP_STEPS), &train))?;
        let member = of_steps(training, training.steps(train.len()));
        let mut trainer = unobserved(&classifier, &member, &train);
        // Graphs are captured in a training's first steps, which would weigh far too much among so few.
        for _ in (0..RUNS_BEFORE_REPLAY).filter(|_| loaded.model.runtime.backend.replays_graphs()) {
            finish(job, &mut trainer)?;
            trainer.rewind();
        }
        finish(job, &mut trainer)?;
        job.report.trainings.extend(trainer.results().into_iter().map(|(_, record)| record));
    }
    Ok(())
}

fn of_steps(training: &Training, steps: usize) -> Member {
    Member { seed: 0, training: Training { epochs: None, max_steps: Some(steps), ..training.clone() } }
}

/// A training with no looks at the dev rows.
fn unobserved<'a>(classifier: &'a Classifier, member: &'a Member, train: &'a [Labelled]) -> Trainer<'a> {
    Trainer::new(classifier, vec![TrainingSetup { member, train, dev: &[] }])
}

fn finish(job: &Job, trainer: &mut Trainer) -> Result<()> {
    while !trainer.is_finished() {
        trainer.advance(&|| false, &|_| job.attempt.go_on())?;
    }
    Ok(())
}

/// A checkpoint that has been lost costs its steps, and no more.
fn resume(job: &Job, trainer: &mut Trainer) -> Result<()> {
    match job.checkpoint.map(|checkpoint| job.transfer.read(checkpoint, job.attempt)) {
        Some(Ok(bytes)) => {
            trainer.restore(&bytes)?;
            job.attempt.log(format!("resumed {}", position(trainer)));
        }
        Some(Err(error)) if matches!(error.downcast_ref(), Some(TransferError::Worker(_))) => return Err(error),
        Some(Err(error)) => job.attempt.log(format!("starting over, since the checkpoint is lost: {error:#}")),
        None => {}
    }
    Ok(())
}

fn save(job: &Job, trainer: &Trainer) -> Result<()> {
    let digest = job.transfer.upload(&trainer.checkpoint()?, job.attempt)?;
    job.attempt
        .tell(Event::Send(Message::Checkpoint(Checkpoint { attempt: job.attempt.id(), digest: digest.to_string() })));
    job.attempt.log(format!("saved a checkpoint {}", position(trainer)));
    Ok(())
}

fn position(trainer: &Trainer) -> String {
    let (steps, seconds) = trainer.position();
    format!("after step {steps} and {seconds:.3} s of training")
}

fn describe(look: &Evaluation, member: &Member) -> String {
    let Evaluation { step, train_loss, dev_loss, dev_accuracy, seconds } = look;
    let (seed, lr, percent) = (member.seed, member.training.lr, 100.0 * dev_accuracy);
    format!(
        "seed {seed}, lr {lr}, step {step}: training loss {train_loss:.4}, dev loss {dev_loss:.4}, dev accuracy {percent:.1}%, {seconds:.1} s"
    )
}

fn warn_of_doubts(job: &mut Job, member: &Member, accuracy: f64, (train, dev): &(Vec<Labelled>, Vec<Labelled>)) {
    let majority = dev.iter().counts_by(|row| row.label).into_values().max().unwrap_or(0) as f64 / dev.len() as f64;
    if wilson(accuracy * dev.len() as f64, dev.len() as f64).0 <= majority {
        job.report.warn(format!(
            "the prefix (seed {}, lr {}) ended at chance: {:.1}% on the dev rows, where the commonest label gives {:.1}%; \
             train longer, or try a smaller {}",
            member.seed,
            member.training.lr,
            100.0 * accuracy,
            100.0 * majority,
            if member.training.adversary.is_some() { "`radius` or `lr`" } else { "`lr`" }
        ));
    }
    let cut = train.iter().filter(|row| row.input.cut).count();
    if cut > 0 {
        job.report.warn(format!("{cut} of {} training texts were cut to fit the model", train.len()));
    }
}
