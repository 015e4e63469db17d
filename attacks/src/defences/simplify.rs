//! Frequency-guided word substitution (Mozes et al., 2021): word attacks reach for rare synonyms, so swap them back.

use super::{Vocabulary, cased_like};
use crate::wordnet::{PartOfSpeech, WordNet};
use crate::words::{Draft, Layout, is_word};

/// Each word that the training rows have fewer than `rare` times becomes its commonest synonym, in any part of speech,
/// if that one is not rare too.
pub fn simplified(text: &str, vocabulary: &Vocabulary, rare: u64) -> String {
    let clean = Draft::new(text, Layout::Original);
    let mut draft = clean.clone();
    for (index, token) in clean.tokens().into_iter().enumerate().filter(|(_, token)| is_word(token) && token.len() > 2)
    {
        let word = token.to_lowercase();
        if vocabulary.count(&word) >= rare {
            continue;
        }
        let synonyms = PartOfSpeech::ALL.into_iter().flat_map(|part| WordNet::embedded().synonyms(&word, part));
        let common =
            synonyms.filter(|it| it.len() > 2 && vocabulary.count(it) >= rare).min_by_key(|it| vocabulary.rank(it));
        common.into_iter().for_each(|common| draft.replace(&[index], &cased_like(token, common)));
    }
    draft.text()
}
