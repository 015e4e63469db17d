//! A file's bytes in the cache, which are named by their hash. Nothing takes that name, or is used, unchecked.

use super::client::{self, Passing};
use anyhow::{Context, Result, bail, ensure};
use prefixlab_core::note;
use reqwest::{Method, StatusCode, Url};
use sha2::Digest;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

pub struct Blob<'a> {
    /// Its repository's, in the cache.
    pub folder: &'a Path,
    /// SHA-256 for a large file, and git's SHA-1 for a small one. A mirror's may be neither.
    pub etag: &'a str,
}

impl Blob<'_> {
    pub fn path(&self) -> PathBuf {
        self.folder.join("blobs").join(self.etag)
    }

    /// Hashes it only if it has changed since it was last found whole.
    pub fn is_whole(&self) -> Result<bool> {
        let Ok(facts) = self.path().metadata() else { return Ok(false) };
        let (checked, stamp) = (self.folder.join(".checked"), format!("{} {:?}", facts.len(), facts.modified()?));
        if fs::read_to_string(checked.join(self.etag)).is_ok_and(|last| last == stamp) {
            return Ok(true);
        }
        let is_whole = self.is_hash_of(&self.path())?;
        // A shared cache may be read-only.
        let _ = is_whole.then(|| super::write(&checked.join(self.etag), &stamp));
        Ok(is_whole)
    }

    fn is_hash_of(&self, path: &Path) -> Result<bool> {
        fn hash(mut hasher: impl Digest, file: File) -> Result<String> {
            let mut file = BufReader::with_capacity(1 << 20, file);
            while let count @ 1.. = file.fill_buf()?.len() {
                hasher.update(file.buffer());
                file.consume(count);
            }
            Ok(hex::encode(hasher.finalize()))
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(match hex::decode(self.etag).map(|bytes| bytes.len()) {
            Ok(32) => hash(sha2::Sha256::new(), file)? == self.etag,
            Ok(20) => {
                hash(sha1::Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)? == self.etag
            }
            _ => true,
        })
    }

    /// Takes the lock and the unfinished file that huggingface_hub would, so that each waits for and resumes the other.
    pub fn download(&self, url: &Url, size: Option<u64>, name: &str) -> Result<()> {
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let cannot_write =
            || format!("cannot write in {}; set HF_HOME to a folder that has room", self.folder.display());
        [&locks, &self.folder.join("blobs")].into_iter().try_for_each(fs::create_dir_all).with_context(cannot_write)?;
        let lock = File::create(locks.join(format!("{}.lock", self.etag))).with_context(cannot_write)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            note!("waiting for another download of {name}");
            lock.lock()?;
        }
        if self.is_whole()? && size.is_none_or(|size| self.path().metadata().is_ok_and(|it| it.len() == size)) {
            return Ok(());
        }
        let part = self.path().with_added_extension("incomplete");
        let file = File::options().append(true).create(true).open(&part).with_context(cannot_write)?;
        let length = || file.metadata().map_or(0, |facts| facts.len());
        // What an earlier download left may be what is wrong, so one that resumed it gets a second go.
        for _ in 0..if length() > 0 { 2 } else { 1 } {
            client::patiently(length, || append(&file, url, size, name))?;
            if size.is_none_or(|size| length() == size) && self.is_hash_of(&part)? {
                file.sync_all()?;
                return fs::rename(&part, self.path()).with_context(cannot_write);
            }
            file.set_len(0)?;
        }
        bail!("what came for {name} does not have the size and hash that the hub gave; check any proxy and HF_ENDPOINT")
    }
}

fn append(mut file: &File, url: &Url, size: Option<u64>, name: &str) -> Result<()> {
    let start = file.seek(std::io::SeekFrom::End(0))?;
    if size.is_some_and(|size| start >= size) {
        return Ok(());
    }
    let response = client::send(Method::GET, url.clone(), start, name)?;
    ensure!(response.status().is_success(), "the hub lists {name}, but does not give it; try again later");
    if response.status() != StatusCode::PARTIAL_CONTENT {
        file.set_len(0)?;
    }
    let (mut body, mut buffer) = (response.take(size.unwrap_or(u64::MAX).saturating_add(1)), vec![0; 1 << 20]);
    let broke_off = |_| Passing { cause: format!("the download of {name} broke off"), wait: None };
    while let count @ 1.. = body.read(&mut buffer).map_err(broke_off)? {
        file.write_all(&buffer[..count])
            .context("cannot write in the Hugging Face cache; make room, or set HF_HOME")?;
    }
    Ok(())
}
