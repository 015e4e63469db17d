//! CSV and its kin, and lines of a label, a space and a text.

use super::{Each, Field, FileFormat, Row, at_line};
use crate::text::{MAX_ROW_BYTES, Meter, NOT_UTF_8, TOO_LONG, lines};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::{io::BufRead, path::Path};

const SEPARATORS: [char; 4] = [',', '\t', ';', '|'];

fn reader<R: std::io::Read>(text: R, separator: char) -> csv::Reader<R> {
    csv::ReaderBuilder::new().delimiter(separator as u8).has_headers(false).flexible(true).from_reader(text)
}

/// The separator that gives most rows the same count of cells, or `None` for lines that start with a label.
pub fn separator(start: &str, named: Option<FileFormat>) -> Option<char> {
    let evenness = |separator: char| {
        let of_records =
            reader(start.as_bytes(), separator).into_byte_records().flatten().map(|record| record.len()).collect_vec();
        let of_lines = start
            .lines()
            .filter(|line| !line.trim().is_empty())
            .map(|line| line.split(separator).count())
            .collect_vec();
        let share = |counts: Vec<usize>| {
            let commonest = counts.iter().filter(|&&count| count > 1).counts().into_values().max().unwrap_or(0);
            commonest as f64 / counts.len().max(1) as f64
        };
        share(of_records).max(if separator == '\t' { share(of_lines) } else { 0.0 })
    };
    let own = if named == Some(FileFormat::Csv) { ',' } else { '\t' };
    let scored = SEPARATORS.into_iter().map(|separator| (evenness(separator), separator == own, separator));
    let (share, _, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;

    let first_words = start.lines().filter_map(|line| line.split_whitespace().next()).collect_vec();
    let starts_with_labels = 2 * first_words.iter().unique().count() <= first_words.len().max(4)
        && !first_words.iter().any(|word| word.contains(SEPARATORS));
    match named {
        Some(_) => Some(if share > 0.5 { best } else { own }),
        None => (share > 0.5 && (best == '\t' || !starts_with_labels || (share >= 0.95 && first_words.len() >= 20)))
            .then_some(best),
    }
}

pub fn for_each_row<R: BufRead>(
    path: &Path,
    separator: char,
    meter: &Meter,
    open: impl Fn() -> Result<R>,
    each: Each,
) -> Result<()> {
    ensure!(
        separator.is_ascii() && !"\"\r\n".contains(separator),
        "{}: `separator` must be one ASCII mark, such as \";\"",
        path.display()
    );
    if separator == '\t' && has_a_row_to_a_line(open()?, meter) {
        return for_each_split(path, open()?, each, |line| line.split('\t').map(unquoted).collect());
    }
    let (mut reader, mut record) = (reader(open()?, separator), csv::ByteRecord::new());
    loop {
        let started = reader.position().line();
        if !reader.read_byte_record(&mut record).with_context(|| at_line(path, started))? {
            return Ok(());
        }
        let mut handle = || {
            ensure!(record.as_slice().len() <= MAX_ROW_BYTES, TOO_LONG);
            let cells = record.iter().map(|cell| Some(Field::Text(str::from_utf8(cell).ok()?.into())));
            each(&mut Row {
                cells: cells.collect::<Option<_>>().context(NOT_UTF_8)?,
                separator: Some(separator),
                ..Row::default()
            })
        };
        // The reader's own count is of where the record before ended, which is not past blank lines or CRLF's LF.
        let place = || {
            at_line(
                path,
                open().ok().and_then(|text| first_line(text, record.position()?.byte(), meter)).unwrap_or(started),
            )
        };
        if handle().with_context(place)?.is_break() {
            return Ok(());
        }
    }
}

/// The number of the first line with text on it from an offset on.
fn first_line(text: impl BufRead, offset: u64, meter: &Meter) -> Option<u64> {
    let (mut number, mut before) = (1, 0);
    for (place, byte) in (0..).zip(text.bytes()) {
        let byte = byte.ok()?;
        if place >= offset && !b"\r\n".contains(&byte) {
            break;
        }
        number += u64::from(byte == b'\r' || (byte == b'\n' && before != b'\r'));
        before = byte;
        meter.end_row();
    }
    Some(number)
}

/// Most files with tabs use no quoting, and a quote that opens a text is part of it. Only a file whose lines are
/// uneven, past any title, has quoted cells that run over several.
fn has_a_row_to_a_line(text: impl BufRead, meter: &Meter) -> bool {
    let lines = lines(text).map_while(|(_, line)| line.ok()).inspect(|_| meter.end_row());
    let counts = lines.map(|line| (line.matches('\t').count(), line.starts_with('"') || line.contains("\t\"")));
    let mut counts = counts.skip_while(|&(tabs, opens_a_quote)| tabs == 0 && !opens_a_quote).map(|(tabs, _)| tabs);
    counts.all_equal()
}

/// A cell that is quoted from end to end, as a spreadsheet does it, loses those quotes.
fn unquoted(cell: &str) -> String {
    let inside = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside
        .filter(|inside| !inside.replace("\"\"", "").contains('"'))
        .map_or(cell.into(), |inside| inside.replace("\"\"", "\""))
}

pub fn for_each_line(path: &Path, text: impl BufRead, each: Each) -> Result<()> {
    let split = |line: &str| {
        let (label, text) = line.trim_start().split_once(char::is_whitespace).unwrap_or((line, ""));
        vec![label.into(), text.into()]
    };
    for_each_split(
        path,
        text,
        &mut |row| {
            each(&mut Row {
                names: vec![crate::LABEL, "text"],
                cells: std::mem::take(&mut row.cells),
                ..Row::default()
            })
        },
        split,
    )
}

fn for_each_split(path: &Path, text: impl BufRead, each: Each, split: impl Fn(&str) -> Vec<String>) -> Result<()> {
    for (number, line) in lines(text) {
        let flow = line.and_then(|line| {
            each(&mut Row { cells: split(&line).into_iter().map(Field::Text).collect(), ..Row::default() })
        });
        if flow.with_context(|| at_line(path, number))?.is_break() {
            break;
        }
    }
    Ok(())
}
