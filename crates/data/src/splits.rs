//! A task's training, dev and test rows: from files, from a hub data set, or cut from the training rows.

use super::labels::Classes;
use super::table::format_by_name;
use crate::keys::TaskKeys;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::hub::Hub;
use prefixlab_core::rows::Example;
use prefixlab_core::sample::{cut, sample};
use prefixlab_core::values::Share;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

const TEST_SHARE: f64 = 0.2;
const DEV_SHARE: f64 = 0.1;
const MOST_DEV_ROWS: usize = 2000;
/// Of the training, dev and test rows, the likeliest first.
pub const SPLIT_NAMES: [&[&str]; 3] = [&["train"], &["validation", "dev", "valid", "val"], &["test"]];

pub struct Split {
    /// Each file's name for the record, and where it is.
    pub files: Vec<(String, PathBuf)>,
    pub rows_in_file: usize,
    pub examples: Vec<Example>,
}

pub struct Splits {
    pub train: Option<Split>,
    pub dev: Option<Split>,
    pub test: Split,
    /// What was left out or cut, and what is suspect.
    pub warnings: Vec<String>,
}

impl Split {
    pub fn name(&self) -> &str {
        &self.files[0].0
    }
}

impl Splits {
    /// Dev rows are cut only if they are needed, so that otherwise all the training rows stay.
    pub fn read(keys: &TaskKeys, folder: &Path, seed: u64, needs_dev: bool, hub: &dyn Hub) -> Result<Splits> {
        let (mut classes, mut warnings) = (Classes::new(&keys.labels), Vec::new());
        let mut read = |files: Vec<(String, PathBuf)>| -> Result<Option<Split>> {
            let Some((name, _)) = files.first() else { return Ok(None) };
            let rows = super::read(&files.iter().map(|(_, path)| path.clone()).collect_vec(), keys, &mut classes)?;
            let unlabelled = rows.in_files - rows.examples.len();
            warnings.extend((unlabelled > 0).then(|| {
                format!("{unlabelled} of the {} rows of {name} have no label, and are left out", rows.in_files)
            }));
            let blank = rows.examples.iter().filter(|it| it.text.trim().is_empty()).collect_vec();
            warnings.extend(blank.first().map(|first| {
                format!("{} of the rows of {name} have a blank text, first row {}; they count, with the template as their prompt", blank.len(), first.row)
            }));
            Ok(Some(Split { files, rows_in_file: rows.in_files, examples: rows.examples }))
        };
        let [train, dev, test] = files(keys, folder, hub)?;
        let (mut train, dev, test) = (read(train)?, read(dev)?, read(test)?);
        classes.check_numbering()?;

        let mut cut = |name: &str, given: Option<Share>, share: f64, most: usize| -> Result<Split> {
            let train =
                train.as_mut().with_context(|| format!("the task has no {name} rows; add `{name} = \"FILE\"`"))?;
            let of = |share: f64| ((share * train.examples.len() as f64).round() as usize).max(1);
            let size = given.map_or(of(share).min(most), |share| of(share.0));
            let examples = cut(&mut train.examples, size, seed);
            ensure!(
                !train.examples.is_empty(),
                "{} has too few different texts to cut {name} rows from; check its column of texts, add rows, or add `{name} = \"FILE\"`",
                train.name()
            );
            warnings.push(format!("{} {name} rows are cut from {}, by `data_seed`", examples.len(), train.name()));
            Ok(Split { files: train.files.clone(), rows_in_file: train.rows_in_file, examples })
        };
        let test = test.map_or_else(|| cut("test", keys.split.test, TEST_SHARE, usize::MAX), Ok)?;
        let wants_dev = dev.is_none()
            && (needs_dev || keys.split.dev.is_some())
            && (keys.train.is_some() || keys.dataset.is_some());
        let dev = if wants_dev { Some(cut("dev", keys.split.dev, DEV_SHARE, MOST_DEV_ROWS)?) } else { dev };

        let mut splits = Splits { train, dev, test, warnings };
        let sizes = [keys.rows.train, keys.rows.dev, keys.rows.test];
        for (split, size) in [splits.train.as_mut(), splits.dev.as_mut(), Some(&mut splits.test)].into_iter().zip(sizes)
        {
            if let Some((split, size)) = split.zip(size) {
                split.examples = sample(&split.examples, size.0, seed);
            }
        }
        splits.warn_of_shared_rows();
        Ok(splits)
    }

