//! Frequency-guided word substitution (Mozes et al., 2021): word attacks reach for rare synonyms, so swap them back.

use super::{Defence, Part, Setup, layer, word_list::WordList};
use crate::job::Context;
use crate::model::Victim;
use crate::planning::Site;
use crate::text::vocabulary::Vocabulary;
use crate::text::wordnet::{PartOfSpeech, WordNet};
use crate::text::words::{Draft, cased_like, is_word};
use anyhow::Result;
use prefixlab_core::values::Count;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Simplify {
    /// A word that the training rows have fewer times is rare.
    pub rare: Count,
    #[serde(flatten)]
    pub words: WordList,
}

impl Default for Simplify {
    fn default() -> Simplify {
        Simplify { rare: Count(8), words: WordList::default() }
    }
}

impl Defence for Simplify {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        // Unpacked now, so that its time counts as loading.
        WordNet::embedded();
        let vocabulary = self.words.load(cx)?;
        layer(move |text: &str| simplified(text, &vocabulary, self.rare.0 as u64))
    }

    fn prepare(&mut self, site: &mut Site, _: &mut Setup) -> Result<()> {
        self.words.prepare(site).map(drop)
    }
}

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
