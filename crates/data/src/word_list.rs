//! A user's list of words: one on each line, with or without its count.

use crate::text::{lines, unpacked};
use anyhow::{Context, Result, ensure};
use std::path::Path;

const MOST_WORDS: usize = 2_000_000;

pub fn read(path: &Path) -> Result<Vec<(String, u64)>> {
    let entry = |line: String| {
        let mut fields = line.split(|c: char| c.is_whitespace() || ",;".contains(c)).filter(|field| !field.is_empty());
        let (word, count) =
            (fields.next().unwrap_or("").to_lowercase(), fields.next().map_or(Some(1), |count| count.parse().ok()));
        Ok((
            word,
            count
                .filter(|_| fields.next().is_none())
                .context("expected a word, and perhaps its count; remove any header")?,
        ))
    };
    let entries = lines(unpacked(path, None)?).take(MOST_WORDS + 1);
    let entries = entries
        .map(|(number, line)| line.and_then(entry).with_context(|| format!("{}, line {number}", path.display())));
    let entries = entries.collect::<Result<Vec<_>>>()?;
    ensure!(
        (1..=MOST_WORDS).contains(&entries.len()),
        "{} must list from 1 to {MOST_WORDS} words; keep the commonest",
        path.display()
    );
    Ok(entries)
}
