//! Words that may stand in for the tokens of a text.

use crate::wordnet::{PartOfSpeech, WordNet};
use crate::words::is_word;
use english_pos_tagger::Tagger;
use prefixlab_experiment::vectors::WordVectors;

pub trait Substitutes {
    /// The candidates for the token at `index`.
    fn candidates(&self, tokens: &[&str], index: usize) -> Vec<String>;
}

/// WordNet's synonyms in the token's part of speech. Stop words have none.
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
}

impl Substitutes for Synonyms {
    fn candidates(&self, tokens: &[&str], index: usize) -> Vec<String> {
        let word = tokens[index].to_lowercase();
        if !is_word(&word) || stop_words::get("en").contains(&word.as_str()) {
            return Vec::new();
        }
        let tagged = self.tagger.tag_raw_tokens(tokens);
        let part = tagged.get(index).and_then(|token| PartOfSpeech::from_penn_tag(token.pos.as_deref()?));
        let synonyms = part.map(|part| self.wordnet.synonyms(&word, part)).unwrap_or_default();
        let capital = tokens[index].starts_with(char::is_uppercase);
        let single_words = synonyms.into_iter().filter(|lemma| !lemma.contains('_'));
        single_words.map(|lemma| if capital { capitalised(lemma) } else { lemma.into() }).collect()
    }
}

fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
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
