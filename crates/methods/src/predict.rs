//! What `prefixlab predict` asks of the worker process that it starts.
//!
//! The worker reads lines that are each a JSON list of rows, and answers each with a line of their probabilities.

use crate::defences::Stack;
use prefixlab_core::precision::Precision;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The attacked field of a row, and then its others.
pub type Texts = Vec<String>;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub stack: Stack,
    /// The folder that holds its inputs.
    pub artifacts: PathBuf,
    pub precision: Precision,
    pub device: String,
    pub threads: usize,
}
