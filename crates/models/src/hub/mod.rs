//! The Hugging Face hub and its cache: models, and data sets.
//!
//! The `hf-hub` crate stores whatever a download answers, error pages too, so this speaks the hub's protocol itself.

mod blob;
mod client;
mod repository;

use anyhow::{Context, Result, bail};
pub use client::{cache_folder, is_offline};
use prefixlab_core::hub::Hub;
use repository::{Kind, Repository};
use std::path::{Path, PathBuf};

/// Asks the hub about a small public model.
pub fn check_reachable() -> Result<()> {
    Repository::named(Kind::Model, "distilbert/distilgpt2").context("no model's name")?.ask("config.json").map(drop)
}

/// Where a model's files are.
pub enum Location<'a> {
    Folder(PathBuf),
    Hub(Repository<'a>),
}

impl<'a> Location<'a> {
    pub fn of(name: &'a str, base: &Path) -> Result<Location<'a>> {
        let folder = base.join(name);
        if folder.is_dir() && !name.is_empty() {
            return Ok(Location::Folder(folder));
        }
        Repository::named(Kind::Model, name).map(Location::Hub).with_context(|| format!(
            "there is no model folder at {}; give a folder relative to the sweep file, or a hub name such as `openai-community/gpt2`",
            folder.display()
        ))
    }

    pub fn file(&self, file: &str) -> Result<PathBuf> {
        match (self.find(file, false)?, self) {
            (Some(path), _) => Ok(path),
            (None, Location::Folder(folder)) => bail!(
                "{} is missing; save the model and its tokenizer with `save_pretrained`",
                folder.join(file).display()
            ),
            (None, Location::Hub(_)) => bail!("it is not a folder, and the hub gives no {file} for it; check the name"),
        }
    }

    /// `None` if the model has no such file, or with `at_hand` if that would take a download.
    pub fn find(&self, file: &str, at_hand: bool) -> Result<Option<PathBuf>> {
        match self {
            Location::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Location::Hub(repository) if at_hand => repository.cached(file),
            Location::Hub(repository) => repository.fetch(file),
        }
    }
}

pub struct DataSets;

fn dataset(name: &str) -> Result<Repository<'_>> {
    Repository::named(Kind::Dataset, name).with_context(|| {
        format!(
            "`{name}` is no data set's name; write one such as `SetFit/sst2`, or give files with `train` and `test`"
        )
    })
}

impl Hub for DataSets {
    fn list(&self, name: &str) -> Result<Vec<String>> {
        dataset(name)?.list()
    }

    fn fetch(&self, name: &str, file: &str) -> Result<PathBuf> {
        dataset(name)?.fetch(file)?.with_context(|| format!("the hub lists {file} in {name}, but does not give it"))
    }
}

/// A small file of the cache, whole or not at all.
fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| Ok(tempfile::Builder::new().make_in(folder, |new| std::fs::write(new, text))?.persist(path)?));
    written.with_context(|| format!("cannot write {}; set HF_HOME to a folder that has room", path.display()))
}
