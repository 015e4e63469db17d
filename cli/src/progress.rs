//! Follows a sweep to its end: bars on a terminal, and plain lines in a pipe or a log.

use anyhow::{Result, bail};
use backon::{ConstantBuilder, Retryable};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::{log::LastWarning, note};
use prefixlab_proto::job_status::State;
use prefixlab_proto::{Client, JobStatus, LabStatus, Revision, SweepName, SweepStatus, describe, is_refusal};
use prefixlab_report::format::{duration, harmless};
use prefixlab_report::progress::{Pace, share_done};
use std::time::{Duration, Instant};
use std::{cell::Cell, collections::BTreeMap};

const POLL: Duration = Duration::from_millis(200);
const QUIET_LINE: Duration = Duration::from_secs(30);
const MOST_JOB_BARS: usize = 8;
const BAR_STEPS: u64 = 1000;

/// Asks a coordinator for its status again and again, through its restarts.
pub struct Watcher<'a> {
    place: &'a LabLocation,
    client: Cell<Option<Client>>,
}

impl<'a> Watcher<'a> {
    pub fn new(place: &'a LabLocation) -> Watcher<'a> {
        Watcher { place, client: Cell::new(None) }
    }

    pub async fn status(&self, sweep: &str) -> Result<LabStatus> {
        let (pauses, mut last) = (ConstantBuilder::new().with_delay(POLL).without_max_times(), LastWarning::default());
        let asking = (|| self.ask(sweep)).retry(pauses).when(|error| !is_refusal(error));
        asking.notify(|error, _| _ = last.warn(&format!("waiting: {}", describe(error)))).await
    }

    async fn ask(&self, sweep: &str) -> Result<LabStatus> {
        // A `run` stops its coordinator as soon as its sweep has ended.
        if self.place.access_file().is_none() {
            return self.place.status(sweep).await;
        }
        let client = if let Some(client) = self.client.take() { client } else { self.place.connect().await? };
        let status = client.rpc().status(SweepName { sweep: sweep.into() }).await?.into_inner();
        self.client.set(Some(client));
        Ok(status)
    }
}

pub async fn follow(place: &LabLocation, revision: &Revision) -> Result<SweepStatus> {
    let (watcher, mut display, started) = (Watcher::new(place), Display::new()?, Instant::now());
    loop {
        let Some(status) =
            watcher.status(&revision.sweep).await?.sweeps.pop().filter(|it| it.revision == revision.number)
        else {
            bail!("{}@{} has been replaced by a newer revision", revision.sweep, revision.number);
        };
        if status.ended {
            drop(display);
            let (computed, took) = (status.done - status.reused, duration(started.elapsed().as_secs_f64()));
            note!(
                "{}@{}: {computed} shards computed and {} reused, in {took}",
                harmless(&status.sweep, &[]),
                status.revision,
                status.reused
            );
            return Ok(status);
        }
        display.show(&status);
        tokio::time::sleep(POLL).await;
    }
}

struct Display {
    bars: MultiProgress,
    whole: ProgressBar,
    job_style: ProgressStyle,
    jobs: BTreeMap<String, ProgressBar>,
    pace: Pace,
    last_line: (Instant, String),
}

impl Display {
    fn new() -> Result<Display> {
        let (bars, style) = (MultiProgress::new(), |template| ProgressStyle::with_template(template));
        let whole = bars.add(bar(style("{bar:30.green} {percent:>3}% {wide_msg}")?));
        let job_style = style("{bar:30.dim} {percent:>3}% {wide_msg}")?;
        Ok(Display {
            bars,
            whole,
            job_style,
            jobs: BTreeMap::new(),
            pace: Pace::default(),
            last_line: (Instant::now(), String::new()),
        })
    }

    fn show(&mut self, status: &SweepStatus) {
        let share = share_done(status);
        let running: Vec<&JobStatus> =
            status.jobs.iter().filter(|job| job.state() == State::Running).take(MOST_JOB_BARS).collect();
        let idle = status
            .jobs
            .iter()
            .find(|job| running.is_empty() && job.state() == State::Ready)
            .map(|job| job.detail.clone());
        let summary = format!("{} of {} shards, {}", status.done, status.total, self.pace.time_left(status));
        if self.bars.is_hidden() {
            let doing =
                idle.unwrap_or_else(|| running.iter().map(|job| job.job.as_str()).collect::<Vec<_>>().join(" "));
            if doing != self.last_line.1 || self.last_line.0.elapsed() > QUIET_LINE {
                note!("{:3.0}% {summary}: {}", 100.0 * share, harmless(&doing, &[]));
                self.last_line = (Instant::now(), doing);
            }
            return;
        }
        self.whole.set_position((share * BAR_STEPS as f64) as u64);
        self.whole.set_message(idle.map_or(summary.clone(), |why| format!("{summary}: {why}")));
        self.jobs.retain(|name, _| running.iter().any(|job| job.job == *name));
        for job in running {
            let new_bar = || self.bars.add(bar(self.job_style.clone()).with_message(harmless(&job.job, &[])));
            self.jobs
                .entry(job.job.clone())
                .or_insert_with(new_bar)
                .set_position((job.progress * BAR_STEPS as f64) as u64);
        }
    }
}

fn bar(style: ProgressStyle) -> ProgressBar {
    ProgressBar::new(BAR_STEPS).with_style(style).with_finish(ProgressFinish::AndClear)
}
