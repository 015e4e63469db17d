//! The values that a cell takes from the sweep's lists. The lab stores them as one text, which only this file reads.

use itertools::Itertools;
use std::fmt;

/// One value of one list, such as `standard.lr=0.01`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pick {
    /// It is empty for a key at the top of the sweep file.
    pub table: String,
    pub key: String,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant(pub Vec<Pick>);

impl Variant {
    /// Picks are joined by spaces, which a value or the name of one of the cell's `tables` may hold too.
    pub fn parse(text: &str, tables: &[&str]) -> Variant {
        let is_key = |key: &str| key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        let (mut picks, mut rest) = (Vec::<Pick>::new(), text);
        while !rest.is_empty() {
            let own = tables.iter().filter_map(|table| Some((*table, rest.strip_prefix(table)?.strip_prefix('.')?)));
            // The members of a stack are tables that the cell does not name.
            let other = rest.split_once('.').filter(|(table, _)| is_key(table));
            let start = own.chain(other).chain(rest.starts_with("data_seed=").then_some(("", rest)));
            let start =
                start.filter_map(|(table, rest)| Some((table, rest.split_once('=')?))).find(|it| is_key(it.1.0));
            if let Some((table, (key, value))) = start {
                picks.push(Pick { table: table.into(), key: key.into(), value: String::new() });
                rest = value;
            }
            let (word, after) = rest.split_once(' ').unwrap_or((rest, ""));
            if let Some(Pick { value, .. }) = picks.last_mut() {
                *value = format!("{value} {word}").trim_start().into();
            }
            rest = after;
        }
        Variant(picks)
    }

    pub fn only(&self, keep: impl Fn(&Pick) -> bool) -> Variant {
        Variant(self.0.iter().filter(|pick| keep(pick)).cloned().collect())
    }

    pub fn without(&self, other: &Variant) -> Variant {
        self.only(|pick| !other.0.contains(pick))
    }

    /// A name with these picks after it.
    pub fn after(&self, name: &str) -> String {
        format!("{name} {self}").trim().into()
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let dot = |table: &str| if table.is_empty() { "" } else { "." };
        let picks = self.0.iter().map(|Pick { table, key, value }| format!("{table}{}{key}={value}", dot(table)));
        write!(out, "{}", picks.format(" "))
    }
}

#[test]
fn values_and_names_may_hold_spaces_and_equals_signs() {
    let text = "t.template={text} is x=y. Or ? data_seed=2 my = attack.rate=0.5 member.embeddings.model=a b";
    let variant = Variant::parse(text, &["t", "my = attack"]);
    let picks = variant.0.iter().map(|it| format!("{}|{}|{}", it.table, it.key, it.value)).collect_vec();
    assert_eq!(
        picks,
        ["t|template|{text} is x=y. Or ?", "|data_seed|2", "my = attack|rate|0.5", "member|embeddings.model|a b"]
    );
    assert_eq!(variant.to_string(), text);
}
