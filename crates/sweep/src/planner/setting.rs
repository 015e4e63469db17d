//! One model on one task: what all the jobs below it have in common.

use super::{ModelFacts, ModelFiles, cost, graph::Graph, needs::Tokens};
use crate::sweep::{Only, Sweep, Table, Variant};
use anyhow::{Context, Result};
use prefixlab_core::hub::Hub;
use prefixlab_core::plan::{CLEAN, Cell, Description, Input, Origin, Role, UNDEFENDED};
use prefixlab_core::rows::Example;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Training;
use prefixlab_data::keys::TaskKeys;
use prefixlab_data::splits;
use prefixlab_data::splits::Splits;
use serde_json::Value;
use std::path::PathBuf;

pub struct Setting<'a> {
    pub sweep: &'a Sweep,
    pub model: &'a dyn ModelFiles,
    pub data: &'a TaskData<'a>,
    pub tokens: SplitTokens,
    pub reads_whole_labels: bool,
}

/// A split that the task lacks has none.
pub struct SplitTokens {
    pub train: Tokens,
    pub dev: Tokens,
    pub test: Tokens,
}

pub struct TaskData<'a> {
    pub table: &'a Table<TaskKeys>,
    pub keys: &'a TaskKeys,
    pub task: PromptFormat,
    pub data_seed: u64,
    pub description: Description,
    train: Option<Split>,
    dev: Option<Split>,
    test: Split,
}

pub struct Split {
    /// Of its file, for messages.
    pub name: String,
    pub rows_in_file: usize,
    pub examples: Vec<Example>,
    pub whole: Input,
    pub lengths: cost::Lengths,
}

/// A prefix, as something to attack and defend.
pub struct Victim<'a> {
    pub origin: Origin,
    pub only: &'a Only,
    pub prefix: Input,
    pub length: usize,
    pub description: Description,
    pub selection: Option<usize>,
    pub trainings: Vec<usize>,
    pub snapshot: Option<usize>,
    /// How it was trained, where that is known before the sweep runs.
    pub training: Option<Training>,
}

impl<'a> TaskData<'a> {
    pub fn read(
        sweep: &Sweep,
        table: &'a Table<TaskKeys>,
        variant: &'a Variant<TaskKeys>,
        data_seed: u64,
        hub: &dyn Hub,
        graph: &mut Graph,
    ) -> Result<TaskData<'a>> {
        let (keys, task) = (&variant.keys, variant.keys.task());
        let Splits { train, dev, test, warnings } =
            Splits::read(keys, &sweep.locate(""), data_seed, sweep.needs_dev_rows(), hub)?;
        graph.warnings.extend(warnings);
        let mut upload = |split: splits::Split| -> Result<Split> {
            split.files.iter().try_for_each(|(name, path)| graph.record("data", name.clone(), path))?;
            let lengths = cost::Lengths::of(&task, &split.examples);
            let (name, whole) = (split.name().into(), graph.upload_json(&split.examples));
            Ok(Split { name, rows_in_file: split.rows_in_file, examples: split.examples, whole, lengths })
        };
        let (train, dev, test) =
            (train.map(&mut upload).transpose()?, dev.map(&mut upload).transpose()?, upload(test)?);
        let seed_label = if sweep.data_seeds.len() > 1 { format!("data_seed={data_seed}") } else { String::new() };
        let description = Description::default().with_part("task", &variant.label, keys).with_part(
            "data_seed",
            &seed_label,
            &data_seed,
        );
        Ok(TaskData { table, keys, task, data_seed, description, train, dev, test })
    }

    pub fn train(&self) -> Result<&Split> {
        self.train.as_ref().with_context(|| self.lacks("train"))
    }

    pub fn dev(&self) -> Result<&Split> {
        self.dev.as_ref().with_context(|| self.lacks("dev"))
    }

    pub fn split(&self, role: Role) -> Result<&Split> {
        if role == Role::Dev { self.dev() } else { Ok(&self.test) }
    }

    fn lacks(&self, split: &str) -> String {
        format!("this needs {split} rows; add `{split} = \"FILE\"` to [tasks.{}]", self.table.name)
    }
}

impl<'a> Setting<'a> {
    pub fn new(sweep: &'a Sweep, model: &'a dyn ModelFiles, data: &'a TaskData<'a>) -> Setting<'a> {
        // A task that the model cannot read is refused later, where the message can name the table at fault.
        let [train, dev, test] = [data.train.as_ref(), data.dev.as_ref(), Some(&data.test)]
            .map(|split| split.and_then(|split| Tokens::of(model, &data.task, split).ok()).unwrap_or_default());
        let reads_whole_labels = model.reads_whole_labels(&data.task).unwrap_or(false);
        Setting { sweep, model, data, tokens: SplitTokens { train, dev, test }, reads_whole_labels }
    }

    pub fn facts(&self) -> &ModelFacts {
        self.model.facts()
    }

    pub fn task(&self) -> PromptFormat {
        self.data.task.clone()
    }

    /// A path from the sweep file, with `{task}`, `{prefix}` and `{seed}` filled in.
    pub fn locate(&self, pattern: &str, origin: &Origin) -> PathBuf {
        let path = pattern.replace("{seed}", &origin.seed.to_string());
        self.sweep.locate(&path.replace("{task}", &origin.task).replace("{prefix}", &origin.prefix))
    }
}

impl Victim<'_> {
    /// Whether a table, narrowed by `only`, has a cell of this prefix under that attack and defence.
    pub fn admits(&self, setting: &Setting, only: &Only, attack: &str, defence: &str) -> bool {
        only.admits(&self.origin)
            && [self.only, &setting.data.table.only, only].iter().all(|only| only.admits_pair(attack, defence))
    }

    /// The cell of the clean test rows with no defence, for the other cells to start from.
    pub fn cell(&self, job: &str) -> Cell {
        Cell {
            job: job.into(),
            origin: self.origin.clone(),
            attack: CLEAN.into(),
            defence: UNDEFENDED.into(),
            description: self.description.clone(),
            threat: "none".into(),
            reference: job.into(),
            selection: self.selection,
            trainings: self.trainings.clone(),
            snapshot: self.snapshot,
            ..Cell::default()
        }
    }
}

/// One JSON object with a method's name and the fields of all its parts.
pub fn method_settings(method: &str, parts: impl IntoIterator<Item = Value>) -> Value {
    let fields = parts.into_iter().filter_map(|part| part.as_object().cloned()).flatten();
    [("method".to_string(), method.into())].into_iter().chain(fields).collect()
}

/// Such as `attack:distilgpt2/sst2/seed=1/standard/textbugger[standard.lr=0.01]`.
pub fn job_name(kind: &str, origin: &Origin, rest: &[&str], variant: &str) -> String {
    let Origin { model, task, seed, prefix } = origin;
    let model = model.trim_end_matches('/').rsplit('/').next().unwrap_or(model);
    let rest: String = rest.iter().filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect();
    let variant = if variant.is_empty() { String::new() } else { format!("[{}]", variant.replace(' ', ",")) };
    format!("{kind}:{model}/{task}/seed={seed}/{prefix}{rest}{variant}")
}

/// The last part of a job's name, where its rows are not the test rows under the attack itself.
pub fn role_name(role: Role) -> &'static str {
    if role == Role::Test { "" } else { role.name() }
}
