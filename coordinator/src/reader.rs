//! Reads a lab, with or without its coordinator.

use crate::gc;
use crate::scheduler::{Limits, Scheduler};
use crate::store::{Store, Table};
use anyhow::{Context, Result};
use prefixlab_core::lab::Lab;
use prefixlab_proto::{Access, Client, Collected, GcOptions, LabStatus, Sql, SweepName};
use std::path::PathBuf;

/// A lab, as the user names it.
#[derive(Clone, Debug)]
pub enum LabLocation {
    Folder(Lab),
    /// The access file of its coordinator.
    Remote(PathBuf),
}

impl LabLocation {
    /// Whether it is a folder in which nothing has run yet.
    pub fn is_new(&self) -> bool {
        matches!(self, LabLocation::Folder(lab) if !lab.database().exists())
    }

    /// The access file of the lab's coordinator, if one is running or is taken to be.
    pub fn access_file(&self) -> Option<PathBuf> {
        match self {
            LabLocation::Folder(lab) => lab.live_access_file(),
            LabLocation::Remote(file) => Some(file.clone()),
        }
    }

    pub async fn connect(&self) -> Result<Client> {
        let file =
            self.access_file().context("no coordinator is running in this lab; start one with `prefixlab serve`")?;
        let client = Client::connect(&Access::read(&file)?).await;
        match self {
            LabLocation::Folder(_) => {
                client.context("a coordinator holds this lab; if it listens on loopback, run this on its machine")
            }
            LabLocation::Remote(_) => client,
        }
    }

    /// The folder, if no coordinator stands in the way.
    fn unattended(&self) -> Option<&Lab> {
        if let (LabLocation::Folder(lab), None) = (self, self.access_file()) { Some(lab) } else { None }
    }

    pub async fn query(&self, text: &str, parameters: &[&str]) -> Result<Table> {
        let sql =
            Sql { text: text.into(), parameters: parameters.iter().map(|parameter| parameter.to_string()).collect() };
        match self {
            LabLocation::Folder(lab) if !lab.is_on_network() || self.unattended().is_some() => {
                let mut store = Store::open_to_read(lab).await?;
                let table = store.query(&sql, None).await;
                store.close().await;
                table
            }
            _ => {
                let (mut chunks, mut bytes) = (self.connect().await?.rpc().query(sql).await?.into_inner(), Vec::new());
                while let Some(chunk) = chunks.message().await? {
                    bytes.extend(chunk.data);
                }
                Ok(serde_json::from_slice(&bytes)?)
            }
        }
    }

    /// With no coordinator, the status is the one that a new coordinator would start from.
    pub async fn status(&self, sweep: &str) -> Result<LabStatus> {
        let Some(lab) = self.unattended() else {
            return Ok(self.connect().await?.rpc().status(SweepName { sweep: sweep.into() }).await?.into_inner());
        };
        let mut store = Store::open_to_read(lab).await?;
        let revisions = store.latest_revisions().await?;
        let past = store.past(&revisions, &lab.artifacts()).await?;
        store.close().await;
        Ok(Scheduler::resume(Limits::default(), past).0.status(sweep))
    }

    pub async fn collect_garbage(&self, options: GcOptions) -> Result<Collected> {
        let Some(lab) = self.unattended() else {
            return Ok(self.connect().await?.rpc().collect_garbage(options).await?.into_inner());
        };
        let mut store = Store::open_to_read(lab).await?;
        let _lock = lab.lock()?;
        let needed = store.query(&gc::needed(options), None).await?;
        store.close().await;
        if !options.dry_run {
            lab.artifacts().remove_leftovers(std::time::Duration::ZERO)?;
        }
        gc::remove(&lab.artifacts(), &needed, options, false)
    }
}
