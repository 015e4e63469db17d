//! The tokens that attacks and defences leave alone, since another spelling would point to something else.

use super::words::{is_stop_word, is_word, letters, spans, tokens};
use itertools::Itertools;
use regex::Regex;
use std::sync::LazyLock;

/// A longer run of capitalised words is a headline.
const LONGEST_NAME: usize = 3;

static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let (link, host) = (r"[a-zA-Z]+://[!-~]+|www\.[!-~]+", r"[a-zA-Z0-9.-]+\.(?:com|org|net|edu|gov|io)(?-u:\b)[!-~]*");
    Regex::new(&format!(r"{link}|[a-zA-Z0-9_.+-]*@[a-zA-Z0-9_.-]+|{host}")).expect("the pattern is valid")
});

/// For each token: whether it is part of a web or e-mail address, a handle, or a name.
pub fn addresses_and_names(text: &str) -> Vec<bool> {
    let (spans, addresses) = (spans(text), ADDRESS.find_iter(text).map(|found| found.range()).collect_vec());
    let mut spared = spans.iter().map(|span| addresses.iter().any(|it| it.contains(&span.start))).collect_vec();
    let token = |index: usize| &text[spans[index].clone()];
    for (is_run, run) in &(0..spans.len()).chunk_by(|&index| is_capitalised(token(index))) {
        // A function word has its capital from its place, and so may a word that starts a sentence alone.
        let run = run.collect_vec();
        let name = run.iter().filter(|&&index| is_run && !is_stop_word(&token(index).to_lowercase())).collect_vec();
        let starts_alone =
            matches!(name[..], [&only] if only == 0 || token(only - 1).contains(['.', '!', '?', ':', '"', '“', '`']));
        if run.len() <= LONGEST_NAME && !starts_alone {
            name.into_iter().for_each(|&index| spared[index] = true);
        }
    }
    spared
}

/// For each token: whether a defence must take it as written. Any capitalised word may be a name, and each side of an
/// apostrophe is only part of a word.
pub fn as_written(text: &str) -> Vec<bool> {
    let kept = spans(text).into_iter().zip(addresses_and_names(text)).map(|(span, is_spared)| {
        let (before, token, after) = (&text[..span.start], &text[span.clone()], &text[span.end..]);
        let is_contracted = after.strip_prefix(['\'', '’']).is_some_and(|rest| rest.starts_with(char::is_alphabetic))
            || before.strip_suffix(['\'', '’']).is_some_and(|rest| rest.ends_with(char::is_alphabetic));
        is_spared || is_contracted || (token.starts_with(char::is_uppercase) && !token.contains(char::is_numeric))
    });
    kept.collect()
}

fn is_capitalised(token: &str) -> bool {
    token.starts_with(char::is_uppercase) && token.contains(char::is_lowercase) && !token.contains(char::is_numeric)
}

/// The indices of the words of at least `shortest` letters that an attack may misspell.
pub fn open_words(text: &str, shortest: usize) -> Vec<usize> {
    let all = tokens(text).into_iter().zip(addresses_and_names(text));
    all.into_iter()
        .positions(|(token, is_spared)| !is_spared && is_word(token) && letters(token).len() >= shortest)
        .collect()
}
