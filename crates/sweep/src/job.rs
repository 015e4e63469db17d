//! What a worker is asked to do, and the names of the artifacts that go in and come out.

use crate::guard::{Front, Guard, Threats};
use crate::methods::{Profile, Pwws, RewriteSource, Rewriting, StepSearch, Threat, TriggerSearch, Viper};
use crate::program::Program;
use prefixlab_core::behaviour::Subject;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::Named;
use prefixlab_core::rows::Position;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Member;
use prefixlab_core::training::Training;
use prefixlab_core::tuning::{Collection, Tuning};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spec {
    /// `TRAIN`, `DEV` → `PREFIX.member`, `DEV_ACCURACY.member`, `SNAPSHOT.member.step`. Members share their passes.
    Train { task: PromptFormat, members: Vec<Member> },
    /// `TRAIN` → nothing. Measures the seconds per step of each, alone on one kind of device.
    Time { task: PromptFormat, trainings: Vec<Training>, device: String },
    /// `PREFIX.variant.seed`, `DEV_ACCURACY.variant.seed` → the best variant's `PREFIX.seed`.
    Select { variants: usize, seeds: usize },
    /// `PREFIX`, `TRAIN` → `MANIFOLD`.
    Collect { task: PromptFormat, collection: Collection },
    /// `PREFIX`, and one class's `TRAIN` and `DEV` → `TRIGGER`.
    #[serde(rename = "search")]
    FindTrigger { task: PromptFormat, seed: u64, search: TriggerSearch },
    /// `ROWS`, and `CANDIDATES` if they come from a file → the `CANDIDATES` that pass the filters.
    Rewrite { rewriting: Rewriting, seed: u64 },
    /// `PREFIX`, and the clean rows as `SCORED` → `SCORED`.
    Attack { task: PromptFormat, attack: Attack },
    /// `PREFIX`, `ROWS` → `SCORED`.
    Evaluate { task: PromptFormat },
    /// `PREFIX`, what the guard reads, and the undefended `SCORED.shard`s → `SCORED`.
    /// It takes the batches whose number is `shard` modulo `shards`.
    Defend { task: PromptFormat, guard: Guard, has_plain_prefix: bool, shard: usize, shards: usize },
    /// `PREFIX`, what the guard and the search read, the defended `CLEAN.shard`s, and for `transfer` the static attack's
    /// `SCORED.shard`s → `SCORED`.
    Adapt {
        task: PromptFormat,
        guard: Guard,
        search: Search,
        max_queries: Option<usize>,
        threat: Threat,
        shard: usize,
        shards: usize,
    },
    /// `PREFIX`, `MANIFOLD`, `ROWS`, and `STEP_SIZE` unless it is given → the tuned `PREFIX`.
    Fix { task: PromptFormat, tuning: Tuning, lr: Option<f64> },
    /// `TRAIN`, and the user's `WORDS` → `WORDS`.
    Words { clusters: bool },
    /// `ROWS`, and what the front ends read → `ROWS`.
    Transform { fronts: Vec<Front> },
    /// `TRAIN`, and an attack's `SCORED.shard`s or the `ROWS` to mistype → `ROWS`.
    Augment { seed: u64 },
    /// `SCORED.cell.shard`, where cell 0 is the clean rows → nothing.
    Worst { labels: Vec<String>, cells: usize },
    /// `SCORED.step.attack.shard`, where attack 0 is the clean rows → `STEP_SIZE`.
    Choose { search: StepSearch, attacks: usize },
    /// The inputs of a `Defend` job, with every `SCORED.shard` → nothing.
    Explain { task: PromptFormat, guard: Guard, subject: Subject },
}

