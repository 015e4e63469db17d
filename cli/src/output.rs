//! Standard output, which holds results alone.

use anyhow::Result;
use prefixlab_report::format::{self, Format};
use prefixlab_report::sheet::Sheet;
use std::io::Write;

#[derive(Debug, thiserror::Error)]
#[error("nobody is reading the output")]
pub struct Unread;

pub fn say(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(Unread.into()),
        written => Ok(written?),
    }
}

pub fn print(sheet: impl Into<Sheet>, format: Format) -> Result<()> {
    say(&format::render(&sheet.into(), format)?)
}
