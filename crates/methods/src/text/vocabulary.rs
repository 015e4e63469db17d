//! The words that defences know, which are those of the training rows.

use super::wordnet::WordNet;
use super::words::{is_stop_word, tokens};
use itertools::Itertools;
use std::collections::HashMap;

/// In lower case with their counts, the commonest first.
pub type Counts = Vec<(String, u64)>;

/// `listed` are the user's words, with their counts.
pub fn count_words<'a>(texts: impl Iterator<Item = &'a str>, listed: Counts) -> Counts {
    let seen =
        texts.flat_map(tokens).filter(|token| token.contains(char::is_alphabetic)).map(|word| (word.to_lowercase(), 1));
    let counts = seen.chain(listed).into_grouping_map().reduce(|sum: u64, _, count| sum.saturating_add(count));
    counts.into_iter().sorted_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0))).collect()
}

/// The function words that neither WordNet nor the list of stop words has.
const FUNCTION_WORDS: &str = "albeit although amid amidst among amongst anybody anyone anything beside cannot could else \
    everybody everyone everything none oneself onto others ought per shall since something thee thine thy toward towards \
    unless unto upon versus via whatever whenever whereas whereby wherein whether whichever whilst whoever whose without would";

/// Whether a lower-cased word is English, however rare it is in the training rows.
pub fn is_english(word: &str) -> bool {
    is_stop_word(word) || FUNCTION_WORDS.split(' ').contains(&word) || WordNet::embedded().has(word)
}

pub struct Vocabulary {
    pub counts: Counts,
    /// Each word's place among them, so a lower one is commoner.
    ranks: HashMap<String, usize>,
}

impl Vocabulary {
    pub fn new(counts: Counts) -> Vocabulary {
        Vocabulary { ranks: counts.iter().map(|(word, _)| word.clone()).zip(0..).collect(), counts }
    }

    pub fn rank(&self, word: &str) -> Option<usize> {
        self.ranks.get(word).copied()
    }

    pub fn count(&self, word: &str) -> u64 {
        self.rank(word).map_or(0, |rank| self.counts[rank].1)
    }

    pub fn word(&self, rank: usize) -> &str {
        &self.counts[rank].0
    }
}
