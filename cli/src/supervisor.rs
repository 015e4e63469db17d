//! This machine's worker processes: one for each device, restarted if it dies, and never left behind.

use crate::signals::Stop;
use crate::worker_config::{CANNOT_LOAD, WorkerConfig, worker_program};
use anyhow::{Context, Result, bail};
use prefixlab_devices::Device;
use prefixlab_proto::supervision::{BUSY, Exit, IDLE};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::{process::Command, sync::watch, task::JoinSet};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A worker leaves by itself sooner than this, unless it hangs.
const STOP_LIMIT: Duration = Duration::from_secs(28);
/// Deaths in a row that no job can be blamed for. The pauses between them come to several minutes.
const MOST_OWN_DEATHS: u32 = 20;

pub struct LocalWorkers {
    supervisors: JoinSet<Result<()>>,
    stopping: watch::Sender<bool>,
    /// Which workers are at work.
    busy: watch::Receiver<Vec<bool>>,
}

/// Looks after one worker.
struct WorkerSupervisor {
    name: String,
    /// The program, and the arguments that every start has.
    command: std::process::Command,
    /// Without one, it writes to our standard error.
    log: Option<PathBuf>,
    stopping: watch::Receiver<bool>,
    index: usize,
    busy: watch::Sender<Vec<bool>>,
}

/// How a worker process ended.
struct Death {
    status: ExitStatus,
    took_a_job: bool,
    last_words: Option<String>,
}

impl LocalWorkers {
    pub fn start(config: &WorkerConfig, access_file: &Path, logs: Option<&Path>) -> Result<LocalWorkers> {
        let program = worker_program()?;
        let (stopping, mut supervisors) = (watch::Sender::new(false), JoinSet::new());
        let busy = watch::Sender::new(vec![false; config.devices.len()]);
        let job = std::env::var("SLURM_JOB_ID").map_or(String::new(), |id| crate::slurm::name_part(&id));
        let host = gethostname::gethostname();
        for (index, Device { slot, .. }) in config.devices.iter().enumerate() {
            let name = format!("{}{job}/{slot}/{:06x}", host.display(), rand::random::<u32>() >> 8);
            let mut command = std::process::Command::new(&program);
            command.args([format!("--name={name}"), format!("--device={slot}")]);
            command.arg(format!("--threads={}", config.threads));
            command.args(config.allows_commands.then_some("--allow-commands"));
            command.arg("--access").arg(access_file).arg("--cache").arg(&config.cache);
            let log = logs.map(|logs| logs.join(format!("worker-{index}.log")));
            let (stopping, busy) = (stopping.subscribe(), busy.clone());
            supervisors.spawn(WorkerSupervisor { name, command, log, stopping, index, busy }.supervise());
        }
        Ok(LocalWorkers { supervisors, stopping, busy: busy.subscribe() })
    }

    /// Waits until all the workers have been idle for `limit`. They go together, as they share one allocation.
    pub fn idle_for(&self, limit: Option<Duration>) -> impl Future<Output = ()> + use<> {
        let mut busy = self.busy.clone();
        async move {
            while let Some(limit) = limit {
                if busy.wait_for(|busy| !busy.contains(&true)).await.is_err() {
                    break;
                }
                if tokio::time::timeout(limit, busy.changed()).await.is_err() {
                    return;
                }
            }
            std::future::pending().await
        }
    }

    /// Waits until no worker is left. It is an error if any could not work at all.
    pub async fn gone(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(ended) = self.supervisors.join_next().await {
            if let Err(error) = ended? {
                if !self.supervisors.is_empty() {
                    tracing::warn!("{error:#}; the other workers go on");
                }
                outcome = Err(error);
            }
        }
        outcome
    }

    /// Lets the workers save their work and hand their jobs back. Another Ctrl-C kills them.
    pub async fn stop(mut self, stop: &mut Stop) {
        self.stopping.send_replace(true);
        tokio::select! {
            _ = self.gone() => {}
            () = stop.insisted() => {}
            () = tokio::time::sleep(STOP_LIMIT) => {}
        }
        self.supervisors.shutdown().await;
    }
}

impl WorkerSupervisor {
    async fn supervise(mut self) -> Result<()> {
        let (mut crash, mut own_deaths) = (None, 0);
        loop {
            let Death { status, took_a_job, last_words } = self.run_once(crash.as_deref()).await?;
            if status.success() || *self.stopping.borrow() {
                return Ok(());
            }
            let how = match (last_words, status.signal()) {
                (Some(why), _) => format!("gave up: {why}"),
                (None, Some(libc::SIGKILL)) => {
                    "was killed by signal 9, as happens when the machine runs out of memory".into()
                }
                (None, _) => format!("died with {status}{}", self.end_of_log()),
            };
            own_deaths = if took_a_job && status.code() != Some(Exit::Unfit as i32) { 0 } else { own_deaths + 1 };
            if status.code().is_some_and(|code| [Exit::Refused as i32, CANNOT_LOAD].contains(&code))
                || own_deaths > MOST_OWN_DEATHS
            {
                bail!("the worker {} cannot work; it {how}", self.name);
            }
            tracing::warn!("the worker {} {how}; starting it again", self.name);
            crash = Some(how);
            let pause = LONGEST_PAUSE.min(Duration::from_millis(10 << own_deaths));
            if tokio::time::timeout(pause, self.stopping.wait_for(|stopping| *stopping)).await.is_ok() {
                return Ok(());
            }
        }
    }

    async fn run_once(&mut self, crash: Option<&str>) -> Result<Death> {
        let mut command = Command::new(self.command.get_program());
        command
            .args(self.command.get_args())
            .args(crash.map(|how| format!("--crash={how}")))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        // In a group of its own, a terminal's Ctrl-C reaches it only through us.
        command.process_group(0);
        if let Some(log) = &self.log {
            let file = File::options().create(true).append(true).open(log);
            command.stderr(file.with_context(|| format!("cannot write {}", log.display()))?);
        }
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: both of its calls are safe between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        let mut child =
            command.spawn().with_context(|| format!("cannot start {}", self.command.get_program().display()))?;
        let mut lines = BufReader::new(child.stdout.take().context("the worker has no output")?).lines();
        let (mut took_a_job, mut last_words, mut is_signalled) = (false, None, false);
        loop {
            tokio::select! {
                line = lines.next_line() => match line.ok().flatten() {
                    Some(state) if state == BUSY || state == IDLE => {
                        took_a_job = true;
                        self.busy.send_modify(|busy| busy[self.index] = state == BUSY);
                    }
                    Some(why) => last_words = Some(why),
                    None => break,
                },
                _ = self.stopping.wait_for(|stopping| *stopping), if !is_signalled => {
                    is_signalled = true;
                    // The child has not been reaped, so the id is still its own.
                    _ = child.id().and_then(|id| Pid::from_raw(id as i32)).map(|id| kill_process(id, Signal::TERM));
                }
            }
        }
        self.busy.send_if_modified(|busy| std::mem::take(&mut busy[self.index]));
        Ok(Death { status: child.wait().await?, took_a_job, last_words })
    }

    fn end_of_log(&self) -> String {
        let last_line = |log: &PathBuf| {
            Some(format!("; {} ends: {:.500}", log.display(), std::fs::read_to_string(log).ok()?.lines().last()?))
        };
        self.log.as_ref().and_then(last_line).unwrap_or_default()
    }
}
