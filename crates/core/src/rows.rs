//! Rows of data on their way through the jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Example {
    /// Its place in the source file, from 1. Blank lines do not count.
    pub row: u32,
    /// An index into the task's labels.
    pub label: usize,
    /// The field that attacks change.
    pub text: String,
    /// The template's other fields, such as a premise.
    pub others: Vec<String>,
}

/// A row with a victim's verdict on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scored {
    pub example: Example,
    pub attack: Option<Attacked>,
    pub probabilities: Vec<f32>,
    /// Whether text was dropped to fit the model.
    pub cut: bool,
    /// What a defence made of the text, where it changed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defended_text: Option<String>,
    /// Rows of one batch shared their test-time tuning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<usize>,
}

/// What an attack made of a row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attacked {
    pub text: String,
    /// Token ids that stand between the prefix and the prompt.
    pub trigger: Vec<u32>,
    #[serde(default, skip_serializing_if = "Position::is_start")]
    pub position: Position,
    pub status: Status,
    /// Texts scored, the clean one included.
    pub queries: u32,
    pub edits: Vec<Edit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remark: Option<Remark>,
}

/// Where in the text a trigger is put.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    /// Before the whole prompt, where it was searched.
    #[default]
    Start,
    Middle,
    End,
}

impl Position {
    pub fn is_start(&self) -> bool {
        *self == Position::Start
    }
}

/// Why a search ended as it did, where its status does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remark {
    OutOfQueries,
    /// Rebuilding the text from its tokens was enough.
    FormatOnly,
    NoCandidates,
    /// There are too many texts to try them all.
    Undecided,
    /// The search for the trigger was still improving when its epochs ran out.
    Unconverged,
}

impl Remark {
    /// The others explain a failure.
    pub fn explains_a_success(self) -> bool {
        self == Remark::FormatOnly
    }
}

/// How far a text has moved from the clean one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Distance {
    /// A share of the clean text's tokens.
    pub words_changed: f64,
    /// Levenshtein's, in characters.
    pub edit_distance: usize,
    /// The same as a share of the clean text's length.
    pub characters_changed: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The clean text was already misclassified.
    Skipped,
    Success,
    #[default]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    /// Where the word starts in the clean text, in Unicode scalar values.
    pub at: usize,
    pub from: String,
    pub to: String,
}

impl Status {
    /// For an attack that changes a row whatever the victim says.
    pub fn of(was_correct: bool, is_correct: bool) -> Status {
        match (was_correct, is_correct) {
            (_, true) => Status::Failed,
            (true, false) => Status::Success,
            (false, false) => Status::Skipped,
        }
    }
}

impl From<Example> for Scored {
    /// With no verdict yet.
    fn from(example: Example) -> Scored {
        Scored { example, attack: None, probabilities: Vec::new(), cut: false, defended_text: None, batch: None }
    }
}

impl Scored {
    pub fn text(&self) -> &str {
        self.attack.as_ref().map_or(&self.example.text, |attack| &attack.text)
    }

    pub fn trigger(&self) -> &[u32] {
        self.attack.as_ref().map_or(&[], |attack| &attack.trigger)
    }

    pub fn status(&self) -> Option<Status> {
        self.attack.as_ref().map(|attack| attack.status)
    }

    pub fn predicted(&self) -> usize {
        argmax(&self.probabilities)
    }

    pub fn is_correct(&self) -> bool {
        self.predicted() == self.example.label
    }
}

/// The lowest index wins a tie.
pub fn argmax(values: &[f32]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

pub fn accuracy(rows: &[Scored]) -> f64 {
    rows.iter().filter(|row| row.is_correct()).count() as f64 / rows.len() as f64
}
