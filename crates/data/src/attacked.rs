//! Attacked texts that were made elsewhere, matched to the clean rows.

use crate::columns::{Column, Picker};
use crate::labels::Classes;
use crate::table::{self, Field, FileFormat, Layout, Wanted, plain_name};
use crate::{LABEL, keys::TaskKeys};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::rows::Example;
use std::{collections::HashMap, ops::ControlFlow, path::Path};

/// The clean rows that a file of attacked texts follows.
pub struct Clean<'a> {
    /// Their file's, and its count of rows.
    pub name: &'a str,
    pub rows_in_file: usize,
    /// The task's sample of them, and those of that which are attacked.
    pub sample: &'a [Example],
    pub attacked: &'a [&'a Example],
}

/// The attacked text of each row that needs one, by its number.
pub fn read(path: &Path, keys: &TaskKeys, clean: &Clean) -> Result<HashMap<u32, String>> {
    // The task's own layout is for files of its own kind.
    let is_alike =
        Path::new(clean.name).extension() == path.extension() && keys.layout.format != Some(FileFormat::Classes);
    let layout =
        if is_alike { keys.layout.clone() } else { Layout { encoding: keys.layout.encoding, ..Layout::default() } };
    let (fields, mut classes) = (keys.template.fields(), Classes::new(&keys.labels));
    let (known, mut names) = (classes.clone(), Vec::new());
    let is_label = |cell: &str| known.knows(cell);
    let own = Picker::new(fields.iter().map(|field| keys.column(field)).collect(), None).names();
    let wanted = Wanted { names: own, is_label: &is_label, fallback: FileFormat::Lines };
    table::for_each_row(path, &layout, &wanted, &mut |row| {
        names = if row.names.is_empty() {
            row.cells.iter().map(Field::text).map(plain_name).collect()
        } else {
            row.names.iter().copied().map(plain_name).collect()
        };
        Ok(ControlFlow::Break(()))
    })?;
    let has = |name: &str| names.contains(&plain_name(name));
    let named = |field: &str, name: &str| (field.to_string(), Column::Name(name.into()));
    let is_log = has("original_text") && (has("perturbed_text") || has("result_type"));
    // With `row`, it is as the `predictions` view has it, whatever the task's own columns are.
    let columns = match () {
        () if is_log => vec![
            named("clean", "original_text"),
            named("text", if has("perturbed_text") { "perturbed_text" } else { "text" }),
        ],
        () if has("row") && has("text") && has(LABEL) => {
            vec![named(LABEL, LABEL), named("text", "text"), named("row", "row")]
        }
        () => [LABEL].into_iter().chain(fields.iter().map(String::as_str)).map(|field| keys.column(field)).collect(),
    };
    let is_numbered = columns.last() == Some(&named("row", "row"));
    let needed: HashMap<u32, _> = clean.attacked.iter().map(|&example| (example.row, example)).collect();
    let (mut picker, mut lines, mut count) = (Picker::new(columns, layout.header), Vec::new(), 0);
    table::for_each_row(path, &layout, &wanted, &mut |row| {
        if let Some(mut cells) = picker.pick(row, &is_label)? {
            count += 1;
            let label = if is_log { None } else { classes.of(&cells.remove(0), picker.class_names(row))? };
            cells.iter_mut().filter(|_| keys.lowercase).for_each(|text| *text = text.to_lowercase());
            // Past the sample's size, a file without numbers can only follow the whole clean file.
            if is_log || is_numbered || count as usize <= clean.sample.len() || needed.contains_key(&count) {
                lines.push((count, label, cells));
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    picker.finish(path)?;

    let (file, count, mut texts) = (path.display(), count as usize, HashMap::new());
    if is_log {
        let mut logged = lines
            .into_iter()
            .map(|(.., cells)| (in_log(&cells[0]).into_iter().sorted().collect_vec(), cells))
            .into_group_map();
        for example in clean.attacked {
            let own = [&example.text].into_iter().chain(&example.others).map(|text| text.trim().to_string());
            let found = logged
                .get_mut(&own.sorted().collect_vec())
                .and_then(|lines| if lines.len() > 1 { Some(lines.remove(0)) } else { lines.first().cloned() });
            let cells = found.with_context(|| format!("{file} has no line whose `original_text` is that of row {} of {}; attack every row that the sweep samples", example.row, clean.name))?;
            let changed = in_log(&cells[0]).into_iter().zip(in_log(&cells[1])).collect_vec();
            ensure!(
                changed.iter().all(|(from, to)| from == to || from == example.text.trim()),
                "{file}: only `{}` may differ from {}, in row {}",
                fields[0],
                clean.name,
                example.row
            );
            texts.insert(
                example.row,
                changed
                    .into_iter()
                    .find(|(from, _)| from == example.text.trim())
                    .map_or(example.text.clone(), |it| it.1),
            );
        }
        return Ok(texts);
    }
    let remedy = "it must hold every clean row or every sampled one, in the same order and changed or not, or else have the columns row, text and label";
    let sampled = [clean.sample.iter().map(|it| it.row).collect_vec(), needed.keys().copied().sorted().collect()];
    let sampled = sampled.into_iter().find(|rows| rows.len() == count && count != clean.rows_in_file);
    ensure!(
        is_numbered || count == clean.rows_in_file || sampled.is_some(),
        "{file} has {count} rows, but {} has {}; {remedy}",
        clean.name,
        clean.rows_in_file
    );
    for (place, label, mut cells) in lines {
        let number = cells
            .pop_if(|_| is_numbered)
            .map(|row| row.parse().with_context(|| format!("{file}, row {place}: `{row:.40}` is no row's number")));
        let Some(example) =
            needed.get(&number.transpose()?.unwrap_or(sampled.as_ref().map_or(place, |rows| rows[place as usize - 1])))
        else {
            continue;
        };
        ensure!(
            label == Some(example.label),
            "{file}, row {place}: the label differs from that in {}; {remedy}",
            clean.name
        );
        let is_same = cells[1..].iter().zip(&example.others).all(|(a, b)| a.trim() == b.trim());
        ensure!(is_same, "{file}, row {place}: only `{}` may differ from {}", fields[0], clean.name);
        ensure!(
            texts.insert(example.row, cells.swap_remove(0)).is_none(),
            "{file}, row {place}: row {} has had a text already; keep those of one attack",
            example.row
        );
    }
    match clean.attacked.iter().find(|example| !texts.contains_key(&example.row)) {
        Some(missing) => bail!("{file} has no text for row {} of {}; {remedy}", missing.row, clean.name),
        None => Ok(texts),
    }
}

/// The fields of a text as TextAttack logs it: with brackets around changed words, and with their names if there are several.
fn in_log(text: &str) -> Vec<String> {
    let fields = text.split("<SPLIT>").map(|field| field.replace("[[", "").replace("]]", "")).collect_vec();
    let is_named = text.starts_with("[[[[");
    if !is_named {
        return vec![fields.join("\n").trim().into()];
    }
    fields.iter().map(|field| field.split_once(": ").map_or(&field[..], |it| it.1).trim().into()).collect()
}