    fn warn_of_shared_rows(&mut self) {
        fn key(example: &Example) -> (&str, &[String]) {
            (example.text.trim(), &example.others)
        }
        let test: HashSet<_> = self.test.examples.iter().map(key).collect();
        for (name, split) in [("training", &self.train), ("dev", &self.dev)] {
            let seen: HashSet<_> =
                split.iter().flat_map(|split| &split.examples).map(key).filter(|it| test.contains(it)).collect();
            let shared = self.test.examples.iter().filter(|it| seen.contains(&key(it))).collect_vec();
            self.warnings.extend(shared.first().map(|first| {
                format!(
                    "{} of the {} test rows of {} are {name} rows too, first row {}, so are not held out",
                    shared.len(),
                    self.test.examples.len(),
                    self.test.name(),
                    first.row
                )
            }));
        }
    }
}

/// The files of the training, dev and test rows. A split that is missing has none.
fn files(keys: &TaskKeys, folder: &Path, hub: &dyn Hub) -> Result<[Vec<(String, PathBuf)>; 3]> {
    let given = [&keys.train, &keys.dev, &keys.test];
    let Some(dataset) = &keys.dataset else {
        return Ok(given.map(|name| name.iter().map(|name| (name.clone(), folder.join(name))).collect()));
    };
    let mut all = hub.list(dataset)?;
    all.retain(|file| format_by_name(Path::new(file)).is_some());
    all.retain(|file| {
        keys.subset.as_ref().is_none_or(|subset| file.split('/').rev().skip(1).contains(subset.as_str()))
    });
    let choices = format!("its data files are [{}]", all.iter().take(20).join(", "));
    let mut found: [Vec<(String, PathBuf)>; 3] = Default::default();
    for (place, usual) in SPLIT_NAMES.into_iter().enumerate() {
        let is_free = |name: &&str| given.iter().all(|other| other.as_deref() != Some(*name));
        let names =
            given[place].as_deref().map_or_else(|| usual.iter().copied().filter(is_free).collect(), |name| vec![name]);
        let parts = names.iter().map(|name| parts_of(name, &all)).find(|parts| !parts.is_empty()).unwrap_or_default();
        ensure!(!parts.is_empty() || given[place].is_none(), "{dataset} has no split `{}`; {choices}", names[0]);
        let folders = parts.iter().map(|file| Path::new(file).parent());
        ensure!(
            folders.into_iter().all_equal(),
            "{dataset} has several subsets; name a folder with `subset`. {choices}"
        );
        let expected =
            parts.first().and_then(|file| file.split("-of-").nth(1)?.get(..5)?.parse().ok()).unwrap_or(parts.len());
        ensure!(
            parts.len() == expected,
            "only {} of the {expected} files of a split of {dataset} are at hand; fetch it while online",
            parts.len()
        );
        found[place] = parts
            .into_iter()
            .map(|file| anyhow::Ok((format!("{dataset}/{file}"), hub.fetch(dataset, file)?)))
            .try_collect()?;
    }
    ensure!(
        !found[0].is_empty() || !found[2].is_empty(),
        "{dataset} has no split named `train` or `test`; name its splits with those keys. {choices}"
    );
    Ok(found)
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
            || *file == split
    };
    let parts = files.iter().filter(is_part).sorted().collect_vec();
    // Some data sets hold each split in several formats.
    let format = parts.last().and_then(|file| format_by_name(Path::new(file)));
    parts.into_iter().filter(|file| format_by_name(Path::new(file)) == format).collect()
}
