//! What a finished job gives the database, beside its artifacts.

use crate::behaviour::Explanation;
use crate::digest::Digest;
use crate::rows::{Distance, Edit, Remark, Status};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Records {
    pub predictions: Vec<Prediction>,
    /// One for each member of a training job.
    pub trainings: Vec<TrainingRecord>,
    pub triggers: Vec<Trigger>,
    pub rewrites: Vec<Candidates>,
    pub explanations: Vec<Explanation>,
    /// For a job that chooses, the index of its answer among the node's `options`.
    pub choice: Option<usize>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prediction {
    pub row: u32,
    pub label: String,
    pub predicted: String,
    pub confidence: f32,
    pub clean_text: String,
    /// The attacked text, where it differs from the clean one.
    pub text: Option<String>,
    /// What the model read of that behind a defence, where the two differ.
    pub defended_text: Option<String>,
    /// The trigger as text, for people to read.
    pub trigger: Option<String>,
    pub status: Option<Status>,
    pub queries: Option<u32>,
    pub edits: Vec<Edit>,
    pub cut: bool,
    pub remark: Option<Remark>,
    pub distance: Option<Distance>,
    /// Rows of one batch shared their test-time tuning.
    pub batch: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainingRecord {
    pub steps: usize,
    pub steps_per_epoch: usize,
    /// Spent in training steps alone.
    pub seconds: f64,
    /// Whether other prefixes trained in the same passes.
    pub shared: bool,
    pub trainable_parameters: u64,
    pub peak_memory_bytes: u64,
    /// Empty, like the two below, where the steps were only timed.
    pub curve: Vec<Evaluation>,
    pub dev_accuracy: Option<f64>,
    pub prefix: Option<Digest>,
}

/// One evaluation on the dev rows during a training.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: usize,
    /// The mean since the one before.
    pub train_loss: f64,
    pub dev_loss: f64,
    pub dev_accuracy: f64,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trigger {
    pub label: String,
    pub ids: Vec<u32>,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// A warning is printed under the tables.
    pub warning: bool,
    pub text: String,
}

/// One row's rewrites, in the order in which they are tried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidates {
    pub row: u32,
    pub text: String,
    pub candidates: Vec<(String, Option<Rejection>)>,
}

/// The filters, in the order in which they apply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rejection {
    Repeat,
    Length,
    Meaning,
    Negation,
    Antonym,
    Number,
}

impl Rejection {
    pub const ALL: [Rejection; 6] =
        [Self::Repeat, Self::Length, Self::Meaning, Self::Negation, Self::Antonym, Self::Number];
}

impl Candidates {
    pub fn survivors(&self) -> Vec<&str> {
        self.candidates.iter().filter(|(_, rejection)| rejection.is_none()).map(|(text, _)| text.as_str()).collect()
    }
}

impl Prediction {
    /// A row that verification could not decide is not certified.
    pub fn counts_as_correct(&self) -> bool {
        self.predicted == self.label && self.remark != Some(Remark::Undecided)
    }
}

impl Records {
    pub fn inform(&mut self, text: String) {
        self.notes.push(Note { warning: false, text });
    }

    pub fn warn(&mut self, text: String) {
        self.notes.push(Note { warning: true, text });
    }
}
