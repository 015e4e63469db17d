//! `access.toml`: all that it takes to reach a coordinator.

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use std::io::{Read, Write};
use std::{fs::File, path::Path, time::Duration};

/// The name in every coordinator's certificate. A client trusts that one certificate, whatever the address.
pub const SERVER_NAME: &str = "prefixlab";
const MAX_BYTES: u64 = 1 << 16;

/// It has no `Debug`, so that the token cannot reach a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    /// `host:port`
    pub address: String,
    pub lease_seconds: f64,
    pub token: String,
    /// PEM
    pub certificate: String,
}

impl Access {
    pub fn read(path: &Path) -> Result<Access> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        let remedy = "copy it again from the lab folder, where `prefixlab serve` writes it";
        // TOML's own errors quote the file, token and all.
        let access: Access =
            toml::from_str(&text).map_err(|_| anyhow!("{} is not a whole access file; {remedy}", path.display()))?;
        ensure!(
            (0.1..=86400.0).contains(&access.lease_seconds),
            "{} has an impossible `lease_seconds`; {remedy}",
            path.display()
        );
        Ok(access)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_private(
            path,
            &format!("# Whoever has this file can use the lab. Keep it private.\n{}", toml::to_string(self)?),
        )
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs_f64(self.lease_seconds)
    }

    /// How long a link may be quiet before it is probed, and how long the probe may take. Each end thus notices a
    /// dead link within one lease.
    pub fn keep_alive(&self) -> Duration {
        self.lease() / 2
    }
}

/// Replaces a file, whole or not at all, with one that has the mode 0600 from its first moment.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is in no folder")?)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
