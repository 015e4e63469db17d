//! A list where one value is expected is one more axis of the sweep.

use super::source::{Keys, Source};
use anyhow::Result;
use itertools::Itertools;
use std::ops::Range;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_VARIANTS: usize = 10_000;
/// Keys whose one value is a list, or a table of lists.
pub const HOLD_LISTS: [&str; 9] =
    ["labels", "grid", "ban", "triggers", "command", "files", "snapshots", "stack", "drop"];

type Value<'a> = Spanned<DeValue<'a>>;
/// A value, and the `key=value` picks that led to it.
type Picked<T> = (Vec<String>, T);

/// Every combination of the table's lists, with its label. The last list varies fastest.
pub fn expand<'a>(name: &str, keys: &Keys<'a>) -> Result<Vec<(String, Keys<'a>)>> {
    let tables = keys.source.combinations(name, &keys.table)?.into_iter();
    Ok(tables
        .map(|(picks, table)| {
            let mut keys = keys.clone();
            keys.table = table;
            (picks.join(" "), keys)
        })
        .collect())
}

impl<'a> Source<'a> {
    fn combinations(&self, path: &str, table: &DeTable<'a>) -> Result<Vec<Picked<DeTable<'a>>>> {
        let mut combinations = vec![(Vec::new(), DeTable::new())];
        for (key, value) in table {
            let holds_lists = HOLD_LISTS.contains(&key.get_ref().as_ref());
            let alternatives = self.alternatives(&format!("{path}.{}", key.get_ref()), value, holds_lists)?;
            if combinations.len() * alternatives.len() > MAX_VARIANTS {
                let message = format!("the lists of this table make more than {MAX_VARIANTS} variants; shorten them");
                return Err(self.error(value.span(), &message));
            }
            let pairs = combinations.into_iter().cartesian_product(alternatives);
            combinations = pairs
                .map(|((earlier, mut table), (picks, value))| {
                    table.insert(key.clone(), value);
                    ([earlier, picks].concat(), table)
                })
                .collect();
        }
        Ok(combinations)
    }

    fn alternatives(&self, path: &str, value: &Value<'a>, holds_lists: bool) -> Result<Vec<Picked<Value<'a>>>> {
        let is_nested = |item: &Value| item.get_ref().is_array() || item.get_ref().is_table();
        match value.get_ref() {
            DeValue::Array(items) if !holds_lists || items.iter().any(is_nested) => {
                self.check_axis(value.span(), items)?;
                Ok(items.iter().map(|item| (vec![format!("{path}={}", self.spelling(item))], item.clone())).collect())
            }
            DeValue::Table(table) if !holds_lists => {
                let tables = self.combinations(path, table)?.into_iter();
                Ok(tables.map(|(picks, table)| (picks, Spanned::new(value.span(), DeValue::Table(table)))).collect())
            }
            _ => Ok(vec![(Vec::new(), value.clone())]),
        }
    }

    pub fn check_axis(&self, span: Range<usize>, items: &[Value]) -> Result<()> {
        if items.is_empty() {
            return Err(self.error(span, "an empty list leaves nothing to run; give a value or remove the key"));
        }
        match items.iter().map(|item| self.spelling(item)).duplicates().next() {
            Some(repeated) => Err(self.error(span, &format!("the list holds {repeated} twice; remove one"))),
            None => Ok(()),
        }
    }

    fn spelling(&self, value: &Value) -> String {
        value.get_ref().as_str().unwrap_or(self.text.get(value.span()).unwrap_or("")).split_whitespace().join(" ")
    }
}
