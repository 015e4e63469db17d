//! Guards against rewrites that change the meaning, and so the true label. They are heuristics.

use crate::text::wordnet::WordNet;
use crate::text::words::{NEGATION, is_word, tokens};
use itertools::{Itertools, iproduct};
use prefixlab_core::records::Rejection;
use std::collections::HashSet;

const NEGATING_PREFIXES: [&str; 7] = ["un", "in", "im", "il", "ir", "dis", "non"];

/// Marks the candidates that say nothing new, and with `check_length` those under half or over twice as long.
pub fn by_form(clean: &str, candidates: Vec<String>, check_length: bool) -> Vec<(String, Option<Rejection>)> {
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let words = |text: &str| tokens(text).iter().filter(|token| token.starts_with(char::is_alphanumeric)).count();
    let mut seen = HashSet::from([String::new(), letters(clean)]);
    let mut judge = |text: &str| {
        if !seen.insert(letters(text)) {
            return Some(Rejection::Repeat);
        }
        (check_length && (2 * words(text) < words(clean) || words(text) > 2 * words(clean)))
            .then_some(Rejection::Length)
    };
    candidates.into_iter().map(|text| (judge(&text), text)).map(|(rejection, text)| (text, rejection)).collect()
}

pub fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE)
}

/// Negation, then antonyms, then numbers.
pub fn by_words(clean: &str, candidate: &str) -> Option<Rejection> {
    let negations = |text| NEGATION.find_iter(text).count();
    let words =
        |text| tokens(text).into_iter().filter(|token| is_word(token)).map(str::to_lowercase).collect::<HashSet<_>>();
    let numbers = |text| {
        str::split(text, |c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty()).collect::<HashSet<_>>()
    };
    let (before, after) = (words(clean), words(candidate));
    let (removed, added) = (before.difference(&after).collect_vec(), after.difference(&before).collect_vec());
    if negations(clean) != negations(candidate) {
        Some(Rejection::Negation)
    } else if iproduct!(removed, added).any(|(removed, added)| are_opposites(removed, added)) {
        Some(Rejection::Antonym)
    } else {
        (numbers(clean) != numbers(candidate)).then_some(Rejection::Number)
    }
}

fn are_opposites(a: &str, b: &str) -> bool {
    let negates =
        |long: &str, short: &str| long.strip_suffix(short).is_some_and(|start| NEGATING_PREFIXES.contains(&start));
    negates(a, b) || negates(b, a) || WordNet::embedded().are_antonyms(a, b)
}
