//! The plan as it grows.

use super::setting::Setting;
use crate::job::{Job, Output};
use crate::list::Listed;
use anyhow::{Context, Result, ensure};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Needs, Node, Origin, Plan, Source, json};
use prefixlab_core::spec::{self, Artifact, Input};
use serde::Serialize;
use std::path::{Path, PathBuf};
use std::{any::Any, collections::HashMap};

pub const MAX_NODES: usize = 1_000_000;

#[derive(Default)]
pub struct Graph {
    pub plan: Plan,
    pub uploads: HashMap<Digest, Vec<u8>>,
    pub warnings: Vec<String>,
    /// The sweep file's.
    pub folder: PathBuf,
    times_named: HashMap<String, usize>,
    made_once: HashMap<Digest, Box<dyn Any>>,
}

/// A job in the graph.
#[derive(Clone, Debug)]
pub struct Added {
    pub name: String,
    pub nodes: std::ops::Range<usize>,
}

impl Added {
    /// Of a job that has one shard.
    pub fn output<T>(&self, output: Output<T>) -> Artifact<T> {
        Input::Output { node: self.nodes.start, name: output.name }.into()
    }

    /// One for each shard.
    pub fn outputs<T>(&self, output: Output<T>) -> Vec<Artifact<T>> {
        self.nodes.clone().map(|node| Input::Output { node, name: output.name.clone() }.into()).collect()
    }
}

/// A job as the coordinator sees it, but for its name, needs and cost.
pub fn node<J: Job + Listed + Serialize>(job: &J) -> Result<Node> {
    let mut tagged = serde_json::to_value(job)?;
    tagged["job"] = J::NAME.into();
    let ((spec, inputs), outline) = (spec::split(tagged)?, job.outline());
    let needs = Needs { commands: outline.reaches_outside, ..Needs::default() };
    Ok(Node { kind: outline.kind.into(), version: outline.full_version(), spec, inputs, needs, ..Node::default() })
}

impl Graph {
    /// What `make` gave the first time that it was asked for under this identity.
    pub fn once<T: Clone + 'static>(
        &mut self,
        identity: impl Serialize,
        make: impl FnOnce(&mut Graph) -> Result<T>,
    ) -> Result<T> {
        let key = Digest::of(&json(&(std::any::type_name::<T>(), identity)));
        if let Some(made) = self.made_once.get(&key).and_then(|made| made.downcast_ref::<T>()) {
            return Ok(made.clone());
        }
        let made = make(self)?;
        self.made_once.insert(key, Box::new(made.clone()));
        Ok(made)
    }

    /// A path from the sweep file, with `{task}`, `{prefix}` and `{seed}` filled in.
    pub fn locate(&self, pattern: &str, origin: &Origin) -> PathBuf {
        let path = pattern.replace("{seed}", &origin.seed.to_string());
        self.folder.join(path.replace("{task}", &origin.task).replace("{prefix}", &origin.prefix))
    }

    /// Puts a file on record, under its name in the sweep.
    pub fn read_from(&mut self, kind: &str, path: &Path) -> Result<()> {
        let name = path.strip_prefix(&self.folder).unwrap_or(path).display().to_string();
        if !self.plan.sources.iter().any(|source| source.name == name) {
            let hash = Digest::of_file(path).with_context(|| format!("cannot read {}", path.display()))?;
            self.plan.sources.push(Source { kind: kind.into(), name, hash });
        }
        Ok(())
    }

    pub fn upload_bytes<T>(&mut self, bytes: Vec<u8>) -> Artifact<T> {
        let digest = Digest::of(&bytes);
        self.uploads.insert(digest, bytes);
        digest.into()
    }

    pub fn upload<T: Serialize>(&mut self, value: &T) -> Artifact<T> {
        self.upload_bytes(json(value))
    }

    /// Each shard comes with its cost.
    pub fn add<J: Job + Listed + Serialize>(
        &mut self,
        name: String,
        setting: &Setting,
        shards: Vec<(J, f64)>,
    ) -> Result<Added> {
        let times = *self.times_named.entry(name.clone()).and_modify(|times| *times += 1).or_insert(1);
        let name = if times == 1 { name } else { format!("{name}#{times}") };
        let first = self.plan.nodes.len();
        ensure!(first + shards.len() <= MAX_NODES, "the sweep has more than {MAX_NODES} jobs; split it into several");
        for (shard, (job, cost)) in shards.into_iter().enumerate() {
            let node = node(&job)?;
            let needs =
                job.outline().workload.map_or_else(Needs::default, |workload| super::needs::of(setting, &workload));
            let needs = Needs { commands: node.needs.commands, ..needs };
            self.plan.nodes.push(Node { job: name.clone(), shard, needs, cost, ..node });
        }
        Ok(Added { name, nodes: first..self.plan.nodes.len() })
    }

    /// A job of one shard that several others may ask for.
    pub fn add_once<J: Job + Listed + Serialize>(
        &mut self,
        name: String,
        setting: &Setting,
        job: J,
        cost: f64,
    ) -> Result<Added> {
        self.once((J::NAME, serde_json::to_value(&job)?), |graph| graph.add(name, setting, vec![(job, cost)]))
    }
}
