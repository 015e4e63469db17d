//! `init`: a sweep file to start from, filled in from the user's data if she names it.

use crate::arguments::InitOptions;
use crate::output::say;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::note;
use prefixlab_data::LABEL;
use prefixlab_data::columns::Column;
use prefixlab_data::guess;
use prefixlab_data::guess::Guess;
use prefixlab_data::splits::{SPLIT_NAMES, Splits};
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
/// A user's own files may go by these too.
const MORE_NAMES: [&[&str]; 3] = [&["training"], &[], &["testing", "eval"]];

pub fn init(options: InitOptions) -> Result<()> {
    let path = &options.sweep;
    ensure!(!path.exists(), "{} exists; name another file, as in `prefixlab init other.toml`", path.display());
    let task = match &options.data {
        Some(data) => describe(data, &options)?,
        None => {
            "# Built in: sst2, agnews and snli. For data of your own, run `prefixlab init --data FILE`.\n[tasks.sst2]\n"
                .into()
        }
    };
    let text = include_str!("init.toml")
        .replace("MODEL", &Value::from(options.model.as_str()).to_string())
        .replace("TASK\n", &task);
    let sweep = Sweep::parse(path, &text)?;
    if options.data.is_some() {
        show(&sweep)?;
    }
    let written = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    note!("wrote {0}; look it over, then: prefixlab run {0}", path.display());
    Ok(())
}

/// The task's table.
fn describe(data: &Path, options: &InitOptions) -> Result<String> {
    let layout = Layout { encoding: options.encoding, ..Layout::default() };
    let (files, guess) = labelled_splits(data, &layout)?;
    let labels = guess::labels(&files.iter().flatten().map(PathBuf::as_path).collect_vec(), &layout, &guess)?;
    let words = labels.values().unique().collect_vec();
    let first = files.iter().flatten().next().context("there is no data file")?;

    let stem = first.file_name().unwrap_or_default().to_string_lossy().split('.').next().unwrap_or("").to_string();
    let folder = absolute(first)?.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned();
    let name = slug(if split_of(first).is_some() { &folder } else { &stem });
    let mut lines = vec![format!("[tasks.{}]", if name.is_empty() { "data" } else { &name })];
    let base = absolute(&options.sweep)?
        .parent()
        .context("the sweep file is in no folder")?
        .canonicalize()
        .context("the sweep file's folder does not exist")?;
    for (key, file) in ["train", "dev", "test"].iter().zip(&files) {
        let Some(file) = file else { continue };
        let file = file.parent().unwrap_or(file).join(".").canonicalize()?.join(file.file_name().unwrap_or_default());
        lines.push(format!(
            "{key} = {}",
            Value::from(file.strip_prefix(&base).unwrap_or(&file).to_string_lossy().as_ref())
        ));
    }
    lines.extend(options.encoding.map(|encoding| format!("encoding = \"{}\"", encoding.name())));
    let columns = guess.columns.iter().filter(|(field, column)| *column != Column::Name(field.clone()));
    let columns = columns
        .map(|(field, column)| anyhow::Ok(format!("{field} = {}", Value::try_from(column)?)))
        .collect::<Result<Vec<_>>>()?;
    lines.extend((!columns.is_empty()).then(|| format!("columns = {{ {} }}", columns.join(", "))));

    let texts = if guess.columns.len() > 2 { "Premise: {premise} Hypothesis: {hypothesis}" } else { "{text}" };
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

    let mut table = lines.join("\n") + "\n";
    let trial = include_str!("init.toml").replace("MODEL", "'m'").replace("TASK\n", &table);
    let lengths = read(&Sweep::parse(&options.sweep, &trial)?)?
        .train
        .into_iter()
        .flat_map(|split| split.examples)
        .map(|it| it.text.len())
        .sorted();
    if lengths.as_slice().get(lengths.len() * 19 / 20).is_some_and(|&bytes| bytes > LONG_TEXT_BYTES) {
        table += "max_tokens = 96 # Some texts are long. Only so much of each is read and attacked.\n";
    }
    note!("columns: {}", harmless(&describe_columns(&guess), &[]));
    Ok(table)
}

fn describe_columns(Guess { columns, names }: &Guess) -> String {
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

/// Which split a file's name speaks of, and the name around that word.
fn split_of(file: &Path) -> Option<(usize, String)> {
    let name = file.file_name()?.to_str()?.to_lowercase();
    let numbers_a_shard = |word: &&str| name.contains("-of-") && (*word == "of" || word.parse::<u32>().is_ok());
    let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !numbers_a_shard(word)).collect_vec();
    let named = |word| (0..3).find(|&split| SPLIT_NAMES[split].contains(word) || MORE_NAMES[split].contains(word));
    let (place, split) = words.iter().enumerate().find_map(|(place, word)| Some((place, named(word)?)))?;
    Some((split, [&words[..place], &words[place + 1..]].concat().join(" ")))
}

