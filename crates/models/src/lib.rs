//! Finds a model, and reads what can be read of it without libtorch: its configuration, its tokenizer, and the
//! shapes of its tensors.

pub mod adapter;
mod config;
mod facts;
pub mod hub;
mod prefix_file;
pub mod tensor_file;
pub mod tiny;
mod tokens;
mod weights;

use anyhow::{Context, Result, ensure};
use prefixlab_core::digest::Digest;
use prefixlab_core::rows::Example;
use prefixlab_core::task::{Answer, PromptFormat};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub use config::{Config, Family};
pub use facts::{ImportedPrefix, ModelFacts, ModelFiles};
pub use prefix_file::PrefixFile;
pub use tokens::{Encoded, Labelled, MARKER, Prompter, Tokenizer, start_alike};
pub use weights::{FloatType, Stored, Weights, identity};

/// A model whose files are on this machine and have been checked.
pub struct LocalModel {
    facts: ModelFacts,
    config: Config,
    tokenizer: Tokenizer,
    /// Its configuration and weights.
    pub files: Vec<(Digest, PathBuf)>,
    /// What workers read, which may differ from the model's own file. So a prefix keeps the tokens that it was trained on.
    pub tokenizer_file: Vec<u8>,
}

impl LocalModel {
    /// `name` is a folder, which is looked for in `base`, or the name of a model on the Hugging Face hub. Without
    /// `fetch_weights`, one whose weights are not here can be planned for but not run.
    pub fn open(name: &str, base: &Path, fetch_weights: bool) -> Result<LocalModel> {
        Self::open_at(name, &hub::Location::of(name, base)?, fetch_weights)
            .with_context(|| format!("cannot use the model `{name}`"))
    }

    fn open_at(name: &str, location: &hub::Location, fetch_weights: bool) -> Result<LocalModel> {
        // The configuration comes first, so that an unsupported model is refused before its weights are fetched.
        let config_path = location.file("config.json")?;
        let config = Config::read(&config_path)?;
        let tokenizer_path = location.file("tokenizer.json")?;
        let cannot_read = |path: &Path| format!("cannot read {}", path.display());
        let tokenizer_file = std::fs::read(&tokenizer_path).with_context(|| cannot_read(&tokenizer_path))?;
        let tokenizer_file = Tokenizer::as_transformers_has_it(tokenizer_file);
        let tokenizer = Tokenizer::parse(&tokenizer_file, &tokenizer_path, &config)?;
        let weights = weight_files(location, fetch_weights || matches!(location, hub::Location::Folder(_)))?;
        weights.iter().try_for_each(|weights| Weights::open(weights, &config)?.check_all_used())?;

        let hashed = |path: PathBuf| anyhow::Ok((Digest::of_file(&path).with_context(|| cannot_read(&path))?, path));
        let files =
            [config_path].into_iter().chain(weights.into_iter().flatten()).map(hashed).collect::<Result<Vec<_>>>()?;
        let stand_in = (files.len() == 1).then(|| Digest::of(name.as_bytes()));
        let facts = ModelFacts {
            name: name.into(),
            config: files[0].0,
            tokenizer: Digest::of(&tokenizer_file),
            weights: files[1..].iter().map(|(digest, _)| *digest).chain(stand_in).collect(),
            shape: config.shape(),
        };
        Ok(LocalModel { facts, config, tokenizer, files, tokenizer_file })
    }
}

/// One file, or the shards that an index lists. `None` if that would take a download, without `fetch`.
fn weight_files(location: &hub::Location, fetch: bool) -> Result<Option<Vec<PathBuf>>> {
    const WHOLE: &str = "model.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    for at_hand in [true, !fetch] {
        if let Some(whole) = location.find(WHOLE, at_hand)? {
            return Ok(Some(vec![whole]));
        }
        let Some(path) = location.find(INDEX, at_hand)? else { continue };
        let index: Index = serde_json::from_slice(&std::fs::read(&path)?)
            .with_context(|| format!("{} is damaged; fetch it again", path.display()))?;
        let names = BTreeSet::from_iter(index.weight_map.into_values());
        ensure!(names.iter().all(|name| !name.contains('/')), "{} names a file outside its folder", path.display());
        return names
            .iter()
            .map(|name| if fetch { location.file(name).map(Some) } else { location.find(name, true) })
            .collect();
    }
    fetch.then(|| location.file(WHOLE).map(|whole| vec![whole])).transpose()
}

impl ModelFiles for LocalModel {
    fn facts(&self) -> &ModelFacts {
        &self.facts
    }

    fn check_task(&self, task: &PromptFormat, reserved: usize) -> Result<()> {
        Prompter::new(&self.tokenizer, task, reserved, Answer::Marker).map(drop)
    }

    fn reads_whole_labels(&self, task: &PromptFormat) -> Result<bool> {
        Ok(start_alike(&Prompter::new(&self.tokenizer, task, 0, Answer::Marker)?.labels))
    }

    fn count_tokens(&self, task: &PromptFormat, examples: &[&Example]) -> Result<Vec<usize>> {
        let encoder = Prompter::new(&self.tokenizer, task, 0, Answer::Marker)?;
        examples.iter().map(|example| Ok(encoder.encode(&example.text, &example.others, &[])?.ids.len())).collect()
    }

    fn import_prefix(&self, path: &Path, answer: Option<Answer>) -> Result<ImportedPrefix> {
        let ((path, is_from_peft), weights) = (adapter::tensor_file(path)?, identity(&self.facts.weights));
        // Plain PEFT has no marker, and a prefix that never saw one cannot be read at one.
        let mut prefix = PrefixFile::read(
            &path,
            &self.config,
            weights,
            if is_from_peft { Answer::LastToken } else { Answer::Marker },
        )?;
        prefix.answer = answer.unwrap_or(prefix.answer);
        Ok(ImportedPrefix { path, bytes: prefix.to_bytes(weights)?, length: prefix.length, answer: prefix.answer })
    }
}
