//! The settings of a training, with every default filled in.

use crate::task::Answer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One of the trainings that a job runs in the same passes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub seed: u64,
    pub training: Training,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub length: usize,
    pub answer: Answer,
    pub parameters: Parameters,
    pub start: PrefixStart,
    pub loss: Loss,
    pub lr: f64,
    pub epsilon: f64,
    /// The share of the steps over which the step size rises.
    pub warmup: f64,
    /// The largest gradient norm, or 0 for no clipping.
    pub clip: f64,
    pub batch: usize,
    pub epochs: Option<usize>,
    pub max_steps: Option<usize>,
    pub eval_every: usize,
    pub dropout: bool,
    pub keep: Keep,
    /// Steps after which the prefix is kept as well, ascending.
    pub snapshots: Vec<usize>,
    #[serde(flatten)]
    pub adversary: Option<Pgd>,
}

pub const DEFAULT_LENGTH: usize = 10;
/// Of the hidden layer of [`Parameters::Network`].
pub const NETWORK_WIDTH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Parameters {
    /// The prefix itself.
    Direct,
    /// Embeddings and a two-layer network that produce it.
    Network,
}

/// What a prefix is before its first step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PrefixStart {
    #[default]
    Random,
    /// The keys and values that the model itself gives the template's words and the labels.
    Prompt,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    Labels,
    /// Over the whole vocabulary, on the label's tokens and an end-of-text token.
    Vocabulary,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Best,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pgd {
    pub pgd_steps: usize,
    pub pgd_step_size: f64,
    pub radius: f64,
    pub ball: Ball,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ball {
    Word,
    Sentence,
}

impl Training {
    pub fn steps_per_epoch(&self, rows: usize) -> usize {
        rows.div_ceil(self.batch)
    }

    pub fn steps(&self, rows: usize) -> usize {
        let by_epochs = self.epochs.map(|epochs| epochs.saturating_mul(self.steps_per_epoch(rows)));
        by_epochs.into_iter().chain(self.max_steps).min().unwrap_or(0)
    }

    /// Whether the rows of the two can go through the model in the same passes.
    pub fn packs_with(&self, other: &Training) -> bool {
        let pass = |t: &Training| (t.answer, t.loss, t.dropout, t.adversary);
        pass(self) == pass(other)
    }
}
