//! Synonyms and antonyms from a table derived from WordNet 3.0, which is built into the binary.
//!
//! Each line of the table is a kind, a part of speech and lower-cased lemmas, separated by spaces. The kinds are `S`
//! (a synset), `E` (an irregular form, then its base forms) and `A` (a pair of antonyms). Lines that start with `#`
//! hold Princeton's licence notice.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::{io::Read, sync::LazyLock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PartOfSpeech {
    Noun,
    Verb,
    Adjective,
    Adverb,
}

impl PartOfSpeech {
    pub const ALL: [PartOfSpeech; 4] = [Self::Noun, Self::Verb, Self::Adjective, Self::Adverb];

    pub fn from_penn_tag(tag: &str) -> Option<PartOfSpeech> {
        ["NN", "VB", "JJ", "RB"].iter().position(|start| tag.starts_with(start)).map(|index| Self::ALL[index])
    }

    /// As in the names of WordNet's files.
    pub fn name(self) -> &'static str {
        ["noun", "verb", "adj", "adv"][self as usize]
    }

    /// Endings, and what replaces each in the base form.
    #[rustfmt::skip]
    fn suffix_rules(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Noun => &[
                ("s", ""), ("ses", "s"), ("ves", "f"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"),
                ("men", "man"), ("ies", "y"),
            ],
            Self::Verb => &[
                ("s", ""), ("ies", "y"), ("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", ""),
            ],
            Self::Adjective => &[("er", ""), ("est", ""), ("er", "e"), ("est", "e")],
            Self::Adverb => &[],
        }
    }
}

#[derive(Default)]
struct Lemmas {
    /// The synsets that each lemma is in.
    synsets: HashMap<&'static str, Vec<&'static str>>,
    irregular: HashMap<&'static str, Vec<&'static str>>,
    /// Each pair in alphabetical order.
    antonyms: HashSet<(&'static str, &'static str)>,
}

pub struct WordNet([Lemmas; 4]);

impl WordNet {
    pub fn embedded() -> &'static WordNet {
        static EMBEDDED: LazyLock<WordNet> = LazyLock::new(|| {
            let mut table = String::new();
            let compressed = &include_bytes!("../../data/wordnet.txt.gz")[..];
            flate2::read::GzDecoder::new(compressed).read_to_string(&mut table).expect("the embedded table is whole");
            WordNet::index(table.leak())
        });
        &EMBEDDED
    }

    fn index(table: &'static str) -> WordNet {
        let mut parts: [Lemmas; 4] = Default::default();
        for (kind, rest) in table.lines().filter_map(|line| line.split_once(' ')) {
            let Some((part, words)) = rest.split_once(' ') else { continue };
            let Some(part) = PartOfSpeech::ALL.iter().position(|known| known.name() == part) else { continue };
            let lemmas = &mut parts[part];
            match (kind, words.split_once(' ')) {
                ("S", _) => words.split(' ').for_each(|lemma| lemmas.synsets.entry(lemma).or_default().push(words)),
                ("E", Some((form, bases))) => lemmas.irregular.entry(form).or_default().extend(bases.split(' ')),
                ("A", Some(pair)) => drop(lemmas.antonyms.insert(pair)),
                _ => {}
            }
        }
        WordNet(parts)
    }

    /// All lemmas of all synsets of a lower-cased word's base forms, sorted, without the word. `_` joins words.
    pub fn synonyms(&self, word: &str, part: PartOfSpeech) -> BTreeSet<&'static str> {
        let forms = self.forms(word, part);
        let synsets = forms.iter().filter_map(|form| self.0[part as usize].synsets.get(form.as_str())).flatten();
        synsets.flat_map(|synset| synset.split(' ')).filter(|lemma| *lemma != word).collect()
    }

    /// Whether a lower-cased word is one of its own, in any form.
    pub fn has(&self, word: &str) -> bool {
        let is_lemma = |part, form: &String| self.0[part as usize].synsets.contains_key(form.as_str());
        PartOfSpeech::ALL.into_iter().any(|part| self.forms(word, part).iter().any(|form| is_lemma(part, form)))
    }

    /// Whether base forms of two lower-cased words are antonyms, in any part of speech.
    pub fn are_antonyms(&self, a: &str, b: &str) -> bool {
        PartOfSpeech::ALL.into_iter().any(|part| {
            let (a, b) = (self.forms(a, part), self.forms(b, part));
            let mut pairs = itertools::iproduct!(&a, &b).map(|(a, b)| (a.min(b).as_str(), a.max(b).as_str()));
            pairs.any(|pair| self.0[part as usize].antonyms.contains(&pair))
        })
    }

    /// The word, and what its base forms would be.
    fn forms(&self, word: &str, part: PartOfSpeech) -> Vec<String> {
        let mut forms: Vec<String> = match self.0[part as usize].irregular.get(word) {
            Some(bases) => bases.iter().map(|base| base.to_string()).collect(),
            None => {
                let rules = part.suffix_rules().iter();
                rules.filter_map(|(ending, base)| Some(format!("{}{base}", word.strip_suffix(ending)?))).collect()
            }
        };
        forms.push(word.into());
        forms
    }
}
