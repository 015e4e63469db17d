//! Artifacts to and from the coordinator, for the runner's thread.

use crate::attempt::Attempt;
use anyhow::{Result, anyhow};
use backon::{BlockingRetryable, ConstantBuilder};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_core::lab::Lab;
use prefixlab_core::log::LastWarning;
use prefixlab_proto::{Client, describe};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::watch;
use tonic::{Code, Status};

const PAUSES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(250)).without_max_times();
/// Other workers may share the cache, so only a partial file this old is taken for a leftover.
const ABANDONED: Duration = Duration::from_secs(3600);
const SMALLEST_MODEL_BYTES: u64 = 16 << 20;

/// A failure that is not the job's.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    /// An artifact is missing or damaged, or the attempt no longer counts.
    #[error("{0}")]
    Artifact(String),
    /// This worker would fail other jobs too.
    #[error("{0}")]
    Worker(String),
}

fn blame(error: anyhow::Error) -> anyhow::Error {
    let is_own_disk =
        error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() != std::io::ErrorKind::NotFound);
    anyhow!(if is_own_disk {
        TransferError::Worker(describe(&error))
    } else {
        TransferError::Artifact(describe(&error))
    })
}

pub struct Transfer {
    /// The lab's own artifacts, where this machine can see them. Those need no copy.
    lab: Option<Artifacts>,
    cache: Artifacts,
    client: watch::Receiver<Option<Client>>,
    network: tokio::runtime::Handle,
}

impl Transfer {
    pub fn new(
        access_file: &Path,
        cache: PathBuf,
        client: watch::Receiver<Option<Client>>,
        network: tokio::runtime::Handle,
    ) -> Transfer {
        let lab = Some(Lab::around(access_file)).filter(|lab| lab.database().exists()).map(|lab| lab.artifacts());
        Transfer { lab, cache: Artifacts::at(cache), client, network }
    }

    pub fn cached_models(&self) -> Vec<String> {
        let is_large =
            |digest: &Digest| self.cache.path(*digest).metadata().is_ok_and(|file| file.len() >= SMALLEST_MODEL_BYTES);
        self.cache.list().unwrap_or_default().into_iter().filter(is_large).map(String::from).collect()
    }

    pub fn read(&self, digest: Digest, attempt: &Attempt) -> Result<Vec<u8>> {
        self.holder(digest, attempt).and_then(|holder| holder.read(digest)).map_err(blame)
    }

    pub fn path(&self, digest: Digest, attempt: &Attempt) -> Result<PathBuf> {
        self.holder(digest, attempt).and_then(|holder| holder.verified_path(digest)).map_err(blame)
    }

    pub fn upload(&self, bytes: &[u8], attempt: &Attempt) -> Result<Digest> {
        let digest = Digest::of(bytes);
        self.persist(attempt, async |client| client.upload(digest, bytes, Some(attempt.id())).await).map_err(blame)?;
        Ok(digest)
    }

    fn holder(&self, digest: Digest, attempt: &Attempt) -> Result<&Artifacts> {
        if let Some(holder) = self.lab.iter().chain([&self.cache]).find(|holder| holder.contains(digest)) {
            return Ok(holder);
        }
        self.cache.remove_leftovers(ABANDONED)?;
        self.persist(attempt, async |client| client.download(digest, &self.cache).await)?;
        Ok(&self.cache)
    }

    /// Outlasts a broken link, a restarting coordinator and its full disk, so that finished work is not thrown away.
    fn persist(&self, attempt: &Attempt, call: impl AsyncFn(&Client) -> Result<()>) -> Result<()> {
        let once = || {
            attempt.advance_unless_aborted(attempt.progress())?;
            let client = self.client.borrow().clone().ok_or_else(|| Status::unavailable("not connected yet"))?;
            self.network.block_on(call(&client)).inspect(|()| attempt.set_stalled(false))
        };
        let mut last = LastWarning::default();
        let waits = |error: &anyhow::Error, _| {
            attempt.set_stalled(true);
            let text = format!("a transfer waits: {}", describe(error));
            if last.warn(&text) {
                attempt.log(text);
            }
        };
        once.retry(PAUSES).when(may_pass).notify(waits).call()
    }
}

fn may_pass(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<Status>().map(Status::code);
    code.is_some_and(|code| {
        !matches!(code, Code::DataLoss | Code::PermissionDenied | Code::InvalidArgument | Code::Unauthenticated)
    })
}
