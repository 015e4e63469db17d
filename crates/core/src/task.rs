//! How a task is put to a language model.

use crate::template::Template;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The prompt that each row is put in, and the word that stands for each class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    pub template: Template,
    pub labels: Vec<String>,
    /// The most that are read of each text.
    pub max_tokens: Option<usize>,
}

/// Where the class is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// At an added all-zero embedding, the paper's [ANS].
    #[default]
    Marker,
    LastToken,
}
