//! What the end-to-end tests share: a project folder with a tiny model, real processes, and stand-ins.

pub mod browser;
pub mod gpu;
pub mod http;
mod process;
mod project;
pub mod proxy;
pub mod stand_in;

use std::io::Write;
use std::time::{Duration, Instant};

pub use process::{Process, children, is_alive, signal};
pub use project::{Printed, Project, binary};

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(30));
    }
}

/// Says so past the test harness, which would hide it.
pub fn skip(why: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {why}");
}

/// A program that not every machine has. Without it a test is skipped, unless `PREFIXLAB_NO_SKIPS` is set, as in CI.
pub fn needs_program(name: &str) -> Option<std::path::PathBuf> {
    let found = which::which(name).ok();
    if found.is_none() {
        assert!(std::env::var_os("PREFIXLAB_NO_SKIPS").is_none(), "`{name}` is not installed");
        skip(&format!("`{name}` is not installed"));
    }
    found
}
