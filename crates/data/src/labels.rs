//! From what a file has in its label column to the task's label words.

use super::columns::{LABEL_NAMES_NEVER_VALUES, plain_name};
use super::table::{Field, Row};
use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use unicode_normalization::UnicodeNormalization;

/// How data sets mark a row that has no label, unless the task has a class of that name.
pub const NO_LABEL: [&str; 8] = ["", "-", "-1", "?", "na", "n/a", "nan", "null"];

/// The label words. As a table, the word for each value in the files; a value may end in `*`.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = r#"expected a list of words, or a table such as { 0 = "negative", 1 = "positive" }"#)]
pub enum Labels {
    Words(Vec<String>),
    ByValue(IndexMap<String, String>),
}

impl Labels {
    pub fn words(&self) -> Vec<String> {
        match self {
            Labels::Words(words) => words.clone(),
            Labels::ByValue(words) => words.values().unique().cloned().collect(),
        }
    }
}

/// Values match whatever their letter case, Unicode form or full stop, and `1.0` is `1`.
pub fn plain_value(value: &str) -> String {
    let value = value.trim();
    match value.parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).to_string(),
        _ => value.strip_suffix('.').unwrap_or(value).nfkc().collect::<String>().to_lowercase().replace('_', " "),
    }
}

pub struct Classes {
    /// Each value with its class.
    values: Vec<(String, usize)>,
    /// Whether a number that is no label's word is its place among them.
    counts_from_zero: bool,
    /// Those that were read so.
    numbers: BTreeSet<usize>,
    has_minus_one: bool,
    remembered: HashMap<String, Option<usize>>,
}

impl Classes {
    pub fn new(labels: &Labels) -> Classes {
        let words = labels.words();
        let values = match labels {
            Labels::Words(_) => words.iter().cloned().zip(0..).collect(),
            Labels::ByValue(table) => {
                let class = |word| words.iter().position(|own| own == word).unwrap_or(0);
                table
                    .iter()
                    .map(|(value, word)| (value.clone(), class(word)))
                    .chain(words.iter().cloned().zip(0..))
                    .collect()
            }
        };
        let counts_from_zero =
            matches!(labels, Labels::Words(_)) && words.iter().all(|word| word.parse::<f64>().is_err());
        Classes { values, counts_from_zero, numbers: BTreeSet::new(), has_minus_one: false, remembered: HashMap::new() }
    }

    pub fn knows(&self, value: &str) -> bool {
        self.by_value(value).or_else(|| self.by_number(value)).is_some()
    }

    /// `None` for a row with no label. `names` are what the file says that its numbers stand for.
    pub fn of(&mut self, value: &str, names: &[String]) -> Result<Option<usize>> {
        if let (Some(&class), []) = (self.remembered.get(value), names) {
            return Ok(class);
        }
        let name = plain_value(value).parse().ok().and_then(|number: usize| names.get(number));
        let mut class = name.and_then(|name| self.by_value(name)).or_else(|| self.by_value(value));
        // A file that names its classes may have them in another order than the task.
        if let (None, None, Some(number)) = (class, name, self.by_number(value)) {
            class = Some(number);
            self.numbers.insert(number);
        }
        self.has_minus_one |= class.is_none() && plain_value(value) == "-1";
        if class.is_none() && !NO_LABEL.contains(&plain_value(value).as_str()) {
            let value = name.map_or(value, String::as_str).trim();
            bail!(
                "unknown label \"{value:.60}\"; the task's labels are {}. Correct the row, or give the word for each value, as in \
                 `labels = {{ \"{value:.60}\" = \"…\" }}`. If this row is a header, add `header = true`",
                self.values.iter().take(12).map(|(value, _)| format!("{value:?}")).join(", ")
            );
        }
        if names.is_empty() && self.remembered.len() < 10_000 {
            self.remembered.insert(value.into(), class);
        }
        Ok(class)
    }

    /// Numbers from 1 or from −1 would each be read as the class beside their own.
    pub fn check_numbering(&self) -> Result<()> {
        let Some((&lowest, &highest)) = self.numbers.first().zip(self.numbers.last()) else { return Ok(()) };
        let remedy =
            |first: i8| format!("say what each stands for, as in `labels = {{ {first} = {:?}, … }}`", self.values[0].0);
        ensure!(
            !self.has_minus_one || (lowest, highest + 1) == (0, self.values.len()),
            "the labels seem to count from -1; {}",
            remedy(-1)
        );
        ensure!(lowest == 0, "the labels are numbers, but none is 0; {}", remedy(1));
        Ok(())
    }

    /// A quote that is not closed takes the rows after it into its cell. The only sign is a label on nearly every line.
    pub fn refuse_swallowed_rows(&self, row: &Row) -> Result<()> {
        let Some(separator) = row.separator.filter(|_| row.cells.iter().any(|cell| cell.text().contains('\n'))) else {
            return Ok(());
        };
        let whole = row.cells.iter().map(Field::text).join(&separator.to_string());
        let lines = whole.lines().filter(|line| !line.trim().is_empty()).collect_vec();
        let rows = lines
            .iter()
            .filter(|line| line.contains(separator) && line.split(separator).any(|cell| self.knows(cell)))
            .count();
        ensure!(
            rows < 2 || 5 * rows < 4 * lines.len(),
            "a quote in this row is not closed, so the rows after it became part of it; close it, or write it twice. \
             If the row is right as it is, add `format = \"csv\"`"
        );
        Ok(())
    }

    fn by_value(&self, value: &str) -> Option<usize> {
        let plain = plain_value(value);
        let is_a_value =
            || !NO_LABEL.contains(&plain.as_str()) && !LABEL_NAMES_NEVER_VALUES.contains(&plain_name(value).as_str());
        let is_like = |own: &str| {
            own.strip_suffix('*')
                .map_or(plain_value(own) == plain, |start| plain.starts_with(&plain_value(start)) && is_a_value())
        };
        let found = self
            .values
            .iter()
            .find(|(own, _)| own == value.trim())
            .or_else(|| self.values.iter().find(|(own, _)| is_like(own)));
        found.map(|(_, class)| *class)
    }

    fn by_number(&self, value: &str) -> Option<usize> {
        plain_value(value).parse().ok().filter(|&number| self.counts_from_zero && number < self.values.len())
    }
}
