//! A table, before it has a format.

use itertools::Itertools;
use prefixlab_coordinator::store::Table;
use serde_json::Value;

/// Where one of these is the same in every row, it moves to the title.
const COMMON: [&str; 5] = ["sweep", "model", "task", "seed", "device"];

/// Stands where a number would mislead.
pub const USELESS: &str = "useless";

#[derive(Clone, Debug, Default)]
pub struct Sheet {
    pub title: String,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Entry>>,
    /// What a reader must know to trust it.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Plain(Value),
    /// The pieces of a text, and whether each is highlighted.
    Marked(Vec<(String, bool)>),
    /// A number of the grid, what qualifies it, and the query string that selects its cells.
    Score {
        value: String,
        detail: String,
        query: String,
    },
}

impl Entry {
    pub fn text(&self) -> String {
        match self {
            Entry::Plain(Value::String(text)) => text.clone(),
            Entry::Plain(Value::Null) => String::new(),
            Entry::Plain(other) => other.to_string(),
            Entry::Score { value, detail, .. } if detail.is_empty() => value.clone(),
            Entry::Score { value, detail, .. } => format!("{value} ({detail})"),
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
        let is_number = |entry: &Entry| {
            let text = if matches!(entry, Entry::Marked(_)) { "text".into() } else { entry.text() };
            text == USELESS
                || text
                    .trim_start_matches(['+', '-', '<', '…'])
                    .chars()
                    .next()
                    .is_none_or(|first| first.is_ascii_digit())
        };
        self.rows.iter().all(|row| is_number(&row[column]))
    }
}
