//! A spelling corrector: a stand-in, with no context and no training, for Pruthi et al.'s word recogniser (2019).

use super::{Defence, Part, Setup, layer, normalise::without_accents, word_list::WordList};
use crate::prelude::*;
use crate::text::spared::as_written;
use crate::text::vocabulary::{Vocabulary, is_english};
use crate::text::words::{cased_like, is_stop_word, is_word, letters};
use std::collections::{HashMap, HashSet};

const SHORTEST_WORD: usize = 3;
/// No word is this long, and the work for one grows with its square.
const LONGEST_WORD: usize = 40;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Spellcheck {
    pub backoff: Backoff,
    #[serde(flatten)]
    pub words: WordList,
}

/// What becomes of a word that the corrector does not recognise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Backoff {
    #[default]
    Pass,
    /// The word `a`.
    Neutral,
}

impl Defence for Spellcheck {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        let corrector = Corrector::new(self.words.load(cx)?, self.backoff);
        layer(move |text: &str| corrector.correct(&without_accents(text)))
    }

    fn prepare(&mut self, site: &mut Site, _: &mut Setup) -> Result<()> {
        self.words.prepare(site).map(drop)
    }
}

pub struct Corrector {
    vocabulary: Vocabulary,
    backoff: Backoff,
    /// The commonest word with each first letter, bag of inner letters and last letter.
    by_shape: HashMap<Vec<char>, usize>,
    /// Two words one edit apart are equal, or one is, once a letter is deleted from each or either.
    by_deletion: HashMap<String, Vec<usize>>,
    /// Known words as they are once their accents have been dropped.
    unaccented: HashSet<String>,
}

impl Corrector {
    pub fn new(vocabulary: Vocabulary, backoff: Backoff) -> Corrector {
        let words = || {
            vocabulary.counts.iter().map(|(word, _)| word).enumerate().filter(|(_, word)| word.len() <= LONGEST_WORD)
        };
        let by_shape = words().rev().map(|(rank, word)| (shape(word), rank)).collect();
        let by_deletion =
            words().flat_map(|(rank, word)| deletions(word).map(move |short| (short, rank))).into_group_map();
        let unaccented = words().filter(|(_, word)| !word.is_ascii()).map(|(_, word)| without_accents(word)).collect();
        Corrector { vocabulary, backoff, by_shape, by_deletion, unaccented }
    }

    pub fn correct(&self, text: &str) -> String {
        let text = self.rejoined(text);
        let kept = as_written(&text);
        let corrected = |index: usize, token: &str| {
            let (word, length) = (token.to_lowercase(), letters(token).len());
            if kept[index]
                || length < SHORTEST_WORD
                || !token.contains(char::is_alphabetic)
                || self.knows(&word)
                || is_english(&word)
            {
                return None;
            }
            let fallback = (self.backoff == Backoff::Neutral).then_some("a");
            let recognised = (length <= LONGEST_WORD).then(|| self.recognise(&word)).flatten();
            Some(cased_like(token, recognised.or(fallback)?))
        };
        Draft::replacing_at(&text, corrected).text()
    }

    /// Joins two neighbouring words if one is unknown and together they are known.
    fn rejoined(&self, text: &str) -> String {
        let draft = Draft::new(text, Layout::Original);
        let (tokens, mut joined, mut copied, mut next) = (draft.tokens(), String::new(), 0, 0);
        let kept = as_written(text);
        // WordNet has many pairs of letters, as abbreviations.
        let stands = |index: usize, word: &str| {
            kept[index] || self.knows(word) || is_stop_word(word) || (word.len() >= SHORTEST_WORD && is_english(word))
        };
        while next + 1 < tokens.len() {
            let [first, second] = [tokens[next], tokens[next + 1]].map(str::to_lowercase);
            let is_split = is_word(&first) && is_word(&second) && !(stands(next, &first) && stands(next + 1, &second));
            if is_split && self.knows(&(first + &second)) {
                joined += &text[copied..draft.span(next).end];
                copied = draft.span(next + 1).start;
                next += 1;
            }
            next += 1;
        }
        joined + &text[copied..]
    }

    fn recognise(&self, word: &str) -> Option<&str> {
        let near = || {
            let candidates = deletions(word).filter_map(|short| self.by_deletion.get(&short)).flatten().copied();
            candidates.filter(|&rank| strsim::osa_distance(self.vocabulary.word(rank), word) == 1).min()
        };
        self.by_shape.get(&shape(word)).copied().or_else(near).map(|rank| self.vocabulary.word(rank))
    }

    fn knows(&self, word: &str) -> bool {
        self.vocabulary.rank(word).is_some() || self.unaccented.contains(word)
    }
}

fn shape(word: &str) -> Vec<char> {
    let mut letters = word.chars().collect_vec();
    if let [_, inner @ .., _] = &mut letters[..] {
        inner.sort_unstable();
    }
    letters
}

/// The word itself, and the word without each letter.
fn deletions(word: &str) -> impl Iterator<Item = String> {
    let without = word.char_indices().map(|(at, letter)| [&word[..at], &word[at + letter.len_utf8()..]].concat());
    [word.to_string()].into_iter().chain(without)
}
