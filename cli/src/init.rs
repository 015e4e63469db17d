//! `init`: a sweep file to start from, filled in from the user's data if she names it.

use crate::arguments::InitOptions;
use crate::output::say;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::note;
use prefixlab_data::columns::{Column, Unlabelled};
use prefixlab_data::guess::{self, Guess};
use prefixlab_data::siblings::{self, files_of};
use prefixlab_data::splits::Splits;
use prefixlab_data::table::Layout;
use prefixlab_models::hub::DataSets;
use prefixlab_report::format::harmless;
use prefixlab_report::format::slug;
use prefixlab_sweep::sweep::Sweep;
use std::io::Write;
use std::path::{Path, PathBuf, absolute};
use toml::Value;

/// With more, the prompt does not list them.
const MOST_LISTED_LABELS: usize = 8;
/// A text of this many bytes may be as many tokens, in a script that the model spells byte by byte.
const LONG_TEXT_BYTES: usize = 400;

pub fn init(options: InitOptions) -> Result<()> {
    let path = &options.sweep;
    ensure!(!path.exists(), "{} exists; name another file, as in `prefixlab init other.toml`", path.display());
    let sweep_with = |task: &str| {
        include_str!("init.toml")
            .replace("MODEL", &Value::from(options.model.as_str()).to_string())
            .replace("TASK\n", task)
    };
    let mut task =
        "# Built in: sst2, agnews and snli. For data of your own, run `prefixlab init --data FILE`.\n[tasks.sst2]\n"
            .into();
    if let Some(data) = &options.data {
        task = describe(data, &options)?;
        let sweep = Sweep::parse(path, &sweep_with(&task))?;
        let keys = &sweep.tasks[0].variants[0].keys;
        let splits = Splits::read(keys, &sweep.locate(""), 1, true, &DataSets)?;
        splits.warnings.iter().for_each(|warning| note!("{}", harmless(warning, &[])));
        splits.describe(&keys.task()).iter().try_for_each(|line| say(&harmless(line, &[])))?;
        let lengths =
            splits.train.iter().flat_map(|split| &split.examples).map(|it| it.text.len()).sorted().collect_vec();
        if lengths.get(lengths.len() * 19 / 20).is_some_and(|&bytes| bytes > LONG_TEXT_BYTES) {
            task += "max_tokens = 96 # Some texts are long. Only so much of each is read and attacked.\n";
        }
    }
    let text = sweep_with(&task);
    let written = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    note!("wrote {0}; look it over, then: prefixlab run {0}", path.display());
    Ok(())
}

