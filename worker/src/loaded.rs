//! A model on the device, with its tokenizer.

use anyhow::Result;
use prefixlab_devices::Precision;
use prefixlab_engine::{model::Model, runtime::Runtime};
use prefixlab_experiment::job::{CONFIG, TOKENIZER, weights_in};
use prefixlab_experiment::{digest::Digest, plan::Named};
use prefixlab_models::{Checkpoint, Config, Tokenizer, identity};
use std::path::PathBuf;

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
        let (tokenizer, checkpoint) = (Tokenizer::read(&paths[1], &config)?, Checkpoint::open(&paths[2..], &config)?);
        Ok(Loaded { files, tokenizer, model: Model::load(config, checkpoint, precision, runtime) })
    }

    pub fn weights(&self) -> Digest {
        identity(&self.files[2..])
    }
}
