//! TOML tables that remember where they stand, so that every error names its line.

use anyhow::{Context, Error, Result, anyhow, ensure};
use itertools::Itertools;
use prefixlab_data::text;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::{DeserializeOwned, IntoDeserializer};
use std::{fs::File, io::Read, ops::Range, path::Path};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

/// The JSON Schema of each of some keys.
pub type Properties = serde_json::Map<String, serde_json::Value>;

/// The keys that a type reads.
pub fn keys_of<T: JsonSchema>() -> Properties {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("properties").and_then(|properties| serde_json::from_value(properties).ok()).unwrap_or_default()
}

pub fn read_text(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| format!("cannot open the sweep file {}", path.display()))?;
    let mut text = String::new();
    let length = text::decoded(file, None).take(MAX_BYTES + 1).read_to_string(&mut text);
    let length = length.with_context(|| format!("{}: expected a TOML file saved as UTF-8", path.display()))?;
    ensure!(length as u64 <= MAX_BYTES, "{}: larger than the limit of 1 MiB; is it a sweep file?", path.display());
    Ok(text)
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

impl<'a> Source<'a> {
    pub fn root(self) -> Result<Keys<'a>> {
        let root = DeTable::parse(self.text).map_err(|error| {
            self.error(error.span().unwrap_or(0..0), &format!("not valid TOML: {}", error.message()))
        })?;
        Ok(Keys { source: self, heading: String::new(), span: 0..0, table: root.into_inner(), taken: Vec::new() })
    }

    fn line_number(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }

    /// Refuses a list that is empty or repeats itself.
    pub fn check_axis(&self, span: Range<usize>, items: &[Spanned<DeValue>]) -> Result<()> {
        if items.is_empty() {
            return Err(self.error(span, "an empty list leaves nothing to run; give a value or remove the key"));
        }
        match items.iter().map(|item| self.spelling(item)).duplicates().next() {
            Some(repeated) => Err(self.error(span, &format!("the list holds {repeated} twice; remove one"))),
            None => Ok(()),
        }
    }

    pub fn spelling(&self, value: &Spanned<DeValue>) -> String {
        value.get_ref().as_str().unwrap_or(self.text.get(value.span()).unwrap_or("")).split_whitespace().join(" ")
    }

    pub fn error(&self, span: Range<usize>, message: &str) -> Error {
        let number = self.line_number(&span);
        let line: String = self.text.lines().nth(number - 1).unwrap_or("").chars().take(200).collect();
        anyhow!("{}, line {number}: {message}\n    {}", self.path.display(), line.trim())
    }
}

/// The keys of one table that have not been read yet.
#[derive(Clone)]
pub struct Keys<'a> {
    pub source: Source<'a>,
    heading: String,
    span: Range<usize>,
    pub table: DeTable<'a>,
    /// Keys that were read apart from the rest. They count as known when one is misspelt.
    taken: Vec<String>,
}

impl<'a> Keys<'a> {
    pub fn place(&self) -> String {
        format!("{}, line {}, [{}]", self.source.path.display(), self.source.line_number(&self.span), self.heading)
    }

    /// An error at `key`, or at the table's heading if it has no such key.
    pub fn error(&self, key: &str, message: &str) -> Error {
        self.source.error(self.table.get(key).map_or(self.span.clone(), Spanned::span), message)
    }

    /// Takes the keys that a type reads.
    pub fn group<T: DeserializeOwned + JsonSchema>(&mut self) -> Result<T> {
        let own = self.split_off::<T>();
        self.decode_value(own)
    }

    /// The same, and refuses any other key. A misspelt key is named before the one that it leaves missing.
    pub fn last_group<T: DeserializeOwned + JsonSchema>(mut self) -> Result<T> {
        let own = self.split_off::<T>();
        match self.table.keys().next() {
            Some(key) => {
                Err(self.source.error(key.span(), &self.explain(&format!("unknown field `{}`", key.get_ref()))))
            }
            None => self.decode_value(own),
        }
    }

