//! The worker as a running job sees it.

use crate::attempt::Attempt;
use crate::engine::{self, ModelSeconds};
use crate::loaded::Loaded;
use crate::training::{self, Checkpoints};
use crate::transfer::Transfer;
use anyhow::{Context, Result, ensure};
use prefixlab_core::{artifacts::Artifacts, digest::Digest, records::TrainingRecord, training::Training};
use prefixlab_methods::job::{MemberRows, Worker};
use prefixlab_methods::model::{ModelInput, TrainedPrefix, Victim, VictimInput};
use prefixlab_models::{Labelled, Tokenizer};
use prefixlab_proto::Measures;
use std::{cell::Cell, path::PathBuf, time::Instant};

/// Whom the work is for.
#[derive(Clone, Copy)]
pub enum Employer<'a> {
    Coordinator {
        attempt: &'a Attempt,
        transfer: &'a Transfer,
        allows_commands: bool,
    },
    /// `prefixlab predict`, which has asked its user about programs.
    Terminal(&'a Artifacts),
}

pub struct Host<'a> {
    employer: Employer<'a>,
    /// Those of the job.
    models: &'a [Loaded],
    computing_since: Cell<Instant>,
    model_seconds: ModelSeconds,
}

impl<'a> Host<'a> {
    pub fn new(employer: Employer<'a>, models: &'a [Loaded]) -> Host<'a> {
        let host =
            Host { employer, models, computing_since: Instant::now().into(), model_seconds: ModelSeconds::default() };
        host.start_computing();
        host
    }

    pub fn measures(&self, started: Instant) -> Measures {
        let runtime = self.models.first().map(|loaded| loaded.model.runtime);
        Measures {
            load_seconds: (self.computing_since.get() - started).as_secs_f64(),
            compute_seconds: self.computing_since.get().elapsed().as_secs_f64(),
            model_seconds: self.model_seconds.0.get(),
            tokens: self.models.iter().map(|loaded| loaded.model.take_token_count()).sum(),
            peak_memory_bytes: runtime.map_or(0, |runtime| runtime.peak_memory_bytes()),
            backend: runtime.map(|runtime| runtime.backend.name().into()),
        }
    }

    fn model(&self, input: &ModelInput) -> Result<&'a Loaded> {
        self.models.iter().find(|loaded| loaded.has_files_of(input)).context("the job's model is not loaded")
    }

    fn attempt(&self) -> Option<&'a Attempt> {
        if let Employer::Coordinator { attempt, .. } = self.employer { Some(attempt) } else { None }
    }
}

impl Worker for Host<'_> {
    fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        match self.employer {
            Employer::Coordinator { attempt, transfer, .. } => transfer.read(digest, attempt),
            Employer::Terminal(artifacts) => artifacts.read(digest),
        }
    }

    fn path(&self, digest: Digest) -> Result<PathBuf> {
        match self.employer {
            Employer::Coordinator { attempt, transfer, .. } => transfer.path(digest, attempt),
            Employer::Terminal(artifacts) => artifacts.verified_path(digest),
        }
    }

    fn tokenizer(&self, model: &ModelInput) -> Result<&Tokenizer> {
        Ok(&self.model(model)?.tokenizer)
    }

    fn victim<'v>(&'v self, input: &'v VictimInput) -> Result<Victim<'v>> {
        engine::victim(self.model(&input.model)?, &input.task, &self.read(input.prefix.digest()?)?, &self.model_seconds)
    }

    fn train(&self, model: &ModelInput, labels: &[Vec<u32>], members: &[MemberRows]) -> Result<Vec<TrainedPrefix>> {
        let Employer::Coordinator { attempt, transfer, .. } = self.employer else {
            anyhow::bail!("only a lab's job can train")
        };
        training::train(self, Checkpoints { attempt, transfer }, self.model(model)?, labels, members)
    }

    fn time(
        &self,
        model: &ModelInput,
        labels: &[Vec<u32>],
        training: &Training,
        rows: &[Labelled],
    ) -> Result<TrainingRecord> {
        training::time(self, self.model(model)?, labels, training, rows)
    }

    fn start_computing(&self) {
        for Loaded { model, .. } in self.models {
            model.runtime.synchronize();
            model.runtime.reset_peak_memory();
            model.take_token_count();
        }
        self.computing_since.set(Instant::now());
    }

    fn advance(&self, share: f64) -> Result<()> {
        self.attempt().map_or(Ok(()), |attempt| attempt.advance(share))
    }

    fn go_on(&self) -> Result<()> {
        self.attempt().map_or(Ok(()), Attempt::go_on)
    }

    fn allow_outside(&self) -> Result<()> {
        let is_refused = matches!(self.employer, Employer::Coordinator { allows_commands: false, .. });
        ensure!(!is_refused, "this worker was started without --allow-commands");
        Ok(())
    }

    fn logger(&self) -> Box<dyn Fn(String) + Send> {
        self.attempt().map_or(Box::new(|line| prefixlab_core::note!("{line}")), Attempt::logger)
    }
}
