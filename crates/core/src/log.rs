//! The log of a process that stays up. A command's plain messages to its user go through [`note!`](crate::note).

use tracing_subscriber::{filter::Targets, prelude::*};

/// Sends the events of prefixlab's own crates to standard error, with their time and level.
pub fn start() {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false).with_target(false);
    // Reporting a failed write would panic when standard error is a closed pipe or a file on a full disk.
    let _ = tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(Targets::new().with_target("prefixlab", tracing::Level::INFO))
        .try_init();
}

/// The last warning of a loop that keeps trying, so that one cause is logged once.
#[derive(Default)]
pub struct LastWarning(String);

impl LastWarning {
    /// Returns whether `text` was new.
    pub fn warn(&mut self, text: &str) -> bool {
        let is_new = std::mem::replace(&mut self.0, text.into()) != text;
        if is_new {
            tracing::warn!("{text}");
        }
        is_new
    }
}
