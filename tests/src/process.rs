use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{fs, io};

/// A process that the test started. It is killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: PathBuf) -> io::Result<Process> {
        let file = fs::File::create(&log)?;
        Ok(Process { child: command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn()?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Both of its streams.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        crate::wait_until(&format!("{} says {text:?}", self.log.display()), || self.log().contains(text));
    }

    /// The address of the live page of a `run` or `serve`.
    pub fn page(&self) -> String {
        self.wait_for("watch it at ");
        self.log().split("watch it at ").nth(1).unwrap().lines().next().unwrap().into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        crate::wait_until("the process ends", || self.has_ended());
        self.child.wait().unwrap().code()
    }

    /// The worker process of a `prefixlab worker` or `run` that has one.
    pub fn worker(&self) -> u32 {
        let mut found = None;
        crate::wait_until("a worker process exists", || {
            found = children(self.id()).into_iter().find(|&child| is_alive(child));
            found.is_some()
        });
        found.unwrap()
    }

    pub fn peak_memory_bytes(&self) -> u64 {
        1024 * procfs::process::Process::new(self.id() as i32).unwrap().status().unwrap().vmhwm.unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}

/// Zombies included.
pub fn children(parent: u32) -> Vec<u32> {
    let all = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    all.filter(|stat| stat.ppid as u32 == parent).map(|stat| stat.pid as u32).collect()
}

pub fn is_alive(id: u32) -> bool {
    procfs::process::Process::new(id as i32).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

/// Only for processes that the test started, and their children.
pub fn signal(id: u32, signal: i32) {
    // SAFETY: it has no preconditions.
    unsafe { libc::kill(id as i32, signal) };
}
