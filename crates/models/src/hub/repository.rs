//! One repository in the cache, as huggingface_hub lays it out. All its files come from one commit.

use super::client::{self, header, is_offline, patiently};
use super::{blob::Blob, write};
use anyhow::{Context, Result, ensure};
use prefixlab_core::{artifacts::stays_inside, note};
use reqwest::{Method, StatusCode, Url, blocking::Response};
use std::fs;
use std::path::{Path, PathBuf};

const OFFLINE: &str =
    "in the Hugging Face cache, and HF_HUB_OFFLINE is set; fetch it with `run --fetch-only` while online";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    Dataset,
}

pub struct Repository<'a> {
    kind: Kind,
    /// `OWNER/NAME`, with `@REVISION` to pin a branch, a tag or a commit.
    name: &'a str,
    id: &'a str,
    revision: &'a str,
    folder: PathBuf,
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// Whether it is safe as one part of a path.
fn is_plain(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl<'a> Repository<'a> {
    pub fn named(kind: Kind, name: &'a str) -> Option<Repository<'a>> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let kinds = if kind == Kind::Model { "models" } else { "datasets" };
        let folder = client::cache_folder().join(format!("{kinds}--{}", id.replace('/', "--")));
        let is_name = id.split('/').count() <= 2 && id.split('/').chain(revision.split('/')).all(is_plain);
        is_name.then_some(Repository { kind, name, id, revision, folder })
    }

    /// A branch stays where the cache has it, so that a sweep keeps the files that it started with.
    fn commit(&self) -> Option<String> {
        let noted = || Some(fs::read_to_string(self.folder.join("refs").join(self.revision)).ok()?.trim().into());
        is_commit(self.revision).then(|| self.revision.to_string()).or_else(noted).filter(|it| is_commit(it))
    }

    fn in_commit(&self, part: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(part).join(self.commit()?).join(file))
    }

    fn url(&self, file: &str) -> Result<Url> {
        let (commit, kind) = (self.commit(), (self.kind == Kind::Dataset).then_some("datasets"));
        let place = ["resolve", commit.as_deref().unwrap_or(self.revision)];
        client::url(kind.into_iter().chain(self.id.split('/')).chain(place).chain(file.split('/')))
    }

    /// What the hub says of a file, without its bytes.
    pub fn ask(&self, file: &str) -> Result<Response> {
        patiently(|| 0, || client::send(Method::HEAD, self.url(file)?, 0, self.name))
    }

    pub fn cached(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(path) = self.in_commit("snapshots", file).filter(|path| path.is_file()) else { return Ok(None) };
        let target = path.read_link().unwrap_or_default();
        let etag = target
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|_| target.parent().is_some_and(|it| it.ends_with("blobs")));
        let is_whole = etag.map_or(Ok(true), |etag| Blob { folder: &self.folder, etag }.is_whole())?;
        Ok(is_whole.then_some(path))
    }

    /// `None` if the repository has no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let name = format!("{}/{file}", self.name);
        ensure!(stays_inside(Path::new(file)), "{} names a file outside itself, {file}", self.name);
        if let cached @ Some(_) = self.cached(file)? {
            return Ok(cached);
        }
        if self.in_commit(".no_exist", file).is_some_and(|mark| mark.exists()) {
            return Ok(None);
        }
        ensure!(!is_offline(), "{file} is missing or damaged {OFFLINE}");
        let answer = self.ask(file)?;
        if let (None, Some(commit)) = (self.commit(), header(&answer, "X-Repo-Commit").filter(|it| is_commit(it))) {
            write(&self.folder.join("refs").join(self.revision), commit)?;
        }
        if answer.status() == StatusCode::NOT_FOUND {
            let is_sure = header(&answer, "X-Error-Code") == Some("EntryNotFound");
            let _ = self.in_commit(".no_exist", file).filter(|_| is_sure).map(|mark| write(&mark, ""));
            return Ok(None);
        }
        let etag = header(&answer, "X-Linked-Etag").or(header(&answer, "ETag"));
        let etag = etag.map(|it| it.trim_start_matches("W/").trim_matches('"')).filter(|it| is_plain(it));
        let not_the_hub =
            || format!("the answer about {name} lacks its commit or hash; check any proxy and HF_ENDPOINT");
        let (etag, link) = etag.zip(self.in_commit("snapshots", file)).with_context(not_the_hub)?;
        let size = header(&answer, "X-Linked-Size")
            .or(header(&answer, "Content-Length").filter(|_| answer.status().is_success()));
        note!("fetching {name}");
        Blob { folder: &self.folder, etag }.download(&self.url(file)?, size.and_then(|it| it.parse().ok()), &name)?;
        let (target, beside) =
            (format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count())), link.parent().unwrap_or(&link));
        fs::create_dir_all(beside)?;
        tempfile::Builder::new().make_in(beside, |path| std::os::unix::fs::symlink(&target, path))?.persist(&link)?;
        Ok(Some(link))
    }

    /// The paths of a data set's files. The cache may hold only some, so the hub's list is kept beside them.
    pub fn list(&self) -> Result<Vec<String>> {
        let kept = |revision: &str| self.folder.join(".listed").join(revision);
        let mut revisions = self.commit().into_iter().chain([self.revision.into()]);
        if let Some(files) = revisions.find_map(|revision| fs::read_to_string(kept(&revision)).ok()) {
            return Ok(files.lines().map(String::from).collect());
        }
        let why_not = match self.ask_for_list() {
            Ok((revision, files)) => {
                let _ = write(&kept(&revision), &files.join("\n"));
                return Ok(files);
            }
            Err(error) => error,
        };
        let Some(folder) = self.in_commit("snapshots", "").filter(|it| it.is_dir()) else { return Err(why_not) };
        note!("the hub cannot say which splits {} has, so those in the cache are taken for all", self.name);
        let files = walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.path().is_file());
        Ok(files.filter_map(|file| Some(file.path().strip_prefix(&folder).ok()?.to_str()?.into())).collect())
    }

    /// With the revision that it is of.
    fn ask_for_list(&self) -> Result<(String, Vec<String>)> {
        #[derive(serde::Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        ensure!(!is_offline(), "{} is not {OFFLINE}", self.name);
        // The card is needed anyway, and asking for it settles the commit.
        self.fetch("README.md")?;
        let (revision, mut files) = (self.commit().unwrap_or(self.revision.into()), Vec::new());
        let mut first =
            client::url(["api", "datasets"].into_iter().chain(self.id.split('/')).chain(["tree", &revision]))?;
        first.set_query(Some("recursive=true"));
        let mut next = Some(first.clone());
        while let Some(url) = next {
            let page = patiently(|| 0, || client::send(Method::GET, url.clone(), 0, self.name))?;
            ensure!(
                page.status().is_success(),
                "the hub has no {}; check the name, and HF_TOKEN if it is private",
                self.name
            );
            let link = header(&page, "Link")
                .and_then(|links| links.split(',').find(|it| it.contains("rel=\"next\""))?.split(['<', '>']).nth(1));
            // Only its query is taken, so that the token goes to no other host.
            next = link.and_then(|link| first.join(&format!("?{}", link.split_once('?')?.1)).ok());
            let entries: Vec<Entry> =
                page.json().context("the hub's list of files is damaged; check any proxy and HF_ENDPOINT")?;
            files.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
        }
        Ok((revision, files))
    }
}
