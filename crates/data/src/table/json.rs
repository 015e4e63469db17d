//! JSON Lines, and one JSON array, each read a row at a time.

use super::{Each, Field, Row, at_line};
use crate::text::lines;
use anyhow::{Context, Result, anyhow};
use serde::de::{DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};
use serde_json::{Map, Value};
use std::io::{BufRead, Read};
use std::{marker::PhantomData, ops::ControlFlow, path::Path};

pub fn for_each_line(path: &Path, text: impl BufRead, each: Each) -> Result<()> {
    for (number, line) in lines(text) {
        if line.and_then(|line| in_line(&line, each)).with_context(|| at_line(path, number))?.is_break() {
            break;
        }
    }
    Ok(())
}

pub fn in_line(line: &str, each: Each) -> Result<ControlFlow<()>> {
    let object = serde_json::from_str(line.trim_start_matches('\u{feff}')).map_err(|error| {
        anyhow!(r#"not a JSON object (column {}); write each row on one line as {{"text": "…", "label": "…"}}, or all of them as one array"#, error.column())
    });
    in_object(object?, each)
}

pub fn for_each_in_array(path: &Path, text: impl BufRead, each: Each) -> Result<()> {
    let mut number = 0;
    let read = for_each_item(text, |object| {
        number += 1;
        in_object(object, each).with_context(|| format!("item {number}"))
    });
    read.with_context(|| path.display().to_string())
}

fn in_object(mut object: Map<String, Value>, each: Each) -> Result<ControlFlow<()>> {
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
