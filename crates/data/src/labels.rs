//! From what a file has in its label column to the task's label words.

use super::columns::LABEL_NAMES_NEVER_VALUES;
use super::table::plain_name;
use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use unicode_normalization::UnicodeNormalization;

/// How data sets mark a row that has no label, unless the task has a class of that name.
pub const NO_LABEL: [&str; 9] = ["", "-", "-1", "?", "na", "n/a", "nan", "null", "unsup"];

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

/// Whether a value is several labels, as in `0,2`.
pub fn is_list(value: &str, is_label: impl Fn(&str) -> bool) -> bool {
    let parts = value.split([',', ';', '|', ' ', '[', ']', '\'', '"']).filter(|part| !part.is_empty()).collect_vec();
    parts.len() > 1 && (value.starts_with('[') || (value.contains([',', ';', '|']) && parts.into_iter().all(is_label)))
}

pub fn is_score(value: &str) -> bool {
    value.parse::<f64>().is_ok_and(|number| number.is_finite() && number.fract() != 0.0)
}

#[derive(Clone)]
pub struct Classes {
    /// Each value with its class.
    values: Vec<(String, usize)>,
    /// Whether a number that is no label's word is its place among them.
    counts_from_zero: bool,
    /// Those that were read so.
    numbers: BTreeSet<usize>,
    has_minus_one: bool,
    /// The names that the current file gives its numbers, and whether they count in place of those.
    names: (Vec<String>, bool),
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
        Classes {
            values,
            counts_from_zero,
            numbers: BTreeSet::new(),
            has_minus_one: false,
            names: Default::default(),
            remembered: HashMap::new(),
        }
    }

    pub fn knows(&self, value: &str) -> bool {
        self.by_value(value).or_else(|| self.by_number(value)).is_some()
    }

    /// `None` for a row with no label. `names` are what the file says that its numbers stand for.
    pub fn of(&mut self, value: &str, names: &[String]) -> Result<Option<usize>> {
        if self.names.0 != names {
            (self.names, self.remembered) = ((names.into(), self.goes_by(names)?), HashMap::new());
        }
        if let Some(&class) = self.remembered.get(value) {
            return Ok(class);
        }
        let name = plain_value(value).parse().ok().and_then(|number: usize| names.get(number)).filter(|_| self.names.1);
        let mut class = self.by_value(name.map_or(value, String::as_str));
        // A file that names its classes may have them in another order than the task.
        if let (None, None, Some(number)) = (class, name, self.by_number(value)) {
            class = Some(number);
            self.numbers.insert(number);
        }
        self.has_minus_one |= class.is_none() && plain_value(value) == "-1";
        let (written, value) = (value, name.map_or(value, String::as_str).trim());
        if class.is_none() && !NO_LABEL.contains(&plain_value(value).as_str()) {
            ensure!(!is_list(value, |part| self.knows(part)), crate::MULTI_LABEL);
            ensure!(!is_score(value), crate::REGRESSION);
            bail!(
                "unknown label \"{value:.60}\"; the task's labels are {}. Correct the row, or give the word for each value, as in \
                 `labels = {{ \"{value:.60}\" = \"…\" }}`. If this row is a header, add `header = true`",
                self.values.iter().take(12).map(|(value, _)| format!("{value:?}")).join(", ")
            );
        }
        if self.remembered.len() < 10_000 {
            self.remembered.insert(written.into(), class);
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

    /// Whether the task knows a file's classes by their names, and not by their numbers. Mixing the two could merge classes.
    fn goes_by(&self, names: &[String]) -> Result<bool> {
        let by_name = names.iter().map(|name| self.by_value(name)).collect_vec();
        let by_number = (0..names.len()).map(|number| self.by_value(&number.to_string())).collect_vec();
        let [named, numbered] = [&by_name, &by_number].map(|classes| classes.iter().flatten().unique().count());
        ensure!(
            named != numbered || by_name == by_number || named == 0,
            "the file stores numbers from 0 under the class names {names:?}, and `labels` fits both in different ways; \
             give `labels` as a table with a key for each name, or for each number"
        );
        // Names that are numbers themselves say nothing of the classes' order.
        Ok(named >= numbered && (named > 0 || names.iter().any(|name| name.parse::<i64>().is_err())))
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
