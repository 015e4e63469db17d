//! Turns each kind of job into calls of the engine.

mod adapt;
mod attack;
mod choose;
mod collect;
mod evaluate;
mod explain;
mod fixed_prefix;
mod rewrite;
mod searcher;
mod texts;
mod train;
mod triggers;
pub mod victim;

use crate::attempt::Attempt;
use crate::loaded::Loaded;
use crate::transfer::Transfer;
use anyhow::{Context, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Named, json};
use prefixlab_core::records::Records;
use prefixlab_core::rows::Scored;
use prefixlab_proto::Measures;
use prefixlab_sweep::job::{FILE, Spec, numbered};
use prefixlab_sweep::program::Program;
use serde::{Serialize, de::DeserializeOwned};
use std::cell::Cell;
use std::time::Instant;

pub fn run(spec: &Spec, job: &mut Job) -> Result<()> {
    match spec {
        Spec::Train { task, members } => train::train(job, task, members),
        Spec::Time { task, trainings, .. } => train::time(job, task, trainings),
        Spec::Select { variants, seeds } => choose::best_variant(job, *variants, *seeds),
        Spec::Collect { task, collection } => collect::collect(job, task, *collection),
        Spec::FindTrigger { task, seed, search } => triggers::search(job, task, *seed, search),
        Spec::Rewrite { rewriting, seed } => rewrite::candidates(job, rewriting, *seed),
        Spec::Attack { task, attack } => attack::attack(job, task, attack),
        Spec::Evaluate { task } => evaluate::plain(job, task),
        Spec::Defend { task, guard, has_plain_prefix, shard, shards } => {
            evaluate::defended(job, task, guard, *has_plain_prefix, (*shard, *shards))
        }
        Spec::Adapt { task, guard, search, max_queries, threat, shard, shards } => {
            adapt::adapt(job, task, guard, (search, *max_queries), *threat, (*shard, *shards))
        }
        Spec::Fix { task, tuning, lr } => fixed_prefix::tune_once(job, task, *tuning, *lr),
        Spec::Words { clusters } => texts::words(job, *clusters),
        Spec::Transform { fronts } => texts::transform(job, fronts),
        Spec::Augment { seed } => texts::augment(job, *seed),
        Spec::Worst { labels, cells } => texts::worst_case(job, labels, *cells),
        Spec::Explain { task, guard, subject } => explain::explain(job, task, guard, subject),
        Spec::Choose { search, attacks } => choose::step_size(job, search, *attacks),
    }
}

/// What to lower when memory runs out.
pub fn memory_remedy(spec: &Spec) -> &'static str {
    match spec {
        Spec::Defend { .. } | Spec::Adapt { .. } => {
            "out of memory; lower the defence's `batch` or `blocks`, or use a device with more memory"
        }
        Spec::Train { members, .. } if members.len() > 1 => {
            "out of memory; lower `pack_tokens`, set `together = false`, or use a device with more memory"
        }
        _ => {
            "out of memory; lower `pack_tokens`, the task's `max_tokens` or the prefix's `length`, or use a device with more memory"
        }
    }
}

/// A job's inputs, and what it has produced so far.
pub struct Job<'a> {
    pub attempt: &'a Attempt,
    transfer: &'a Transfer,
    inputs: &'a Named,
    loaded: Option<&'a Loaded>,
    /// Where an earlier attempt got to.
    pub checkpoint: Option<Digest>,
    pub outputs: Vec<(String, Vec<u8>)>,
    pub report: Records,
    computing_since: Instant,
    model_seconds: Cell<Option<f64>>,
}

impl<'a> Job<'a> {
    pub fn new(
        attempt: &'a Attempt,
        transfer: &'a Transfer,
        inputs: &'a Named,
        loaded: Option<&'a Loaded>,
        checkpoint: Option<Digest>,
    ) -> Job<'a> {
        let mut job = Job {
            attempt,
            transfer,
            inputs,
            loaded,
            checkpoint,
            outputs: Vec::new(),
            report: Records::default(),
            computing_since: Instant::now(),
            model_seconds: Cell::new(None),
        };
        job.start_computing();
        job
    }

    /// What came before counts as loading.
    pub fn start_computing(&mut self) {
        if let Some(Loaded { model, .. }) = self.loaded {
            model.runtime.synchronize();
            model.runtime.reset_peak_memory();
            model.take_token_count();
        }
        self.computing_since = Instant::now();
    }

    /// Times a call that ends with its result on the host, so that what an attack spends elsewhere can be seen.
    pub fn in_model<T>(&self, call: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = call();
        self.model_seconds.set(Some(self.model_seconds.get().unwrap_or(0.0) + started.elapsed().as_secs_f64()));
        result
    }

    pub fn measures(&self, started: Instant) -> Measures {
        Measures {
            load_seconds: (self.computing_since - started).as_secs_f64(),
            compute_seconds: self.computing_since.elapsed().as_secs_f64(),
            model_seconds: self.model_seconds.get(),
            tokens: self.loaded.map_or(0, |loaded| loaded.model.take_token_count()),
            peak_memory_bytes: self.loaded.map_or(0, |loaded| loaded.model.runtime.peak_memory_bytes()),
            backend: self.loaded.map(|loaded| loaded.model.runtime.backend.name().into()),
        }
    }

    fn loaded(&self) -> Result<&'a Loaded> {
        self.loaded.context("the job names no model")
    }

    fn has(&self, name: &str) -> bool {
        self.inputs.contains_key(name)
    }

    fn input(&self, name: &str) -> Result<Digest> {
        self.inputs.get(name).copied().with_context(|| format!("the job lacks its input `{name}`"))
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.transfer.read(self.input(name)?, self.attempt)
    }

    fn path(&self, name: &str) -> Result<std::path::PathBuf> {
        self.transfer.path(self.input(name)?, self.attempt)
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.bytes(name)?)
            .with_context(|| format!("the input `{name}` is not what this job reads"))
    }

    /// The rows of the inputs `name.0`, `name.1` and so on.
    fn shards<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        let names = (0..).map(|shard| numbered(name, &[shard])).take_while(|name| self.has(name));
        itertools::process_results(names.map(|name| self.json::<Vec<T>>(&name)), |shards| shards.flatten().collect())
    }

    /// The same for scored rows, in the order of their file.
    fn rows(&self, name: &str) -> Result<Vec<Scored>> {
        let mut rows: Vec<Scored> = self.shards(name)?;
        rows.sort_by_key(|row| row.example.row);
        Ok(rows)
    }

    fn program_files(&self, program: &Program) -> Result<Vec<Vec<u8>>> {
        (0..program.files.len()).map(|index| self.bytes(&numbered(FILE, &[index]))).collect()
    }

    fn output(&mut self, name: impl Into<String>, bytes: Vec<u8>) {
        self.outputs.push((name.into(), bytes));
    }

    fn output_json(&mut self, name: impl Into<String>, value: &impl Serialize) {
        self.output(name, json(value));
    }
}
