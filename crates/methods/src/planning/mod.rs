//! What a method plans with: the graph that it adds jobs to, the model and task, and estimates of cost and memory.

pub mod cost;
pub mod graph;
mod needs;
pub mod rows;
pub mod setting;

use crate::job::Job;
use crate::list::Listed;
use crate::model::VictimInput;
use anyhow::Result;
use graph::{Added, Graph};
use prefixlab_core::plan::Origin;
use serde::Serialize;
use setting::Setting;
use std::path::PathBuf;

/// The place in a sweep for which an attack or a defence is being planned.
pub struct Site<'a> {
    pub graph: &'a mut Graph,
    pub setting: &'a Setting<'a>,
    pub origin: &'a Origin,
    /// A defence may give it another prefix.
    pub victim: VictimInput,
    pub prefix_length: usize,
    /// The method's table, and the values that this takes from lists.
    pub name: String,
    pub label: &'a str,
    /// The same for the task and the prefix.
    pub variant: &'a str,
}

impl Site<'_> {
    /// A path from the sweep file, with `{task}`, `{prefix}` and `{seed}` filled in. The file goes on record as `kind`.
    pub fn file<T>(
        &mut self,
        kind: &str,
        pattern: &str,
        read: impl FnOnce(&mut Graph, &PathBuf) -> Result<T>,
    ) -> Result<T> {
        let path = self.graph.locate(pattern, self.origin);
        let content = read(self.graph, &path)?;
        self.graph.read_from(kind, &path).map(|()| content)
    }

    pub fn job_name(&self, kind: &str, last: &str) -> String {
        job_name(kind, self.origin, &[&self.name, last], &self.whole_variant())
    }

    pub fn whole_variant(&self) -> String {
        format!("{} {}", self.variant, self.label).trim().into()
    }

    /// Adds a job of one shard, unless the graph has the same one.
    pub fn add_once<J: Job + Listed + Serialize>(
        &mut self,
        kind: &str,
        last: &str,
        job: J,
        cost: f64,
    ) -> Result<Added> {
        self.graph.add_once(self.job_name(kind, last), self.setting, job, cost)
    }
}

/// Such as `attack:distilgpt2/sst2/seed=1/standard/textbugger[standard.lr=0.01]`.
pub fn job_name(kind: &str, origin: &Origin, rest: &[&str], variant: &str) -> String {
    let Origin { model, task, seed, prefix } = origin;
    let model = model.trim_end_matches('/').rsplit('/').next().unwrap_or(model);
    shared_job_name(kind, &[&[model, task, &format!("seed={seed}"), prefix], rest].concat(), variant)
}

/// The same for a job that is not one prefix's.
pub fn shared_job_name(kind: &str, parts: &[&str], variant: &str) -> String {
    let variant = if variant.is_empty() { String::new() } else { format!("[{}]", variant.replace(' ', ",")) };
    format!("{kind}:{}{variant}", itertools::join(parts.iter().filter(|part| !part.is_empty()), "/"))
}
