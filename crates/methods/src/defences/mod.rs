//! Defences that work on the text alone, and know words only from the training rows.

pub mod encodings;
pub mod normalise;
pub mod simplify;
pub mod spellcheck;

use crate::words::tokens;
use itertools::Itertools;
use prefixlab_sweep::guard::Words;
use std::collections::HashMap;

/// `listed` are the user's words, with their counts.
pub fn count_words<'a>(texts: impl Iterator<Item = &'a str>, listed: Vec<(String, u64)>) -> Vec<(String, u64)> {
    let seen =
        texts.flat_map(tokens).filter(|token| token.contains(char::is_alphabetic)).map(|word| (word.to_lowercase(), 1));
    let counts = seen.chain(listed).into_grouping_map().reduce(|sum: u64, _, count| sum.saturating_add(count));
    counts.into_iter().sorted_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0))).collect()
}

pub struct Vocabulary {
    pub words: Words,
    /// Each word's place among them, so a lower one is commoner.
    ranks: HashMap<String, usize>,
}

impl Vocabulary {
    pub fn new(words: Words) -> Vocabulary {
        Vocabulary { ranks: words.counts.iter().map(|(word, _)| word.clone()).zip(0..).collect(), words }
    }

    pub fn rank(&self, word: &str) -> Option<usize> {
        self.ranks.get(word).copied()
    }

    pub fn count(&self, word: &str) -> u64 {
        self.rank(word).map_or(0, |rank| self.words.counts[rank].1)
    }

    fn word(&self, rank: usize) -> &str {
        &self.words.counts[rank].0
    }
}
