//! Any data file as rows of cells.

mod delimited;
pub mod json;
mod parquet;

use crate::text::Meter;
use anyhow::{Context, Result};
use encoding_rs::Encoding;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::{ops::ControlFlow, path::Path};

/// A file's format is judged by so much of its start.
const SAMPLE_BYTES: u64 = 64 << 10;

/// What to say of a task's files where they are not read rightly without it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Layout {
    /// By default it follows from the file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<FileFormat>,
    /// Between the cells of a row. By default it follows from the file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<char>,
    /// Whether a row names the columns, where they are given by position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<bool>,
    /// Such as "windows-1252" or "shift_jis". The default is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub encoding: Option<&'static Encoding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Csv,
    Tsv,
    Jsonl,
    Json,
    Parquet,
    /// A label, a space, and the text.
    Lines,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    Text(String),
    /// A list or an object.
    Nested,
}

#[derive(Default)]
pub struct Row<'a> {
    /// One for each cell, in formats that name them. In the others a header is a row like any.
    pub names: Vec<&'a str>,
    pub cells: Vec<Field>,
    /// For each cell, the names that its numbers stand for, where the file says.
    pub class_names: &'a [Vec<String>],
    /// Where quotes can hide it.
    pub separator: Option<char>,
}

/// It may take the row's cells.
pub type Each<'a> = &'a mut dyn FnMut(&mut Row) -> Result<ControlFlow<()>>;

impl Layout {
    pub fn is_default(&self) -> bool {
        *self == Layout::default()
    }
}

impl Field {
    pub fn text(&self) -> &str {
        if let Field::Text(text) = self { text } else { "" }
    }
}

impl Row<'_> {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| **cell == Field::Nested || !cell.text().trim().is_empty()).count()
    }
}

/// The format that a file's name promises, if any.
pub fn format_by_name(path: &Path) -> Option<FileFormat> {
    let name = path.file_name()?.to_str()?.to_lowercase();
    Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
        "csv" => FileFormat::Csv,
        "tsv" | "tab" => FileFormat::Tsv,
        "jsonl" | "ndjson" => FileFormat::Jsonl,
        "json" => FileFormat::Json,
        "parquet" => FileFormat::Parquet,
        _ => return None,
    })
}

/// Calls `each` on every row that is not empty. Its errors gain the file and the place.
pub fn for_each_row(path: &Path, layout: &Layout, each: Each) -> Result<()> {
    let (named, meter) = (layout.format.or_else(|| format_by_name(path)), Meter::default());
    let each: Each = &mut |row| {
        meter.end_row();
        if row.filled() == 0 { Ok(ControlFlow::Continue(())) } else { each(row) }
    };
    if named == Some(FileFormat::Parquet) {
        return parquet::for_each_row(path, each);
    }
    let open = || meter.open(path, layout.encoding).inspect(|_| meter.end_row());
    let mut start = Vec::new();
    open()?.take(SAMPLE_BYTES).read_to_end(&mut start).with_context(|| format!("cannot read {}", path.display()))?;
    let start = String::from_utf8_lossy(&start);
    let office = "it is a spreadsheet or an archive; save or unpack it as CSV";
    anyhow::ensure!(!start.starts_with("PK\u{3}\u{4}"), "{}: {office}", path.display());

    let is_json = named.is_some_and(|format| [FileFormat::Json, FileFormat::Jsonl].contains(&format));
    match start.trim_start().chars().next() {
        Some('[') if is_json || (named.is_none() && start.trim_start()[1..].trim_start().starts_with('{')) => {
            json::for_each_in_array(path, open()?, each)
        }
        first if is_json || (named.is_none() && first == Some('{')) => json::for_each_line(path, open()?, each),
        _ if named == Some(FileFormat::Lines) => delimited::for_each_line(path, open()?, each),
        _ => match layout.separator.or_else(|| delimited::separator(&start, named)) {
            Some(separator) => delimited::for_each_row(path, separator, &meter, open, each),
            None => delimited::for_each_line(path, open()?, each),
        },
    }
}

fn at_line(path: &Path, number: u64) -> String {
    format!("{}, line {number}", path.display())
}
