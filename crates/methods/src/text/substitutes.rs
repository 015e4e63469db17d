//! Words that may stand in for the tokens of a text.

use super::{Profile, spared::addresses_and_names};
use crate::text::wordnet::{PartOfSpeech, WordNet};
use crate::text::words::{cased_like, is_stop_word, is_word, tokens};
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

    /// The standard profile's candidates for every token of a text.
    pub fn of_text(&self, text: &str) -> Vec<Vec<String>> {
        let each = self.of_each(&tokens(text), Profile::Standard).into_iter().zip(addresses_and_names(text));
        each.map(|(candidates, is_spared)| if is_spared { Vec::new() } else { candidates }).collect()
    }

    /// The candidates for every token, sorted.
    pub fn of_each(&self, tokens: &[&str], profile: Profile) -> Vec<Vec<String>> {
        let of_one = |(token, tag): (&&str, String)| match profile {
            Profile::Standard => self.of_one(token, &tag),
            Profile::Paper => self.as_in_the_paper(token, PartOfSpeech::from_penn_tag(&tag)),
        };
        tokens.iter().zip(self.tags(tokens)).map(of_one).collect()
    }

    /// Single words only, and none for a stop word or a proper noun.
    pub fn of_one(&self, token: &str, tag: &str) -> Vec<String> {
        let word = token.to_lowercase();
        // The tagger takes any capitalised noun for a proper one, but a plural is seldom a name.
        let is_name = tag == "NNP" && word != token && self.tags(&[&word]) != ["NNS"];
        let part = PartOfSpeech::from_penn_tag(tag).filter(|_| !is_name && is_word(&word) && !is_stop_word(&word));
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
        self.of_one(tokens[index], &tags[index - start])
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
