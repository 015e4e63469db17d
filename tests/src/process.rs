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
        prefixlab_devices::proc_bytes(&format!("/proc/{}/status", self.id()), "VmHWM").unwrap()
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
    let ids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.filter(|&id| stat(id).is_some_and(|(_, of)| of == parent)).collect()
}

pub fn is_alive(id: u32) -> bool {
    stat(id).is_some_and(|(state, _)| state != "Z")
}

/// The process's state and parent.
fn stat(id: u32) -> Option<(String, u32)> {
    let text = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

/// Only for processes that the test started, and their children.
pub fn signal(id: u32, signal: i32) {
    // SAFETY: it has no preconditions.
    unsafe { libc::kill(id as i32, signal) };
}
