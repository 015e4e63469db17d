//! Random typos: DeepWordBug's edits (Gao et al., 2018), with no search and no sight of the victim.

use super::{Access, Attack, Attacker, change};
use crate::prelude::*;
use crate::text::spared::open_words;
use crate::text::words::{ALPHABET, letters};
use prefixlab_core::random::{Stream, stream};
use prefixlab_core::rows::Remark;
use rand::{RngExt, seq::IndexedRandom};

const SHORTEST_WORD: usize = 4;
const MOST_TYPOS: usize = 30;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Typos {
    /// Of the words with four or more letters.
    pub rate: Share,
}

impl Default for Typos {
    fn default() -> Typos {
        Typos { rate: Share(0.2) }
    }
}

impl Attack for Typos {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, _: &Lengths) -> Effort {
        Effort::whole_texts(1.0)
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        change(|row, text, seed| {
            let draft = mistype(text, self.rate.0, seed, row.example.row);
            let remark = open_words(text, SHORTEST_WORD).is_empty().then_some(Remark::NoCandidates);
            Ok(Attacked { text: draft.text(), edits: draft.edits(), remark, ..Attacked::default() })
        })
    }

    fn access(&self) -> Access {
        Access::Nothing
    }
}

/// The text with one typo in each of a share of its longer words.
pub fn mistype(text: &str, rate: f64, seed: u64, row: u32) -> Draft<'_> {
    let mut random = stream(seed, "typos", &[row.into()]);
    let clean = Draft::new(text, Layout::Original);
    let (tokens, mut draft) = (clean.tokens(), clean.clone());
    let words = open_words(text, SHORTEST_WORD);
    // 0.2 × 15 is a little over 3 in floating point.
    let count = (rate * words.len() as f64 - 1e-9).ceil() as usize;
    for &word in words.sample(&mut random, count.min(MOST_TYPOS)).collect_vec() {
        draft.replace(&[word], &typo(tokens[word], &mut random));
    }
    draft
}

/// One edit that spares the first and the last letter.
fn typo(word: &str, random: &mut Stream) -> String {
    let mut letters = letters(word);
    let last = letters.len() - 1;
    let swappable = (1..last - 1).filter(|&index| letters[index] != letters[index + 1]).collect_vec();
    let inner = random.random_range(1..last);
    match (random.random_range(0..4), swappable.choose(random)) {
        (0, Some(&index)) => letters.swap(index, index + 1),
        (0 | 1, _) => {
            let others = ALPHABET.into_iter().filter(|&other| other != letters[inner]).collect_vec();
            letters[inner] = others[random.random_range(0..others.len())];
        }
        (2, _) => drop(letters.remove(inner)),
        _ => letters.insert(random.random_range(1..=last), ALPHABET[random.random_range(0..ALPHABET.len())]),
    }
    String::from_iter(letters)
}