    fn split_off<T: JsonSchema>(&mut self) -> Spanned<DeValue<'a>> {
        let names = keys_of::<T>();
        let (own, others) = std::mem::take(&mut self.table)
            .into_iter()
            .partition(|(key, _)| names.contains_key(key.get_ref().as_ref()));
        self.table = others;
        self.taken.extend(names.into_iter().map(|(name, _)| name));
        Spanned::new(self.span.clone(), DeValue::Table(own))
    }

    /// Adds the keys of these lines that the table lacks.
    pub fn fill_in(&mut self, lines: &'static str) -> Result<()> {
        for (key, value) in DeTable::parse(lines)?.into_inner() {
            self.table.entry(key).or_insert(value);
        }
        Ok(())
    }

    /// Reads a key under the name of another.
    pub fn rename(&mut self, other_spelling: &str, key: &'static str) {
        if let Some((old, value)) =
            (!self.table.contains_key(key)).then(|| self.table.remove_entry(other_spelling)).flatten()
        {
            self.table.insert(Spanned::new(old.span(), key.into()), value);
        }
    }

    /// Counts keys that are read elsewhere as known, for when one is misspelt.
    pub fn knowing(mut self, keys: Properties) -> Keys<'a> {
        self.taken.extend(keys.into_iter().map(|(name, _)| name));
        self
    }

    pub fn take_table(&mut self, key: &'static str) -> Result<Option<Keys<'a>>> {
        self.taken.push(key.into());
        self.table.remove(key).map(|value| self.child(key, value)).transpose()
    }

    /// Reads each table of a section such as `[attacks]`, in the file's order.
    pub fn tables<T>(&mut self, section: &'static str, read: impl Fn(&str, Keys<'a>) -> Result<T>) -> Result<Vec<T>> {
        let Some(section) = self.take_table(section)? else { return Ok(Vec::new()) };
        let tables = section.table.iter().map(|(name, value)| (name.get_ref(), value.clone()));
        tables.map(|(name, value)| read(name, section.child(name, value)?)).collect()
    }

    /// The table's method, which is its name unless that is given.
    pub fn method(&mut self, name: &str, known: &[&'static str]) -> Result<&'static str> {
        let before = self.clone();
        self.taken.push("method".into());
        let given: Option<String> = self.table.remove("method").map(|value| self.decode_value(value)).transpose()?;
        let method = given.as_deref().unwrap_or(name);
        known.iter().copied().find(|&known| known == method).ok_or_else(|| {
            let mut keys = self.table.keys().map(|key| key.get_ref().as_ref());
            if let Some(key) = keys.find(|key| strsim::osa_distance(&key.to_lowercase(), "method") <= 2) {
                return self.error(key, &format!("unknown key `{key}`; did you mean `method`?"));
            }
            let remedy = nearest(method, known)
                .map_or("set `method` to one".into(), |near| format!("write `method = \"{near}\"`, or another"));
            before.error("method", &format!("`{method}` is not a method; {remedy} of: {}", known.join(", ")))
        })
    }

    /// Lets the chosen keys hold one value or a list of different ones.
    pub fn make_lists(&mut self, chosen: impl Fn(&str) -> bool) -> Result<()> {
        for (_, value) in self.table.iter_mut().filter(|(key, _)| chosen(key.get_ref())) {
            match value.get_ref() {
                DeValue::Array(values) => self.source.check_axis(value.span(), values)?,
                _ => *value = Spanned::new(value.span(), DeValue::Array([value.clone()].into_iter().collect())),
            }
        }
        Ok(())
    }

    fn child(&self, name: &str, value: Spanned<DeValue<'a>>) -> Result<Keys<'a>> {
        let heading = if self.heading.is_empty() { name.into() } else { format!("{}.{name}", self.heading) };
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(Keys { source: self.source, heading, span, table, taken: Vec::new() }),
            other => Err(self
                .source
                .error(span, &format!("expected a table, found {}; write [{heading}]", other.type_str()))),
        }
    }

    fn decode_value<T: DeserializeOwned>(&self, value: Spanned<DeValue<'a>>) -> Result<T> {
        let span = value.span();
        T::deserialize(value.into_deserializer())
            .map_err(|error| self.source.error(error.span().unwrap_or(span), &self.explain(error.message())))
    }

    /// Adds the remedy to serde's messages, which quote the offending name and then the known ones.
    fn explain(&self, message: &str) -> String {
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        match quoted.as_slice() {
            [key, known @ ..] if message.starts_with("unknown field") => {
                // Those of a table inside this one stand alone.
                let known = if known.is_empty() {
                    self.taken.iter().map(String::as_str).unique().collect()
                } else {
                    known.to_vec()
                };
                let hint = nearest(key, &known).map_or(".".into(), |near| format!("; did you mean `{near}`?"));
                format!("unknown key `{key}`{hint} The keys here are {}", known.join(", "))
            }
            [value, known @ ..] if message.starts_with("unknown variant") => {
                format!(
                    "unknown value \"{value}\"; write {}",
                    known.iter().map(|name| format!("\"{name}\"")).join(" or ")
                )
            }
            [key] if message.starts_with("missing field") => format!("the key `{key}` is missing; add `{key} = …`"),
            _ => message.into(),
        }
    }
}

/// Only one that is a slip away, or a part of it. Any other would mean something else.
fn nearest<'k>(name: &str, known: &[&'k str]) -> Option<&'k str> {
    let name = name.to_lowercase();
    let slips = |known: &&str| strsim::osa_distance(&name, known);
    let is_part = |known: &str| name.len().min(known.len()) > 2 && (known.contains(&name) || name.contains(known));
    known.iter().copied().filter(|known| slips(known) <= (name.len() / 3).max(1) || is_part(known)).min_by_key(slips)
}
