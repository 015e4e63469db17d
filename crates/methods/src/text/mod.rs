//! What attacks and defences know of words and letters.

pub mod distance;
pub mod look_alikes;
pub mod spared;
pub mod substitutes;
pub mod vocabulary;
pub mod wordnet;
pub mod words;

/// How closely an attack follows the paper's tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// Edits spans of the original text, and leaves the rest alone.
    #[default]
    Standard,
    /// Copies the quirks of the tools that the paper ran.
    Paper,
}
