//! Back to plain letters.

use crate::viper::{by_name, skeleton};
use crate::words::{Draft, Layout};
use std::{collections::HashMap, sync::LazyLock};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

pub fn without_accents(text: &str) -> String {
    text.nfkd().filter(|&part| !is_combining_mark(part)).collect()
}

/// Maps a word's look-alikes to Latin letters if that leaves it all ASCII. So other scripts stay as they are, and so
/// does a text with no Latin letter at all.
pub fn without_look_alikes(text: &str) -> String {
    if !without_accents(text).contains(|letter: char| letter.is_ascii_alphabetic()) {
        return text.into();
    }
    let clean = Draft::new(text, Layout::Original);
    let mut draft = clean.clone();
    for (index, token) in clean.tokens().into_iter().enumerate().filter(|(_, token)| !token.is_ascii()) {
        let letters = token.chars().filter(|&part| !is_combining_mark(part)).map(latin).collect::<Option<String>>();
        letters.filter(|letters| !letters.is_empty()).into_iter().for_each(|letters| draft.replace(&[index], &letters));
    }
    draft.text()
}

fn latin(letter: char) -> Option<String> {
    // `l` comes after `I`, which has the same skeleton, and wins.
    static BY_SKELETON: LazyLock<HashMap<String, char>> =
        LazyLock::new(|| ('A'..='Z').chain('a'..='z').map(|it| (skeleton(it), it)).collect());
    if letter.is_ascii() {
        return Some(letter.into());
    }
    let named = by_name(letter).map(|(base, _)| base).or_else(|| BY_SKELETON.get(&skeleton(letter)).copied());
    named.map(String::from).or_else(|| Some(without_accents(&letter.to_string())).filter(|plain| plain.is_ascii()))
}
