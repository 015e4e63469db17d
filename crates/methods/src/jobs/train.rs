//! Training prefixes, and timing their steps.

use crate::model::{ModelInput, Prefix, TrainedPrefix, labelled};
use crate::prelude::*;
use prefixlab_core::training::{Member, Training};
use prefixlab_core::{digest::Digest, records::TrainingRecord, stats::is_at_chance, task::PromptFormat};
use prefixlab_models::{Labelled, Prompter};
use std::collections::HashMap;

/// An accuracy this far above the commonest label's looks learnt, even where the dev rows are too few to be sure.
const CLEARLY_ABOVE: f64 = 0.1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Train {
    pub model: ModelInput,
    pub task: PromptFormat,
    /// They share their passes.
    pub members: Vec<Member>,
    pub train: Artifact<Vec<Example>>,
    pub dev: Artifact<Vec<Example>>,
}

pub fn prefix(member: usize) -> Output<Prefix> {
    Output::named(format!("prefix.{member}"))
}

pub fn dev_accuracy(member: usize) -> Output<f64> {
    Output::named(format!("dev-accuracy.{member}"))
}

pub fn snapshot(member: usize, step: usize) -> Output<Prefix> {
    Output::named(format!("snapshot.{member}.{step}"))
}

impl Job for Train {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Training(&self.members));
        Outline { kind: "train", version: 1, reaches_outside: false, workload }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (tokenizer, train, dev) = (cx.worker.tokenizer(&self.model)?, cx.read(&self.train)?, cx.read(&self.dev)?);
        // A prefix's length decides where long texts are cut.
        let (mut rows, mut labels) = (HashMap::new(), Vec::new());
        for training in self.members.iter().map(|member| &member.training).unique_by(|training| training.length) {
            let prompter = Prompter::new(tokenizer, &self.task, training.length, training.answer)?;
            let train = labelled(&prompter.leaving_room_for_labels(), &train, &[])?;
            rows.insert(training.length, (train, labelled(&prompter, &dev, &[])?));
            labels = prompter.labels;
        }
        let members = self.members.iter().map(|member| (member, &rows[&member.training.length]));
        let members = members.map(|(member, (train, dev))| (member, &train[..], &dev[..])).collect_vec();

        for (index, trained) in cx.worker.train(&self.model, &labels, &members)?.into_iter().enumerate() {
            let (TrainedPrefix { record, prefix: bytes, snapshots }, (member, train, dev)) = (trained, members[index]);
            let accuracy = record.dev_accuracy.context("no step was taken")?;
            doubts(member, accuracy, train, dev).for_each(|doubt| cx.warn(doubt));
            cx.records.borrow_mut().trainings.push(TrainingRecord { prefix: Some(Digest::of(&bytes)), ..record });
            cx.write_bytes(prefix(index), bytes);
            cx.write(dev_accuracy(index), &accuracy);
            snapshots.into_iter().for_each(|(step, bytes)| cx.write_bytes(snapshot(index, step), bytes));
        }
        Ok(())
    }
}

fn doubts(member: &Member, accuracy: f64, train: &[Labelled], dev: &[Labelled]) -> impl Iterator<Item = String> {
    let (rows, Member { seed, training }) = (dev.len() as f64, member);
    let majority = dev.iter().counts_by(|row| row.label).into_values().max().unwrap_or(0) as f64 / rows;
    let prefix = format!("the prefix (seed {seed}, lr {})", training.lr);
    let found = format!(
        "{:.1}% on the {rows} dev rows, where the commonest label gives {:.1}%",
        100.0 * accuracy,
        100.0 * majority
    );
    let chance = is_at_chance(accuracy, rows, majority).then(|| {
        if accuracy >= (majority + CLEARLY_ABOVE).min(1.0) {
            return format!("{prefix} has {found}, but so few rows cannot tell that from chance; give more dev rows");
        }
        let keys = if training.adversary.is_some() { "`radius` or `lr`" } else { "`lr`" };
        format!("{prefix} ended at chance: {found}; train longer, or try a smaller {keys}")
    });
    let cut = train.iter().filter(|row| row.input.cut).count();
    chance
        .into_iter()
        .chain((cut > 0).then(|| format!("{cut} of {} training texts were cut to fit the model", train.len())))
}

/// Measures the seconds for a step of each training, alone. One job times them all, so that they meet the same device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Time {
    pub model: ModelInput,
    pub task: PromptFormat,
    pub trainings: Vec<Training>,
    /// Part of the name of a kind of device.
    pub device: String,
    pub train: Artifact<Vec<Example>>,
}

impl Job for Time {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Timing(&self.trainings, &self.device));
        Outline { kind: "time", version: 1, reaches_outside: false, workload }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (tokenizer, examples) = (cx.worker.tokenizer(&self.model)?, cx.read(&self.train)?);
        for training in &self.trainings {
            let prompter = Prompter::new(tokenizer, &self.task, training.length, training.answer)?;
            let rows = labelled(&prompter.leaving_room_for_labels(), &examples, &[])?;
            let record = cx.worker.time(&self.model, &prompter.labels, training, &rows)?;
            cx.records.borrow_mut().trainings.push(record);
        }
        Ok(())
    }
}
