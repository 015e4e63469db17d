//! A text as tokens that can be replaced one by one.

use prefixlab_core::rows::Edit;
use regex::Regex;
use std::{borrow::Cow, ops::Range, sync::LazyLock};
use unicode_segmentation::UnicodeSegmentation;

#[rustfmt::skip]
pub const ALPHABET: [&str; 26] = [
    "a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m",
    "n", "o", "p", "q", "r", "s", "t", "u", "v", "w", "x", "y", "z",
];

pub static NEGATION: LazyLock<Regex> = LazyLock::new(|| {
    let words = "not|cannot|no|never|none|nobody|nothing|nowhere|neither|nor|without|hardly|barely|scarcely";
    Regex::new(&format!(r"(?i)\b(?:{words})\b|n ?['’] ?t\b")).expect("the pattern is valid")
});
static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|[^\w\s]+").expect("the pattern is valid"));

/// Where each token stands. Unicode's rules also part the words of scripts that have no spaces.
pub(super) fn spans(text: &str) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    for found in TOKEN.find_iter(text) {
        if found.as_str().is_ascii() || !found.as_str().starts_with(char::is_alphanumeric) {
            spans.push(found.range());
        } else {
            let words = found.as_str().split_word_bound_indices();
            spans.extend(words.map(|(at, word)| found.start() + at..found.start() + at + word.len()));
        }
    }
    spans
}

pub fn tokens(text: &str) -> Vec<&str> {
    spans(text).into_iter().map(|span| &text[span]).collect()
}

/// As a reader counts them: a letter and its marks are one, however they are encoded.
pub fn letters(word: &str) -> Vec<&str> {
    word.graphemes(true).collect()
}

pub fn is_word(token: &str) -> bool {
    token.graphemes(true).all(|letter| letter.starts_with(char::is_alphabetic))
}

pub fn is_stop_word(word: &str) -> bool {
    stop_words::get("en").contains(&word)
}

pub fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// `word` with the initial capital of `original`, if that has one.
pub fn cased_like(original: &str, word: &str) -> String {
    if original.starts_with(char::is_uppercase) { capitalised(word) } else { word.into() }
}

/// How tokens become a text again.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Every byte between them stays.
    Original,
    /// With new spacing and sentence case, as in the paper's attacks.
    Rebuilt { lower_case: bool },
}

#[derive(Clone)]
pub struct Draft<'a> {
    original: &'a str,
    layout: Layout,
    spans: Vec<Range<usize>>,
    current: Vec<Cow<'a, str>>,
    /// The tokens that have been replaced, in that order.
    replaced: Vec<usize>,
}

impl<'a> Draft<'a> {
    pub fn new(original: &'a str, layout: Layout) -> Draft<'a> {
        let spans = spans(original);
        let token = |span: &Range<usize>| match layout {
            Layout::Rebuilt { lower_case: true } => original[span.clone()].to_lowercase().into(),
            _ => original[span.clone()].into(),
        };
        Draft { original, layout, current: spans.iter().map(token).collect(), spans, replaced: Vec::new() }
    }

    /// The text with each token for which `change` has another replaced by it.
    pub fn replacing(original: &'a str, mut change: impl FnMut(&str) -> Option<String>) -> Draft<'a> {
        Draft::replacing_at(original, |_, token| change(token))
    }

    /// The same, where `change` also gets the token's index.
    pub fn replacing_at(original: &'a str, mut change: impl FnMut(usize, &str) -> Option<String>) -> Draft<'a> {
        let mut draft = Draft::new(original, Layout::Original);
        for index in 0..draft.spans.len() {
            let token = &original[draft.span(index)];
            change(index, token)
                .filter(|other| other != token)
                .into_iter()
                .for_each(|other| draft.replace(&[index], &other));
        }
        draft
    }

    pub(crate) fn is_rebuilt(&self) -> bool {
        self.layout != Layout::Original
    }

    /// The tokens as they now stand.
    pub fn tokens(&self) -> Vec<&str> {
        self.current.iter().map(Cow::as_ref).collect()
    }

    /// Where a token stands in the original, in bytes.
    pub fn span(&self, index: usize) -> Range<usize> {
        self.spans[index].clone()
    }

    pub fn text(&self) -> String {
        self.with(&[], "")
    }

    /// The original without one token, and without the space that this would double or leave at an end. So deleting
    /// either of two equal neighbours gives one text, and rounding cannot rank them.
    pub fn without(&self, index: usize) -> String {
        let (before, after) = (&self.original[..self.spans[index].start], &self.original[self.spans[index].end..]);
        let before = if after.is_empty() { before.strip_suffix(' ').unwrap_or(before) } else { before };
        let doubled = before.is_empty() || before.ends_with(' ');
        format!("{before}{}", if doubled { after.strip_prefix(' ').unwrap_or(after) } else { after })
    }

    /// The text as it would be with the tokens at `places` replaced too.
    pub fn with(&self, places: &[usize], replacement: &str) -> String {
        let tokens = self.current.iter().enumerate();
        let tokens = tokens.map(|(index, token)| if places.contains(&index) { replacement } else { token });
        if self.is_rebuilt() {
            return rebuild(tokens);
        }
        let (mut text, mut copied) = (String::new(), 0);
        for (span, token) in self.spans.iter().zip(tokens) {
            text.extend([&self.original[copied..span.start], token]);
            copied = span.end;
        }
        text + &self.original[copied..]
    }

    /// Each token may be replaced once.
    pub fn replace(&mut self, places: &[usize], replacement: &str) {
        places.iter().for_each(|&index| self.current[index] = replacement.to_string().into());
        self.replaced.extend(places);
    }

    pub fn edits(&self) -> Vec<Edit> {
        let edit = |&index: &usize| {
            let (span, to) = (self.spans[index].clone(), self.current[index].to_string());
            Edit { at: self.original[..span.start].chars().count(), from: self.original[span].into(), to }
        };
        self.replaced.iter().map(edit).collect()
    }
}

/// Joins tokens as OpenAttack does.
fn rebuild<'t>(tokens: impl Iterator<Item = &'t str>) -> String {
    let (mut text, mut starts_sentence) = (String::new(), true);
    for token in tokens {
        if [".", "?", "!", ".?", "?!", ".?!"].contains(&token) {
            text += token;
            starts_sentence = true;
        } else if token.strip_prefix('\'').is_some_and(|rest| !rest.is_empty() && !rest.starts_with('\'')) {
            text += token;
        } else if let Some(rest) = token.strip_prefix("##") {
            text += rest;
        } else if std::mem::take(&mut starts_sentence) {
            text.extend([" ", &capitalised(&token.to_lowercase())]);
        } else {
            text.extend([" ", token]);
        }
    }
    text.trim().into()
}
