//! JSON Lines and arrays, which are read a row at a time, and one object that holds a whole table.

use super::{Each, Field, FileFormat, Row, Wanted, by_line};
use crate::text::{MAX_ROW_BYTES, TOO_LONG};
use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use serde::de::{DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};
use serde_json::{Map, Value};
use std::io::{self, BufRead, BufReader, Read};
use std::{marker::PhantomData, ops::ControlFlow, path::Path};

type Object = Map<String, Value>;

/// Lines, if a whole object stands on the first and more follows.
pub fn format_of(start: &str) -> FileFormat {
    let (first, rest) = start.split_once(['\n', '\r']).unwrap_or((start, ""));
    let is_whole = serde_json::from_reader::<_, Object>(Strict::new(first.as_bytes())).is_ok();
    if is_whole && !rest.trim().is_empty() { FileFormat::Jsonl } else { FileFormat::Json }
}

pub fn for_each_line(path: &Path, text: impl BufRead, each: Each) -> Result<()> {
    by_line(path, text, |line| {
        let line = line.trim_start_matches('\u{feff}');
        let object = serde_json::from_str(line).or_else(|_| serde_json::from_reader(Strict::new(line.as_bytes())));
        let remedy = r#"write each row on one line as {"text": "…", "label": "…"}, or all of them as one array"#;
        in_object(object.map_err(|error| anyhow!("not a JSON object (column {}); {remedy}", error.column()))?, each)
    })
}

pub fn for_each_in_document(
    path: &Path,
    mut text: impl BufRead,
    sheet: Option<&str>,
    wanted: &Wanted,
    each: Each,
) -> Result<()> {
    let (is_array, mut number) = (text.fill_buf()?.trim_ascii_start().starts_with(b"["), 0);
    let mut item = |object| {
        number += 1;
        in_object(object, each).with_context(|| format!("item {number}"))
    };
    let text = BufReader::new(Strict::new(text));
    let read = if is_array {
        for_each_item(text, item)
    } else {
        let mut objects = serde_json::Deserializer::from_reader(text).into_iter().map(|object| {
            let remedy = "save it as JSON Lines or as one array, in UTF-8";
            rows_in(object.map_err(|error| anyhow!("not a JSON object: {error}; {remedy}"))?, sheet, wanted)
        });
        objects.try_for_each(|rows| {
            rows?
                .into_iter()
                .map(&mut item)
                .find(|flow| !matches!(flow, Ok(ControlFlow::Continue(()))))
                .transpose()
                .map(drop)
        })
    };
    read.with_context(|| path.display().to_string())
}

/// The rows of an object: named arrays of them, or a table as pandas writes one, or else just itself.
fn rows_in(mut object: Object, sheet: Option<&str>, wanted: &Wanted) -> Result<Vec<Object>> {
    let items = |value: Value| -> Vec<(String, Value)> {
        match value {
            Value::Array(items) => {
                items.into_iter().enumerate().map(|(place, item)| (place.to_string(), item)).collect()
            }
            Value::Object(fields) => fields.into_iter().collect(),
            _ => Vec::new(),
        }
    };
    let objects = |value| items(value).into_iter().filter_map(|(_, row)| serde_json::from_value(row).ok()).collect();
    if let Some((Value::Array(names), Value::Array(rows))) = object.get("columns").zip(object.get("data")) {
        let names = || names.iter().map(|name| name.as_str().map_or(name.to_string(), String::from));
        return Ok(rows.iter().map(|row| names().zip(row.as_array().cloned().unwrap_or_default()).collect()).collect());
    }
    let arrays = object
        .iter()
        .filter_map(|(name, rows)| Some((name.clone(), rows.as_array()?.first()?.as_object()?)))
        .collect_vec();
    let is_table = object.values().all(|value| value.is_array() || value.is_object());
    if !arrays.is_empty() && (is_table || !wanted.is_among(object.keys())) {
        let has_all = |row: &Object| {
            wanted.names.iter().all(|name| row.keys().any(|key| super::plain_name(key) == super::plain_name(name)))
        };
        let fitting = arrays
            .iter()
            .filter(|(name, first)| sheet.map_or(arrays.len() == 1 || has_all(first), |sheet| sheet == name));
        let names = arrays.iter().map(|(name, _)| name).collect_vec();
        let remedy =
            || format!("it has the arrays {names:?}; name one with `sheet` (for `init` and `predict`, --sheet)");
        let name = fitting.exactly_one().ok().with_context(remedy)?.0.clone();
        return Ok(objects(object[&name].take()));
    }
    // pandas numbers the rows, on the outside or within each column.
    if !is_table || object.keys().all(|key| key.parse::<u64>().is_ok()) && !wanted.is_among(object.keys()) {
        return Ok(if is_table { objects(object.into()) } else { vec![object] });
    }
    let mut rows = indexmap::IndexMap::<String, Object>::new();
    for (name, column) in object {
        items(column).into_iter().for_each(|(row, cell)| drop(rows.entry(row).or_default().insert(name.clone(), cell)));
    }
    Ok(rows.into_values().collect())
}

