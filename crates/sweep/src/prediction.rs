//! What `prefixlab predict` asks of the worker process that it starts.
//!
//! The worker reads lines that are each a JSON list of rows, and answers each with a line of their probabilities.

use crate::guard::Guard;
use prefixlab_core::plan::Named;
use prefixlab_core::precision::Precision;
use prefixlab_core::task::PromptFormat;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The attacked field of a row, and then its others.
pub type Texts = Vec<String>;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub task: PromptFormat,
    pub guard: Guard,
    /// The model's files, `PREFIX`, and what the guard reads.
    pub inputs: Named,
    /// The folder that holds them.
    pub artifacts: PathBuf,
    pub precision: Precision,
    pub device: String,
    pub threads: usize,
}
