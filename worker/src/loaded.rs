//! A model on the device, with its tokenizer.

use anyhow::{Error, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::precision::Precision;
use prefixlab_engine::thrown::{Thrown, caught};
use prefixlab_engine::{backend::Reference, model::Model, runtime::Runtime, self_check};
use prefixlab_methods::model::ModelInput;
use prefixlab_models::{Config, Tokenizer, Weights, identity};
use std::path::PathBuf;

/// A process that dies with these words is followed by one that takes the reference back end from the start.
pub const FAILED_CHECK: &str = "the GPU's fast back end failed its check, so the slower reference takes its place";

pub struct Loaded {
    input: ModelInput,
    weights: Digest,
    pub tokenizer: Tokenizer,
    pub model: Model,
}

impl Loaded {
    pub fn read(
        input: ModelInput,
        path: impl Fn(Digest) -> Result<PathBuf>,
        precision: Precision,
        runtime: Runtime,
    ) -> Result<Loaded> {
        let files = [&input.config, &input.tokenizer].into_iter().chain(&input.weights).map(|file| file.digest());
        let files = files.collect::<Result<Vec<_>>>()?;
        let paths = files.iter().map(|&file| path(file)).collect::<Result<Vec<_>>>()?;
        let config = Config::read(&paths[0])?;
        let (tokenizer, checkpoint) = (Tokenizer::read(&paths[1], &config)?, Weights::open(&paths[2..], &config)?);
        Ok(Loaded {
            input,
            weights: identity(&files[2..]),
            tokenizer,
            model: Model::load(config, checkpoint, precision, runtime),
        })
    }

    /// Holds a GPU's fast back end to the reference, which also starts its libraries before any job is timed. If it fails,
    /// the model takes the reference, and this returns why.
    pub fn prove(&mut self) -> Result<Option<Error>> {
        let runtime = self.model.runtime;
        match runtime.device.is_cuda().then(|| caught(|| self_check::check(&mut self.model))) {
            Some(Err(error)) if error.downcast_ref().is_some_and(Thrown::is_out_of_memory) => Err(error),
            Some(Err(error)) => {
                self.model.runtime = Runtime { backend: &Reference, ..runtime };
                Ok(Some(error.context(FAILED_CHECK)))
            }
            _ => Ok(None),
        }
    }

    pub fn has_files_of(&self, input: &ModelInput) -> bool {
        ModelInput { pack_tokens: input.pack_tokens, ..self.input.clone() } == *input
    }

    /// Takes on a job's size of packs.
    pub fn set_for(&mut self, input: &ModelInput) {
        self.model.runtime.pack_tokens = input.pack_tokens.map(usize::from);
    }

    pub fn weights(&self) -> Digest {
        self.weights
    }
}
