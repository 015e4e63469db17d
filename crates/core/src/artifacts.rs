//! A folder of files named by their content: the lab's store, and a worker's cache.

use crate::digest::Digest;
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use tempfile::NamedTempFile;

const PARTIAL: &str = "partial";

#[derive(Clone, Debug)]
pub struct Artifacts {
    folder: PathBuf,
}

impl Artifacts {
    pub fn at(folder: impl Into<PathBuf>) -> Artifacts {
        Artifacts { folder: folder.into() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(digest.to_string())
    }

    pub fn contains(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    pub fn list(&self) -> Result<Vec<Digest>> {
        let entries = fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))?;
        Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
    }

    /// Starts a file that takes its name only when it is whole.
    pub fn draft(&self) -> Result<Draft> {
        // Readable as far as the umask allows, like the database beside it.
        let file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(self.partial_folder()?)
            .with_context(|| self.cannot_write())?;
        Ok(Draft { artifacts: self.clone(), file, hasher: blake3::Hasher::new() })
    }

    pub fn write(&self, bytes: &[u8]) -> Result<Digest> {
        let (digest, mut draft) = (Digest::of(bytes), self.draft()?);
        draft.append(bytes)?;
        draft.finish(digest).map(|()| digest)
    }

    /// Stands a link to a large local file in for a copy of it.
    pub fn link(&self, digest: Digest, target: &Path) -> Result<()> {
        if self.path(digest).symlink_metadata().is_ok_and(|found| found.is_file()) {
            return Ok(());
        }
        let target = target.canonicalize()?;
        let link = tempfile::Builder::new()
            .make_in(self.partial_folder()?, |path| std::os::unix::fs::symlink(&target, path))
            .with_context(|| self.cannot_write())?;
        link.persist(self.path(digest)).with_context(|| self.cannot_write())
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let bytes = fs::read(self.path(digest)).with_context(|| self.cannot_read(digest))?;
        self.expect(digest, Digest::of(&bytes))?;
        Ok(bytes)
    }

    /// The path of an artifact whose content has just been checked.
    pub fn verified_path(&self, digest: Digest) -> Result<PathBuf> {
        let path = self.path(digest);
        self.expect(digest, Digest::of_file(&path).with_context(|| self.cannot_read(digest))?)?;
        Ok(path)
    }

    /// Deletes what killed writers left behind: the partial files that have not grown for `quiet`.
    pub fn remove_leftovers(&self, quiet: Duration) -> Result<()> {
        for entry in fs::read_dir(self.partial_folder()?)?.flatten() {
            if entry
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|at| at.elapsed().unwrap_or_default() >= quiet)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// A damaged file is deleted, so that it counts as missing and is made again.
    fn expect(&self, digest: Digest, found: Digest) -> Result<()> {
        if found != digest {
            let path = self.path(digest);
            fs::remove_file(&path).with_context(|| self.cannot_write())?;
            bail!(
                "the artifact {} was damaged and has been removed; run the sweep again to rebuild it",
                path.display()
            );
        }
        Ok(())
    }

    fn partial_folder(&self) -> Result<PathBuf> {
        let folder = self.folder.join(PARTIAL);
        fs::create_dir_all(&folder).with_context(|| self.cannot_write())?;
        Ok(folder)
    }

    fn cannot_write(&self) -> String {
        format!("cannot write in {}", self.folder.display())
    }

    fn cannot_read(&self, digest: Digest) -> String {
        format!("cannot read the artifact {}; run the sweep again to rebuild it", self.path(digest).display())
    }
}

/// An artifact being written. Dropping it leaves nothing behind.
pub struct Draft {
    artifacts: Artifacts,
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Draft {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.file.as_file().write_all(bytes).with_context(|| self.artifacts.cannot_write())
    }

    pub fn finish(self, expected: Digest) -> Result<()> {
        let Draft { artifacts, file, hasher } = self;
        ensure!(
            Digest::from(hasher.finalize()) == expected,
            "the content of artifact {expected} does not match its name"
        );
        file.as_file().sync_all().with_context(|| artifacts.cannot_write())?;
        file.persist(artifacts.path(expected)).with_context(|| artifacts.cannot_write())?;
        // The name must be on disk before the database refers to it.
        fs::File::open(&artifacts.folder).and_then(|folder| folder.sync_all()).with_context(|| artifacts.cannot_write())
    }
}

/// Whether a path stays under the folder that it is joined to.
pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
