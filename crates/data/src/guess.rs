//! What `prefixlab init` makes of a data file that it has been told nothing about.

use super::columns::{Column, LABEL_NAMES, LABEL_NAMES_IN_HEADERS, Picker, plain_name};
use super::labels::{NO_LABEL, plain_value};
use super::table::{self, Layout};
use crate::LABEL;
use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use prefixlab_core::values::Count;
use std::{ops::ControlFlow, path::Path};

const ROWS_LOOKED_AT: usize = 2000;
const MOST_CLASSES: usize = 1000;
const TEXT_NAMES: [&str; 10] =
    ["text", "sentence", "review", "content", "message", "tweet", "comment", "question", "texts", "description"];
const PAIR_NAMES: [[&str; 2]; 5] = [
    ["premise", "hypothesis"],
    ["sentence1", "sentence2"],
    ["question1", "question2"],
    ["text1", "text2"],
    ["question", "sentence"],
];

pub struct Guess {
    /// The label, then `text`, or `premise` and `hypothesis`.
    pub columns: Vec<(String, Column)>,
    /// All that the file has.
    pub names: Vec<String>,
}

pub fn columns(path: &Path, layout: &Layout) -> Result<Guess> {
    let (mut rows, mut names) = (Vec::<Vec<String>>::new(), Vec::<String>::new());
    table::for_each_row(path, layout, &mut |row| {
        names.extend(
            row.names
                .iter()
                .filter(|name| !names.iter().contains(&name.to_string()))
                .map(|&name| name.into())
                .collect_vec(),
        );
        let by_name = |name: &String| {
            row.names.iter().position(|own| own == name).map_or("", |place| row.cells[place].text()).into()
        };
        rows.push(if names.is_empty() {
            row.cells.iter().map(|cell| cell.text().into()).collect()
        } else {
            names.iter().map(by_name).collect()
        });
        Ok(if rows.len() < ROWS_LOOKED_AT && names.len() < 1000 {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        })
    })?;
    ensure!(!rows.is_empty(), "{} has no rows; put one example in each", path.display());
    let is_usual = |cell: &String| {
        [LABEL_NAMES_IN_HEADERS, &TEXT_NAMES, PAIR_NAMES.as_flattened()].concat().contains(&plain_name(cell).as_str())
    };
    let is_full = |row: &Vec<String>| row.iter().filter(|cell| !cell.trim().is_empty()).count() >= 2;
    // A usual name makes a header only if nothing in its row comes again below, as a label would.
    let is_rare = |column: usize, cell: &String| {
        rows.iter().filter(|row| row.get(column) == Some(cell)).count() <= 1 + rows.len() / 100
    };
    let is_header = |row: &Vec<String>| {
        row.iter().any(is_usual)
            && row.iter().enumerate().all(|(column, cell)| cell.trim().is_empty() || is_rare(column, cell))
    };
    let named = rows.iter().take(30).position(|row| is_full(row) && is_header(row));
    let mut is_settled = !names.is_empty();
    if let Some(place) = named.filter(|_| !is_settled) {
        (names, is_settled) = (rows.drain(..=place).next_back().unwrap_or_default(), true);
    }
    rows.retain(|row| is_settled || is_full(row));

    let width = rows.iter().map(Vec::len).max().unwrap_or(0).min(1000);
    let cells = |column: usize| rows.iter().map(move |row| row.get(column).map_or("", |cell| cell.trim()));
    let named = |name: &str| names.iter().position(|own| plain_name(own) == name);
    let pair = PAIR_NAMES
        .iter()
        .find_map(|[first, second]| Some(vec![("premise", named(first)?), ("hypothesis", named(second)?)]));
    let longest = (0..width).max_by_key(|&column| cells(column).map(str::len).sum::<usize>());
    let text = TEXT_NAMES.iter().find_map(|name| named(name)).or(longest).map(|column| vec![("text", column)]);
    let texts =
        pair.or(text).with_context(|| format!("{} has no column of texts beside one of labels", path.display()))?;

    let counts = (0..width)
        .filter(|column| texts.iter().all(|(_, own)| own != column))
        .map(|column| (cells(column).unique().count(), column));
    let fewest = counts
        .filter(|(count, _)| (2..=(rows.len() / 2).clamp(3, MOST_CLASSES)).contains(count))
        .min()
        .map(|(_, column)| column);
    let Some(label) = LABEL_NAMES.iter().find_map(|name| named(name)).or(fewest) else {
        bail!(
            "{} has no column that looks like labels; give a labelled file, or name that column `label`",
            path.display()
        );
    };
    // A first label that never comes again is the column's name.
    if !is_settled && rows.len() > 4 && cells(label).filter(|cell| Some(*cell) == cells(label).next()).count() == 1 {
        names = rows[0].clone();
    }
    let column = |place: usize| match names.get(place).filter(|name| !plain_name(name).is_empty()) {
        Some(name) => Column::Name(name.trim().into()),
        None => Column::Position(Count(place + 1)),
    };
    Ok(Guess {
        columns: [(LABEL, label)]
            .into_iter()
            .chain(texts)
            .map(|(field, place)| (field.into(), column(place)))
            .collect(),
        names,
    })
}

/// Each value of the label column in these files, in order, with a word for it.
pub fn labels(paths: &[&Path], layout: &Layout, guess: &Guess) -> Result<IndexMap<String, String>> {
    let mut found = IndexMap::new();
    for path in paths {
        let mut picker = Picker::new(guess.columns.clone(), None);
        table::for_each_row(path, layout, &mut |row| {
            if let Some(cells) = picker.pick(row, &|_| false)? {
                let plain = plain_value(&cells[0]);
                let name = plain.parse().ok().and_then(|number: usize| picker.class_names(row).get(number));
                let value = name.cloned().unwrap_or(if plain.parse::<i64>().is_ok() {
                    plain.clone()
                } else {
                    cells[0].trim().into()
                });
                found.entry(plain).or_insert(value);
                ensure!(
                    found.len() <= MOST_CLASSES,
                    "over {MOST_CLASSES} different labels, so that is not their column; name the right one `label`"
                );
            }
            Ok(ControlFlow::Continue(()))
        })?;
        picker.finish(path)?;
    }
    // −1 is a class, and not the lack of one, beside one other value or on a scale around 0.
    let has = |number: &str| found.get(number).is_some_and(|value| value == number);
    let is_class = has("-1") && (found.len() == 2 || has("-2") || (found.len() == 3 && has("0") && has("1")));
    found.retain(|plain, _| !NO_LABEL.contains(&plain.as_str()) || (is_class && plain == "-1"));
    found.sort_by_cached_key(|plain, _| (plain.parse::<i64>().ok(), plain.clone()));
    ensure!(
        found.len() >= 2,
        "{} has fewer than two labels; give a file with labelled rows of every class",
        paths[0].display()
    );

    let listed = std::fs::read_to_string(paths[0].with_file_name("classes.txt")).unwrap_or_default();
    let listed = listed.lines().map(str::trim).filter(|name| !name.is_empty()).collect_vec();
    let are_numbers = found.values().all(|value| value.parse::<i64>().is_ok());
    let word = |(place, value): (usize, &String)| match are_numbers && listed.len() == found.len() {
        true => (value.clone(), listed[place].to_string()),
        false => (value.clone(), value.trim_start_matches("__label__").replace('_', " ").trim().into()),
    };
    Ok(found.values().enumerate().map(word).collect())
}
