//! Looking after a lab: `status`, `logs`, `cancel` and `gc`.

use crate::output::say;
use crate::progress::Watcher;
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::note;
use prefixlab_proto::{Cancellation, GcOptions, JobStatus, LabStatus, SweepStatus};
use prefixlab_report::format::{self, Format, bytes, harmless, render};
use prefixlab_report::progress::{self, state_name};
use prefixlab_report::sheet::Sheet;
use std::{io::IsTerminal, time::Duration};

const REFRESH: Duration = Duration::from_secs(1);
/// Of the jobs in each state, a person is shown this many.
const SHOWN_PER_STATE: usize = 12;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn status(place: &LabLocation, sweep: &str, watch: bool, format: Format) -> Result<()> {
    let (mut status, watcher, mut shown) = (known_status(place, sweep).await?, Watcher::new(place), String::new());
    loop {
        let text = match format {
            Format::Table => describe_lab(&status, place.access_file().is_some()),
            _ => render(&all_jobs(&status), format)?,
        };
        if text != shown {
            say(&format!("{}{text}", if watch && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" }))?;
            let unlisted: u64 = status.sweeps.iter().map(|sweep| u64::from(sweep.jobs_not_listed)).sum();
            if format != Format::Table && unlisted > 0 {
                note!("{unlisted} more jobs are not listed");
            }
            shown = text;
        }
        if !watch || status.sweeps.iter().all(|sweep| sweep.ended) {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        status = watcher.status(sweep).await?;
    }
}

pub async fn logs(place: &LabLocation, sweep: &str, job: &str, follow: bool) -> Result<()> {
    let sql = "
        SELECT line, at, job, shard, attempt, text FROM logs
        WHERE line > CAST(?1 AS INTEGER) AND ?2 IN ('', sweep) AND instr(job, ?3) GROUP BY line ORDER BY line";
    let (mut status, watcher, mut last) = (known_status(place, sweep).await?, Watcher::new(place), 0);
    loop {
        for row in place.query(sql, &[&last.to_string(), sweep, job]).await?.rows {
            let (line, at, job, shard, attempt, text): (u64, String, String, u64, u64, String) =
                serde_json::from_value(row.into())?;
            say(&harmless(&format!("{at} {job} shard {shard} attempt {attempt}: {text}"), &[]))?;
            last = line;
        }
        if !follow || status.sweeps.iter().all(|sweep| sweep.ended) {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        status = watcher.status(sweep).await?;
    }
}

pub async fn cancel(place: &LabLocation, sweep: String, job: String) -> Result<()> {
    let what = if job.is_empty() { "the unfinished jobs".into() } else { job.clone() };
    let revision = place.connect().await?.rpc().cancel(Cancellation { sweep, job }).await?.into_inner();
    note!("cancelled {what} of {}@{}; `prefixlab retry` undoes that", revision.sweep, revision.number);
    Ok(())
}

pub async fn gc(place: &LabLocation, dry_run: bool, earlier_revisions: bool) -> Result<()> {
    let collected = place.collect_garbage(GcOptions { dry_run, earlier_revisions }).await?;
    say(&format!(
        "{} {} artifacts, {}",
        if dry_run { "would delete" } else { "deleted" },
        collected.files,
        bytes(collected.bytes as f64)
    ))
}

async fn known_status(place: &LabLocation, sweep: &str) -> Result<LabStatus> {
    let status = place.status(sweep).await?;
    ensure!(
        sweep.is_empty() || !status.sweeps.is_empty(),
        "the lab has no sweep `{sweep}`; `prefixlab status` lists them"
    );
    Ok(status)
}

fn describe_lab(status: &LabStatus, is_live: bool) -> String {
    let workers = match &status.workers[..] {
        _ if !is_live => "No coordinator is running; `prefixlab run` or `prefixlab serve` carries on from here.".into(),
        [] => "No worker is connected.".into(),
        workers => format::aligned(&progress::workers(workers)),
    };
    status
        .sweeps
        .iter()
        .filter(|sweep| !progress::is_ended_explain(sweep))
        .map(describe_sweep)
        .chain([workers])
        .join("\n\n")
}

pub fn describe_sweep(sweep: &SweepStatus) -> String {
    let priority = if sweep.priority == 0 { String::new() } else { format!(" (priority {})", sweep.priority) };
    let mut text = format!("{}@{}{priority}: {}", harmless(&sweep.sweep, &[]), sweep.revision, progress::counts(sweep));
    let by_state = sweep.jobs.chunk_by(|a, b| a.state == b.state);
    let shown = by_state.flat_map(|jobs| jobs.iter().take(SHOWN_PER_STATE)).collect_vec();
    for job in &shown {
        let line = format!("  {:<9} {:3.0}% {}: {}", state_name(job), 100.0 * job.progress, job.job, job.detail);
        text = text + "\n" + &harmless(&line, &[]);
    }
    match sweep.jobs.len() - shown.len() + sweep.jobs_not_listed as usize {
        0 => text,
        more => format!("{text}\n  and {more} more jobs"),
    }
}

fn all_jobs(status: &LabStatus) -> Sheet {
    let jobs = status.sweeps.iter().flat_map(|sweep| sweep.jobs.iter().map(move |job| (sweep, job)));
    let row = |(sweep, job): (&SweepStatus, &JobStatus)| {
        [
            sweep.sweep.as_str().into(),
            job.job.as_str().into(),
            state_name(job).into(),
            job.shards.into(),
            job.progress.into(),
            job.detail.as_str().into(),
        ]
    };
    Sheet {
        rows: jobs.map(|job| row(job).into()).collect(),
        ..Sheet::new(["sweep", "job", "state", "shards", "progress", "detail"])
    }
}
