//! Finds a model, and reads what can be read of it without libtorch: its configuration, its tokenizer, and the
//! shapes of its tensors.

mod checkpoint;
mod config;
mod hub;
mod prefix_file;
pub mod tensor_file;
pub mod tiny;
mod tokens;

use anyhow::{Context, Result};
use prefixlab_experiment::digest::Digest;
use prefixlab_experiment::methods::{Answer, Task};
use prefixlab_experiment::planner::{ImportedPrefix, ModelFacts, ModelFiles};
use std::path::{Path, PathBuf};

pub use checkpoint::{Checkpoint, Format, Stored};
pub use config::Config;
pub use prefix_file::PrefixFile;
pub use tokens::{Encoded, Encoder, MARKER, Tokenizer};

/// A model whose files are on this machine and have been checked.
pub struct LocalModel {
    facts: ModelFacts,
    config: Config,
    tokenizer: Tokenizer,
    pub files: Vec<(Digest, PathBuf)>,
}

impl LocalModel {
    /// `name` is a folder, which is looked for in `base`, or the name of a model on the Hugging Face hub.
    pub fn open(name: &str, base: &Path) -> Result<LocalModel> {
        Self::open_at(name, &hub::Location::of(name, base)?).with_context(|| format!("cannot use the model `{name}`"))
    }

    fn open_at(name: &str, location: &hub::Location) -> Result<LocalModel> {
        // The configuration comes first, so that an unsupported model is refused before its weights are fetched.
        let config_path = location.file("config.json")?;
        let config = Config::read(&config_path)?;
        let tokenizer_path = location.file("tokenizer.json")?;
        let tokenizer = Tokenizer::read(&tokenizer_path, &config)?;
        let weights_path = location.file("model.safetensors")?;
        Checkpoint::open(&weights_path, &config)?;

        let hashed = |path: PathBuf| -> Result<_> {
            Ok((Digest::of_file(&path).with_context(|| format!("cannot read {}", path.display()))?, path))
        };
        let files = vec![hashed(config_path)?, hashed(tokenizer_path)?, hashed(weights_path)?];
        let facts = ModelFacts {
            name: name.into(),
            config: files[0].0,
            tokenizer: files[1].0,
            weights: files[2].0,
            layers: config.layers,
            width: config.width,
            vocabulary: config.vocabulary,
        };
        Ok(LocalModel { facts, config, tokenizer, files })
    }
}

impl ModelFiles for LocalModel {
    fn facts(&self) -> &ModelFacts {
        &self.facts
    }

    fn check_task(&self, task: &Task, reserved: usize) -> Result<()> {
        Encoder::new(&self.tokenizer, task, reserved, Answer::Marker).map(drop)
    }

    fn import_prefix(&self, path: &Path, answer: Option<Answer>) -> Result<ImportedPrefix> {
        let mut prefix = PrefixFile::read(path, &self.config, self.facts.weights)?;
        // Plain PEFT has no marker, and a prefix that never saw one cannot be read at one.
        let is_from_peft = path.with_file_name("adapter_config.json").exists();
        prefix.answer = answer.unwrap_or(if is_from_peft { Answer::LastToken } else { prefix.answer });
        let bytes = prefix.to_bytes(self.facts.weights)?;
        Ok(ImportedPrefix { bytes, length: prefix.length, answer: prefix.answer })
    }
}