/// Turns the NaN that Python writes into an empty text, and refuses an outermost object that would not fit in memory.
struct Strict<R> {
    inner: R,
    in_text: bool,
    is_escaped: bool,
    /// Of objects.
    depth: usize,
    object_bytes: usize,
    /// What is left to write of the stand-in for a NaN.
    owed: &'static [u8],
}

impl<R> Strict<R> {
    fn new(inner: R) -> Strict<R> {
        Strict { inner, in_text: false, is_escaped: false, depth: 0, object_bytes: 0, owed: b"" }
    }
}

impl<R: Read> Read for Strict<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.object_bytes > MAX_ROW_BYTES {
            return Err(io::Error::other(TOO_LONG));
        }
        let count = self.inner.read(buffer)?;
        for byte in &mut buffer[..count] {
            self.object_bytes += 1;
            match (*byte, self.in_text) {
                _ if std::mem::take(&mut self.is_escaped) => {}
                _ if !self.owed.is_empty() => (*byte, self.owed) = (self.owed[0], &self.owed[1..]),
                (b'\\', true) => self.is_escaped = true,
                (b'"', _) => self.in_text = !self.in_text,
                (b'N', false) => (*byte, self.owed) = (b'"', b"\" "),
                (b'{', false) => self.depth += 1,
                (b'}', false) if self.depth <= 1 => (self.depth, self.object_bytes) = (0, 0),
                (b'}', false) => self.depth -= 1,
                _ => {}
            }
        }
        Ok(count)
    }
}

fn in_object(mut object: Object, each: Each) -> Result<ControlFlow<()>> {
    let cell = |value: &mut Value| match value.take() {
        Value::String(text) => Field::Text(text),
        Value::Null => Field::Text(String::new()),
        Value::Array(_) | Value::Object(_) => Field::Nested,
        plain => Field::Text(plain.to_string()),
    };
    let cells = object.values_mut().map(cell).collect();
    each(&mut Row { names: object.keys().map(String::as_str).collect(), cells, ..Row::default() })
}

/// Calls `each` on the items of an array as they are read, so that memory does not grow with them.
pub fn for_each_item<T: DeserializeOwned>(
    text: impl Read,
    mut each: impl FnMut(T) -> Result<ControlFlow<()>>,
) -> Result<()> {
    struct Items<T, F>(F, PhantomData<T>);

    impl<'de, T: DeserializeOwned, F: FnMut(T) -> bool> Visitor<'de> for Items<T, F> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
            while let Some(item) = items.next_element()? {
                if !self.0(item) {
                    return Err(A::Error::custom("stopped"));
                }
            }
            Ok(())
        }
    }

    let (mut reader, mut last) = (serde_json::Deserializer::from_reader(text), Ok(ControlFlow::Continue(())));
    let go_on = |item| {
        last = each(item);
        matches!(last, Ok(ControlFlow::Continue(())))
    };
    let read = reader.deserialize_seq(Items(go_on, PhantomData)).and_then(|()| reader.end());
    match last? {
        ControlFlow::Break(()) => Ok(()),
        ControlFlow::Continue(()) => {
            read.map_err(|error| anyhow!("{error}; it must be one array with an object for each row, saved as UTF-8"))
        }
    }
}
