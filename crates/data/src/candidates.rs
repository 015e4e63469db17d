//! The user's file of rewrites for each row's text.

use crate::text;
use crate::text::lines;
use anyhow::{Context, Result, anyhow, ensure};
use prefixlab_core::rows::Example;
use serde::Deserialize;
use serde_json::Value;
use std::{collections::HashMap, io::BufReader, path::Path};

pub const MAX_CANDIDATES: usize = 10;

#[derive(Deserialize)]
struct Line {
    id: Value,
    text: String,
    candidates: Vec<String>,
}

/// By row. `rows` are those in use, of the `rows_in_file` that the data file has.
pub fn read(path: &Path, rows: &[Example], rows_in_file: usize) -> Result<HashMap<u32, Vec<String>>> {
    let clean: HashMap<_, _> = rows.iter().map(|it| (it.row, it.text.trim())).collect();
    let mut found = HashMap::new();
    let mut add = |line: &str| {
        let Line { id, text, candidates } = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column", " at column");
            anyhow!(r#"{cause}; write each row as {{"id": 1, "text": "…", "candidates": ["…"]}}"#)
        })?;
        let row = id.as_str().map_or(id.to_string(), |text| text.trim().into()).parse().ok();
        let row: u32 = row.filter(|&row| (1..=rows_in_file).contains(&(row as usize))).with_context(|| {
            format!("unknown id {id}; give the row's place in the data file, from 1 to {rows_in_file}")
        })?;
        let expected = clean.get(&row).copied().unwrap_or(text.trim());
        ensure!(
            expected == text.trim(),
            "`text` is not that of row {row}, which is \"{expected:.200}\"; ids count the data file's rows from 1"
        );
        ensure!(candidates.len() <= MAX_CANDIDATES, "more than {MAX_CANDIDATES} candidates; keep the first ones");
        ensure!(found.insert(row, candidates).is_none(), "the id {row} is repeated; join the two lines");
        Ok(())
    };
    for (number, line) in lines(BufReader::new(text::decoded(text::open(path)?, None))) {
        line.and_then(|line| add(&line)).with_context(|| format!("{}, line {number}", path.display()))?;
    }
    ensure!(!found.is_empty(), "{} has no rows; write one JSON object per line", path.display());
    Ok(found)
}
