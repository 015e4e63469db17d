//! Reads a task's rows from JSON Lines, and samples them.

use crate::methods::Task;
use crate::rows::Example;
use crate::{json_lines, random};
use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use rand::seq::SliceRandom;
use serde_json::{Map, Value};
use std::path::Path;

pub fn read(path: &Path, task: &Task) -> Result<Vec<Example>> {
    json_lines::read(path, |line, row| parse_row(line, row, task))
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
    draw(examples, seed).take(size).cloned().sorted_by_key(|example| example.row).collect()
}

/// The rows in the order in which samples take them.
pub fn draw(examples: &[Example], seed: u64) -> impl Iterator<Item = &Example> {
    let mut spread = Vec::with_capacity(examples.len());
    for (_, mut class) in examples.iter().into_group_map_by(|example| example.label) {
        // Named by its first row, so that the order of the task's labels does not matter.
        let first_row = class[0].row;
        class.shuffle(&mut random::stream(seed, "sample", &[first_row.into()]));
        let count = class.len() as f64;
        spread.extend(class.into_iter().enumerate().map(|(rank, example)| ((rank as f64 + 0.5) / count, example)));
    }
    spread.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.row.cmp(&b.1.row)));
    spread.into_iter().map(|(_, example)| example)
}
