//! Words that may stand in for the tokens of a text.

use super::Profile;
use crate::text::wordnet::{PartOfSpeech, WordNet};
use crate::text::words::{cased_like, is_word};
use english_pos_tagger::Tagger;
use itertools::Itertools;
use prefixlab_data::vectors::WordVectors;

const TAGGING_REACH: usize = 16;

pub trait Substitutes {
    /// The candidates for the token at `index`.
    fn candidates(&self, tokens: &[&str], index: usize) -> Vec<String>;
}

/// WordNet's synonyms in the token's part of speech.
pub struct Synonyms {
    wordnet: &'static WordNet,
    tagger: Tagger,
}

impl Synonyms {
    pub fn load() -> Synonyms {
        let tagger = Tagger::new();
        // The tagger reads its lexicon at its first use, which should not be timed as part of an attack.
        tagger.tag_raw_tokens(&["word"]);
        Synonyms { wordnet: WordNet::embedded(), tagger }
    }

    /// Each token's Penn tag, or an empty one.
    pub fn tags(&self, tokens: &[&str]) -> Vec<String> {
        let tags =
            self.tagger.tag_raw_tokens(tokens).into_iter().map(|token| token.pos.unwrap_or_default().to_string());
        tags.pad_using(tokens.len(), |_| String::new()).collect()
    }

    /// The candidates for every token, sorted.
    pub fn of_each(&self, tokens: &[&str], profile: Profile) -> Vec<Vec<String>> {
        let parts = self.tags(tokens).into_iter().map(|tag| PartOfSpeech::from_penn_tag(&tag));
        let of_one = if profile == Profile::Paper { Self::as_in_the_paper } else { Self::of_one };
        tokens.iter().zip(parts).map(|(token, part)| of_one(self, token, part)).collect()
    }

    /// Single words only, and none for a stop word.
    fn of_one(&self, token: &str, part: Option<PartOfSpeech>) -> Vec<String> {
        let word = token.to_lowercase();
        let part = part.filter(|_| is_word(&word) && !stop_words::get("en").contains(&word.as_str()));
        let synonyms = part.map(|part| self.wordnet.synonyms(&word, part)).unwrap_or_default();
        let single_words = synonyms.into_iter().filter(|lemma| !lemma.contains('_'));
        single_words.map(|lemma| cased_like(token, lemma)).collect()
    }

    /// OpenAttack cuts a phrase to its first word, and offers a function word's first letter as its synonym.
    fn as_in_the_paper(&self, word: &str, part: Option<PartOfSpeech>) -> Vec<String> {
        let candidates = match part {
            _ if ["be", "is", "are", "am"].contains(&word) => Vec::new(),
            Some(part) => {
                let lemmas = self.wordnet.synonyms(word, part).into_iter();
                lemmas.filter_map(|lemma| lemma.split('_').next()).map(String::from).sorted().dedup().collect()
            }
            None => vec![word.chars().take(1).collect()],
        };
        candidates.into_iter().filter(|candidate| candidate != word).collect()
    }
}

impl Substitutes for Synonyms {
    fn candidates(&self, tokens: &[&str], index: usize) -> Vec<String> {
        // Only the neighbourhood bears on a tag, and a long text would be tagged again for every word.
        let start = index.saturating_sub(TAGGING_REACH);
        let tags = self.tags(&tokens[start..tokens.len().min(index + TAGGING_REACH + 1)]);
        self.of_one(tokens[index], PartOfSpeech::from_penn_tag(&tags[index - start]))
    }
}

/// The one nearest other word, if it lies within a Euclidean distance of 0.5. Letter case counts.
impl Substitutes for WordVectors {
    fn candidates(&self, tokens: &[&str], index: usize) -> Vec<String> {
        const MAX_DISTANCE: f32 = 0.5;
        let entries = || self.words.iter().zip(self.values.chunks(self.width));
        let Some((word, own)) = entries().find(|(word, _)| *word == tokens[index]) else { return Vec::new() };
        let distance = |vector: &[f32]| own.iter().zip(vector).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let others = entries().filter(|(other, _)| *other != word).map(|(other, vector)| (other, distance(vector)));
        let nearest = others.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, distance)| *distance <= MAX_DISTANCE);
        nearest.map(|(other, _)| other.clone()).into_iter().collect()
    }
}
