//! A sweep as the coordinator sees it: jobs with inputs, needs and costs, and a description of each result.

use crate::digest::Digest;
use crate::precision::Precision;
use crate::spec::Input;
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashSet};

/// The attack and the defence that every sweep has.
pub const CLEAN: &str = "clean";
pub const UNDEFENDED: &str = "none";

/// Artifacts by the name under which a job reads or writes them.
pub type Named = BTreeMap<String, Digest>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub sweep: String,
    /// Left open, the lab's precision applies.
    pub precision: Option<Precision>,
    /// Every node comes after those that it depends on.
    pub nodes: Vec<Node>,
    pub cells: Vec<Cell>,
    pub trainings: Vec<PlannedTraining>,
    pub sources: Vec<Source>,
}

/// A file that the sweep read, for whoever wants to repeat it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    /// `model`, `data`, `prefix`, `attack` or `defence`.
    pub kind: String,
    pub name: String,
    pub hash: Digest,
}

/// One shard of one job: the unit that is scheduled and reused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// The name that all shards of the job share.
    pub job: String,
    pub shard: usize,
    pub kind: String,
    pub version: u32,
    /// The job as JSON, which the coordinator passes on unread.
    pub spec: String,
    pub inputs: BTreeMap<String, Input>,
    pub needs: Needs,
    /// Estimated floating-point operations.
    pub cost: f64,
    /// For a job that chooses, what each possible answer adds to the description of the cells that follow it.
    pub options: Vec<Description>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Needs {
    /// The weights that it loads. A worker that holds them already is preferred.
    pub model: Option<Digest>,
    /// The least that any device needs, which is the model's.
    pub memory_bytes: u64,
    /// What a GPU needs, in f32 and in bf16.
    pub gpu_bytes: [u64; 2],
    /// Part of the name of the kind of device that it must run on.
    pub device: Option<String>,
    /// Whether the worker must have been started with `--allow-commands`.
    pub commands: bool,
}

/// What a worker has to set against a job's [`Needs`].
#[derive(Clone, Copy)]
pub struct Means<'a> {
    /// The kind of device.
    pub device: &'a str,
    pub is_gpu: bool,
    pub memory_bytes: u64,
    pub allows_commands: bool,
}

/// What the views say of a result: the values that it takes from lists, and all its settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub variant: String,
    pub settings: Value,
}

/// The place in the sweep that a prefix comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub model: String,
    pub task: String,
    pub seed: u64,
    pub prefix: String,
}

/// One accuracy. Its rows are the predictions of the job that it names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    pub job: String,
    pub role: Role,
    pub origin: Origin,
    pub attack: String,
    pub defence: String,
    pub description: Description,
    pub threat: Threat,
    /// Whether the same fixed attack is replayed on several prefixes, so was not made for each.
    pub transferred: bool,
    /// The job with the clean rows under the same defence, or for a control the job that it is set against.
    pub reference: String,
    /// The node that picks the prefix's variant.
    pub selection: Option<usize>,
    /// The node that picks the defence's step size.
    pub step_choice: Option<usize>,
    /// Its prefix's place among the plan's trainings, for each answer of `selection`.
    pub trainings: Vec<usize>,
    /// The step at which its prefix was kept, if it is a snapshot.
    pub snapshot: Option<usize>,
    /// The job that collected its defence's manifold.
    pub collection: Option<String>,
    /// The other jobs that its defence runs once.
    pub setup: Vec<String>,
    /// The job with the same rows and no defence.
    pub undefended: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Test,
    Dev,
    /// The test rows under what an attack is set against: random triggers, or texts that are only rebuilt.
    AttackControl,
    /// The clean rows of an attack that takes a sample of the test rows, or has a step size of its own.
    Sample,
    /// The test rows under a control of a defence.
    DefenceControl,
    /// Each row's worst result over all the attacks.
    Worst,
    /// A row counts only if every text within some threat is classified rightly.
    Certificate,
}

/// How much the attack behind a cell knew of the defence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Threat {
    /// The rows are clean.
    #[default]
    None,
    Static,
    Adaptive,
    Query,
    /// A certificate covers every attack within its changes.
    All,
}

