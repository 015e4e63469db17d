//! A text as tokens that can be replaced one by one, leaving every other byte alone.

use prefixlab_experiment::rows::Edit;
use regex::Regex;
use std::{ops::Range, sync::LazyLock};

static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|[^\w\s]+").expect("the pattern is valid"));

pub fn is_word(token: &str) -> bool {
    token.chars().all(char::is_alphabetic)
}

pub struct Draft<'a> {
    original: &'a str,
    spans: Vec<Range<usize>>,
    /// Token index and its replacement, in the order in which they were made.
    replaced: Vec<(usize, String)>,
}

impl<'a> Draft<'a> {
    pub fn new(original: &'a str) -> Draft<'a> {
        Draft { original, spans: TOKEN.find_iter(original).map(|found| found.range()).collect(), replaced: Vec::new() }
    }

    /// The tokens of the original.
    pub fn tokens(&self) -> Vec<&'a str> {
        self.spans.iter().map(|span| &self.original[span.clone()]).collect()
    }

    /// The original without one token, and without the space that this would double.
    pub fn without(&self, index: usize) -> String {
        let (before, after) = (&self.original[..self.spans[index].start], &self.original[self.spans[index].end..]);
        let doubled = before.is_empty() || before.ends_with(' ');
        format!("{before}{}", if doubled { after.strip_prefix(' ').unwrap_or(after) } else { after })
    }

    /// The text as it would be with one more token replaced.
    pub fn with(&self, index: usize, replacement: &str) -> String {
        let mut replaced: Vec<_> = self.replaced.iter().map(|(index, text)| (*index, text.as_str())).collect();
        replaced.push((index, replacement));
        replaced.sort_unstable();
        let (mut text, mut copied) = (String::new(), 0);
        for (index, replacement) in replaced {
            text.extend([&self.original[copied..self.spans[index].start], replacement]);
            copied = self.spans[index].end;
        }
        text + &self.original[copied..]
    }

    /// Each token may be replaced once.
    pub fn replace(&mut self, index: usize, replacement: &str) {
        self.replaced.push((index, replacement.into()));
    }

    pub fn edits(&self) -> Vec<Edit> {
        let edit = |(index, to): &(usize, String)| {
            let span = self.spans[*index].clone();
            Edit { at: self.original[..span.start].chars().count(), from: self.original[span].into(), to: to.clone() }
        };
        self.replaced.iter().map(edit).collect()
    }
}
