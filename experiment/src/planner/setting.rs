//! One model on one task: what all the jobs below it have in common.

use super::{ModelFacts, ModelFiles, cost, graph::Graph};
use crate::data;
use crate::methods::Task;
use crate::plan::{Cell, Input, Labels, Origin, Role};
use crate::rows::Example;
use crate::sweep::{CLEAN, Sweep, Table, UNDEFENDED, Variant, task::TaskKeys};
use crate::values::Count;
use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};
use std::{collections::HashSet, path::PathBuf};

pub struct Setting<'a> {
    pub sweep: &'a Sweep,
    pub model: &'a dyn ModelFiles,
    pub data: &'a TaskData<'a>,
}

pub struct TaskData<'a> {
    pub table: &'a Table<TaskKeys>,
    pub task: Task,
    pub data_seed: u64,
    pub labels: Labels,
    train: Option<Split>,
    dev: Option<Split>,
    test: Split,
}

pub struct Split {
    pub path: PathBuf,
    pub rows_in_file: usize,
    pub examples: Vec<Example>,
    pub whole: Input,
    /// The mean length of a prompt.
    pub tokens: f64,
    /// The mean count of words in the attacked text.
    pub words: f64,
}

/// A prefix, as something to attack and defend.
pub struct Victim<'a> {
    pub origin: Origin,
    pub only: &'a crate::sweep::Only,
    pub prefix: Input,
    pub length: usize,
    pub labels: Labels,
    pub selection: Option<usize>,
    pub trainings: Vec<usize>,
    pub snapshot: Option<usize>,
}

impl<'a> TaskData<'a> {
    pub fn read(
        sweep: &Sweep,
        table: &'a Table<TaskKeys>,
        variant: &Variant<TaskKeys>,
        data_seed: u64,
        graph: &mut Graph,
    ) -> Result<TaskData<'a>> {
        let keys = &variant.keys;
        let task = Task { template: keys.template.clone(), labels: keys.labels.clone() };
        let mut split = |path: &str, size: Option<Count>| -> Result<Split> {
            let path = sweep.locate(path);
            let all = data::read(&path, &task)?;
            graph.read_from("data", &path)?;
            let rows_in_file = all.len();
            let examples = if let Some(size) = size { data::sample(&all, size.0, data_seed) } else { all };
            let (tokens, words) = cost::mean_lengths(&task, &examples);
            Ok(Split { path, rows_in_file, whole: graph.upload_json(&examples), examples, tokens, words })
        };
        let train = keys.train.as_deref().map(|path| split(path, keys.rows.train)).transpose()?;
        let dev = keys.dev.as_deref().map(|path| split(path, keys.rows.dev)).transpose()?;
        let test = split(&keys.test, keys.rows.test)?;
        let seed_label = if sweep.data_seeds.len() > 1 { format!("data_seed={data_seed}") } else { String::new() };
        let labels = Labels::default().and("task", &variant.label, keys).and("data_seed", &seed_label, &data_seed);
        Ok(TaskData { table, task, data_seed, labels, train, dev, test })
    }

    /// Says so if most test rows also stand where settings are chosen or the prefix is trained.
    pub fn leaks(&self) -> impl Iterator<Item = String> {
        [("train", &self.train), ("dev", &self.dev)].into_iter().filter_map(|(name, split)| {
            let seen: HashSet<_> = split.as_ref()?.examples.iter().map(|it| (&it.text, &it.others)).collect();
            let (rows, task) = (&self.test.examples, &self.table.name);
            let shared = rows.iter().filter(|it| seen.contains(&(&it.text, &it.others))).count();
            let text = format!("{shared} of the {} test rows of `{task}` are {name} rows too, so are not held out; give `{name}` other rows", rows.len());
            (2 * shared > rows.len().min(seen.len())).then_some(text)
        })
    }

    pub fn blanks(&self) -> impl Iterator<Item = String> {
        [self.train.as_ref(), self.dev.as_ref(), Some(&self.test)].into_iter().flatten().filter_map(|split| {
            let blank = split.examples.iter().filter(|it| it.text.trim().is_empty()).collect_vec();
            Some(format!(
                "{} of the rows of {} have a blank text, first row {}; they count, with the template as their prompt",
                blank.len(),
                split.path.display(),
                blank.first()?.row
            ))
        })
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

impl Setting<'_> {
    pub fn facts(&self) -> &ModelFacts {
        self.model.facts()
    }

    pub fn task(&self) -> Task {
        self.data.task.clone()
    }

    /// A path from the sweep file, with `{task}`, `{prefix}` and `{seed}` filled in.
    pub fn locate(&self, pattern: &str, origin: &Origin) -> PathBuf {
        let path = pattern.replace("{seed}", &origin.seed.to_string());
        self.sweep.locate(&path.replace("{task}", &origin.task).replace("{prefix}", &origin.prefix))
    }
}

impl Victim<'_> {
    /// The cell of the clean test rows with no defence, for the other cells to start from.
    pub fn cell(&self, job: &str) -> Cell {
        Cell {
            job: job.into(),
            origin: self.origin.clone(),
            attack: CLEAN.into(),
            defence: UNDEFENDED.into(),
            labels: self.labels.clone(),
            threat: "none".into(),
            reference: job.into(),
            selection: self.selection,
            trainings: self.trainings.clone(),
            snapshot: self.snapshot,
            ..Cell::default()
        }
    }
}

impl Labels {
    /// These labels, with one more table's variant and settings.
    pub(super) fn and(&self, part: &str, variant: &str, settings: &impl Serialize) -> Labels {
        let mut all = self.settings.clone();
        all[part] = json!(settings);
        Labels { variant: [&self.variant, variant].iter().filter(|label| !label.is_empty()).join(" "), settings: all }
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
