//! Finds the wanted cells in a file's rows, past any title and header.

use super::table::{Field, Row, plain_name};
use crate::LABEL;
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use prefixlab_core::values::Count;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// A header stands among the first so many rows.
const MOST_TITLE_ROWS: usize = 30;
const IN_PREDICT: &str = " (for `init` and `predict`, as in --column text=2)";
const MAX_TEXT_BYTES: usize = 1 << 20;
/// What people call the label's column, the likeliest first.
pub const LABEL_NAMES: [&str; 13] = [
    "label",
    "goldlabel",
    "labels",
    "class",
    "category",
    "sentiment",
    "intent",
    "target",
    "topic",
    "polarity",
    "classindex",
    "tag",
    "y",
];
/// Those that no class would be called.
pub const LABEL_NAMES_NEVER_VALUES: &[&str] = LABEL_NAMES.split_at(3).0;
/// Those that show a row to be a header. `tag` and `y` could as well be a row's label.
pub const LABEL_NAMES_IN_HEADERS: &[&str] = LABEL_NAMES.split_at(11).0;

/// A column's name, or its position from 1.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a column's name, or its position from 1")]
pub enum Column {
    Name(String),
    Position(Count),
}

/// The error of a file that is sound but has no labels, as a benchmark's test file often is.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unlabelled(pub String);

pub struct Picker {
    /// Each field and its column. The label, if it is wanted, comes first.
    wanted: Vec<(String, Column)>,
    header: Option<bool>,
    /// In a format with no names of its own: where the wanted cells are, and the header or the first row's width.
    found: Option<(Vec<usize>, Vec<Field>)>,
    /// The rows above that, as text.
    passed: Vec<Vec<String>>,
    /// In a format with names: those of a row, until one has had a label.
    without_label: Option<Vec<String>>,
    has_had_label: bool,
}

impl Picker {
    pub fn new(wanted: Vec<(String, Column)>, header: Option<bool>) -> Picker {
        Picker { wanted, header, found: None, passed: Vec::new(), without_label: None, has_had_label: false }
    }

    pub fn names(&self) -> Vec<String> {
        self.wanted
            .iter()
            .filter_map(|(_, it)| if let Column::Name(name) = it { Some(name.clone()) } else { None })
            .collect()
    }

    /// The wanted cells, unless the row is a title or a header.
    pub fn pick(&mut self, row: &mut Row, is_label: &dyn Fn(&str) -> bool) -> Result<Option<Vec<String>>> {
        let places = match (&row.names[..], &self.found) {
            ([], None) => match self.start(row, is_label)? {
                true => return self.pick(row, is_label),
                false => return Ok(None),
            },
            // Files that were joined repeat their header.
            ([], Some((_, header))) if row.cells == *header => return Ok(None),
            ([], Some((places, header))) => {
                let is_extra = |cell: &Field| !cell.text().trim().is_empty();
                let named = header.iter().rposition(is_extra).map_or(header.len(), |last| last + 1);
                let expected = places.iter().fold(named, |width, place| width.max(place + 1));
                let width = row.cells.iter().rposition(is_extra).map_or(0, |last| last + 1);
                ensure!(
                    width <= expected,
                    "the row has {width} cells, where {expected} were expected; put quotes around a text that holds the separator, \
                     or give every column a name"
                );
                places.iter().copied().map(Some).collect()
            }
            (names, _) => self.named_places(names)?,
        };
        let cells = self.wanted.iter().zip(&places).map(|((field, _), place)| {
            match place.and_then(|place| row.cells.get(place)) {
                Some(Field::Nested) if field == LABEL => bail!(crate::MULTI_LABEL),
                Some(long) if long.text().len() > MAX_TEXT_BYTES => {
                    bail!("the field `{field}` is longer than the limit of 1 MiB; shorten it")
                }
                Some(Field::Nested) => {
                    bail!("the field `{field}` is not text; give it a plain text, or name another column")
                }
                cell => Ok(cell.map_or("", Field::text).to_string()),
            }
        });
        cells.collect::<Result<_>>().map(Some)
    }

