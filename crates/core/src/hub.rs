//! What the readers of data ask of the Hugging Face hub.

use anyhow::Result;
use std::path::PathBuf;

/// Data sets on the Hugging Face hub.
pub trait Hub {
    /// The paths of its files.
    fn list(&self, dataset: &str) -> Result<Vec<String>>;
    fn fetch(&self, dataset: &str, file: &str) -> Result<PathBuf>;
}
