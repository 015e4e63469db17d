//! The Hugging Face hub and its cache: models, and data sets.

use anyhow::{Result, anyhow, bail, ensure};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync, HFError};
use prefixlab_core::hub::Hub;
use prefixlab_core::note;
use std::path::{Path, PathBuf};

/// `OWNER/NAME`, with `@REVISION` to pin a branch, a tag or a commit.
struct Name<'a> {
    whole: &'a str,
    owner: &'a str,
    name: &'a str,
    revision: Option<&'a str>,
}

impl<'a> Name<'a> {
    fn parse(whole: &'a str) -> Option<Name<'a>> {
        let (id, revision) = whole.split_once('@').map_or((whole, None), |(id, revision)| (id, Some(revision)));
        let is_part = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = hf_hub::split_id(id);
        let is_plain = id.split('/').count() <= 2
            && id.split('/').chain(revision.into_iter().flat_map(|it| it.split('/'))).all(is_part);
        is_plain.then_some(Name { whole, owner, name, revision })
    }

    /// A cached file is used without asking the hub, so a sweep keeps the files that it started with.
    fn fetch(&self, file: &str, download: impl Fn(bool) -> Result<PathBuf, HFError>) -> Result<Option<PathBuf>> {
        if let Ok(path) = download(true) {
            return Ok(Some(path));
        }
        ensure!(
            !is_offline(),
            "{file} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set; fetch it with `run --fetch-only` while online"
        );
        note!("fetching {}/{file}", self.whole);
        match download(false) {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            fetched => fetched.map(Some).map_err(|error| self.explain(error)),
        }
    }

    fn explain(&self, error: HFError) -> anyhow::Error {
        let name = self.whole;
        // A listing's failure comes as a bare status.
        let status = if let HFError::Http { context } = &error { context.status.as_u16() } else { 0 };
        match error {
            _ if [401, 403].contains(&status)
                || matches!(error, HFError::AuthRequired { .. } | HFError::Forbidden { .. }) =>
            {
                anyhow!(
                    "the hub refuses {name}; check the name. If it is gated or private, accept its terms on its page, and set HF_TOKEN"
                )
            }
            _ if status == 404 || matches!(error, HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. }) => {
                anyhow!("the hub has no {name}; check the name, and HF_TOKEN if it is private")
            }
            HFError::RevisionNotFound { .. } => {
                anyhow!("the hub has no such revision as {name}; give a branch, a tag or a whole commit")
            }
            other => anyhow!(other)
                .context("the hub cannot be reached; check the network and HF_ENDPOINT, or name local files"),
        }
    }
}

fn client() -> Result<HFClientSync> {
    Ok(HFClient::builder().retry_max_attempts(2).build_sync()?)
}

pub fn is_offline() -> bool {
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    std::env::var("HF_HUB_OFFLINE").is_ok_and(is_on)
}

pub fn cache_folder() -> Result<PathBuf> {
    Ok(HFClient::builder().build()?.cache_dir().into())
}

/// Asks the hub about a small public model.
pub fn check_reachable() -> Result<()> {
    let name = Name { whole: "distilbert/distilgpt2", owner: "distilbert", name: "distilgpt2", revision: None };
    client()?
        .model(name.owner, name.name)
        .file_exists()
        .filename("config.json")
        .send()
        .map(drop)
        .map_err(|error| name.explain(error))
}

/// Where a model's files are.
pub enum Location<'a> {
    Folder(PathBuf),
    Hub(&'a str),
}

impl<'a> Location<'a> {
    pub fn of(name: &'a str, base: &Path) -> Result<Location<'a>> {
        let folder = base.join(name);
        if folder.is_dir() && !name.is_empty() {
            return Ok(Location::Folder(folder));
        }
        ensure!(
            Name::parse(name).is_some(),
            "there is no model folder at {}; give a folder relative to the sweep file, or a hub name such as `openai-community/gpt2`",
            folder.display()
        );
        Ok(Location::Hub(name))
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
        let name = match self {
            Location::Folder(folder) => return Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Location::Hub(name) => Name::parse(name).ok_or_else(|| anyhow!("`{name}` is no model's name"))?,
        };
        let repository = client()?.model(name.owner, name.name);
        let download = |cached| {
            repository.download_file().filename(file).maybe_revision(name.revision).local_files_only(cached).send()
        };
        if at_hand { Ok(download(true).ok()) } else { name.fetch(file, download) }
    }
}

pub struct DataSets;

fn dataset_name(dataset: &str) -> Result<Name<'_>> {
    Name::parse(dataset).ok_or_else(|| {
        anyhow!(
            "`{dataset}` is no data set's name; write one such as `SetFit/sst2`, or give files with `train` and `test`"
        )
    })
}

impl Hub for DataSets {
    /// The cache may hold only some splits, so the hub's last list is kept for when it cannot be asked.
    fn list(&self, dataset: &str) -> Result<Vec<String>> {
        let name = dataset_name(dataset)?;
        let repository = client()?.dataset(name.owner, name.name);
        let kept = cache_folder()?.join(format!(".prefixlab--{}.txt", dataset.replace('/', "--")));
        let why_not = match (!is_offline())
            .then(|| repository.list_tree().maybe_revision(name.revision).recursive(true).send())
        {
            Some(Ok(entries)) => {
                let files: Vec<_> = entries
                    .into_iter()
                    .filter_map(|entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None })
                    .collect();
                // A shared cache may be read-only.
                let _ = std::fs::create_dir_all(cache_folder()?).and_then(|()| std::fs::write(kept, files.join("\n")));
                return Ok(files);
            }
            Some(Err(error)) => name.explain(error),
            None => anyhow!(
                "{dataset} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set; fetch it with `run --fetch-only` while online"
            ),
        };
        if let Ok(files) = std::fs::read_to_string(kept) {
            return Ok(files.lines().map(String::from).collect());
        }
        let Ok(folder) = repository.snapshot_download().maybe_revision(name.revision).local_files_only(true).send()
        else {
            return Err(why_not);
        };
        note!("the hub cannot say which splits {dataset} has, so those in the cache are taken for all");
        let files = walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.path().is_file());
        Ok(files.filter_map(|file| Some(file.path().strip_prefix(&folder).ok()?.to_str()?.into())).collect())
    }

    fn fetch(&self, dataset: &str, file: &str) -> Result<PathBuf> {
        let name = dataset_name(dataset)?;
        ensure!(
            prefixlab_core::artifacts::stays_inside(Path::new(file)),
            "{dataset} lists a file outside itself, {file}"
        );
        let repository = client()?.dataset(name.owner, name.name);
        let download = |cached| {
            repository.download_file().filename(file).maybe_revision(name.revision).local_files_only(cached).send()
        };
        name.fetch(file, download)?.ok_or_else(|| anyhow!("the hub lists {file} in {dataset}, but does not give it"))
    }
}
