//! `run`, which is `serve`, `worker` and `submit --wait` in one, and the commands that start jobs on a lasting
//! coordinator.

use crate::arguments::{PageOptions, RunOptions, SubmitOptions};
use crate::prepare::{Prepared, prepare};
use crate::serve::{open_page, own_lab};
use crate::signals::Stop;
use crate::supervisor::LocalWorkers;
use crate::worker_config::WorkerConfig;
use crate::{Ending, dry_run, monitor, progress, tables};
use anyhow::Result;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_coordinator::scheduler::Limits;
use prefixlab_coordinator::server::{Options, Server};
use prefixlab_core::lab::{Lab, ServerMode};
use prefixlab_core::note;
use prefixlab_proto::{Client, Revision, SweepName, SweepStatus};

pub async fn run(place: &LabLocation, options: RunOptions) -> Result<Ending> {
    let (lab, config) = (own_lab(place)?, WorkerConfig::choose(&options.devices, true)?);
    let prepared = prepare(&options.sweep, place, Some(config.kind()), options.dry_run).await?;
    if options.dry_run {
        return dry_run::print(&prepared, place, &config, options.all_jobs).await.map(|()| Ending::Done);
    }
    if options.fetch_only {
        note!(
            "{} is checked, and its models and data are on disk; it can now run with no network",
            options.sweep.display()
        );
        return Ok(Ending::Done);
    }
    let local = Local { config: &config, limits: options.limits.limits(), page: Some(&options.page) };
    match local.run(lab, prepared).await? {
        Ok(status) => conclude(place, &status).await,
        Err(signal) => Ok(Ending::Signalled(signal)),
    }
}

/// A coordinator and workers that last for one plan.
pub struct Local<'a> {
    pub config: &'a WorkerConfig,
    pub limits: Limits,
    pub page: Option<&'a PageOptions>,
}

impl Local<'_> {
    /// How the plan ended, or the signal that stopped it.
    pub async fn run(self, lab: &Lab, prepared: Prepared) -> Result<Result<SweepStatus, u8>> {
        let (Local { config, limits, page }, place) = (self, &LabLocation::Folder(lab.clone()));
        config.check_fits(&prepared)?;
        let mut stop = Stop::listen()?;
        let server =
            Server::start(lab, Options { mode: ServerMode::Run, listen: None, advertise: None, limits }).await?;
        let is_needed = prepared.reused.iter().any(Option::is_none);
        let mut workers =
            is_needed.then(|| LocalWorkers::start(config, &server.access_file, Some(&lab.logs()))).transpose()?;
        let work = async {
            if let Some(page) = page.filter(|_| is_needed) {
                open_page(place, &server, page).await?;
            }
            let revision = prepared.submit(place, &Client::connect(&server.access).await?, 0).await?;
            progress::follow(place, &revision).await
        };
        let deserted = async {
            match &mut workers {
                Some(workers) => workers.gone().await,
                None => std::future::pending().await,
            }
        };
        let outcome = tokio::select! {
            biased;
            signal = stop.requested() => Ok(Err(signal)),
            status = work => status.map(Ok),
            // Workers leave in good order only when they are signalled, as Slurm does to every process of a job.
            gone = deserted => gone.map(|()| Err(libc::SIGTERM as u8)),
        };
        if let Ok(Err(_)) = outcome {
            note!("stopping; the same command carries on from here");
        }
        if let Some(workers) = workers {
            workers.stop(&mut stop).await;
        }
        server.stop().await;
        outcome
    }
}

pub async fn submit(place: &LabLocation, options: SubmitOptions) -> Result<Ending> {
    // First, so that a coordinator that is not there is not found out after a download.
    place.connect().await?;
    let prepared = prepare(&options.sweep, place, None, false).await?;
    let revision = prepared.submit(place, &place.connect().await?, options.priority).await?;
    started(place, &revision, options.wait).await
}

pub async fn retry(place: &LabLocation, sweep: String, wait: bool) -> Result<Ending> {
    let revision = place.connect().await?.rpc().retry(SweepName { sweep }).await?.into_inner();
    started(place, &revision, wait).await
}

async fn started(place: &LabLocation, revision: &Revision, wait: bool) -> Result<Ending> {
    note!("submitted {}@{}", revision.sweep, revision.number);
    if !wait {
        return Ok(Ending::Done);
    }
    conclude(place, &progress::follow(place, revision).await?).await
}

async fn conclude(place: &LabLocation, status: &SweepStatus) -> Result<Ending> {
    tables::summary(place, &format!("{}@{}", status.sweep, status.revision)).await?;
    if status.done == status.total {
        return Ok(Ending::Done);
    }
    note!("\n{}", monitor::describe_sweep(status));
    Ok(Ending::JobFailed)
}
