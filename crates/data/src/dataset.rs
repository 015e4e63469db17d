//! Which files of a data set on the hub make up each split.

use crate::table::format_by_name;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::hub::Hub;
use serde_json::Value;
use std::path::Path;

const CARD: &str = "README.md";

/// The data files of one subset, and the splits that its card makes of them.
pub struct Dataset {
    files: Vec<String>,
    declared: Vec<(String, Vec<String>)>,
}

impl Dataset {
    pub fn open(name: &str, subset: Option<&str>, hub: &dyn Hub) -> Result<Dataset> {
        let mut files = hub.list(name)?;
        let card =
            files.iter().any(|file| file == CARD).then(|| anyhow::Ok(std::fs::read_to_string(hub.fetch(name, CARD)?)?));
        let card = card.transpose()?.unwrap_or_default();
        let header = card
            .trim_start_matches('\u{feff}')
            .trim_start()
            .strip_prefix("---")
            .and_then(|rest| rest.split("\n---").next());
        let header: Value = serde_norway::from_str(header.unwrap_or("{}"))
            .with_context(|| format!("the card of {name} is not valid YAML; name local files"))?;
        files.retain(|file| format_by_name(Path::new(file)).is_some());
        files.sort();

        let configs = listed(&header["configs"]).into_iter().filter(|config| config.is_object()).collect_vec();
        let is_chosen = |config: &&&Value| match subset {
            Some(subset) => text(&config["config_name"]) == subset,
            None => configs.len() == 1 || config["default"] == true || config["config_name"] == "default",
        };
        let Some(config) = configs.iter().find(is_chosen) else {
            files.retain(|file| subset.is_none_or(|subset| file.split('/').rev().skip(1).contains(subset)));
            let names = configs.iter().map(|config| text(&config["config_name"])).take(20).join(", ");
            ensure!(
                configs.is_empty() || (subset.is_some() && !files.is_empty()),
                "{name} has several subsets; name one with `subset`: {names}"
            );
            return Ok(Dataset { files, declared: Vec::new() });
        };
        let folder =
            config["data_dir"].as_str().map_or(String::new(), |folder| format!("{}/", folder.trim_end_matches('/')));
        files.retain(|file| file.starts_with(&folder));
        let matching = |paths: &Value| {
            let patterns = listed(paths)
                .into_iter()
                .filter_map(|it| glob::Pattern::new(&format!("{folder}{}", text(it).trim_start_matches("./"))).ok());
            let (patterns, options) = (
                patterns.collect_vec(),
                glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() },
            );
            files.iter().filter(|file| patterns.iter().any(|it| it.matches_with(file, options))).cloned().collect()
        };
        let declared = match &config["data_files"] {
            Value::Null => Vec::new(),
            Value::Object(splits) => splits.iter().map(|(split, paths)| (split.clone(), matching(paths))).collect(),
            Value::Array(splits) if splits.iter().all(Value::is_object) => {
                splits.iter().map(|it| (text(&it["split"]), matching(&it["path"]))).collect()
            }
            paths => vec![("train".into(), matching(paths))],
        };
        Ok(Dataset { files, declared })
    }

    /// The files of the first of `names` that it has. With `loosely`, `validation_matched` will do for `validation`.
    pub fn split(&self, names: &[&str], loosely: bool) -> Result<Vec<&String>> {
        if !self.declared.is_empty() {
            let named = |fits: fn(&str, &str) -> bool| {
                names.iter().find_map(|name| self.declared.iter().find(|it| fits(&it.0, name)))
            };
            let loose = || named(|split, name| split.strip_prefix(name) == Some("_matched")).filter(|_| loosely);
            let found = named(|split, name| split == name).or_else(loose);
            let is_unclear = found.is_none() && loosely && named(|split, name| split.starts_with(name)).is_some();
            ensure!(!is_unclear, "it is not clear which split is meant for `{}`; name it", names[0]);
            return Ok(found.into_iter().flat_map(|(_, files)| files).collect());
        }
        let parts =
            names.iter().map(|name| parts_of(name, &self.files)).find(|parts| !parts.is_empty()).unwrap_or_default();
        ensure!(
            parts.iter().map(|file| Path::new(file).parent()).all_equal(),
            "it has several subsets; name a folder with `subset`"
        );
        // Shards differ in their numbers and hashes, where `test.en.csv` and `test.de.csv` are other rows.
        let is_sharded = parts
            .iter()
            .map(|file| {
                file.rsplit('/').next().and_then(|name| Some(name.split_once('.')?.1.replace(char::is_numeric, "")))
            })
            .all_equal();
        ensure!(is_sharded, "several files could be the split `{}`; give the name of one", names[0]);
        let expected =
            parts.first().and_then(|file| file.split("-of-").nth(1)?.get(..5)?.parse().ok()).unwrap_or(parts.len());
        ensure!(
            parts.len() == expected,
            "only {} of the {expected} files of a split are at hand; fetch it while online",
            parts.len()
        );
        Ok(parts)
    }

    pub fn choices(&self) -> String {
        match &self.declared[..] {
            [] => format!("its data files are [{}]", self.files.iter().take(20).join(", ")),
            splits => format!("its splits are [{}]", splits.iter().map(|it| &it.0).take(20).join(", ")),
        }
    }
}

fn listed(value: &Value) -> Vec<&Value> {
    value.as_array().map_or(vec![value], |items| items.iter().collect())
}

/// YAML reads a name such as 2019 as a number.
fn text(value: &Value) -> String {
    value.as_str().map_or(value.to_string(), String::from)
}

/// `train.csv`, `data/train-00000-of-00002.parquet` and `train/0001.parquet` are all of the split `train`.
fn parts_of<'a>(split: &str, files: &'a [String]) -> Vec<&'a String> {
    let is_part = |file: &&String| {
        let mut names = file.rsplit('/');
        let stem = names.next().and_then(|name| name.split('.').next()).unwrap_or("");
        let is_numbered = |rest: &str| {
            rest.strip_prefix(['-', '_']).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        stem.strip_prefix(split).is_some_and(|rest| rest.is_empty() || is_numbered(rest))
            || names.next() == Some(split)
            || file
                .strip_prefix(split)
                .is_some_and(|rest| rest.is_empty() || (rest.starts_with('.') && split.contains('.')))
    };
    let parts = files.iter().filter(is_part).collect_vec();
    // Some data sets hold each split in several formats.
    let format = parts.last().and_then(|file| format_by_name(Path::new(file)));
    parts.into_iter().filter(|file| format_by_name(Path::new(file)) == format).collect()
}