    /// What the file says that the label's numbers stand for.
    pub fn class_names<'r>(&self, row: &Row<'r>) -> &'r [String] {
        let place = (!row.class_names.is_empty()).then(|| place_of(&self.wanted[0].1, &row.names)).flatten();
        place.and_then(|place| row.class_names.get(place)).map_or(&[], Vec::as_slice)
    }

    /// Refuses a file that ended before its columns were found.
    pub fn finish(self, path: &Path) -> Result<()> {
        match &self.without_label {
            Some(names) if !self.has_had_label => Err(self.lacks(names)),
            _ if self.found.is_none() && !self.passed.is_empty() => Err(self.lacks_header()),
            _ => Ok(()),
        }
        .with_context(|| path.display().to_string())
    }

    /// A row may lack its label, but no text.
    fn named_places(&mut self, names: &[&str]) -> Result<Vec<Option<usize>>> {
        let places = self.wanted.iter().map(|(_, column)| place_of(column, names)).collect_vec();
        match self
            .wanted
            .iter()
            .zip(&places)
            .filter(|(_, place)| place.is_none())
            .map(|((field, _), _)| field.as_str())
            .at_most_one()
        {
            Ok(None) => self.has_had_label = true,
            Ok(Some(LABEL)) => {
                self.without_label.get_or_insert_with(|| names.iter().map(|&name| name.into()).collect());
            }
            _ => return Err(self.lacks(names)),
        }
        Ok(places)
    }

    /// Looks at a row above the data. Returns whether it is the first of the data.
    fn start(&mut self, row: &Row, is_label: &dyn Fn(&str) -> bool) -> Result<bool> {
        let texts = row.cells.iter().map(Field::text).collect_vec();
        let places: Option<Vec<usize>> = self.wanted.iter().map(|(_, column)| place_of(column, &texts)).collect();
        let by_position = self.wanted.iter().all(|(_, column)| matches!(column, Column::Position(_)));
        let label = |places: &[usize]| (self.wanted[0].0 == LABEL).then(|| texts[places[0]]);
        let is_title = |places: &Vec<usize>| {
            by_position && row.filled() < self.wanted.len().min(2) && !label(places).is_some_and(is_label)
        };
        let Some(places) = places.filter(|places| !is_title(places)) else {
            self.passed.push(texts.into_iter().map(String::from).collect());
            return if self.passed.len() < MOST_TITLE_ROWS { Ok(false) } else { Err(self.lacks_header()) };
        };
        for (_, column) in self.wanted.iter().filter(|(_, column)| matches!(column, Column::Name(_))) {
            let same =
                texts.iter().filter(|&&text| Some(text) == place_of(column, &texts).map(|place| texts[place])).count();
            ensure!(
                same == 1,
                "two columns have the same name; give their positions, as in `columns = {{ text = 2, label = 1 }}`{IN_PREDICT}"
            );
        }
        let names_the_label =
            label(&places).is_some_and(|cell| !is_label(cell) && LABEL_NAMES.contains(&plain_name(cell).as_str()));
        let is_header = !by_position || self.header.unwrap_or(names_the_label);
        // Without a header, blank cells stand in for one, which no row equals.
        self.found =
            Some((places, if is_header { row.cells.clone() } else { vec![Field::Text(String::new()); texts.len()] }));
        Ok(!is_header)
    }

    fn lacks_header(&self) -> anyhow::Error {
        let matches = |row: &&Vec<String>| {
            let found = self.wanted.iter().filter(|(_, column)| place_of(column, row).is_some()).count();
            std::cmp::Reverse((found, row.iter().filter(|cell| !cell.is_empty()).count().min(2)))
        };
        self.lacks(self.passed.iter().min_by_key(matches).map_or(&[][..], Vec::as_slice))
    }

    fn lacks(&self, names: &[impl AsRef<str>]) -> anyhow::Error {
        let missing = self.wanted.iter().filter(|(_, column)| place_of(column, names).is_none()).collect_vec();
        let described = |(_, column): &&(String, Column)| match column {
            Column::Name(name) => format!("`{name}`"),
            Column::Position(position) => position.0.to_string(),
        };
        let lacks_label = missing.iter().any(|(field, _)| field == LABEL);
        let message = format!(
            "no column {}; the file has {}. Give each one's name or position, as in `columns = {{ {} }}`{IN_PREDICT}{}",
            missing.iter().map(described).join(" or "),
            names.iter().take(12).map(|name| format!("`{:.40}`", name.as_ref())).join(", "),
            missing.iter().map(|(field, _)| format!("{field} = …")).join(", "),
            if missing.iter().all(|(field, _)| field == LABEL) { ", or name a file that has labels" } else { "" }
        );
        if lacks_label { Unlabelled(message).into() } else { anyhow!(message) }
    }
}

pub(crate) fn place_of(column: &Column, names: &[impl AsRef<str>]) -> Option<usize> {
    let names = || names.iter().map(AsRef::as_ref);
    match column {
        Column::Position(position) => Some(position.0 - 1).filter(|&place| place < names().len()),
        Column::Name(name) => {
            names().position(|own| own == name).or_else(|| names().position(|own| plain_name(own) == plain_name(name)))
        }
    }
}
