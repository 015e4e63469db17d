//! Which files are the training, dev and test rows, when a user names one of them or their folder.

use crate::splits::{SPLIT_NAMES, matching};
use crate::table::{folder::files_in, format_by_name};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::path::{Path, PathBuf};

/// A user's own files may go by these too.
const MORE_NAMES: [&[&str]; 3] = [&["training"], &[], &["testing", "eval"]];

/// Which split a file's name speaks of, and the name around that word. Shards differ in words that have digits.
pub fn split_of(file: &Path, joins_numbers: bool) -> Option<(usize, String)> {
    let name = file.file_name()?.to_str()?.to_lowercase();
    let is_shard = joins_numbers || name.contains("-of-");
    let words = name
        .split(|c: char| !c.is_alphanumeric())
        .map(|word| if is_shard { word.trim_end_matches(char::is_numeric) } else { word });
    let words = words
        .filter(|word| !is_shard || !(word.is_empty() || *word == "of" || word.len() > 7 && hex_like(word)))
        .collect_vec();
    let named = |word| (0..3).find(|&split| SPLIT_NAMES[split].contains(word) || MORE_NAMES[split].contains(word));
    let (place, split) = words.iter().enumerate().find_map(|(place, word)| Some((place, named(word)?)))?;
    Some((split, [&words[..place], &words[place + 1..]].concat().join(" ")))
}

fn hex_like(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_hexdigit())
}

/// Each is a file, a pattern of files, or a folder of classes. `is_unlabelled` says whether a file holds only texts.
pub fn find(data: &Path, is_unlabelled: impl Fn(&Path) -> bool) -> Result<[Option<PathBuf>; 3]> {
    let mut found: [Option<PathBuf>; 3] = Default::default();
    let folder = if data.is_dir() { data.into() } else { data.parent().unwrap_or(data).join(".") };
    let entries = std::fs::read_dir(&folder).with_context(|| format!("cannot open {}", data.display()))?;
    let all = entries
        .flatten()
        .filter(|it| !it.file_name().to_string_lossy().starts_with('.'))
        .map(|it| it.path())
        .sorted()
        .collect_vec();
    let split_of = |file: &Path| split_of(file, data.is_dir());
    let rank = |file: &&PathBuf| {
        (
            split_of(file).is_some(),
            format_by_name(file).is_some(),
            file.is_file(),
            file.metadata().map_or(0, |it| it.len()),
        )
    };
    let named = if data.is_dir() {
        all.iter().max_by_key(rank).with_context(|| format!("{} holds no file", data.display()))?
    } else {
        data
    };
    let Some((own, pattern)) = split_of(named) else {
        let has_folders = all.iter().filter(|it| it.is_dir()).count() >= 2;
        let is_classes =
            data.is_dir() && all.len() >= 2 && (has_folders && format_by_name(named).is_none() || is_unlabelled(named));
        let shards = all
            .iter()
            .filter(|it| data.is_dir() && it.is_file() && without_digits(it) == without_digits(named))
            .cloned()
            .collect_vec();
        found[0] = Some(if is_classes {
            data.into()
        } else if shards.len() > 1 {
            pattern_of(&shards)?
        } else {
            named.into()
        });
        return Ok(found);
    };
    for (split, place) in found.iter_mut().enumerate() {
        let mut files =
            all.iter().filter(|file| split_of(file) == Some((split, pattern.clone()))).cloned().collect_vec();
        if let [only] = &files[..]
            && only.is_dir()
        {
            let inside = files_in(only)?;
            if !inside.is_empty()
                && inside.iter().all(|file| file.parent() == Some(only) && format_by_name(file).is_some())
            {
                files = inside;
            }
        }
        *place = (!files.is_empty()).then(|| pattern_of(&files)).transpose()?;
    }
    found[own].get_or_insert(named.into());
    Ok(found)
}

fn without_digits(file: &Path) -> Option<String> {
    Some(file.file_name()?.to_str()?.replace(char::is_numeric, ""))
}

/// One that matches just these files.
fn pattern_of(files: &[PathBuf]) -> Result<PathBuf> {
    let [first, .., last] = files else { return Ok(files[0].clone()) };
    let [name, other] = [first, last].map(|file| file.file_name().unwrap_or_default().to_string_lossy());
    let start: String = name.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|it| it.0).collect();
    let end = name[start.len()..].find('.').map_or("", |dot| &name[start.len() + dot..]);
    let pattern = first.with_file_name(format!("{}*{end}", start.trim_end_matches(char::is_numeric)));
    let is_exact = files_of(&pattern)
        .is_ok_and(|found| found.iter().map(|it| it.file_name()).eq(files.iter().map(|it| it.file_name())));
    ensure!(
        is_exact && (!start.is_empty() || name.starts_with(char::is_numeric)),
        "{} and {} are of one split, but are not numbered parts of it; move one away",
        first.display(),
        last.display()
    );
    Ok(pattern)
}

pub fn files_of(pattern: &Path) -> Result<Vec<PathBuf>> {
    Ok(matching(Path::new(""), &pattern.to_string_lossy())?.into_iter().map(|(_, path)| path).collect())
}
