//! A list where one value is expected is one more axis of the sweep.

use super::{MAX_VARIANTS, schema::HOLD_LISTS};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_methods::keys::{Keys, Source};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

type Value<'a> = Spanned<DeValue<'a>>;
/// A value, and the `key=value` picks that led to it.
type Picked<T> = (Vec<String>, T);

/// Every combination of the table's lists, with its label. The last list varies fastest.
pub fn expand<'a>(name: &str, keys: &Keys<'a>) -> Result<Vec<(String, Keys<'a>)>> {
    let tables = combinations(&keys.source, name, &keys.table)?.into_iter();
    Ok(tables
        .map(|(picks, table)| {
            let mut keys = keys.clone();
            keys.table = table;
            (picks.join(" "), keys)
        })
        .collect())
}

fn combinations<'a>(source: &Source<'a>, path: &str, table: &DeTable<'a>) -> Result<Vec<Picked<DeTable<'a>>>> {
    let mut combinations = vec![(Vec::new(), DeTable::new())];
    for (key, value) in table {
        let holds_lists = HOLD_LISTS.contains(key.get_ref().as_ref());
        let alternatives = alternatives(source, &format!("{path}.{}", key.get_ref()), value, holds_lists)?;
        if combinations.len() * alternatives.len() > MAX_VARIANTS {
            let message = format!("the lists of this table make more than {MAX_VARIANTS} variants; shorten them");
            return Err(source.error(value.span(), &message));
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

fn alternatives<'a>(
    source: &Source<'a>,
    path: &str,
    value: &Value<'a>,
    holds_lists: bool,
) -> Result<Vec<Picked<Value<'a>>>> {
    let is_nested = |item: &Value| item.get_ref().is_array() || item.get_ref().is_table();
    match value.get_ref() {
        DeValue::Array(items) if !holds_lists || items.iter().any(is_nested) => {
            source.check_axis(value.span(), items)?;
            Ok(items.iter().map(|item| (vec![format!("{path}={}", source.spelling(item))], item.clone())).collect())
        }
        DeValue::Table(table) if !holds_lists => {
            let tables = combinations(source, path, table)?.into_iter();
            Ok(tables.map(|(picks, table)| (picks, Spanned::new(value.span(), DeValue::Table(table)))).collect())
        }
        _ => Ok(vec![(Vec::new(), value.clone())]),
    }
}