/// The task's table.
fn describe(data: &Path, options: &InitOptions) -> Result<String> {
    let (files, guess) = labelled_splits(data, options)?;
    let paths: Vec<_> = files.iter().flatten().map(|pattern| files_of(pattern)).flatten_ok().try_collect()?;
    let labels = guess::labels(&paths, &guess)?;
    let words = labels.values().unique().collect_vec();
    let first = &absolute(&paths[0])?;

    let stem = first.file_name().unwrap_or_default().to_string_lossy().split('.').next().unwrap_or("").to_string();
    let folder = first.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned();
    let name = slug(if siblings::split_of(first, true).is_some() || paths.len() > 1 { &folder } else { &stem });
    let mut lines = vec![format!("[tasks.{}]", if name.is_empty() { "data" } else { &name })];
    let base = absolute(&options.sweep)?
        .parent()
        .context("the sweep file is in no folder")?
        .canonicalize()
        .context("the sweep file's folder does not exist")?;
    for (key, file) in ["train", "dev", "test"].iter().zip(&files) {
        let Some(file) = file else { continue };
        let beside = || {
            anyhow::Ok(
                file.parent().unwrap_or(file).join(".").canonicalize()?.join(file.file_name().unwrap_or_default()),
            )
        };
        let file = if file.is_dir() { file.canonicalize()? } else { beside()? };
        lines.push(format!(
            "{key} = {}",
            Value::from(file.strip_prefix(&base).unwrap_or(&file).to_string_lossy().as_ref())
        ));
    }
    lines.extend(toml::Table::try_from(&guess.layout)?.iter().map(|(key, value)| format!("{key} = {value}")));
    let columns = guess.columns.iter().filter(|(field, column)| *column != Column::Name(field.clone()));
    let columns = columns
        .map(|(field, column)| anyhow::Ok(format!("{field} = {}", Value::try_from(column)?)))
        .collect::<Result<Vec<_>>>()?;
    lines.extend((!columns.is_empty()).then(|| format!("columns = {{ {} }}", columns.join(", "))));

    let texts = guess.columns[1..].iter().map(|(field, _)| format!("{{{field}}}")).join(" ");
    let texts = texts.replace("{premise} {hypothesis}", "Premise: {premise} Hypothesis: {hypothesis}");
    let question = match &words[..] {
        [others @ .., last] if words.len() <= MOST_LISTED_LABELS => {
            format!("Is this {} or {last}?", others.iter().join(", "))
        }
        _ => "This is about".into(),
    };
    lines.push(format!(
        "template = {}",
        Value::from(format!("{texts} {}", question.replace('{', "{{").replace('}', "}}")))
    ));
    if words.iter().all(|word| word.parse::<f64>().is_ok()) {
        lines.push("# The file has only numbers. Words on the right, and in the template, are learned sooner.".into());
        note!("the labels are numbers; the sweep runs as it is, but write a word for each in `labels` and `template`");
    }
    let is_own_word =
        |(value, word): (&String, &String)| value.replace('_', " ") == *word && word.parse::<f64>().is_err();
    lines.push(match labels.iter().all(is_own_word) {
        true => format!("labels = {}", Value::from(words.iter().map(|word| word.as_str()).collect_vec())),
        false => format!(
            "labels = {}",
            Value::Table(labels.iter().map(|(value, word)| (value.clone(), word.as_str().into())).collect())
        ),
    });

    note!("columns: {}", harmless(&describe_columns(&guess), &[]));
    Ok(lines.join("\n") + "\n")
}

fn describe_columns(Guess { columns, names, .. }: &Guess) -> String {
    let used = columns.iter().map(|(field, column)| match column {
        Column::Name(name) => format!("{field} is `{name}`"),
        Column::Position(position) => format!("{field} is column {}", position.0),
    });
    let unused = names
        .iter()
        .filter(|name| columns.iter().all(|(_, column)| *column != Column::Name(name.trim().into())))
        .join(", ");
    used.chain((!unused.is_empty()).then(|| format!("not used: {unused}"))).join("; ")
}

/// The training, dev and test files, and their columns.
fn labelled_splits(data: &Path, options: &InitOptions) -> Result<([Option<PathBuf>; 3], Guess)> {
    let layout = options.layout.over(options.format, Layout::default());
    let given = options
        .column
        .iter()
        .map(|(field, column)| (field.as_deref().unwrap_or("text").into(), column.clone()))
        .collect_vec();
    let guess_at = |pattern: &Path| guess::columns(&files_of(pattern)?[0], &layout, &given);
    let mut files = siblings::find(data, |file| guess_at(file).is_err_and(|error| error.is::<Unlabelled>()))?;
    let guess = guess_at(files.iter().flatten().next().map_or(data, PathBuf::as_path))?;
    // A benchmark's test file often has no labels.
    let why_not = |file: &PathBuf| files_of(file).and_then(|files| guess::labels(&files, &guess)).err();
    if let Some(error) = files[2].as_ref().filter(|_| files[..2].iter().any(Option::is_some)).and_then(why_not) {
        ensure!(error.is::<Unlabelled>(), error);
        note!("{} has no labels, so is not used", files[2].take().unwrap_or_default().display());
    }
    let files = match files {
        [Some(train), dev @ Some(_), None] => [Some(train), None, dev],
        [None, Some(dev), test] => [Some(dev), None, test],
        [None, None, test] => [test, None, None],
        files => files,
    };
    Ok((files, guess))
}
