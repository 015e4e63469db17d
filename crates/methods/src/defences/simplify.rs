//! Frequency-guided word substitution (Mozes et al., 2021): word attacks reach for rare synonyms, so swap them back.

use super::Vocabulary;
use crate::wordnet::{PartOfSpeech, WordNet};
use crate::words::{Draft, cased_like, is_word};

/// Each word that the training rows have fewer than `rare` times becomes its commonest synonym, in any part of speech,
/// if that one is not rare too.
pub fn simplified(text: &str, vocabulary: &Vocabulary, rare: u64) -> String {
    let simpler = |token: &str| {
        let word = token.to_lowercase();
        if !is_word(token) || token.len() <= 2 || vocabulary.count(&word) >= rare {
            return None;
        }
        let synonyms = PartOfSpeech::ALL.into_iter().flat_map(|part| WordNet::embedded().synonyms(&word, part));
        let common = synonyms.filter(|it| it.len() > 2 && vocabulary.count(it) >= rare);
        Some(cased_like(token, common.min_by_key(|it| vocabulary.rank(it))?))
    };
    Draft::replacing(text, simpler).text()
}
