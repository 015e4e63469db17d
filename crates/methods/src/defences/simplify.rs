//! Frequency-guided word substitution (Mozes et al., 2021): word attacks reach for rare synonyms, so swap them back.

use super::{Defence, Part, Setup, layer, word_list::WordList};
use crate::prelude::*;
use crate::text::words::{NEGATION, tokens};
use crate::text::{spared::as_written, substitutes::Synonyms, vocabulary::Vocabulary};

/// Their Penn tags.
const BASE_FORMS: [&str; 5] = ["NN", "VB", "VBP", "JJ", "RB"];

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
        let (vocabulary, synonyms) = (self.words.load(cx)?, Synonyms::load());
        layer(move |text: &str| simplified(text, &vocabulary, &synonyms, self.rare.0 as u64))
    }

    fn prepare(&mut self, site: &mut Site, _: &mut Setup) -> Result<()> {
        self.words.prepare(site).map(drop)
    }
}

/// Each word that the training rows have fewer than `rare` times becomes its commonest synonym in its part of speech, if
/// that one is not rare too. A synonym is a base form, so it replaces only a base form.
pub fn simplified(text: &str, vocabulary: &Vocabulary, synonyms: &Synonyms, rare: u64) -> String {
    let (kept, tags) = (as_written(text), synonyms.tags(&tokens(text)));
    let simpler = |index: usize, token: &str| {
        let (word, tag) = (token.to_lowercase(), &tags[index][..]);
        if kept[index]
            || !BASE_FORMS.contains(&tag)
            || token.len() <= 2
            || vocabulary.count(&word) >= rare
            || NEGATION.is_match(token)
        {
            return None;
        }
        let synonyms = synonyms.of_one(token, tag).into_iter();
        let common = synonyms.filter(|it| it.len() > 2 && vocabulary.count(it) >= rare);
        common.min_by_key(|it| vocabulary.rank(it))
    };
    Draft::replacing_at(text, simpler).text()
}
