//! A model on the device, with its tokenizer.

use anyhow::{Error, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::Named;
use prefixlab_core::precision::Precision;
use prefixlab_engine::thrown::{Thrown, caught};
use prefixlab_engine::{backend::Reference, model::Model, runtime::Runtime, self_check};
use prefixlab_models::{Config, Tokenizer, Weights, identity};
use prefixlab_sweep::job::{CONFIG, TOKENIZER, weights_in};
use std::path::PathBuf;

/// A process that dies with these words is followed by one that takes the reference back end from the start.
pub const FAILED_CHECK: &str = "the GPU's fast back end failed its check, so the slower reference takes its place";

pub struct Loaded {
    /// Its configuration, its tokenizer, and each file of its weights.
    pub files: Vec<Digest>,
    pub tokenizer: Tokenizer,
    pub model: Model,
}

impl Loaded {
    /// `None` if the inputs hold no model.
    pub fn files_in(inputs: &Named) -> Option<Vec<Digest>> {
        let weights = Some(weights_in(inputs)).filter(|files| !files.is_empty())?;
        Some([*inputs.get(CONFIG)?, *inputs.get(TOKENIZER)?].into_iter().chain(weights).collect())
    }

    pub fn read(
        files: Vec<Digest>,
        path: impl Fn(Digest) -> Result<PathBuf>,
        precision: Precision,
        runtime: Runtime,
    ) -> Result<Loaded> {
        let paths = files.iter().map(|&file| path(file)).collect::<Result<Vec<_>>>()?;
        let config = Config::read(&paths[0])?;
        let (tokenizer, checkpoint) = (Tokenizer::read(&paths[1], &config)?, Weights::open(&paths[2..], &config)?);
        Ok(Loaded { files, tokenizer, model: Model::load(config, checkpoint, precision, runtime) })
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

    pub fn weights(&self) -> Digest {
        identity(&self.files[2..])
    }
}
