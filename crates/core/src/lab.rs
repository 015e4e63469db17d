//! The lab folder, and the lock that gives it to one coordinator.

use crate::artifacts::Artifacts;
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// `statfs` types of NFS, Lustre, GPFS, BeeGFS, Ceph, CIFS, SMB2, AFS, PanFS, WekaFS, 9P and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 12] = [
    0x6969,
    0x0bd0_0bd0,
    0x4750_4653,
    0x1983_0326,
    0x00c3_6400,
    0xff53_4d42,
    0xfe53_4d42,
    0x5346_414f,
    0xaad7_aaea,
    0x1803_1977,
    0x0102_1997,
    0x6573_5546,
];

#[derive(Clone, Debug)]
pub struct Lab {
    pub folder: PathBuf,
}

/// Whether a coordinator outlives one sweep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerMode {
    /// It takes up every unfinished sweep, and keeps its secrets from one start to the next.
    Serve,
    /// Only its own workers can reach it.
    Run,
}

/// The kernel lets it go when the process ends, however that happens.
pub struct LabLock {
    _file: File,
}

impl Lab {
    /// The folder that holds an access file. It is a lab only if its database is there.
    pub fn around(access_file: &Path) -> Lab {
        Lab { folder: access_file.with_file_name("") }
    }

    pub fn database(&self) -> PathBuf {
        self.folder.join("results.db")
    }

    pub fn artifacts(&self) -> Artifacts {
        Artifacts::at(self.folder.join("artifacts"))
    }

    pub fn logs(&self) -> PathBuf {
        self.folder.join("logs")
    }

    pub fn access_file(&self, mode: ServerMode) -> PathBuf {
        self.folder.join(if mode == ServerMode::Serve { "access.toml" } else { "run-access.toml" })
    }

    pub fn lock(&self) -> Result<LabLock> {
        let create = || {
            fs::create_dir_all(self.logs())?;
            File::options().read(true).append(true).create(true).open(self.lock_file())
        };
        let mut file = create().with_context(|| {
            format!("cannot write in {}; choose another lab folder with --dir", self.folder.display())
        })?;
        match whole_file_lock(&file, libc::F_OFD_SETLK) {
            Ok(_) => {
                // Only a courtesy to the next one, which a full disk must not turn into an error.
                let holder = format!("process {} on {}", std::process::id(), gethostname::gethostname().display());
                let _ = file.set_len(0).and_then(|()| file.write_all(holder.as_bytes()));
                Ok(LabLock { _file: file })
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => bail!(
                "{} is in use by another coordinator ({}); stop that one, hand it the sweep with `prefixlab submit`, \
                 or choose another --dir",
                self.database().display(),
                fs::read_to_string(self.lock_file()).unwrap_or_default()
            ),
            Err(error) => bail!(
                "cannot lock {} ({error}); put the lab on a file system that has locks",
                self.lock_file().display()
            ),
        }
    }

    /// The access file of the coordinator that holds the lab, if one does.
    pub fn live_access_file(&self) -> Option<PathBuf> {
        let holder = File::open(self.lock_file()).and_then(|file| whole_file_lock(&file, libc::F_OFD_GETLK));
        let is_held = holder.is_ok_and(|lock| i32::from(lock.l_type) != libc::F_UNLCK);
        let files = [ServerMode::Run, ServerMode::Serve].map(|mode| self.access_file(mode));
        files.into_iter().find(|file| is_held && file.exists())
    }

    /// SQLite's write-ahead log needs shared memory, which such a file system does not give across machines.
    pub fn is_on_network(&self) -> bool {
        std::env::var_os("PREFIXLAB_NETWORK_FS").is_some_and(|value| value == "1")
            || rustix::fs::statfs(&self.folder).is_ok_and(|facts| NETWORK_FILE_SYSTEMS.contains(&(facts.f_type as u32)))
    }

    fn lock_file(&self) -> PathBuf {
        self.folder.join("coordinator.lock")
    }
}

/// Takes or tests a record lock. `flock` would not do: on GPFS, and on an NFS server itself, other machines do not
/// see it.
fn whole_file_lock(file: &File, command: i32) -> std::io::Result<libc::flock> {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0 {
        Ok(lock)
    } else {
        Err(std::io::Error::last_os_error())
    }
}
