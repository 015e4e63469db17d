//! What `prefixlab init` makes of a data file. Where the file leaves it open, the answer is a message.

use super::columns::{Column, LABEL_NAMES, LABEL_NAMES_IN_HEADERS, Picker, Unlabelled, place_of};
use super::labels::{NO_LABEL, is_list, is_score, plain_value};
use super::table::{self, Field, FileFormat, Layout, Wanted, plain_name};
use crate::{LABEL, MULTI_LABEL, REGRESSION};
use anyhow::{Context, Result, bail, ensure};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use prefixlab_core::values::Count;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

const ROWS_LOOKED_AT: usize = 4000;
/// A header stands among so many rows.
const FIRST_ROWS: usize = 30;
const MOST_COLUMNS: usize = 1000;
const MOST_CLASSES: usize = 1000;
/// Stands for a cell that is a list or an object.
const NESTED: &str = "[1,2]";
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
    pub layout: Layout,
    /// The label, and then the template's fields in order.
    pub columns: Vec<(String, Column)>,
    /// All that the file has.
    pub names: Vec<String>,
}

/// A file's first rows, and a spread of the others, since it may be sorted by class.
#[derive(Default)]
struct Sample {
    names: Vec<String>,
    rows: Vec<Vec<String>>,
}

/// What `given` and `layout` say is not guessed.
pub fn columns(path: &Path, layout: &Layout, given: &[(String, Column)]) -> Result<Guess> {
    let wanted = Wanted { names: Picker::new(given.into(), None).names(), ..Wanted::anything() };
    let mut found = layout.completed(path, &wanted)?;
    let mut sample = Sample::read(path, &found, &wanted)?;
    let is_table = sample.names.is_empty();
    if is_table && layout.header != Some(false) {
        sample.take_header(layout.header.is_some(), &wanted);
    }
    let is_hunch = layout.format.is_none() && found.format == Some(FileFormat::Lines);
    let places = sample.places(given, is_hunch).with_context(|| path.display().to_string())?;
    // A first label that never comes again is the column's name.
    let is_lone = |cells: Vec<&str>| cells.len() > 4 && !cells[1..].contains(&cells[0]);
    if sample.names.is_empty() && layout.header.is_none() && is_lone(sample.cells(places[0].1).collect()) {
        sample.names = sample.rows.remove(0);
    }
    let Sample { names, .. } = sample;
    let is_own = |name: &&String| !plain_name(name).is_empty() && names.iter().filter(|it| it == name).count() == 1;
    let column = |place: usize| {
        names.get(place).filter(is_own).map_or(Column::Position(Count(place + 1)), |it| Column::Name(it.trim().into()))
    };
    found.header = is_table.then_some(!names.is_empty());
    Ok(Guess {
        layout: found,
        columns: places.into_iter().map(|(field, place)| (field, column(place))).collect(),
        names,
    })
}