/// The training, dev and test files among `data` and the files named like it, and their columns.
fn labelled_splits(data: &Path, layout: &Layout) -> Result<([Option<PathBuf>; 3], Guess)> {
    let folder = if data.is_dir() { data.into() } else { data.parent().unwrap_or(data).join(".") };
    let entries = std::fs::read_dir(&folder).with_context(|| format!("cannot open {}", data.display()))?;
    let all = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).sorted().collect_vec();
    let largest =
        all.iter().max_by_key(|file| (split_of(file).is_some(), file.metadata().map_or(0, |facts| facts.len())));
    let named =
        if data.is_dir() { largest.with_context(|| format!("{} holds no file", data.display()))? } else { data };

    let mut files: [Option<PathBuf>; 3] = Default::default();
    let (own, pattern) = split_of(named).unzip();
    for file in all.iter().filter(|_| own.is_some()) {
        let Some((split, _)) = split_of(file).filter(|(_, rest)| Some(rest) == pattern.as_ref()) else { continue };
        if let Some(other) = files[split].replace(file.clone()) {
            bail!(
                "{} and {} are of one split; join them in one file, or move one away",
                other.display(),
                file.display()
            );
        }
    }
    files[own.unwrap_or(0)] = Some(named.into());
    let guess = guess::columns(files.iter().flatten().next().map_or(named, PathBuf::as_path), layout)?;
    // A benchmark's test file often has no labels.
    let has_labels = |file: &PathBuf| {
        guess::columns(file, layout).is_ok_and(|own| own.columns.contains(&(LABEL.into(), guess.columns[0].1.clone())))
            && guess::labels(&[file], layout, &guess).is_ok()
    };
    if files[..2].iter().any(Option::is_some)
        && let Some(unlabelled) = files[2].take_if(|file| !has_labels(file))
    {
        note!("{} has no labels that can be read, so is not used", unlabelled.display());
    }
    Ok((
        match files {
            [Some(train), dev @ Some(_), None] => [Some(train), None, dev],
            [None, Some(dev), test] => [Some(dev), None, test],
            [None, None, test] => [test, None, None],
            files => files,
        },
        guess,
    ))
}

/// All the rows, whatever samples the sweep takes.
fn read(sweep: &Sweep) -> Result<Splits> {
    let whole = sweep.text.lines().filter(|line| !line.starts_with("rows =")).join("\n");
    let whole = Sweep::parse(&sweep.path, &whole)?;
    Splits::read(&whole.tasks[0].variants[0].keys, &sweep.locate(""), 1, true, &DataSets)
}

fn show(sweep: &Sweep) -> Result<()> {
    let (task, Splits { train, dev, test, warnings }) = (sweep.tasks[0].variants[0].keys.task(), read(sweep)?);
    let mut lines = Vec::new();
    for (name, split) in [("train", train.as_ref()), ("dev", dev.as_ref()), ("test", Some(&test))] {
        let Some(split) = split else { continue };
        let counts = split
            .examples
            .iter()
            .counts_by(|example| example.label)
            .into_iter()
            .sorted_by_key(|&(label, count)| (usize::MAX - count, label));
        let classes = counts.len();
        let counts =
            counts.take(MOST_LISTED_LABELS).map(|(label, count)| format!("{} {count}", task.labels[label])).join(", ");
        let more = if classes > MOST_LISTED_LABELS { format!(", … of {classes} classes") } else { String::new() };
        let lengths = split.examples.iter().map(|example| example.text.chars().count()).sorted().collect_vec();
        lines.push(format!("{name}: {} rows of {}: {counts}{more}", lengths.len(), split.name()));
        lines.push(format!(
            "  characters in a text: median {}, longest {}",
            lengths[lengths.len() / 2],
            lengths[lengths.len() - 1]
        ));
    }
    let example = &test.examples[0];
    lines.push(format!("a prompt:{:.600}", task.template.fill(&example.text, &example.others).text));
    lines.push(format!("its answer: {}", task.labels[example.label]));
    warnings.iter().for_each(|warning| note!("{}", harmless(warning, &[])));
    lines.iter().try_for_each(|line| say(&harmless(line, &[])))
}
