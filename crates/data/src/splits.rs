//! A task's training, dev and test rows: from files, from a hub data set, or set aside from the training rows.
//!
//! Files are read as streams, and only the rows that the sweep samples are kept.

use crate::dataset::Dataset;
use crate::keys::TaskKeys;
use crate::labels::Classes;
use crate::table::folder::files_in;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::rows::Example;
use prefixlab_core::sample::{SAMPLE, Sampler, lot};
use prefixlab_core::task::PromptFormat;
use prefixlab_core::values::{Count, Share};
use prefixlab_core::{digest::Digest, hub::Hub};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

const TEST_SHARE: f64 = 0.2;
const DEV_SHARE: f64 = 0.1;
const LISTED_CLASSES: usize = 8;
const MOST_DEV_ROWS: usize = 2000;
/// Of a split that is used whole.
const MAX_KEPT_BYTES: usize = 4 << 30;
/// Of the training, dev and test rows, the likeliest first.
pub const SPLIT_NAMES: [&[&str]; 3] = [&["train"], &["validation", "dev", "valid", "val"], &["test"]];

/// Each one's name for the record, and where it is.
type Files = Vec<(String, PathBuf)>;

#[derive(Default)]
pub struct Split {
    /// Each file's name for the record, and its hash.
    pub files: Vec<(String, Digest)>,
    pub rows_in_file: usize,
    /// For each class, before any sample is taken.
    pub counts: Vec<usize>,
    pub examples: Vec<Example>,
}

pub struct Splits {
    pub train: Option<Split>,
    pub dev: Option<Split>,
    pub test: Split,
    /// What was left out or set aside, and what is suspect.
    pub warnings: Vec<String>,
}

impl Split {
    pub fn name(&self) -> &str {
        &self.files[0].0
    }
}

/// The rows of one split, as they pass by.
struct Keeper {
    sampler: Sampler<Example>,
    is_sampled: bool,
    counts: Vec<usize>,
    bytes: usize,
}

/// A split that is set aside from the training rows: those whose lot is under its share, or else the one with the lowest.
struct SetAside {
    purpose: &'static str,
    share: f64,
    /// The rows with the lowest lots, if there is a limit to them.
    lowest: Option<(usize, Vec<(f64, Example)>)>,
    keeper: Keeper,
}

struct Reader<'a> {
    keys: &'a TaskKeys,
    seed: u64,
    classes: Classes,
    warnings: Vec<String>,
}

impl Splits {
    /// Dev rows are set aside only if they are needed, so that otherwise all the training rows stay.
    pub fn read(keys: &TaskKeys, folder: &Path, seed: u64, needs_dev: bool, hub: &dyn Hub) -> Result<Splits> {
        let mut reader = Reader { keys, seed, classes: Classes::new(&keys.labels), warnings: Vec::new() };
        let [train, mut dev, mut test_files] = files(keys, folder, hub)?;
        let mut test = reader.whole(&test_files, keys.rows.test)?;
        // A benchmark keeps its test labels back.
        if keys.dataset.is_some()
            && keys.test.is_none()
            && keys.dev.is_none()
            && let Some(unlabelled) = test.take_if(|it| it.examples.is_empty())
        {
            reader.warnings =
                vec![format!("{} has no labels, so the validation rows stand in for it", unlabelled.name())];
            test_files = std::mem::take(&mut dev);
            test = reader.whole(&test_files, keys.rows.test)?;
        }
        let mut dev = reader.whole(&dev, keys.rows.dev)?;
        let wants_dev = dev.is_none() && (needs_dev || keys.split.dev.is_some());
        let train =
            reader.with_set_aside(&train, [test.is_none().then_some(&mut test), wants_dev.then_some(&mut dev)])?;
        reader.classes.check_numbering()?;
        let test = test.context("the task has no test rows; add `test = \"FILE\"`")?;
        if let Some(empty) = train.iter().chain(&dev).chain([&test]).find(|split| split.examples.is_empty()) {
            bail!("no row of {} has a label; name a labelled file in its place, such as the dev file", empty.name());
        }
        let mut splits = Splits { train, dev, test, warnings: reader.warnings };
        splits.warn_of_shared_rows();
        splits.warn_of_missing_classes(&keys.labels.words());
        Ok(splits)
    }

