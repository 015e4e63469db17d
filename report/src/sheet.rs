//! A table, before it has a format.

use itertools::Itertools;
use prefixlab_coordinator::store::Table;
use serde_json::Value;

/// Where one of these is the same in every row, it moves to the title.
const COMMON: [&str; 5] = ["sweep", "model", "task", "seed", "device"];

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
}

impl Entry {
    pub fn text(&self) -> String {
        match self {
            Entry::Plain(Value::String(text)) => text.clone(),
            Entry::Plain(Value::Null) => String::new(),
            Entry::Plain(other) => other.to_string(),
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
    pub fn tidied(mut self, title: &str) -> Sheet {
        let mut common = Vec::new();
        for index in (0..self.columns.len()).rev() {
            let Ok(text) = self.rows.iter().map(|row| row[index].text()).all_equal_value() else { continue };
            let name = self.columns[index].as_str();
            if !text.is_empty() && !COMMON.contains(&name) {
                continue;
            }
            if !text.is_empty() {
                common.insert(0, if name == "seed" { format!("seed {text}") } else { text });
            }
            self.columns.remove(index);
            self.rows.iter_mut().for_each(|row| drop(row.remove(index)));
        }
        self.title = if common.is_empty() { title.into() } else { format!("{title}: {}", common.join(", ")) };
        self
    }

    /// Whether a column holds numbers, with or without a unit.
    pub fn is_numeric(&self, column: usize) -> bool {
        let is_number = |entry: &Entry| {
            let text = entry.text();
            text.trim_start_matches(['+', '-', '…']).chars().next().is_none_or(|first| first.is_ascii_digit())
        };
        self.rows.iter().all(|row| is_number(&row[column]))
    }
}
