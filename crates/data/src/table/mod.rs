//! Any data file as rows of cells. Every command reads through here, and only [`Layout::completed`] guesses.

mod delimited;
pub mod folder;
pub mod json;
mod parquet;
mod xlsx;

use crate::text;
use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, Read};
use std::{ops::ControlFlow, path::Path};

/// A file's format is judged by so much of its start.
const SAMPLE_BYTES: u64 = 64 << 10;

/// How a task's files are written. What is left out follows from each file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Layout {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<FileFormat>,
    /// Between the cells of a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<char>,
    /// Whether quotes may enclose a cell. With false they are plain text, and each line is a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quotes: Option<bool>,
    /// Whether a row names the columns, where they are given by position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<bool>,
    /// Such as "windows-1252" or "shift_jis". The default is UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "text::read_encoding")]
    #[schemars(with = "Option<String>")]
    pub encoding: Option<&'static Encoding>,
    /// The sheet of a workbook, or the named array of a JSON file, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sheet: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Csv,
    Tsv,
    Jsonl,
    Json,
    Parquet,
    Xlsx,
    /// A label, a space, and the text.
    Lines,
    /// A text on each line, with no label.
    Text,
    /// A folder with a file or a folder for each class.
    Classes,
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
}

/// What the reader is looking for, which settles most of what a file leaves open.
pub struct Wanted<'a> {
    /// Of the columns that are asked for by name. A lone text goes by the last.
    pub names: Vec<String>,
    pub is_label: &'a dyn Fn(&str) -> bool,
    /// For a file that neither its name nor its start shows to be anything else.
    pub fallback: FileFormat,
}

/// It may take the row's cells.
pub type Each<'a> = &'a mut dyn FnMut(&mut Row) -> Result<ControlFlow<()>>;

impl Field {
    pub fn text(&self) -> &str {
        if let Field::Text(text) = self { text } else { "" }
    }
}

impl<'a> Row<'a> {
    fn of(names: &[&'a str], cells: impl IntoIterator<Item = impl Into<String>>) -> Row<'a> {
        Row {
            names: names.into(),
            cells: cells.into_iter().map(|cell| Field::Text(cell.into())).collect(),
            class_names: &[],
        }
    }

    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| **cell == Field::Nested || !cell.text().trim().is_empty()).count()
    }
}

impl Wanted<'_> {
    pub fn anything() -> Wanted<'static> {
        Wanted { names: Vec::new(), is_label: &|_| false, fallback: FileFormat::Lines }
    }

    pub(crate) fn is_among(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        names.into_iter().any(|name| self.names.iter().any(|own| plain_name(own) == plain_name(name.as_ref())))
    }
}

/// Names match whatever their letter case, spaces and underscores.
pub fn plain_name(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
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
        "xlsx" | "xlsm" => FileFormat::Xlsx,
        _ => return None,
    })
}

impl Layout {
    pub fn is_default(&self) -> bool {
        *self == Layout::default()
    }

    /// The same with its format, and any separator, as the file shows them.
    pub fn completed(&self, path: &Path, wanted: &Wanted) -> Result<Layout> {
        let named =
            self.format.or_else(|| if path.is_dir() { Some(FileFormat::Classes) } else { format_by_name(path) });
        if let Some(FileFormat::Parquet | FileFormat::Xlsx | FileFormat::Classes) = named {
            return Ok(Layout { format: named, ..self.clone() });
        }
        let (mut start, text) = (Vec::new(), text::unpacked(path, self.encoding)?);
        text.take(SAMPLE_BYTES).read_to_end(&mut start).with_context(|| format!("cannot read {}", path.display()))?;
        let is_archive = start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xd0\xcf\x11\xe0");
        ensure!(
            !is_archive,
            "{}: it is a spreadsheet or an archive; save it as .xlsx or CSV, or unpack it",
            path.display()
        );
        Ok(self.by_start(named, &String::from_utf8_lossy(&start), wanted))
    }

    fn by_start(&self, named: Option<FileFormat>, start: &str, wanted: &Wanted) -> Layout {
        let (mut layout, start) = (self.clone(), start.trim_start());
        let opens =
            |first, next: &[char]| start.strip_prefix(first).is_some_and(|rest| rest.trim_start().starts_with(next));
        let first_word = start.split_whitespace().next().unwrap_or("");
        layout.format = Some(match named {
            Some(FileFormat::Jsonl) if !start.starts_with('[') => FileFormat::Jsonl,
            Some(FileFormat::Json | FileFormat::Jsonl) => json::format_of(start),
            None if opens('{', &['"']) || opens('[', &['{']) => json::format_of(start),
            Some(format @ (FileFormat::Lines | FileFormat::Text)) => format,
            _ if self.separator.is_none()
                && first_word.starts_with("__label__")
                && !first_word.contains(delimited::SEPARATORS)
                && !start.contains('\t') =>
            {
                FileFormat::Lines
            }
            _ => {
                layout.separator = self.separator.or_else(|| delimited::separator(start, named, wanted));
                layout
                    .separator
                    .map_or(wanted.fallback, |it| if it == '\t' { FileFormat::Tsv } else { FileFormat::Csv })
            }
        });
        layout
    }
}

