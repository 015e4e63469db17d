//! `[tasks.NAME]`

use super::source::Keys;
use crate::{template::Template, values::Count};
use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TaskKeys {
    pub train: Option<String>,
    pub dev: Option<String>,
    pub test: String,
    pub template: Template,
    pub labels: Vec<String>,
    #[serde(default)]
    pub rows: SampleSizes,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SampleSizes {
    pub train: Option<Count>,
    pub dev: Option<Count>,
    pub test: Option<Count>,
}

pub(super) fn decode(_name: &str, keys: Keys) -> Result<TaskKeys> {
    let task: TaskKeys = keys.clone().decode()?;
    let is_word = |label: &String| !label.is_empty() && label == label.trim();
    if task.labels.len() < 2 || !task.labels.iter().all_unique() || !task.labels.iter().all(is_word) {
        return Err(keys.error("labels", "`labels` must list two or more different words, with no space around them"));
    }
    Ok(task)
}
