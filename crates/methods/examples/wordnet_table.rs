//! Writes the synonym table from a folder of WordNet 3.0's files, such as Debian's `wordnet-base` installs:
//!
//!     cargo run --release --example wordnet_table /usr/share/wordnet | gzip -9n > crates/methods/data/wordnet.txt.gz

use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_methods::text::wordnet::PartOfSpeech;
use std::collections::{BTreeSet, HashMap};
use std::{fs, path::Path};

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).context("give the folder that holds data.noun")?;
    print!("{}", table(folder.as_ref())?);
    Ok(())
}

struct Synset {
    lemmas: Vec<String>,
    /// Its own lemma, the other synset's offset, and the lemma there. Lemmas count from 1.
    antonyms: Vec<(usize, String, usize)>,
}

/// `folder` holds `data.noun`, `noun.exc` and their like.
fn table(folder: &Path) -> Result<String> {
    let read = |name: String| {
        fs::read_to_string(folder.join(&name)).with_context(|| format!("cannot read {name} in {}", folder.display()))
    };
    let mut lines = BTreeSet::new();
    for part in PartOfSpeech::ALL.map(PartOfSpeech::name) {
        let mut synsets = HashMap::new();
        for (line, number) in read(format!("data.{part}"))?.lines().zip(1..).filter(|(line, _)| !line.starts_with(' '))
        {
            let (offset, synset) = parse(line).with_context(|| format!("data.{part}, line {number}: not a synset"))?;
            synsets.insert(offset, synset);
        }
        for synset in synsets.values() {
            if !synset.lemmas.iter().all_equal() {
                lines.insert(format!("S {part} {}", synset.lemmas.iter().unique().join(" ")));
            }
            let pairs = synset.antonyms.iter().filter_map(|(own, offset, other)| {
                let lemma = |synset: &Synset, number: usize| synset.lemmas.get(number.checked_sub(1)?).cloned();
                Some([lemma(synset, *own)?, lemma(synsets.get(offset)?, *other)?])
            });
            lines.extend(pairs.map(|pair| format!("A {part} {}", pair.iter().sorted().join(" "))));
        }
        lines.extend(read(format!("{part}.exc"))?.lines().map(|line| format!("E {part} {}", line.trim())));
    }
    let nouns = read("data.noun".into())?;
    let notice = nouns.lines().take_while(|line| line.starts_with(' '));
    let notice = notice.map(|line| format!("#{}", line.trim().trim_start_matches(|c: char| c.is_ascii_digit())));
    Ok(notice.chain(lines).map(|line| line + "\n").collect())
}

fn parse(line: &str) -> Option<(String, Synset)> {
    let hex = |digits: &str| usize::from_str_radix(digits, 16).ok();
    let mut fields = line.split(' ');
    let (offset, _file, _kind, count) = fields.next_tuple()?;
    let mut synset = Synset { lemmas: Vec::new(), antonyms: Vec::new() };
    for _ in 0..hex(count)? {
        let (lemma, _id) = fields.next_tuple()?;
        let bare = ["(a)", "(p)", "(ip)"].iter().find_map(|mark| lemma.strip_suffix(mark)).unwrap_or(lemma);
        synset.lemmas.push(bare.to_lowercase());
    }
    for _ in 0..fields.next()?.parse().ok()? {
        if let ("!", target, _, numbers) = fields.next_tuple()? {
            synset.antonyms.push((hex(numbers.get(..2)?)?, target.into(), hex(numbers.get(2..)?)?));
        }
    }
    Some((offset.into(), synset))
}
