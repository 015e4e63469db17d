//! A user's file with one JSON object on each line.

use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

pub const MAX_LINE_BYTES: u64 = 1 << 20;

/// `parse` gets each line that is not blank, and its place among those, from 1. Its errors gain the file and the line.
pub fn read<T>(path: &Path, mut parse: impl FnMut(&str, u32) -> Result<T>) -> Result<Vec<T>> {
    let file = File::open(path)
        .with_context(|| format!("cannot open {} (paths are relative to the sweep file)", path.display()))?;
    let mut reader = BufReader::new(file);
    let (mut rows, mut line) = (Vec::new(), String::new());
    for number in 1u64.. {
        let place = || format!("{}, line {number}", path.display());
        line.clear();
        let length = reader.by_ref().take(MAX_LINE_BYTES + 1).read_line(&mut line);
        let length = length.with_context(|| format!("{}: expected a JSON Lines file saved as UTF-8", place()))?;
        ensure!(
            length as u64 <= MAX_LINE_BYTES,
            "{}: longer than the limit of 1 MiB; put each row on its own line",
            place()
        );
        if length == 0 {
            break;
        }
        let content = line.trim_start_matches('\u{feff}').trim();
        if !content.is_empty() {
            rows.push(parse(content, rows.len() as u32 + 1).with_context(place)?);
        }
    }
    ensure!(!rows.is_empty(), "{} has no rows; write one JSON object per line", path.display());
    Ok(rows)
}
