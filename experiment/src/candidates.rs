//! The rewrites of each row's text, and the user's file of them.

use crate::data::text::{self, lines};
use crate::rows::Example;
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{collections::HashMap, io::BufReader, path::Path};

pub const MAX_CANDIDATES: usize = 10;

/// One row's rewrites, in the order in which they are tried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidates {
    pub row: u32,
    pub text: String,
    pub candidates: Vec<(String, Option<Rejection>)>,
}

/// The filters, in the order in which they apply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rejection {
    Repeat,
    Length,
    Meaning,
    Negation,
    Antonym,
    Number,
}

impl Rejection {
    pub const ALL: [Rejection; 6] =
        [Self::Repeat, Self::Length, Self::Meaning, Self::Negation, Self::Antonym, Self::Number];
}

impl Candidates {
    pub fn survivors(&self) -> Vec<&str> {
        self.candidates.iter().filter(|(_, rejection)| rejection.is_none()).map(|(text, _)| text.as_str()).collect()
    }
}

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