impl Role {
    /// The last part of a job's name, where its rows are not the test rows under the attack itself.
    pub fn suffix(self) -> &'static str {
        if matches!(self, Role::Test | Role::Certificate) { "" } else { self.name() }
    }

    pub fn name(self) -> &'static str {
        match self {
            Role::Test => "test",
            Role::Dev => "dev",
            Role::AttackControl => "control",
            Role::Sample => "sample",
            Role::DefenceControl => "check",
            Role::Worst => "worst",
            Role::Certificate => "certificate",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedTraining {
    pub node: usize,
    pub member: usize,
    pub origin: Origin,
    pub description: Description,
    /// The standard training that its cost is set against, as an index into the plan's trainings.
    pub baseline: Option<usize>,
    /// Nodes that time it alone, and its place among the trainings that each times.
    pub timers: Vec<(usize, usize)>,
}

impl Description {
    /// The same, with one more table's variant and settings.
    pub fn with_part(&self, part: &str, variant: &str, settings: &impl Serialize) -> Description {
        let mut all = self.settings.clone();
        all[part] = json!(settings);
        Description {
            variant: [&self.variant, variant].iter().filter(|label| !label.is_empty()).join(" "),
            settings: all,
        }
    }
}

impl Needs {
    pub fn bytes(&self, on_a_gpu: bool, precision: Precision) -> u64 {
        self.memory_bytes.max(if on_a_gpu { self.gpu_bytes[precision as usize] } else { 0 })
    }

    pub fn are_met_by(&self, means: Means, precision: Precision) -> bool {
        let is_kind = |kind: &String| means.device.to_lowercase().contains(&kind.to_lowercase());
        self.bytes(means.is_gpu, precision) <= means.memory_bytes
            && self.device.as_ref().is_none_or(is_kind)
            && (means.allows_commands || !self.commands)
    }

    pub fn describe(&self, on_a_gpu: bool, precision: Precision) -> String {
        let named = self.device.iter().filter(|kind| !kind.is_empty()).map(|kind| format!(" named {kind:?}"));
        let commands = if self.commands { ", on a worker started with --allow-commands" } else { "" };
        let gigabytes = self.bytes(on_a_gpu, precision) as f64 / 1e9;
        format!("a device{} with {gigabytes:.1} GB{commands}", named.collect::<String>())
    }
}

impl Node {
    /// The job's identity. Names and costs are left out: they do not change what it computes.
    pub fn key(&self, precision: Precision, inputs: &Named) -> Digest {
        Digest::of(&json(&(&self.kind, self.version, &self.spec, precision, inputs)))
    }

    pub fn dependencies(&self) -> impl Iterator<Item = usize> {
        self.inputs.values().filter_map(|input| match input {
            Input::Artifact(_) => None,
            Input::Output { node, .. } => Some(*node),
        })
    }

    /// Its inputs, if `outputs` knows all that it takes from other nodes.
    pub fn resolve<'a>(&self, outputs: impl Fn(usize) -> Option<&'a Named>) -> Option<Named> {
        self.inputs.iter().map(|(name, input)| Some((name.clone(), input.digest(&outputs)?))).collect()
    }
}

impl Plan {
    /// The artifacts that must exist before it can run.
    pub fn artifacts(&self) -> HashSet<Digest> {
        let inputs = self.nodes.iter().flat_map(|node| node.inputs.values());
        inputs.filter_map(|input| if let Input::Artifact(digest) = input { Some(*digest) } else { None }).collect()
    }

    /// Refuses a plan from the wire whose parts do not fit together.
    pub fn check(&self) -> Result<()> {
        let mut shards = HashSet::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let place = || format!("job {index} ({})", node.job);
            ensure!(shards.insert((&node.job, node.shard)), "{} repeats shard {}", place(), node.shard);
            ensure!(node.cost.is_finite() && node.cost >= 0.0, "{} has the cost {}", place(), node.cost);
            match node.dependencies().max() {
                Some(other) if other >= self.nodes.len() => {
                    bail!("{} needs job {other}, which does not exist", place())
                }
                Some(other) if other >= index => {
                    bail!("{} needs job {other}, which makes a cycle or is listed later", place())
                }
                _ => {}
            }
        }
        let is_node = |node: &usize| *node < self.nodes.len();
        let mut jobs_with_cells = HashSet::new();
        for cell in &self.cells {
            let fits = shards.contains(&(&cell.job, 0)) && cell.selection.iter().chain(&cell.step_choice).all(is_node);
            ensure!(fits, "the cell {} names a job that does not exist", cell.job);
            ensure!(jobs_with_cells.insert(&cell.job), "the cell {} is listed twice", cell.job);
        }
        for (index, training) in self.trainings.iter().enumerate() {
            let fits = training.timers.iter().map(|(node, _)| node).chain([&training.node]).all(is_node)
                && training.baseline.is_none_or(|baseline| baseline < self.trainings.len());
            ensure!(fits, "training {index} names a job or baseline that does not exist");
        }
        Ok(())
    }
}

/// The bytes of an artifact that holds one of this crate's own types.
pub fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data has a JSON form")
}
