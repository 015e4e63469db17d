//! What a job is, and what it may ask of the worker that runs it.

use crate::model::{ModelInput, TrainedPrefix, Victim, VictimInput};
use anyhow::{Context as _, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::json;
use prefixlab_core::records::{Records, TrainingRecord};
use prefixlab_core::rows::Scored;
use prefixlab_core::spec::Artifact;
use prefixlab_core::training::{Member, Training};
use prefixlab_core::tuning::Tuning;
use prefixlab_models::{Labelled, Tokenizer};
use serde::{Serialize, de::DeserializeOwned};
use std::{cell::RefCell, marker::PhantomData, path::PathBuf};

/// Part of every job's version. Raise it when a change to the engine or to tokenizing alters results.
const ENGINE_VERSION: u32 = 1;

/// One shard of a job. Its fields are its settings and its inputs, and so its identity.
pub trait Job {
    fn outline(&self) -> Outline<'_>;
    fn run(&self, cx: &Context) -> Result<()>;
}

/// What is known of a job before it runs. No field has a default, so no job can pass a check by oversight.
pub struct Outline<'a> {
    /// The `kind` column of the `timings` view.
    pub kind: &'static str,
    /// Raise it when a change alters results, so that stored ones are not reused.
    pub version: u32,
    /// Whether it runs a program, or calls an address, that the sweep names. A worker must have agreed to that.
    pub reaches_outside: bool,
    /// What it asks of its model, from which its memory follows. `None` if it has no model.
    pub workload: Option<Workload<'a>>,
}

impl Outline<'_> {
    pub fn full_version(&self) -> u32 {
        ENGINE_VERSION + self.version
    }
}

pub enum Workload<'a> {
    /// Of dev or test rows, or with `searches` of many texts for each. `tuning` comes with its count of blocks.
    Scoring {
        searches: bool,
        tuning: Option<(Tuning, usize)>,
    },
    /// Of training rows, through so many blocks.
    Tuning(Tuning, usize),
    Collection {
        blocks: usize,
    },
    Gradients {
        batch: usize,
    },
    /// In shared passes.
    Training(&'a [Member]),
    /// One after another, on a kind of device.
    Timing(&'a [Training], &'a str),
}

impl Workload<'_> {
    /// What to lower when memory runs out.
    pub fn memory_remedy(&self) -> &'static str {
        match self {
            Workload::Scoring { tuning: Some(_), .. } => "lower the defence's `batch` or `blocks`",
            Workload::Training([_, _, ..]) => "lower `pack_tokens`, set `together = false`",
            _ => "lower `pack_tokens`, the task's `max_tokens` or the prefix's `length`",
        }
    }
}

/// The name under which a job writes a `T`.
pub struct Output<T> {
    pub name: String,
    content: PhantomData<T>,
}

impl<T> Output<T> {
    pub fn named(name: impl Into<String>) -> Output<T> {
        Output { name: name.into(), content: PhantomData }
    }
}

/// What every job that classifies rows writes.
pub fn scored() -> Output<Vec<Scored>> {
    Output::named("scored")
}

/// The shards of some rows.
pub type ScoredShards = Vec<Artifact<Vec<Scored>>>;

pub trait Worker {
    fn read(&self, digest: Digest) -> Result<Vec<u8>>;
    fn path(&self, digest: Digest) -> Result<PathBuf>;
    fn tokenizer(&self, model: &ModelInput) -> Result<&Tokenizer>;
    fn victim<'a>(&'a self, input: &'a VictimInput) -> Result<Victim<'a>>;
    /// Trains each member on its training and dev rows, in shared passes. `labels` are each label's tokens.
    fn train(&self, model: &ModelInput, labels: &[Vec<u32>], members: &[MemberRows]) -> Result<Vec<TrainedPrefix>>;
    /// Times a training's steps once its kernels are warm.
    fn time(
        &self,
        model: &ModelInput,
        labels: &[Vec<u32>],
        training: &Training,
        rows: &[Labelled],
    ) -> Result<TrainingRecord>;
    /// What came before counts as loading.
    fn start_computing(&self);
    /// Records the share that is done, and fails if the job should stop.
    fn advance(&self, share: f64) -> Result<()>;
    /// Fails if the job should stop.
    fn go_on(&self) -> Result<()>;
    /// Fails unless the worker may run a sweep's programs and call its addresses.
    fn allow_outside(&self) -> Result<()>;
    fn logger(&self) -> Box<dyn Fn(String) + Send>;
}

pub type MemberRows<'a> = (&'a Member, &'a [Labelled], &'a [Labelled]);

/// A running job's worker, and what the job has produced so far.
pub struct Context<'a> {
    pub worker: &'a dyn Worker,
    pub records: RefCell<Records>,
    pub outputs: RefCell<Vec<(String, Vec<u8>)>>,
}

impl<'a> Context<'a> {
    pub fn new(worker: &'a dyn Worker) -> Context<'a> {
        Context { worker, records: RefCell::default(), outputs: RefCell::default() }
    }

    pub fn bytes<T>(&self, artifact: &Artifact<T>) -> Result<Vec<u8>> {
        self.worker.read(artifact.digest()?)
    }

    pub fn read<T: DeserializeOwned>(&self, artifact: &Artifact<T>) -> Result<T> {
        serde_json::from_slice(&self.bytes(artifact)?).context("an input is not what this job reads")
    }

    /// The items of all the shards, one shard after another.
    pub fn read_all<T: DeserializeOwned>(&self, shards: &[Artifact<Vec<T>>]) -> Result<Vec<T>> {
        itertools::process_results(shards.iter().map(|shard| self.read(shard)), |shards| shards.flatten().collect())
    }

    /// The same for scored rows, in the order of their file.
    pub fn rows(&self, shards: &[Artifact<Vec<Scored>>]) -> Result<Vec<Scored>> {
        let mut rows = self.read_all(shards)?;
        rows.sort_by_key(|row| row.example.row);
        Ok(rows)
    }

    pub fn write_bytes<T>(&self, output: Output<T>, bytes: Vec<u8>) {
        self.outputs.borrow_mut().push((output.name, bytes));
    }

    pub fn write<T: Serialize>(&self, output: Output<T>, value: &T) {
        self.write_bytes(output, json(value));
    }

    pub fn inform(&self, text: String) {
        self.records.borrow_mut().inform(text);
    }

    pub fn warn(&self, text: String) {
        self.records.borrow_mut().warn(text);
    }
}
