//! CSV and its kin. The `csv` crate cannot tell when a quote is left open, which loses every row after it.

use super::{Each, FileFormat, Row, Wanted, at_line};
use crate::text::{Lines, MAX_ROW_BYTES, lines};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::{io::BufRead, path::Path};

pub const SEPARATORS: [char; 4] = [',', '\t', ';', '|'];
/// A header stands among the first so many rows.
const FIRST_ROWS: usize = 30;
const NOT_CLOSED: &str = "a quote in this row is not closed, so the rows after it would become part of it; close it, or write it twice. \
    If quotes are plain text in this file, add `quotes = false` (for `init` and `predict`, --quotes false)";

#[derive(Default)]
struct Record {
    cells: Vec<String>,
    /// Whether a standard writer could have written it.
    is_standard: bool,
}

/// From the quote at `at` to the one that closes it, which may stand on a later line.
fn quoted_cell(line: &mut String, at: &mut usize, lines: &mut Lines<impl BufRead>) -> Result<String> {
    let mut cell = String::new();
    *at += 1;
    loop {
        let Some(quote) = line[*at..].find('"').map(|quote| *at + quote) else {
            cell.extend([&line[*at..], lines.ending()?]);
            ensure!(cell.len() <= MAX_ROW_BYTES, NOT_CLOSED);
            (*line, *at) = (lines.next_line()?.context(NOT_CLOSED)?, 0);
            continue;
        };
        let is_doubled = line[quote + 1..].starts_with('"');
        cell += &line[*at..quote + usize::from(is_doubled)];
        *at = quote + 1 + usize::from(is_doubled);
        if !is_doubled {
            return Ok(cell);
        }
    }
}

/// Reads on from `line` to the end of its record.
fn record(mut line: String, lines: &mut Lines<impl BufRead>, separator: char) -> Result<Record> {
    let (mut record, mut at) = (Record { cells: Vec::new(), is_standard: true }, 0);
    loop {
        let is_quoted = line[at..].starts_with('"');
        let mut cell = if is_quoted { quoted_cell(&mut line, &mut at, lines)? } else { String::new() };
        let rest = line[at..].split(separator).next().unwrap_or("");
        match is_quoted {
            // That quote opens a cell of a later row.
            true if cell.contains(['\n', '\r']) && !rest.trim().is_empty() => bail!(NOT_CLOSED),
            true if !rest.is_empty() => {
                (cell, record.is_standard) =
                    (if rest.trim().is_empty() { cell } else { format!("\"{cell}\"{rest}") }, false)
            }
            true => {}
            false => (cell, record.is_standard) = (rest.into(), record.is_standard && !rest.contains('"')),
        }
        record.cells.push(cell);
        at += rest.len() + separator.len_utf8();
        if at > line.len() {
            return Ok(record);
        }
    }
}

/// Each record that is not blank, with the number of its first line.
fn records(text: impl BufRead, separator: char) -> impl Iterator<Item = (u64, Result<Record>)> {
    let mut lines = lines(text);
    std::iter::from_fn(move || {
        let (number, line) = lines.next()?;
        Some((number, line.and_then(|line| record(line, &mut lines, separator))))
    })
}

pub fn for_each_row(path: &Path, text: impl BufRead, separator: char, each: Each) -> Result<()> {
    ensure!(!"\"\r\n".contains(separator), "{}: `separator` must be one mark, such as \";\"", path.display());
    for (number, record) in records(text, separator) {
        if record
            .and_then(|record| each(&mut Row::of(&[], record.cells)))
            .with_context(|| at_line(path, number))?
            .is_break()
        {
            break;
        }
    }
    Ok(())
}

/// The one under which a header names a wanted column, or else the one that gives most rows the same count of cells.
pub fn separator(start: &str, named: Option<FileFormat>, wanted: &Wanted) -> Option<char> {
    let rows = |separator| records(start.as_bytes(), separator).map_while(|(_, record)| record.ok()).map(|it| it.cells);
    let own = if named == Some(FileFormat::Tsv) { '\t' } else { ',' };
    let is_plain_text = named.is_none() && wanted.fallback == FileFormat::Text;
    let is_header = |cells: &Vec<String>| {
        wanted.is_among(cells) && (!is_plain_text || cells.iter().all(|it| it.split(' ').count() <= 3))
    };
    let width = |separator| {
        Some((
            rows(separator).take(if is_plain_text { 1 } else { FIRST_ROWS }).find(is_header)?.len(),
            separator == own,
            separator,
        ))
    };
    let by_header = SEPARATORS.into_iter().filter_map(width).max().map(|it| it.2);
    if by_header.is_some() || is_plain_text {
        return by_header;
    }

    let share = |counts: Vec<usize>| {
        counts.iter().filter(|&&count| count > 1).counts().into_values().max().unwrap_or(0) as f64
            / counts.len().max(1) as f64
    };
    let lines = || start.lines().filter(|line| !line.trim().is_empty());
    let evenness = |separator| {
        let unquoted =
            if separator == '\t' { share(lines().map(|line| line.split('\t').count()).collect()) } else { 0.0 };
        share(rows(separator).map(|cells| cells.len()).collect()).max(unquoted)
    };
    let scored = SEPARATORS.into_iter().map(|separator| (evenness(separator), separator == own, separator));
    let (share, _, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
    // Lines that start with a label have commas too, but seldom as many in each.
    let first_words = lines().filter_map(|line| line.split_whitespace().next()).collect_vec();
    let starts_with_labels = 2 * first_words.iter().unique().count() <= first_words.len().max(4)
        && !first_words.iter().any(|word| word.contains(SEPARATORS));
    let is_table = named.is_some() || best == '\t' || !starts_with_labels || (share >= 0.95 && first_words.len() >= 20);
    (share > 0.5 && is_table).then_some(best).or(named.map(|_| own))
}

/// For a file with tabs. Many quote nothing, so that a quote which opens a text is part of it.
pub fn has_quoted_cells<R: BufRead>(open: impl Fn() -> Result<R>, wanted: &Wanted) -> Result<bool> {
    // Where a cell runs over lines that are each a labelled row, two stray quotes have met.
    let swallows = |cells: &[String]| {
        let is_row = |line: &str| line.split('\t').count() == cells.len() && line.split('\t').any(wanted.is_label);
        cells.iter().any(|cell| cell.contains('\n')) && cells.join("\t").lines().all(is_row)
    };
    if records(open()?, '\t').all(|(_, record)| record.is_ok_and(|it| it.is_standard && !swallows(&it.cells))) {
        return Ok(true);
    }
    let tabs = lines(open()?).map_while(|(_, line)| line.ok()).map(|line| line.matches('\t').count());
    Ok(!tabs.skip_while(|&tabs| tabs == 0).all_equal())
}

/// A cell that is quoted from end to end, as a spreadsheet does it, loses those quotes.
pub fn unquoted(cell: &str) -> String {
    let inside = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside
        .filter(|inside| !inside.replace("\"\"", "").contains('"'))
        .map_or(cell.into(), |inside| inside.replace("\"\"", "\""))
}
