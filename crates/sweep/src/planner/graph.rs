//! The plan as it grows.

use super::{Files, Planned, needs, setting::Setting};
use crate::job;
use crate::job::Spec;
use crate::program::Program;
use crate::sweep::Sweep;
use crate::sweep::command::CommandKeys;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Cell, Input, Needs, Node, Plan, Role, Source, json};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

const MAX_NODES: usize = 1_000_000;

#[derive(Default)]
pub struct Graph {
    pub plan: Plan,
    uploads: HashMap<Digest, Vec<u8>>,
    times_named: HashMap<String, usize>,
    /// For each fixed attack, the cells that replay it and the prefix of each.
    replays: HashMap<Digest, Vec<(usize, String)>>,
    made_once: HashMap<String, InputsByShard>,
    /// By their spec and inputs.
    added_once: HashMap<String, Job>,
    pub warnings: Vec<String>,
    /// The sweep file's.
    folder: PathBuf,
}

/// Inputs that do not depend on the prefix, by shard.
pub type InputsByShard = Vec<Vec<(String, Input)>>;

/// One shard of a job, before it has a place in the graph.
pub struct Shard {
    pub spec: Spec,
    pub inputs: BTreeMap<String, Input>,
    pub cost: f64,
}

impl Shard {
    pub fn new(spec: Spec, cost: f64) -> Shard {
        Shard { spec, inputs: BTreeMap::new(), cost }
    }

    pub fn with(mut self, name: impl Into<String>, input: Input) -> Shard {
        self.inputs.insert(name.into(), input);
        self
    }

    pub fn with_all(mut self, inputs: impl IntoIterator<Item = (String, Input)>) -> Shard {
        self.inputs.extend(inputs);
        self
    }
}

/// A job in the graph.
#[derive(Clone)]
pub struct Job {
    pub name: String,
    pub nodes: std::ops::Range<usize>,
}

impl Job {
    /// The output of a job that has one shard.
    pub fn output(&self, name: impl Into<String>) -> Input {
        Input::Output { node: self.nodes.start, name: name.into() }
    }

    pub fn scored(&self) -> impl Iterator<Item = Input> {
        self.nodes.clone().map(|node| Input::Output { node, name: job::SCORED.into() })
    }

    /// Every shard's rows, named `SCORED.place.shard`.
    pub fn scored_as(&self, place: Vec<usize>) -> impl Iterator<Item = (String, Input)> {
        let group = job::numbered(job::SCORED, &place);
        self.scored().enumerate().map(move |(shard, input)| (job::numbered(&group, &[shard]), input))
    }
}

impl Graph {
    pub fn new(sweep: &Sweep) -> Graph {
        let plan = Plan { sweep: sweep.name.clone(), precision: sweep.precision, ..Plan::default() };
        Graph { plan, folder: sweep.locate(""), ..Graph::default() }
    }

    /// What `make` gave the first time that `name` was asked for.
    pub fn once(
        &mut self,
        name: String,
        make: impl FnOnce(&mut Graph) -> Result<InputsByShard>,
    ) -> Result<InputsByShard> {
        if !self.made_once.contains_key(&name) {
            let made = make(self)?;
            self.made_once.insert(name.clone(), made);
        }
        Ok(self.made_once[&name].clone())
    }

    /// Puts a file on record, under its name in the sweep.
    pub fn read_from(&mut self, kind: &str, path: &Path) -> Result<()> {
        let name = path.strip_prefix(&self.folder).unwrap_or(path).display().to_string();
        self.record(kind, name, path)
    }

    pub fn record(&mut self, kind: &str, name: String, path: &Path) -> Result<()> {
        if !self.plan.sources.iter().any(|source| source.name == name) {
            let hash = Digest::of_file(path).with_context(|| format!("cannot read {}", path.display()))?;
            self.plan.sources.push(Source { kind: kind.into(), name, hash });
        }
        Ok(())
    }

