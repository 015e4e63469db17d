//! Keeps as many workers in a Slurm queue as there are jobs to run, up to a limit.

use anyhow::{Context, Result, bail, ensure};
use prefixlab_proto::LabStatus;
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::{io::AsyncWriteExt, process::Command};
use tracing::{info, warn};

const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Time for a worker to save a checkpoint before its allocation ends. Slurm may send it up to a minute early.
const WARNING: &str = "--signal=B:USR1@60";

/// What a worker's name holds when it runs in this Slurm job.
pub fn name_part(job: &str) -> String {
    format!("/slurm-{job}")
}

#[derive(Default)]
struct SlurmJob {
    is_pending: bool,
    is_held: bool,
    has_worked: bool,
}

pub struct SlurmPool {
    max_workers: usize,
    script: String,
    sbatch_options: Vec<String>,
    /// By Slurm's id. Only these are ever cancelled.
    jobs: BTreeMap<String, SlurmJob>,
    shortest_pause: Duration,
    pause: Duration,
    paused_until: Instant,
}

impl SlurmPool {
    /// `worker` is the command that each Slurm job runs. It names the access file, so the script holds no secret.
    pub async fn new(
        max_workers: usize,
        worker: &[String],
        logs: &str,
        options: Vec<String>,
        pause: Duration,
    ) -> Result<SlurmPool> {
        let is_untraceable =
            |option: &&String| ["--array", "-a", "--cluster", "-M"].iter().any(|name| option.starts_with(name));
        if let Some(option) = options.iter().find(is_untraceable) {
            bail!("jobs submitted with {option} could not be followed or cancelled; leave it out");
        }
        slurm("sbatch", &["--version".into()], "").await?;
        // With `exec`, the batch step's signal reaches the worker and not a shell.
        let script = format!("#!/bin/sh\nexec {}\n", shlex::try_join(worker.iter().map(String::as_str))?);
        let output = format!("--output={}/slurm-%j.log", logs.replace('%', "%%"));
        // The user's options come later, and so win.
        let defaults = ["--parsable", "--job-name=prefixlab", "--open-mode=append", WARNING, &output].map(String::from);
        let sbatch_options = defaults.into_iter().chain(options).collect();
        Ok(SlurmPool {
            max_workers,
            script,
            sbatch_options,
            jobs: BTreeMap::new(),
            shortest_pause: pause,
            pause,
            paused_until: Instant::now(),
        })
    }

    /// One round: sees what Slurm has made of our jobs, then submits or cancels some.
    pub async fn adjust(&mut self, status: &LabStatus) {
        if let Err(error) = self.try_to_adjust(status).await {
            self.back_off(&format!("{error:#}"));
        }
    }

    pub async fn cancel_all(&mut self) -> Result<()> {
        self.cancel(|_| true).await
    }

    async fn try_to_adjust(&mut self, status: &LabStatus) -> Result<()> {
        let mut others_at_work = 0;
        for worker in status.workers.iter().filter(|worker| worker.state == "busy") {
            match self.jobs.iter_mut().find(|(id, _)| worker.name.contains(&(name_part(id) + "/"))) {
                Some((_, job)) => (job.has_worked, self.pause) = (true, self.shortest_pause),
                None => others_at_work += 1,
            }
        }
        let ready: usize = status.sweeps.iter().map(|sweep| sweep.ready as usize).sum();
        let running: usize = status.sweeps.iter().map(|sweep| sweep.running as usize).sum();
        self.refresh(ready > 0).await?;
        if self.jobs.values().any(|job| job.is_held) {
            self.cancel(|job| job.is_held).await?;
            bail!("Slurm failed to launch a worker");
        }
        if status.sweeps.iter().all(|sweep| sweep.ended) {
            // Running ones leave by themselves when they have been idle for long enough.
            return self.cancel(|job| job.is_pending).await;
        }
        let wanted = self.max_workers.min((ready + running).saturating_sub(others_at_work));
        while ready > 0 && self.jobs.len() < wanted && Instant::now() >= self.paused_until {
            let reply = slurm("sbatch", &self.sbatch_options, &self.script).await?;
            let id =
                reply.lines().last().and_then(|line| line.split(';').next()).filter(|id| id.parse::<u64>().is_ok());
            let id = id.with_context(|| format!("sbatch gave no job id, but {reply:?}"))?;
            info!("submitted Slurm job {id}");
            self.jobs.insert(id.into(), SlurmJob { is_pending: true, ..SlurmJob::default() });
        }
        Ok(())
    }

    async fn refresh(&mut self, is_work_waiting: bool) -> Result<()> {
        if self.jobs.is_empty() {
            return Ok(());
        }
        let queue =
            slurm("squeue", &["--me", "--all", "--noheader", "--format=%i %T %r"].map(String::from), "").await?;
        let states: BTreeMap<_, _> = queue.lines().filter_map(|line| line.trim().split_once(' ')).collect();
        for (id, job) in std::mem::take(&mut self.jobs) {
            match states.get(id.as_str()) {
                Some(state) => {
                    // Slurm holds a job whose launch has failed until a person releases it.
                    let is_held = state.contains("launch failed");
                    self.jobs.insert(id, SlurmJob { is_pending: state.starts_with("PENDING"), is_held, ..job });
                }
                None if job.has_worked || !is_work_waiting => info!("Slurm job {id} has ended"),
                None => self.back_off(&format!(
                    "Slurm job {id} ended without taking a job; see logs/slurm-{id}.log and `prefixlab status`"
                )),
            }
        }
        Ok(())
    }

    async fn cancel(&mut self, chosen: impl Fn(&SlurmJob) -> bool) -> Result<()> {
        let ids: Vec<String> = self.jobs.iter().filter(|(_, job)| chosen(job)).map(|(id, _)| id.clone()).collect();
        if !ids.is_empty() {
            slurm("scancel", &ids, "")
                .await
                .with_context(|| format!("Slurm jobs {} may still be queued", ids.join(" ")))?;
            info!("cancelled Slurm jobs {}", ids.join(" "));
            self.jobs.retain(|id, _| !ids.contains(id));
        }
        Ok(())
    }

    fn back_off(&mut self, reason: &str) {
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.paused_until = Instant::now() + self.pause;
        warn!("{reason}; submitting nothing for {:.1?}", self.pause);
    }
}

/// Runs one of Slurm's commands, and returns what it prints.
async fn slurm(program: &str, arguments: &[String], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    // In a group of its own, so that Ctrl-C cannot lose the id of a job that is being submitted.
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {program}; run this where Slurm's commands are on PATH"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A command that refuses its options does not read its input, and says why below.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "{program} refused: {}",
        String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