impl Sample {
    fn read(path: &Path, layout: &Layout, wanted: &Wanted) -> Result<Sample> {
        let (mut names, mut rows, mut count, mut level) = (IndexSet::<String>::new(), Vec::new(), 0, 0);
        // Each level halves the rows, evenly but at no fixed step, which a file's classes might share.
        let is_kept = |number: usize, level| {
            number <= FIRST_ROWS || (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros() >= level
        };
        table::for_each_row(path, layout, wanted, &mut |row| {
            count += 1;
            if is_kept(count, level) {
                let mut cells = Vec::new();
                for (place, cell) in row.cells.iter().enumerate() {
                    let place = row.names.get(place).map_or(place, |&name| names.insert_full(name.into()).0);
                    ensure!(
                        place < MOST_COLUMNS,
                        "more than the limit of {MOST_COLUMNS} columns; keep those of the task"
                    );
                    cells.resize(cells.len().max(place + 1), String::new());
                    cells[place] = if *cell == Field::Nested {
                        NESTED.into()
                    } else {
                        cell.text().trim().chars().take(300).collect()
                    };
                }
                rows.push((count, cells));
            }
            if rows.len() > ROWS_LOOKED_AT {
                level += 1;
                rows.retain(|row| is_kept(row.0, level));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        ensure!(!rows.is_empty(), "{} has no rows; put one example in each", path.display());
        Ok(Sample { names: names.into_iter().collect(), rows: rows.into_iter().map(|row| row.1).collect() })
    }

    /// A usual name makes a header only if nothing in its row comes again below, as a label would.
    fn take_header(&mut self, is_sure: bool, wanted: &Wanted) {
        let usual = [LABEL_NAMES_IN_HEADERS, &TEXT_NAMES, PAIR_NAMES.as_flattened()].concat();
        let is_full = |row: &Vec<String>| row.iter().filter(|cell| !cell.is_empty()).count() >= 2;
        let is_rare = |(column, cell): (usize, &String)| {
            cell.is_empty() || self.cells(column).filter(|it| it == cell).count() <= 1 + self.rows.len() / 100
        };
        let is_header = |row: &Vec<String>| {
            let is_usual = row.iter().any(|cell| usual.contains(&plain_name(cell).as_str()));
            is_full(row) && (wanted.is_among(row) || is_usual && row.iter().enumerate().all(is_rare))
        };
        let named = self.rows.iter().take(FIRST_ROWS).position(is_header);
        match named.or(self.rows.iter().position(is_full).filter(|_| is_sure)) {
            Some(place) => self.names = self.rows.drain(..=place).next_back().unwrap_or_default(),
            None => self.rows.retain(is_full),
        }
    }

    fn cells(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row.get(column).map_or("", String::as_str))
    }

    fn values(&self, column: usize) -> usize {
        self.cells(column).filter(|cell| !cell.is_empty()).unique().count()
    }

    fn mostly(&self, column: usize, holds: impl Fn(&str) -> bool) -> bool {
        2 * self.cells(column).filter(|cell| holds(cell)).count() > self.rows.len()
    }

    fn named(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| plain_name(own) == name)
    }

    fn describe(&self, columns: &[usize]) -> String {
        columns
            .iter()
            .take(12)
            .map(|&it| self.names.get(it).map_or((it + 1).to_string(), |name| format!("`{name:.40}`")))
            .join(", ")
    }

    /// Whether one column only spells the other out, as `label_text` does `label`.
    fn says_the_same(&self, a: usize, b: usize) -> bool {
        let pairs = self.cells(a).zip(self.cells(b)).unique().count();
        [a, b].iter().all(|&column| self.cells(column).unique().count() == pairs)
    }

    /// Each field with its column, the label first.
    fn places(&self, given: &[(String, Column)], is_hunch: bool) -> Result<Vec<(String, usize)>> {
        let width = self.rows.iter().map(Vec::len).max().unwrap_or(0).max(self.names.len());
        let names = (0..width).map(|column| self.names.get(column).map_or("", String::as_str)).collect_vec();
        let lacks = |field| {
            format!(
                "it has no such column as --column gives for `{field}`; it has {}",
                self.describe(&(0..width).collect_vec())
            )
        };
        let places = given.iter().map(|(field, column)| {
            anyhow::Ok((field.clone(), place_of(column, &names).with_context(|| lacks(field))?))
        });
        let (label, mut texts): (Vec<_>, Vec<_>) =
            places.process_results(|places| places.partition(|it| it.0 == LABEL))?;
        let is_free = |column: &usize| texts.iter().all(|it| it.1 != *column);
        let label = label
            .first()
            .map(|it| it.1)
            .or_else(|| LABEL_NAMES.iter().filter_map(|name| self.named(name)).find(is_free));
        ensure!(
            !is_hunch || self.starts_with_labels(),
            Unlabelled("it has no separator, and the first words of its lines do not look like labels. If each file holds one class, name \
             their folder. If they are labels, pass --format lines".into())
        );
        if texts.is_empty() {
            texts = self.texts((0..width).filter(|&column| Some(column) != label).collect(), label)?;
        }
        let others = (0..width).filter(|&column| texts.iter().all(|it| it.1 != column)).collect();
        let label = label.map_or_else(|| self.label_among(others), Ok)?;
        ensure!(!self.mostly(label, |cell| cell == NESTED), MULTI_LABEL);
        Ok([(LABEL.into(), label)].into_iter().chain(texts).collect())
    }

    fn starts_with_labels(&self) -> bool {
        let is_code = |word: &str| {
            word.starts_with("__label__") || word.parse::<i8>().is_ok() || word.trim_matches(':').contains(':')
        };
        let common = stop_words::get("en");
        let is_label = |(word, count): (&str, usize)| {
            count > 1
                && (word.len() == 1 && word != "I"
                    || !common.contains(&word.to_lowercase().as_str())
                    || ["yes", "no", "other"].contains(&word))
        };
        self.cells(0).all(is_code)
            || 4 * self.values(0) <= self.rows.len().max(8) && self.cells(0).counts().into_iter().all(is_label)
    }

    fn texts(&self, columns: Vec<usize>, label: Option<usize>) -> Result<Vec<(String, usize)>> {
        if let Some((first, second)) =
            PAIR_NAMES.iter().find_map(|[first, second]| self.named(first).zip(self.named(second)))
        {
            return Ok(vec![("premise".into(), first), ("hypothesis".into(), second)]);
        }
        let is_prose = |cell: &str| {
            let letters = cell.chars().filter(|c| c.is_alphabetic()).count();
            2 * letters > cell.chars().count()
                && (cell.split_whitespace().count() >= 3 || !cell.is_ascii() && letters >= 8)
        };
        let is_text = |column: usize| {
            self.mostly(column, is_prose)
                && 4 * self.values(column) > self.rows.len().max(4)
                && label.is_none_or(|label| !self.says_the_same(column, label))
        };
        let worded =
            columns.iter().copied().filter(|&column| self.mostly(column, |cell| cell.contains(char::is_alphabetic)));
        let longest = worded.max_by_key(|&column| self.cells(column).map(str::len).sum::<usize>());
        let main = TEXT_NAMES.iter().filter_map(|name| self.named(name)).find(|it| columns.contains(it)).or(longest);
        let main =
            main.with_context(|| Unlabelled("it has no column of texts beside one of labels; name them with --column, or its separator with --separator".into()))?;
        let texts = columns.into_iter().filter(|&column| column == main || is_text(column)).collect_vec();
        ensure!(
            texts.len() <= 2,
            "the columns {} all hold texts; name each that the prompt needs, as in --column title=NAME --column text=NAME",
            self.describe(&texts)
        );
        Ok(texts.into_iter().map(|column| (if column == main { "text" } else { "context" }.into(), column)).collect())
    }

    fn label_among(&self, columns: Vec<usize>) -> Result<usize> {
        let could_be =
            |column: &usize| (2..=(self.rows.len() / 2).clamp(3, MOST_CLASSES)).contains(&self.values(*column));
        let mut fitting = columns.iter().copied().filter(could_be).collect_vec();
        fitting.sort_by_key(|&column| self.mostly(column, |cell| cell.parse::<f64>().is_ok()));
        let remedy = "name the labels' column, as in --column label=NAME or --column label=2";
        match fitting[..] {
            [first, ..] if fitting.iter().all(|&other| self.says_the_same(first, other)) => Ok(first),
            [] if columns.iter().any(|&it| self.cells(it).any(is_score)) => bail!("{REGRESSION}, or {remedy}"),
            [] if columns
                .iter()
                .any(|&it| self.mostly(it, |cell| is_list(cell, |part| part.parse::<u16>().is_ok()))) =>
            {
                bail!(MULTI_LABEL)
            }
            [] => bail!(Unlabelled(format!("no column looks like labels; give a labelled file, or {remedy}"))),
            _ if fitting.iter().all(|&it| self.mostly(it, |cell| ["0", "1"].contains(&cell))) => {
                bail!(
                    "the columns {} each hold 0 or 1, and multi-label data is not supported; {remedy}",
                    self.describe(&fitting)
                )
            }
            _ => bail!("any of the columns {} could hold the labels; {remedy}", self.describe(&fitting)),
        }
    }
}

/// Each value of the label column in these files, in order, with a word for it.
pub fn labels(paths: &[PathBuf], guess: &Guess) -> Result<IndexMap<String, String>> {
    let (mut found, mut rows) = (IndexMap::new(), 0);
    for path in paths {
        let mut picker = Picker::new(guess.columns.clone(), guess.layout.header);
        table::for_each_row(
            path,
            &guess.layout,
            &Wanted { names: picker.names(), ..Wanted::anything() },
            &mut |row| {
                if let Some(cells) = picker.pick(row, &|_| false)? {
                    ensure!(!is_score(cells[0].trim()), REGRESSION);
                    rows += 1;
                    let plain = plain_value(&cells[0]);
                    let name = plain.parse().ok().and_then(|number: usize| picker.class_names(row).get(number));
                    let own = || if plain.parse::<i64>().is_ok() { plain.clone() } else { cells[0].trim().into() };
                    found.entry(plain.clone()).or_insert_with(|| name.cloned().unwrap_or_else(own));
                    ensure!(
                        found.len() <= MOST_CLASSES,
                        "over {MOST_CLASSES} different labels; name their column with --column label=NAME. If they are scores, regression is not supported"
                    );
                }
                Ok(ControlFlow::Continue(()))
            },
        )?;
        picker.finish(path)?;
    }
    let is_label = |part: &str| part.parse::<u16>().is_ok() || found.contains_key(&plain_value(part));
    // One name may well be made of two others, but not several.
    let mut spaced = found.values().filter(|value| is_list(&value.replace(' ', ","), is_label));
    if let Some(list) = found.values().find(|value| is_list(value, is_label)).or_else(|| spaced.nth(2)) {
        bail!("{}, the label \"{list:.60}\": {MULTI_LABEL}", paths[0].display());
    }
    let are_counts = found.len() > (rows / 2).max(20) && found.keys().all(|value| value.parse::<i64>().is_ok());
    ensure!(!are_counts, "{}: {REGRESSION}", paths[0].display());
    // −1 is a class, and not the lack of one, beside one other value or on a scale around 0.
    let has = |number: &str| found.get(number).is_some_and(|value| value == number);
    let is_class = has("-1") && (found.len() == 2 || has("-2") || (found.len() == 3 && has("0") && has("1")));
    found.retain(|plain, _| !NO_LABEL.contains(&plain.as_str()) || (is_class && plain == "-1"));
    found.sort_by_cached_key(|plain, _| (plain.parse::<i64>().ok(), plain.clone()));
    ensure!(
        found.len() >= 2,
        Unlabelled(format!(
            "{} has fewer than two labels; give a file with labelled rows of every class",
            paths[0].display()
        ))
    );

    let listed = std::fs::read_to_string(paths[0].with_file_name("classes.txt")).unwrap_or_default();
    let listed = listed.lines().map(str::trim).filter(|name| !name.is_empty()).collect_vec();
    let are_numbers = found.values().all(|value| value.parse::<i64>().is_ok());
    let word = |(place, value): (usize, &String)| match are_numbers && listed.len() == found.len() {
        true => (value.clone(), listed[place].to_string()),
        false => (
            value.clone(),
            value.trim_start_matches("__label__").replace('_', " ").trim_matches([' ', '[', ']', '\'', '"']).into(),
        ),
    };
    Ok(found.values().enumerate().map(word).collect())
}