    pub fn upload(&mut self, bytes: Vec<u8>) -> Input {
        let digest = Digest::of(&bytes);
        self.uploads.insert(digest, bytes);
        Input::Artifact(digest)
    }

    pub fn upload_json(&mut self, value: &impl Serialize) -> Input {
        self.upload(json(value))
    }

    /// A job with no `setting` loads no model.
    pub fn add(&mut self, name: String, setting: Option<&Setting>, shards: Vec<Shard>) -> Result<Job> {
        let times = *self.times_named.entry(name.clone()).and_modify(|times| *times += 1).or_insert(1);
        let name = if times == 1 { name } else { format!("{name}#{times}") };
        let first = self.plan.nodes.len();
        ensure!(first + shards.len() <= MAX_NODES, "the sweep has more than {MAX_NODES} jobs; split it into several");
        for (index, Shard { spec, mut inputs, cost }) in shards.into_iter().enumerate() {
            let mut needs = setting.map_or_else(Needs::default, |setting| needs::of(setting, &spec));
            needs.commands = spec.reaches_outside();
            if let Some(setting) = setting {
                inputs.extend(setting.facts().files().map(|(name, digest)| (name, Input::Artifact(digest))));
                inputs.extend(setting.sweep.pack_tokens.map(|it| (job::PACK_TOKENS.into(), self.upload_json(&it))));
            }
            if let Spec::Time { device, .. } = &spec {
                needs.device = Some(device.clone());
            }
            self.plan.nodes.push(Node {
                job: name.clone(),
                shard: index,
                kind: spec.kind().into(),
                version: spec.version(),
                spec: serde_json::to_string(&spec)?,
                inputs,
                needs,
                cost,
                options: Vec::new(),
            });
        }
        Ok(Job { name, nodes: first..self.plan.nodes.len() })
    }

    /// A job of one shard that several others may ask for.
    pub fn add_once(&mut self, name: String, setting: Option<&Setting>, shard: Shard) -> Result<Job> {
        let identity = format!("{:?} {:?} {:?}", setting.map(|it| &it.facts().name), shard.spec, shard.inputs);
        if !self.added_once.contains_key(&identity) {
            let job = self.add(name, setting, vec![shard])?;
            self.added_once.insert(identity.clone(), job);
        }
        Ok(self.added_once[&identity].clone())
    }

    /// The user's program and its files, which go on record as `kind`.
    pub fn program(&mut self, kind: &str, keys: &CommandKeys) -> Result<(Program, Vec<Input>)> {
        let (program, files) = Program::gather(&keys.command.0, &keys.files(), keys.timeout.0, &self.folder)?;
        program.files.iter().try_for_each(|file| self.read_from(kind, &self.folder.join(&file.path)))?;
        Ok((program, files.into_iter().map(|bytes| self.upload(bytes)).collect()))
    }

    /// `fixed_attack` is the content of a fixed attack, and what identifies the prefix that it is put to.
    pub fn add_cell(&mut self, cell: Cell, fixed_attack: Option<(Digest, &Input)>) {
        if let (Some((attack, prefix)), Role::Test) = (fixed_attack, cell.role) {
            self.replays.entry(attack).or_default().push((self.plan.cells.len(), format!("{prefix:?}")));
        }
        self.plan.cells.push(cell);
    }

    pub fn finish(mut self) -> Planned {
        for replays in self.replays.values().filter(|replays| !replays.iter().map(|(_, prefix)| prefix).all_equal()) {
            for &(cell, _) in replays {
                self.plan.cells[cell].transferred = true;
                self.plan.cells[cell].description.settings["attack"]["transferred"] = true.into();
            }
        }
        self.plan.sources = self.plan.sources.into_iter().unique().collect();
        let needed = self.plan.artifacts();
        self.uploads.retain(|digest, _| needed.contains(digest));
        Planned { plan: self.plan, uploads: self.uploads, warnings: self.warnings.into_iter().unique().collect() }
    }
}