/// Calls `each` on every row that is not empty. Its errors gain the file and the place.
pub fn for_each_row(path: &Path, layout: &Layout, wanted: &Wanted, each: Each) -> Result<()> {
    if path.metadata().is_ok_and(|facts| !facts.is_file() && !facts.is_dir()) {
        return for_each_piped_row(path, text::open(path)?, layout, wanted, each);
    }
    let (mut layout, open) = (layout.completed(path, wanted)?, || text::unpacked(path, layout.encoding));
    if layout.separator == Some('\t') && layout.quotes.is_none() {
        layout.quotes = Some(delimited::has_quoted_cells(open, wanted)?);
    }
    let each: Each =
        &mut |row| if row.names.is_empty() && row.filled() == 0 { Ok(ControlFlow::Continue(())) } else { each(row) };
    match layout.format {
        Some(FileFormat::Parquet) => parquet::for_each_row(path, each),
        Some(FileFormat::Xlsx) => xlsx::for_each_row(path, layout.sheet.as_deref(), each),
        Some(FileFormat::Classes) => folder::for_each_row(path, layout.encoding, lone_text(wanted), each),
        _ => in_text(path, open()?, &layout, wanted, each),
    }
}

/// The same for bytes that come only once. They are judged by their first line, so that each row can be answered as it comes.
pub fn for_each_piped_row(name: &Path, pipe: impl Read, layout: &Layout, wanted: &Wanted, each: Each) -> Result<()> {
    let (mut text, mut start) = (std::io::BufReader::new(text::decoded(pipe, layout.encoding)), Vec::new());
    while matches!(start.trim_ascii(), b"" | b"[")
        && text.by_ref().take(SAMPLE_BYTES).read_until(b'\n', &mut start)? > 0
    {}
    let first = String::from_utf8_lossy(&start);
    let is_row =
        serde_json::from_str::<serde_json::Map<_, _>>(&first).is_ok_and(|it| it.values().any(|it| it.is_string()));
    let layout = layout.by_start(layout.format.or(is_row.then_some(FileFormat::Jsonl)), &first, wanted);
    in_text(name, (&start[..]).chain(text), &layout, wanted, each)
}

fn in_text(path: &Path, text: impl BufRead, layout: &Layout, wanted: &Wanted, each: Each) -> Result<()> {
    let name = lone_text(wanted);
    match (layout.format, layout.separator) {
        (Some(FileFormat::Jsonl), _) => json::for_each_line(path, text, each),
        (Some(FileFormat::Json), _) => json::for_each_in_document(path, text, layout.sheet.as_deref(), wanted, each),
        (Some(FileFormat::Text), _) => by_line(path, text, |line| each(&mut Row::of(&[name], [line]))),
        (Some(FileFormat::Lines), _) => by_line(path, text, |line| {
            let (label, text) = line.trim_start().split_once(char::is_whitespace).unwrap_or((line, ""));
            ensure!(!text.trim_start().starts_with("__label__"), crate::MULTI_LABEL);
            each(&mut Row::of(&[crate::LABEL, "text"], [label, text]))
        }),
        (_, Some(separator)) if layout.quotes == Some(false) => by_line(path, text, |line| {
            each(&mut Row::of(&[], line.split(separator).map(delimited::unquoted).collect_vec()))
        }),
        (_, separator) => delimited::for_each_row(path, text, separator.unwrap_or(','), each),
    }
}

fn lone_text<'w>(wanted: &'w Wanted) -> &'w str {
    wanted.names.last().filter(|name| *name != crate::LABEL).map_or("text", String::as_str)
}

fn by_line(path: &Path, text: impl BufRead, mut each: impl FnMut(&str) -> Result<ControlFlow<()>>) -> Result<()> {
    for (number, line) in text::lines(text) {
        if line.and_then(|line| each(&line)).with_context(|| at_line(path, number))?.is_break() {
            break;
        }
    }
    Ok(())
}

fn at_line(path: &Path, number: u64) -> String {
    format!("{}, line {number}", path.display())
}
