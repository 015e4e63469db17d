//! The commands that stay up: `serve`, `worker` and `slurm`.

use crate::Ending;
use crate::arguments::{PageOptions, ServeOptions, SlurmOptions, WorkerOptions};
use crate::signals::Stop;
use crate::slurm::SlurmPool;
use crate::supervisor::LocalWorkers;
use crate::worker_config::WorkerConfig;
use anyhow::{Context, Result, bail};
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_coordinator::server::{Options, Server};
use prefixlab_core::lab::{Lab, ServerMode};
use prefixlab_core::note;
use prefixlab_proto::{Access, SweepName, describe};
use std::path::{PathBuf, absolute};

pub fn own_lab(place: &LabLocation) -> Result<&Lab> {
    match place {
        LabLocation::Folder(lab) => Ok(lab),
        LabLocation::Remote(_) => {
            bail!("this command starts a coordinator of its own, so takes --dir; with --access, use `submit`")
        }
    }
}

pub async fn serve(place: &LabLocation, options: ServeOptions) -> Result<()> {
    let ServeOptions { listen, advertise, limits, page } = options;
    let mut stop = Stop::listen()?;
    let server =
        Server::start(own_lab(place)?, Options { mode: ServerMode::Serve, listen, advertise, limits: limits.limits() })
            .await?;
    open_page(place, &server, &page).await?;
    note!(
        "listening on {}; workers join with: prefixlab worker --access {}",
        server.listening,
        server.access_file.display()
    );
    if server.listening.ip().is_loopback() {
        note!("only this machine can reach it; --listen 0.0.0.0:PORT lets others in");
    }
    stop.requested().await;
    server.stop().await;
    Ok(())
}

pub async fn open_page(place: &LabLocation, server: &Server, options: &PageOptions) -> Result<()> {
    if options.page == "off" {
        return Ok(());
    }
    let (address, path) = prefixlab_report::page::start(place.clone(), &server.access.token, &options.page).await?;
    let host = format!("{}:{}", gethostname::gethostname().display(), address.port());
    note!("watch it at http://{}{path}", if address.ip().is_unspecified() { host } else { address.to_string() });
    Ok(())
}

pub async fn worker(place: &LabLocation, options: WorkerOptions) -> Result<Ending> {
    let mut stop = Stop::listen()?;
    let config = WorkerConfig::choose(&options.devices, options.allow_commands)?;
    let mut workers = LocalWorkers::start(&config, &lasting_access_file(place), None)?;
    let idle = workers.idle_for(options.idle_exit.map(std::time::Duration::from_secs));
    tokio::select! {
        gone = workers.gone() => gone?,
        () = idle => workers.stop(&mut stop).await,
        _ = stop.requested() => workers.stop(&mut stop).await,
    }
    Ok(Ending::Done)
}

pub async fn slurm(place: &LabLocation, options: SlurmOptions) -> Result<Ending> {
    let status = async || anyhow::Ok(place.connect().await?.rpc().status(SweepName::default()).await?.into_inner());
    status().await?;
    let access_file = absolute(lasting_access_file(place))?;
    if Access::read(&access_file)?.address.parse().is_ok_and(|address: std::net::SocketAddr| address.ip().is_loopback())
    {
        note!(
            "the coordinator listens on loopback, so only workers on this node can join; restart it with --listen 0.0.0.0:PORT"
        );
    }
    let logs = Lab::around(&access_file).logs();
    std::fs::create_dir_all(&logs).with_context(|| format!("cannot create {}", logs.display()))?;
    let text = |path: &std::path::Path| path.to_str().map(String::from).context("Slurm needs paths that are UTF-8");
    let mut worker = vec![
        text(&std::env::current_exe()?)?,
        "worker".into(),
        format!("--access={}", text(&access_file)?),
        format!("--idle-exit={}", options.idle_exit),
    ];
    worker.extend(options.allow_commands.then(|| "--allow-commands".into()));
    let mut pool =
        SlurmPool::new(options.max_workers.into(), &worker, &text(&logs)?, options.sbatch, options.poll).await?;

    let mut stop = Stop::listen()?;
    note!("keeping up to {} workers in Slurm's queue while there is work", options.max_workers);
    let ending = loop {
        match status().await {
            Ok(status) if options.until_done && status.sweeps.iter().all(|sweep| sweep.ended) => {
                break if status.sweeps.iter().all(|sweep| sweep.done == sweep.total) {
                    Ending::Done
                } else {
                    Ending::JobFailed
                };
            }
            Ok(status) => pool.adjust(&status).await,
            Err(error) => tracing::warn!("waiting for the coordinator: {}", describe(&error)),
        }
        if tokio::time::timeout(options.poll, stop.requested()).await.is_ok() {
            break Ending::Done;
        }
    };
    pool.cancel_all().await.map(|()| ending)
}

/// It need not exist yet: a worker waits for it.
fn lasting_access_file(place: &LabLocation) -> PathBuf {
    match place {
        LabLocation::Folder(lab) => lab.access_file(ServerMode::Serve),
        LabLocation::Remote(file) => file.clone(),
    }
}