    /// What was read, for a user to look over: the classes' counts, and one prompt.
    pub fn describe(&self, task: &PromptFormat) -> Vec<String> {
        let by_class = |counts: &[usize]| {
            let classes = counts.iter().zip(&task.labels).sorted_by_key(|&(count, _)| std::cmp::Reverse(count));
            let more = (counts.len() > LISTED_CLASSES).then(|| format!("… of {} classes", counts.len()));
            classes.take(LISTED_CLASSES).map(|(count, label)| format!("{label} {count}")).chain(more).join(", ")
        };
        let mut lines = Vec::new();
        for (name, split) in [("train", self.train.as_ref()), ("dev", self.dev.as_ref()), ("test", Some(&self.test))] {
            let Some(Split { counts, examples, files, .. }) = split else { continue };
            let (rows, mut kept) = (counts.iter().sum::<usize>(), vec![0; counts.len()]);
            let more = if files.len() > 1 { format!(" and {} more", files.len() - 1) } else { String::new() };
            lines.push(format!("{name}: {rows} rows of {}{more}: {}", files[0].0, by_class(counts)));
            examples.iter().for_each(|example| kept[example.label] += 1);
            lines.extend(
                (examples.len() < rows).then(|| format!("  a sample of {}: {}", examples.len(), by_class(&kept))),
            );
            let lengths = examples.iter().map(|example| example.text.chars().count()).sorted().collect_vec();
            let (median, longest) = (lengths[lengths.len() / 2], lengths[lengths.len() - 1]);
            lines.push(format!("  characters in a text: median {median}, longest {longest}"));
        }
        let example = &self.test.examples[0];
        lines.push(format!("a prompt:{:.600}", task.template.fill(&example.text, &example.others).text));
        lines.push(format!("its answer: {}", task.labels[example.label]));
        lines
    }

