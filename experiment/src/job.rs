//! What a worker is asked to do, and the names of the artifacts that go in and come out.

use crate::methods::{Collection, StepSearch, Task, Training, TriggerSearch, Tuning};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spec {
    /// `TRAIN`, `DEV` → `PREFIX.member`, `DEV_ACCURACY.member`. Several members share their passes.
    Train { task: Task, members: Vec<Member> },
    /// `TRAIN` → nothing. Measures the seconds per step of each, alone on one kind of device.
    Time { task: Task, trainings: Vec<Training>, device: String },
    /// `PREFIX.variant.seed`, `DEV_ACCURACY.variant.seed` → the best variant's `PREFIX.seed`.
    Select { variants: usize, seeds: usize },
    /// `PREFIX`, `TRAIN` → `MANIFOLD`.
    Collect { task: Task, collection: Collection },
    /// `PREFIX`, and one class's `TRAIN` and `DEV` → `TRIGGER`.
    Search { task: Task, seed: u64, search: TriggerSearch },
    /// `PREFIX`, and the clean rows as `SCORED` → `SCORED`.
    Attack { task: Task, attack: Attack },
    /// `PREFIX`, `ROWS` → `SCORED`.
    Evaluate { task: Task },
    /// `PREFIX`, `MANIFOLD`, every undefended `SCORED.shard`, and `STEP_SIZE` unless it is given → `SCORED`.
    /// It takes the batches whose number is `shard` modulo `shards`.
    Defend { task: Task, tuning: Tuning, lr: Option<f64>, shard: usize, shards: usize },
    /// `SCORED.step.attack.shard`, where attack 0 is the clean rows → `STEP_SIZE`.
    Choose { search: StepSearch, attacks: usize },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub seed: u64,
    pub training: Training,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attack {
    /// Substitutes words from `VECTORS` if that is given, and from WordNet otherwise.
    TextBugger { seed: u64, max_queries: Option<usize> },
    /// Puts `TRIGGER.class` before each row of that class.
    Triggers,
    /// The control for a trigger search: tokens drawn from those that it may use.
    RandomTriggers { seed: u64, search: TriggerSearch },
    /// Replaces each row's text by its entry in `TEXTS`.
    Texts,
}

impl Spec {
    /// The `kind` column of the `timings` view.
    pub fn kind(&self) -> &'static str {
        match self {
            Spec::Train { .. } => "train",
            Spec::Time { .. } => "time",
            Spec::Select { .. } => "select",
            Spec::Collect { .. } => "collect",
            Spec::Search { .. } | Spec::Attack { .. } => "attack",
            Spec::Evaluate { .. } | Spec::Defend { .. } => "evaluate",
            Spec::Choose { .. } => "choose",
        }
    }

    /// The version of the method's code. Give a method its own arm with a higher number when a change alters its
    /// results, so that stored ones are not reused.
    pub fn version(&self) -> u32 {
        1
    }
}

pub const CONFIG: &str = "config";
pub const TOKENIZER: &str = "tokenizer";
pub const WEIGHTS: &str = "weights";
pub const TRAIN: &str = "train";
pub const DEV: &str = "dev";
pub const ROWS: &str = "rows";
pub const PREFIX: &str = "prefix";
pub const DEV_ACCURACY: &str = "dev-accuracy";
pub const MANIFOLD: &str = "manifold";
pub const TRIGGER: &str = "trigger";
pub const TEXTS: &str = "texts";
pub const VECTORS: &str = "vectors";
pub const SCORED: &str = "scored";
pub const STEP_SIZE: &str = "step-size";

/// `numbered("prefix", &[2, 0])` is `prefix.2.0`.
pub fn numbered(name: &str, numbers: &[usize]) -> String {
    numbers.iter().fold(name.into(), |name, number| format!("{name}.{number}"))
}
