//! A table, before it has a format.

use crate::doubt::Doubt;
use crate::score::{Conditions, Score};
use itertools::Itertools;
use prefixlab_coordinator::store::Table;
use serde_json::Value;
use std::borrow::Cow;

/// Where one of these is the same in every row, it moves to the title.
const COMMON: [&str; 5] = ["sweep", "model", "task", "seed", "device"];

#[derive(Clone, Debug, Default)]
pub struct Sheet {
    pub title: String,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Entry>>,
    /// What a reader must know to trust it, apart from what its scores say themselves.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Plain(Value),
    /// The pieces of a text, and whether each is highlighted.
    Marked(Vec<(String, bool)>),
    Score(Score),
}

impl Entry {
    pub fn text(&self) -> String {
        match self {
            Entry::Plain(Value::String(text)) => text.clone(),
            Entry::Plain(Value::Null) => String::new(),
            Entry::Plain(other) => other.to_string(),
            Entry::Score(score) => match score.text() {
                (value, detail) if detail.is_empty() => value,
                (value, detail) => format!("{value} ({detail})"),
            },
            Entry::Marked(pieces) => pieces.iter().map(|(text, _)| text.as_str()).collect(),
        }
    }
}

impl<T: Into<Value>> From<T> for Entry {
    fn from(value: T) -> Entry {
        Entry::Plain(value.into())
    }
}

impl From<Table> for Sheet {
    fn from(Table { columns, rows }: Table) -> Sheet {
        let rows = rows.into_iter().map(|row| row.into_iter().map(Entry::Plain).collect());
        Sheet { columns, rows: rows.collect(), ..Sheet::default() }
    }
}

impl Sheet {
    pub fn new<'a>(columns: impl IntoIterator<Item = &'a str>) -> Sheet {
        Sheet { columns: columns.into_iter().map(String::from).collect(), ..Sheet::default() }
    }

    /// Each row is the fields of some JSON objects, which are the same in every row.
    pub fn of_objects<const N: usize>(rows: impl IntoIterator<Item = [Value; N]>) -> Sheet {
        let mut sheet = Sheet::default();
        for objects in rows {
            let fields = objects.iter().filter_map(Value::as_object).flatten();
            let (columns, row) = fields.map(|(name, value)| (name.clone(), Entry::Plain(value.clone()))).unzip();
            sheet.columns = columns;
            sheet.rows.push(row);
        }
        sheet
    }

    /// The place of a column, which is added at the end if there is none.
    pub fn place(&mut self, name: &str) -> usize {
        self.columns.iter().position(|column| column == name).unwrap_or_else(|| {
            self.rows.iter_mut().for_each(|row| row.push(Value::Null.into()));
            self.columns.push(name.into());
            self.columns.len() - 1
        })
    }

    /// What a column's heading must add to its name: the threat, the budget and the rows of its scores.
    pub fn terms(&self, column: usize) -> Vec<String> {
        conditions(self.rows.iter().map(|row| &row[column])).terms()
    }

    pub fn all_notes(&self) -> Vec<String> {
        [self.notes.clone(), conditions(self.rows.iter().flatten()).notes()].concat()
    }

    /// The same for programs, with a column for each field of a score.
    pub fn flattened(&self) -> Cow<'_, Sheet> {
        let Some(first) = self.rows.first().filter(|row| row.iter().any(|it| matches!(it, Entry::Score(_)))) else {
            return Cow::Borrowed(self);
        };
        let fields = |entry: &Entry| match entry {
            Entry::Score(score) => score.fields().map(|(suffix, value)| (suffix, value.into())).into(),
            other => vec![("", other.clone())],
        };
        let names = self.columns.iter().zip(first);
        let names =
            names.flat_map(|(name, it)| fields(it).into_iter().map(move |(suffix, _)| format!("{name}{suffix}")));
        let rows = self.rows.iter().map(|row| row.iter().flat_map(fields).map(|(_, entry)| entry).collect());
        Cow::Owned(Sheet { columns: names.collect(), rows: rows.collect(), ..Sheet::default() })
    }

    /// Gives it a title, which takes over the columns of [`COMMON`] that never change, and drops empty columns.
    pub fn tidied(self, title: &str) -> Sheet {
        let constant = self.columns.iter().enumerate().filter(|(_, name)| COMMON.contains(&name.as_str()));
        let constant = constant.filter_map(|(index, name)| {
            Some((name.clone(), self.rows.iter().map(|row| row[index].text()).all_equal_value().ok()?))
        });
        let (names, values): (Vec<_>, Vec<_>) = constant
            .map(|(name, text)| (name.clone(), if name == "seed" { format!("seed {text}") } else { text }))
            .unzip();
        let title = if values.is_empty() { title.into() } else { format!("{title}: {}", values.join(", ")) };
        Sheet { title, ..self.without_columns(&names).without_empty_columns() }
    }

    pub fn without_empty_columns(self) -> Sheet {
        let is_used = |index| {
            self.rows.is_empty() || self.rows.iter().any(|row: &Vec<Entry>| !Entry::text(&row[index]).is_empty())
        };
        let kept = (0..self.columns.len()).map(is_used).collect_vec();
        self.keeping(&kept)
    }

    pub fn without_columns(self, names: &[impl AsRef<str>]) -> Sheet {
        let kept = self.columns.iter().map(|column| names.iter().all(|name| name.as_ref() != column)).collect_vec();
        self.keeping(&kept)
    }

    fn keeping(self, kept: &[bool]) -> Sheet {
        fn some<T>(all: Vec<T>, kept: &[bool]) -> Vec<T> {
            all.into_iter().zip(kept).filter_map(|(one, &is_kept)| is_kept.then_some(one)).collect()
        }
        Sheet {
            columns: some(self.columns, kept),
            rows: self.rows.into_iter().map(|row| some(row, kept)).collect(),
            ..self
        }
    }

    /// Whether a column holds numbers, with or without a unit.
    pub fn is_numeric(&self, column: usize) -> bool {
        self.rows.iter().all(|row| match &row[column] {
            Entry::Score(_) => true,
            Entry::Marked(_) => false,
            plain if [Doubt::NothingToTry, Doubt::Useless].iter().any(|it| it.name() == plain.text()) => true,
            plain => {
                plain.text().trim_start_matches(['+', '-', '<']).chars().next().is_none_or(|it| it.is_ascii_digit())
            }
        })
    }
}

fn conditions<'a>(entries: impl Iterator<Item = &'a Entry>) -> Conditions {
    Conditions::of(entries.flat_map(|entry| if let Entry::Score(score) = entry { &score.cells[..] } else { &[] }))
}
