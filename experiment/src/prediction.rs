//! What `prefixlab predict` asks of the worker process that it starts.
//!
//! The worker reads lines that are each a JSON list of rows, and answers each with a line of their probabilities.

use crate::methods::{Task, Tuning};
use crate::plan::Named;
use prefixlab_devices::Precision;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The attacked field of a row, and then its others.
pub type Texts = Vec<String>;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub task: Task,
    /// With its step size.
    pub defence: Option<(Tuning, f64)>,
    /// The model's files, `PREFIX`, and `MANIFOLD` with a defence.
    pub inputs: Named,
    /// The folder that holds them.
    pub artifacts: PathBuf,
    pub precision: Precision,
    pub device: String,
    pub threads: usize,
}
