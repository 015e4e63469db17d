//! What planning needs to know of a model.

use anyhow::Result;
use prefixlab_core::digest::Digest;
use prefixlab_core::memory::Shape;
use prefixlab_core::rows::Example;
use prefixlab_core::task::{Answer, PromptFormat};

pub trait ModelFiles {
    fn facts(&self) -> &ModelFacts;
    /// Refuses labels that it cannot tell apart, and a template that leaves no room for text once `reserved`
    /// positions are taken.
    fn check_task(&self, task: &PromptFormat, reserved: usize) -> Result<()>;
    /// Whether some labels start with the same token.
    fn reads_whole_labels(&self, task: &PromptFormat) -> Result<bool>;
    /// The length of each example's input.
    fn count_tokens(&self, task: &PromptFormat, examples: &[&Example]) -> Result<Vec<usize>>;
    /// Checks a prefix file against the model, and gives it in the form that workers read.
    fn import_prefix(&self, path: &std::path::Path, answer: Option<Answer>) -> Result<ImportedPrefix>;
}

#[derive(Clone, Debug)]
pub struct ModelFacts {
    /// As the sweep names it.
    pub name: String,
    pub config: Digest,
    pub tokenizer: Digest,
    /// One for each file.
    pub weights: Vec<Digest>,
    pub shape: Shape,
}

pub struct ImportedPrefix {
    /// The file that held it.
    pub path: std::path::PathBuf,
    pub bytes: Vec<u8>,
    pub length: usize,
    pub answer: Answer,
}
