//! Runs the user's program in a folder of its own, and leaves nothing of it behind.

use super::Program;
use crate::job::{Context, Worker};
use anyhow::{Context as _, Result, anyhow, bail, ensure};
use prefixlab_core::artifacts::stays_inside;
use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel, sync_channel};
use std::time::{Duration, Instant};
use std::{fs, thread};

const MAX_LINE_BYTES: u64 = 64 << 20;
/// Of its standard error, the log takes this many lines as they come, and as many from the end.
const LOGGED_LINES: usize = 100;
const LOGGED_LINE_BYTES: u64 = 2000;
const TICK: Duration = Duration::from_millis(50);
/// For it to exit once its work is done, or its output is closed.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

pub struct Running<'a> {
    worker: &'a dyn Worker,
    child: Child,
    /// Leads the program's process group, and kills it when its own input closes. That happens however the worker
    /// ends, even by `kill -9`.
    reaper: Child,
    input: Option<Sender<String>>,
    output: Receiver<Vec<u8>>,
    /// The end of its standard error, once that closes.
    last_errors: Receiver<Vec<String>>,
    timeout: f64,
    progressed: Instant,
    _folder: tempfile::TempDir,
}

impl<'a> Running<'a> {
    pub fn start(program: &Program, cx: &Context<'a>) -> Result<Running<'a>> {
        cx.worker.allow_outside()?;
        let folder = tempfile::tempdir().context("cannot make a folder for the program; set TMPDIR")?;
        for file in &program.files {
            ensure!(stays_inside(&file.path), "the program's file {} lies outside its folder", file.path.display());
            let path = folder.path().join(&file.path);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(&path, cx.bytes(&file.content)?).with_context(|| format!("cannot write {}", path.display()))?;
            fs::set_permissions(&path, fs::Permissions::from_mode(if file.executable { 0o700 } else { 0o600 }))?;
        }
        let (name, arguments) = program.command.split_first().context("the command is empty")?;
        let mut reaper = Command::new("sh");
        reaper.args(["-c", "read line; kill -9 0"]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut reaper = reaper.spawn().context("cannot start `sh`")?;
        let mut command = Command::new(if name.contains('/') { folder.path().join(name) } else { name.into() });
        command.args(arguments).current_dir(folder.path()).process_group(reaper.id() as i32);
        command.env("PYTHONUNBUFFERED", "1").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            let _ = reaper.wait();
            anyhow!("cannot start `{name}`: {error}; it must be executable, and on the worker or beside the sweep file")
        })?;

        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.context("the program has no pipes")?;
        let ((input, said), (heard, output), (ended, last_errors)) = (channel::<String>(), sync_channel(16), channel());
        // Each pipe has a thread, so that a program that neither reads nor writes cannot block the job.
        thread::spawn(move || said.iter().try_for_each(|line| stdin.write_all((line + "\n").as_bytes())));
        thread::spawn(move || lines(stdout, MAX_LINE_BYTES).try_for_each(|line| heard.send(line)));
        let log = cx.worker.logger();
        thread::spawn(move || ended.send(log_start_and_keep_end(stderr, log)));
        let (timeout, progressed) = (program.timeout, Instant::now());
        Ok(Running {
            worker: cx.worker,
            child,
            reaper,
            input: Some(input),
            output,
            last_errors,
            timeout,
            progressed,
            _folder: folder,
        })
    }

    /// Ends the program. A failure gains the last thing that it said on standard error.
    pub fn finish<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.input = None;
        let status = outcome.is_ok().then(|| self.exit_status()).flatten();
        self.kill();
        let last_errors = self.last_errors.recv_timeout(Duration::from_secs(1)).unwrap_or_default();
        let outcome = match status.filter(|status| !status.success()) {
            Some(status) => Err(anyhow!("the program ended with {status}")),
            None => outcome,
        };
        match last_errors.iter().rfind(|line| !line.is_empty()) {
            Some(last) => outcome
                .map_err(|error| anyhow!("{error:#}; its standard error, which is in the log, ends: {last:.300}")),
            None => outcome,
        }
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        let started = Instant::now();
        while started.elapsed() < EXIT_LIMIT && matches!(self.child.try_wait(), Ok(None)) {
            thread::sleep(Duration::from_millis(2));
        }
        self.child.try_wait().ok().flatten()
    }

    fn kill(&mut self) {
        // Waiting for the reaper closes its input.
        let _ = (self.reaper.wait(), self.child.kill(), self.child.wait());
    }

    pub fn say(&mut self, line: serde_json::Value) {
        let _ = self.input.as_ref().map(|input| input.send(line.to_string()));
    }

    /// Its next line, which must be one of the forms in `expected`.
    pub fn hear<T: serde::de::DeserializeOwned>(&mut self, expected: &str) -> Result<T> {
        let line = self.next_line()?;
        serde_json::from_str(&line).map_err(|_| {
            let start = format!("{line:.200}");
            anyhow!("the program printed {start:?}; each line must be {expected}, and all else goes to standard error")
        })
    }

    /// It is an error if the program has ended, or has made no progress for too long.
    fn next_line(&mut self) -> Result<String> {
        loop {
            self.worker.go_on()?;
            ensure!(
                self.progressed.elapsed().as_secs_f64() < self.timeout,
                "the program made no progress for {} s; flush its output after each line, or raise `timeout`",
                self.timeout
            );
            match self.output.recv_timeout(TICK) {
                Ok(line) if line.len() as u64 >= MAX_LINE_BYTES => {
                    bail!("the program printed a line past the limit of 64 MiB; ask in smaller batches")
                }
                Ok(line) if line.trim_ascii().is_empty() => {}
                Ok(line) => return String::from_utf8(line).context("the program printed a line that is not UTF-8"),
                // Something that it started may keep its output open.
                Err(RecvTimeoutError::Timeout) if self.child.try_wait()?.is_some() => drop(self.reaper.wait()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => match self.exit_status() {
                    Some(status) => bail!("the program ended with {status}"),
                    None => bail!("the program closed its output"),
                },
            }
        }
    }

    /// Starts the wait for progress anew.
    pub fn made_progress(&mut self) {
        self.progressed = Instant::now();
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A longer line comes in pieces of `limit` bytes.
fn lines(pipe: impl Read, limit: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut reader = BufReader::new(pipe);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        reader.by_ref().take(limit).read_until(b'\n', &mut line).is_ok_and(|length| length > 0).then_some(line)
    })
}

fn log_start_and_keep_end(stderr: impl Read, log: impl Fn(String)) -> Vec<String> {
    let (mut last, mut count) = (VecDeque::new(), 0);
    for line in lines(stderr, LOGGED_LINE_BYTES).map(|line| String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
    {
        count += 1;
        if count <= LOGGED_LINES {
            log(format!("stderr: {line}"));
        } else {
            last.pop_front();
        }
        last.push_back(line);
    }
    if count > 2 * LOGGED_LINES {
        log(format!("{} lines of standard error are left out", count - 2 * LOGGED_LINES));
    }
    last.iter().skip((2 * LOGGED_LINES).saturating_sub(count)).for_each(|line| log(format!("stderr: {line}")));
    last.into()
}
