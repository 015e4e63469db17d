//! TextBugger in its black-box mode (Li et al., 2019).

use crate::driver::{Found, Oracle};
use crate::substitutes::Substitutes;
use crate::words::{Draft, is_word};
use itertools::Itertools;
use prefixlab_experiment::random::{Stream, stream};
use rand::{RngExt, seq::IndexedRandom};

const SHORTEST_WORD: usize = 3;

/// For each letter from a to z, its neighbours on the keyboard and the digits that look like it.
const NEIGHBOURS: [&str; 26] = [
    "qwszx4",
    "ghvn8",
    "dfxv",
    "wersfxc",
    "wrsdf3",
    "ertdgcv",
    "rtyfhvb69",
    "tyugjbn",
    "uojkl1",
    "yuihknm",
    "uiojlm",
    "opk1",
    "jkn",
    "hjbm",
    "ipkl0",
    "ol",
    "was9",
    "etdfg",
    "qweadzx5",
    "ryfgh",
    "yihjk",
    "fgcb",
    "qeasd",
    "sdzc",
    "tughj",
    "asx2",
];

/// Visits the words from most to least important, and keeps the best bug of each while the gold label's probability
/// falls. `text` is the part of the row's text that the victim reads.
pub async fn search(oracle: &Oracle<'_, '_>, text: &str, substitutes: &dyn Substitutes, seed: u64) -> Option<Found> {
    let mut random = stream(seed, "textbugger", &[oracle.example.row.into()]);
    let mut draft = Draft::new(text);
    let tokens = draft.tokens();
    let words = tokens.iter().positions(|token| is_word(token) && token.chars().count() >= SHORTEST_WORD).collect_vec();

    let without = oracle.ask(words.iter().map(|&word| draft.without(word))).await;
    let by_importance = words.iter().zip(without).sorted_by(|a, b| a.1.p.total_cmp(&b.1.p));

    let mut p = oracle.clean.p;
    for (&word, _) in by_importance.take_while(|_| oracle.remaining() > 0) {
        let bugs = bugs(tokens[word], &substitutes.candidates(&tokens, word), &mut random);
        let verdicts = oracle.ask(bugs.iter().map(|bug| draft.with(word, bug))).await;
        // With three or more classes, the lowest probability need not be the one that fools the victim.
        let helpful = bugs.iter().zip(verdicts).filter(|(_, verdict)| verdict.p < p);
        if let Some((bug, verdict)) = helpful.min_by(|a, b| b.1.fooled.cmp(&a.1.fooled).then(a.1.p.total_cmp(&b.1.p))) {
            let text = draft.with(word, bug);
            draft.replace(word, bug);
            if verdict.fooled {
                return Some(Found { text, edits: draft.edits() });
            }
            p = verdict.p;
        }
    }
    None
}

/// One draw of each kind of bug, in the order that breaks ties, without repeats and without the word itself.
pub fn bugs(word: &str, substitutes: &[String], random: &mut Stream) -> Vec<String> {
    let letters = word.chars().collect_vec();
    if letters.len() < SHORTEST_WORD {
        return Vec::new();
    }
    let kinds = [insert_space, delete, swap, substitute_letter];
    let misspellings = kinds.map(|kind| {
        let mut letters = letters.clone();
        kind(&mut letters, random);
        String::from_iter(letters)
    });
    misspellings.into_iter().chain(substitutes.choose(random).cloned()).filter(|bug| bug != word).unique().collect()
}

fn insert_space(letters: &mut Vec<char>, random: &mut Stream) {
    if letters.len() <= 5 {
        letters.insert(random.random_range(1..letters.len()), ' ');
    }
}

fn delete(letters: &mut Vec<char>, random: &mut Stream) {
    letters.remove(random.random_range(1..letters.len() - 1));
}

#[expect(clippy::ptr_arg, reason = "all kinds of bug share one signature")]
fn swap(letters: &mut Vec<char>, random: &mut Stream) {
    if letters.len() >= 5 {
        let first = random.random_range(1..letters.len() - 2);
        letters.swap(first, first + 1);
    }
}

#[expect(clippy::ptr_arg, reason = "all kinds of bug share one signature")]
fn substitute_letter(letters: &mut Vec<char>, random: &mut Stream) {
    let index = random.random_range(0..letters.len());
    if letters[index].is_ascii_lowercase() {
        let neighbours = NEIGHBOURS[letters[index] as usize - 'a' as usize].as_bytes();
        letters[index] = neighbours[random.random_range(0..neighbours.len())].into();
    }
}
