//! Reads a task's rows from JSON Lines, and samples them.

use crate::methods::Task;
use crate::random;
use crate::rows::Example;
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

pub const MAX_LINE_BYTES: u64 = 1 << 20;

pub fn read(path: &Path, task: &Task) -> Result<Vec<Example>> {
    let file = File::open(path)
        .with_context(|| format!("cannot open {} (paths are relative to the sweep file)", path.display()))?;
    let mut reader = BufReader::new(file);
    let (mut examples, mut line) = (Vec::new(), String::new());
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
            examples.push(parse_row(content, examples.len() as u32 + 1, task).with_context(place)?);
        }
    }
    ensure!(!examples.is_empty(), "{} has no rows; write one JSON object per line", path.display());
    Ok(examples)
}

fn parse_row(line: &str, row: u32, task: &Task) -> Result<Example> {
    let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
        anyhow!(
            "not a JSON object (column {}); write each row on one line, as {{\"{}\": \"…\", \"label\": \"{}\"}}",
            error.column(),
            task.template.fields()[0],
            task.labels[0]
        )
    })?;
    let field = |name: &str| match object.get(name) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(plain @ (Value::Number(_) | Value::Bool(_))) => Ok(plain.to_string()),
        Some(_) => bail!("the field `{name}` is not text; give it a text in quotes, or remove the row"),
        None => bail!(
            "no field `{name}`; the row has {}. Rename the field",
            object.keys().map(|key| format!("`{key}`")).join(", ")
        ),
    };
    let word = field("label")?;
    let label = task.labels.iter().position(|label| label == word.trim()).with_context(|| {
        format!(
            "unknown label {word:?}; the task's labels are {:?}. Correct the row, or add it to `labels`",
            task.labels
        )
    })?;
    let mut texts: Vec<String> = task.template.fields().iter().map(|name| field(name)).try_collect()?;
    Ok(Example { row, label, text: texts.remove(0), others: texts })
}

/// A seeded sample with the classes in the proportions of the whole, in file order.
/// A larger sample holds every smaller one.
pub fn sample(examples: &[Example], size: usize, seed: u64) -> Vec<Example> {
    let mut spread = Vec::with_capacity(examples.len());
    for (_, mut class) in examples.iter().into_group_map_by(|example| example.label) {
        // Named by its first row, so that the order of the task's labels does not matter.
        let first_row = class[0].row;
        class.shuffle(&mut random::stream(seed, "sample", &[first_row.into()]));
        let count = class.len() as f64;
        spread.extend(class.into_iter().enumerate().map(|(rank, example)| ((rank as f64 + 0.5) / count, example)));
    }
    spread.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.row.cmp(&b.1.row)));
    spread.into_iter().take(size).map(|(_, example)| example.clone()).sorted_by_key(|example| example.row).collect()
}
