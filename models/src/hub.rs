//! Where a model's files are: a folder, or the Hugging Face hub and its cache.

use anyhow::{Result, anyhow, bail, ensure};
use hf_hub::{HFClient, HFError};
use prefixlab_experiment::note;
use std::path::{Path, PathBuf};

pub enum Location {
    Folder(PathBuf),
    Hub(String),
}

impl Location {
    pub fn of(name: &str, base: &Path) -> Result<Location> {
        let folder = base.join(name);
        if folder.is_dir() && !name.is_empty() {
            return Ok(Location::Folder(folder));
        }
        let is_part = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_part),
            "there is no model folder at {}; give a folder relative to the sweep file, or a hub name such as \
             `openai-community/gpt2`",
            folder.display()
        );
        Ok(Location::Hub(name.into()))
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        match self {
            Location::Folder(folder) => {
                let path = folder.join(file);
                ensure!(
                    path.is_file(),
                    "{} is missing; save the model and its tokenizer with `save_pretrained`",
                    path.display()
                );
                Ok(path)
            }
            Location::Hub(name) => fetch(name, file),
        }
    }
}

/// A cached file is used without asking the hub, so a sweep keeps the weights that it started with.
fn fetch(name: &str, file: &str) -> Result<PathBuf> {
    let (owner, model) = hf_hub::split_id(name);
    let repository = HFClient::builder().retry_max_attempts(2).build_sync()?.model(owner, model);
    let download = |cached_only| repository.download_file().filename(file).local_files_only(cached_only).send();
    if let Ok(path) = download(true) {
        return Ok(path);
    }
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())) {
        bail!(
            "{file} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set; fetch it with `run --fetch-only` while online"
        );
    }
    note!("fetching {name}/{file}");
    download(false).map_err(|error| match error {
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!("it is not a folder, and the hub gives no {file} for it ({error}); check the name, and HF_TOKEN if it is private")
        }
        other => anyhow!(other).context("the hub cannot be reached; check the network and HF_ENDPOINT, or name a local folder"),
    })
}