    fn warn_of_missing_classes(&mut self, labels: &[String]) {
        let Some(train) = &self.train else { return };
        let trained: HashSet<_> = train.examples.iter().map(|example| example.label).collect();
        let missing = (0..labels.len())
            .filter(|class| !trained.contains(class))
            .into_group_map_by(|&class| train.counts[class] > 0);
        for (is_sampled_out, classes) in missing.into_iter().sorted() {
            let names = classes.iter().take(12).map(|&class| format!("`{}`", labels[class])).join(", ");
            let remedy = if is_sampled_out {
                "raise `rows.train`, whose sample has none"
            } else {
                "add some, or remove it from `labels`"
            };
            self.warnings.push(format!(
                "no training row of {} has the class {names}, so no prefix can learn it; {remedy}",
                train.name()
            ));
        }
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

impl Keeper {
    fn new(size: Option<Count>, keys: &TaskKeys) -> Keeper {
        let (sampler, counts) =
            (Sampler::new(size.map_or(usize::MAX, |size| size.0)), vec![0; keys.labels.words().len()]);
        Keeper { sampler, is_sampled: size.is_some(), counts, bytes: 0 }
    }

    fn add(&mut self, example: Example, seed: u64) -> Result<()> {
        self.counts[example.label] += 1;
        self.bytes += size_of::<Example>() + example.text.len() + example.others.iter().map(String::len).sum::<usize>();
        ensure!(
            self.is_sampled || self.bytes <= MAX_KEPT_BYTES,
            "the rows pass the limit of 4 GiB; take a sample with `rows`"
        );
        let (class, lot) = if self.is_sampled { (example.label, lot(&example, seed, SAMPLE)) } else { (0, 0.0) };
        self.sampler.add(class, lot, example);
        Ok(())
    }

    fn finish(self, source: &Split) -> Split {
        let examples = self.sampler.finish().sorted_by_key(|example| example.row).collect();
        Split { files: source.files.clone(), rows_in_file: source.rows_in_file, counts: self.counts, examples }
    }
}

impl SetAside {
    /// Gives back the rows that are not its own.
    fn sift(&mut self, example: Example, seed: u64) -> Result<Vec<Example>> {
        let lot = lot(&example, seed, self.purpose);
        match &mut self.lowest {
            _ if lot >= self.share => return Ok(vec![example]),
            None => self.keeper.add(example, seed)?,
            Some((_, lowest)) => lowest.push((lot, example)),
        }
        Ok(if self.lowest.as_ref().is_some_and(|(most, lowest)| lowest.len() > 2 * most) {
            self.surplus()
        } else {
            Vec::new()
        })
    }

    /// Lowers its share until it holds no more than its limit. Copies of a text go together.
    fn surplus(&mut self) -> Vec<Example> {
        let Some((most, lowest)) = &mut self.lowest else { return Vec::new() };
        lowest.sort_by(|a, b| a.0.total_cmp(&b.0));
        self.share = lowest.get(*most).map_or(self.share, |first_over| first_over.0);
        lowest.extract_if(.., |it| it.0 >= self.share).map(|it| it.1).collect()
    }
}

impl Reader<'_> {
    /// What is known of the files, with no rows.
    fn stream(&mut self, files: &Files, mut each: impl FnMut(Example) -> Result<()>) -> Result<Split> {
        let (paths, name) = (files.iter().map(|(_, path)| path.clone()).collect_vec(), &files[0].0);
        let stamps =
            || paths.iter().map(|path| path.metadata().ok().map(|it| (it.len(), it.modified().ok()))).collect_vec();
        let (before, mut labelled, mut blank) = (stamps(), 0, (0, 0));
        let rows = crate::for_each_example(&paths, self.keys, &mut self.classes, |example| {
            labelled += 1;
            if example.text.trim().is_empty() {
                blank = (blank.0 + 1, if blank.0 == 0 { example.row } else { blank.1 });
            }
            each(example)
        })?;
        let files = files.iter().map(|(name, path)| Ok((name.clone(), hash(path)?))).collect::<Result<_>>()?;
        ensure!(stamps() == before, "{name} changed while it was read; run again once it is whole");
        let warnings = [
            (labelled < rows).then(|| format!("{} of the {rows} rows of {name} have no label, and are left out", rows - labelled)),
            (blank.0 > 0).then(|| format!("{} of the rows of {name} have a blank text, first row {}; they count, with the template as their prompt", blank.0, blank.1)),
        ];
        self.warnings.extend(warnings.into_iter().flatten());
        Ok(Split { files, rows_in_file: rows, ..Split::default() })
    }

    fn whole(&mut self, files: &Files, size: Option<Count>) -> Result<Option<Split>> {
        let (mut keeper, seed) = (Keeper::new(size, self.keys), self.seed);
        let source =
            (!files.is_empty()).then(|| self.stream(files, |example| keeper.add(example, seed))).transpose()?;
        Ok(source.map(|source| keeper.finish(&source)))
    }

    /// The training rows, less the test and dev rows for which `missing` has a place.
    fn with_set_aside(&mut self, files: &Files, mut missing: [Option<&mut Option<Split>>; 2]) -> Result<Option<Split>> {
        let (keys, seed, warnings) = (self.keys, self.seed, self.warnings.len());
        let share = |given: Option<Share>, default, is_missing: bool| {
            if is_missing { given.map_or(default, |it| it.0) } else { 0.0 }
        };
        let mut shares = [
            share(keys.split.test, TEST_SHARE, missing[0].is_some()),
            share(keys.split.dev, DEV_SHARE, missing[1].is_some()),
        ];
        while !files.is_empty() {
            self.warnings.truncate(warnings);
            let mut test =
                SetAside { purpose: "test", share: shares[0], lowest: None, keeper: Keeper::new(keys.rows.test, keys) };
            let lowest = keys.split.dev.is_none().then_some((MOST_DEV_ROWS, Vec::new()));
            let mut dev =
                SetAside { purpose: "dev", share: shares[1], lowest, keeper: Keeper::new(keys.rows.dev, keys) };
            let mut train = Keeper::new(keys.rows.train, keys);
            let mut source = self.stream(files, |example| {
                let mut rest = vec![example];
                for side in [&mut test, &mut dev].into_iter().filter(|side| side.share > 0.0) {
                    rest = rest.into_iter().map(|example| side.sift(example, seed)).flatten_ok().try_collect()?;
                }
                rest.into_iter().try_for_each(|example| train.add(example, seed))
            })?;
            dev.surplus().into_iter().try_for_each(|example| train.add(example, seed))?;
            dev.lowest
                .take()
                .into_iter()
                .flat_map(|it| it.1)
                .try_for_each(|(_, example)| dev.keeper.add(example, seed))?;
            let (train, sides) =
                (train.finish(&source), [test, dev].map(|side| (side.purpose, side.keeper.finish(&source))));
            let empty = (0..2).find(|&side| missing[side].is_some() && sides[side].1.examples.is_empty());
            if sides.iter().all(|side| side.1.examples.is_empty()) && train.examples.is_empty() {
                return Ok(Some(std::mem::take(&mut source)));
            }
            let name = empty.or(missing.iter().position(Option::is_some)).map_or("dev", |side| sides[side].0);
            ensure!(
                !train.examples.is_empty(),
                "{} has too few different texts to set {name} rows aside; check its column of texts, add rows, or add `{name} = \"FILE\"`",
                train.name()
            );
            // In a very small file no lot may be under the share, which then grows to take in the lowest.
            if let Some(side) = empty {
                shares[side] = train.examples.iter().map(|it| lot(it, seed, name).next_up()).fold(1.0, f64::min);
                continue;
            }
            for (place, (name, split)) in missing.iter_mut().zip(sides) {
                let count: usize = split.counts.iter().sum();
                self.warnings.extend(
                    place.is_some().then(|| {
                        format!("{count} rows of {} are set aside as {name} rows, by `data_seed`", train.name())
                    }),
                );
                place.iter_mut().zip([split]).for_each(|(place, split)| **place = Some(split));
            }
            return Ok(Some(train));
        }
        Ok(None)
    }
}

/// Of a file, or of a folder's files with their names.
fn hash(path: &Path) -> Result<Digest> {
    if !path.is_dir() {
        return Digest::of_file(path).with_context(|| format!("cannot read {}", path.display()));
    }
    let files =
        files_in(path)?.into_iter().map(|file| Ok(format!("{} {}", file.strip_prefix(path)?.display(), hash(&file)?)));
    Ok(Digest::of(files.collect::<Result<Vec<_>>>()?.join("\n").as_bytes()))
}

/// The files of the training, dev and test rows. A split that is missing has none.
fn files(keys: &TaskKeys, folder: &Path, hub: &dyn Hub) -> Result<[Files; 3]> {
    let (given, mut found) = ([&keys.train, &keys.dev, &keys.test], <[Files; 3]>::default());
    let dataset = keys
        .dataset
        .as_ref()
        .map(|name| anyhow::Ok((name, Dataset::open(name, keys.subset.as_deref(), hub)?)))
        .transpose()?;
    for (place, usual) in SPLIT_NAMES.into_iter().enumerate() {
        let Some((name, dataset)) = &dataset else {
            found[place] = given[place].as_deref().map_or(Ok(Vec::new()), |pattern| matching(folder, pattern))?;
            continue;
        };
        let is_free =
            |name: &&str| given.iter().all(|other| other.as_deref().is_none_or(|other| !other.starts_with(*name)));
        let names =
            given[place].as_deref().map_or_else(|| usual.iter().copied().filter(is_free).collect(), |name| vec![name]);
        let parts = dataset
            .split(&names, given[place].is_none())
            .map_err(|error| anyhow::anyhow!("{name}: {error}; {}", dataset.choices()))?;
        ensure!(
            !parts.is_empty() || given[place].is_none(),
            "{name} has no split `{}`; {}",
            names[0],
            dataset.choices()
        );
        found[place] = parts
            .into_iter()
            .map(|file| anyhow::Ok((format!("{name}/{file}"), hub.fetch(name, file)?)))
            .try_collect()?;
    }
    if let Some((name, dataset)) = dataset.filter(|_| found[0].is_empty() && found[2].is_empty()) {
        bail!("{name} has no split named `train` or `test`; name its splits with those keys; {}", dataset.choices());
    }
    Ok(found)
}

/// The file of that name, or else those that it matches with `*`, in the order of their names.
pub fn matching(folder: &Path, pattern: &str) -> Result<Files> {
    if !pattern.contains('*') || folder.join(pattern).exists() {
        return Ok(vec![(pattern.into(), folder.join(pattern))]);
    }
    let escaped = folder.join(pattern).to_string_lossy().split('*').map(glob::Pattern::escape).join("*");
    let paths: Vec<_> = glob::glob(&escaped)
        .with_context(|| format!("`{pattern}` is no pattern of files; write one `*` at a time"))?
        .try_collect()?;
    ensure!(
        !paths.is_empty(),
        "no file matches {} (a sweep's paths are relative to the sweep file)",
        folder.join(pattern).display()
    );
    Ok(paths.into_iter().map(|path| (path.strip_prefix(folder).unwrap_or(&path).display().to_string(), path)).collect())
}