/// How often an attack under [`Threat::Transfer`] goes for the tuned prefix.
pub const TRANSFER_ROUNDS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attack {
    /// A search on each row that the prefix gets right.
    Search {
        search: Search,
        max_queries: Option<usize>,
    },
    Typos {
        seed: u64,
        rate: f64,
    },
    /// The control for the `paper` profile: each text rebuilt from its tokens, with no edit.
    Rebuilt {
        lower_case: bool,
    },
    /// Puts `TRIGGER.class` before each row of that class.
    Triggers(Position),
    /// The control for a trigger search: tokens drawn from those that it may use.
    RandomTriggers {
        seed: u64,
        search: TriggerSearch,
        position: Position,
    },
    /// Replaces each row's text by its entry in `TEXTS`.
    Texts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Search {
    Pwws(Pwws),
    /// Substitutes words from `VECTORS` if that is given, and from WordNet otherwise.
    TextBugger {
        seed: u64,
        profile: Profile,
    },
    Viper {
        seed: u64,
        viper: Viper,
    },
    /// Tries each row's `CANDIDATES`.
    Rewrite,
    /// The user's program, whose files are `FILE.index`.
    Command {
        seed: u64,
        program: Program,
    },
    /// Tries every text within the threats.
    Verify(Threats),
}

impl Search {
    /// How often its results have changed.
    fn revisions(&self) -> u32 {
        match self {
            Search::TextBugger { profile: Profile::Standard, .. } => 1,
            _ => 0,
        }
    }
}

impl Spec {
    /// The `kind` column of the `timings` view.
    pub fn kind(&self) -> &'static str {
        match self {
            Spec::Train { .. } => "train",
            Spec::Time { .. } => "time",
            Spec::Select { .. } => "select",
            Spec::Collect { .. } => "collect",
            Spec::Rewrite { .. } => "rewrite",
            Spec::FindTrigger { .. } | Spec::Attack { .. } | Spec::Adapt { .. } => "attack",
            Spec::Fix { .. } | Spec::Words { .. } | Spec::Transform { .. } | Spec::Augment { .. } => "prepare",
            Spec::Evaluate { .. } | Spec::Defend { .. } | Spec::Worst { .. } => "evaluate",
            Spec::Choose { .. } => "choose",
            Spec::Explain { .. } => "explain",
        }
    }

    /// The version of the method's code. Raise it, here or for the search or front end, when a change alters results,
    /// so that stored ones are not reused.
    pub fn version(&self) -> u32 {
        let of_fronts = |fronts: &[Front]| fronts.iter().map(Front::revisions).sum::<u32>();
        match self {
            Spec::Attack { attack: Attack::Search { search, .. }, .. } => 2 + search.revisions(),
            Spec::Attack { attack: Attack::Typos { .. }, .. } => 3,
            Spec::Attack { .. } => 2,
            Spec::Defend { guard, .. } => 2 + of_fronts(&guard.fronts),
            Spec::Adapt { guard, search, .. } => 1 + of_fronts(&guard.fronts) + search.revisions(),
            Spec::Transform { fronts } => 1 + of_fronts(fronts),
            _ => 1,
        }
    }

    /// Whether it runs a program, or calls an address, that the sweep names. A worker must have agreed to that.
    pub fn reaches_outside(&self) -> bool {
        match self {
            Spec::Attack { attack: Attack::Search { search: Search::Command { .. }, .. }, .. } => true,
            Spec::Adapt { search: Search::Command { .. }, .. } => true,
            Spec::Defend { guard, .. } | Spec::Adapt { guard, .. } | Spec::Explain { guard, .. } => {
                guard.runs_a_program()
            }
            Spec::Transform { fronts } => fronts.iter().any(|front| matches!(front, Front::Command(_))),
            Spec::Rewrite { rewriting, .. } => {
                matches!(rewriting.source, RewriteSource::Model(_)) || rewriting.embeddings.is_some()
            }
            _ => false,
        }
    }
}

pub const CONFIG: &str = "config";
pub const TOKENIZER: &str = "tokenizer";
pub const TRAIN: &str = "train";
pub const DEV: &str = "dev";
pub const ROWS: &str = "rows";
pub const PREFIX: &str = "prefix";
pub const DEV_ACCURACY: &str = "dev-accuracy";
pub const SNAPSHOT: &str = "snapshot";
pub const MANIFOLD: &str = "manifold";
pub const TRIGGER: &str = "trigger";
pub const TEXTS: &str = "texts";
pub const VECTORS: &str = "vectors";
pub const CANDIDATES: &str = "candidates";
pub const FILE: &str = "file";
pub const WORDS: &str = "words";
pub const CLEAN: &str = "clean";
pub const SCORED: &str = "scored";
pub const STEP_SIZE: &str = "step-size";
/// Any job with a model has it, if the sweep sets it. As an input it is part of the job's key.
pub const PACK_TOKENS: &str = "pack-tokens";

/// One of the files of a model's weights.
pub fn weights(part: usize) -> String {
    if part == 0 { "weights".into() } else { numbered("weights", &[part]) }
}

/// The files of the weights among a job's inputs.
pub fn weights_in(inputs: &Named) -> Vec<Digest> {
    (0..).map_while(|part| inputs.get(&weights(part)).copied()).collect()
}

/// Whether an input is one of a model's files.
pub fn is_of_model(name: &str) -> bool {
    [CONFIG, TOKENIZER].contains(&name) || name.starts_with(&weights(0))
}

/// `numbered("prefix", &[2, 0])` is `prefix.2.0`.
pub fn numbered(name: &str, numbers: &[usize]) -> String {
    numbers.iter().fold(name.into(), |name, number| format!("{name}.{number}"))
}
