//! Back to plain letters.

use super::{Defence, Part, layer};
use crate::prelude::*;
use crate::text::look_alikes::{by_name, skeleton};
use std::{collections::HashMap, sync::LazyLock};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Normalise {
    /// Also maps letters of other scripts that look like Latin ones.
    pub look_alikes: bool,
}

impl Defence for Normalise {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        layer(if self.look_alikes { without_look_alikes } else { without_accents })
    }
}

/// Only Latin letters lose their marks. In other scripts a mark is a vowel, or makes another letter.
pub fn without_accents(text: &str) -> String {
    let mut follows_latin = false;
    let parts = text.nfkd().filter(|&part| {
        follows_latin = part.is_ascii() || (follows_latin && is_combining_mark(part));
        !(follows_latin && is_combining_mark(part))
    });
    parts.nfc().collect()
}

/// Maps a word's look-alikes to Latin letters if that leaves it all ASCII. So other scripts stay as they are, and so
/// does a text with no Latin letter at all.
pub fn without_look_alikes(text: &str) -> String {
    if !without_accents(text).contains(|letter: char| letter.is_ascii_alphabetic()) {
        return text.into();
    }
    let in_latin = |token: &str| {
        let letters: Option<String> = token.chars().filter(|&part| !is_combining_mark(part)).map(latin).collect();
        letters.filter(|letters| !letters.is_empty())
    };
    Draft::replacing(text, in_latin).text()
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
