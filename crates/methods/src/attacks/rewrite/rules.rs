//! Changes of sentence form that keep the meaning and need no model. They are for English.

use crate::text::substitutes::Synonyms;
use crate::text::words::capitalised;
use itertools::Itertools;
use prefixlab_data::candidates::MAX_CANDIDATES;
use regex::{Captures, Regex};
use std::sync::LazyLock;
use unicode_segmentation::UnicodeSegmentation;

const SUBORDINATORS: &str =
    "even though|even if|even when|although|though|because|unless|whereas|whenever|while|when|if";
/// Those whose phrase bears on the whole sentence wherever it stands.
const FREE_PREPOSITIONS: &str = "despite|in spite of|during|throughout|thanks to|apart from|except for";
const PREPOSITIONS: &str = "after|at|before|by|for|from|in|like|on|unlike|with|without";
const ADVERBS: &str = "actually|admittedly|alas|apparently|eventually|fortunately|frankly|happily|however|ironically|\
    meanwhile|nevertheless|nonetheless|occasionally|overall|sadly|sometimes|thankfully|ultimately|unfortunately";
/// Each short form, and what it stands for. `'s` and `'d` are ambiguous, and have a rule of their own or none.
#[rustfmt::skip]
const CONTRACTIONS: [(&str, &str); 22] = [
    ("isn't", "is not"), ("aren't", "are not"), ("wasn't", "was not"), ("weren't", "were not"), ("don't", "do not"),
    ("doesn't", "does not"), ("didn't", "did not"), ("can't", "cannot"), ("won't", "will not"),
    ("couldn't", "could not"), ("wouldn't", "would not"), ("shouldn't", "should not"), ("hasn't", "has not"),
    ("haven't", "have not"), ("it's", "it is"), ("that's", "that is"), ("there's", "there is"), ("I'm", "I am"),
    ("you're", "you are"), ("they're", "they are"), ("we're", "we are"), ("you'll", "you will"),
];
const CLAUSE_FRAMES: [&str; 2] = ["the fact is that", "it must be said that"];
const FRAMES: [&str; 2] = ["simply put ,", "in other words ,"];

/// Parts of a sentence that a rule rearranges. `main` and `other` must be clauses with a verb of their own.
static MOVES: LazyLock<[(Regex, &str); 8]> = LazyLock::new(|| {
    let openers = format!("{SUBORDINATORS}|{FREE_PREPOSITIONS}|{PREPOSITIONS}");
    [
        (format!(r"(?<part>(?:{openers}) [^,]+?) ?, (?<main>[^,]+)"), "$main , $part"),
        (format!(r"(?<main>[^,]+?)(?: ?,)? (?<part>(?:{SUBORDINATORS}|{FREE_PREPOSITIONS}) [^,]+)"), "$part , $main"),
        (format!(r"(?<main>[^,]+?) ?, (?<part>(?:{PREPOSITIONS}) [^,]+)"), "$part , $main"),
        (r"(?<main>[^,]+?) ?, and (?<other>[^,]+)".into(), "$other , and $main"),
        (r"(?<main>[^,]+?) and (?<other>(?:it|he|she|they|we|you|the|a|an) [^,]+)".into(), "$other and $main"),
        (r"(?<main>.+?) ?, but (?<other>.+)".into(), "although $main , $other"),
        (format!(r"(?<part>{ADVERBS}) ?, (?<rest>.+)"), "$rest , $part"),
        (format!(r"(?<start>[^,]+?)(?: ?,)? (?<part>{ADVERBS})(?: ?,)?(?<rest> .+)?"), "$part , $start$rest"),
    ]
    .map(|(pattern, result)| (Regex::new(&format!("(?i)^{pattern}$")).expect("the pattern is valid"), result))
});

/// Tokenised text sets a space before `n't` and `'s`.
static SHORT_FORMS: LazyLock<Vec<[(Regex, &str); 2]>> = LazyLock::new(|| {
    let pattern = |form: &str, after| {
        let form = form.replace("n't", " ?n't").replace('\'', " ?['’]");
        Regex::new(&format!(r"(?i)\b{form}\b(?<after>{after})")).expect("the pattern is valid")
    };
    // "What it is." cannot be shortened, so a word must follow.
    CONTRACTIONS
        .iter()
        .map(|&(short, long)| [(pattern(short, r"(?: \w+)?"), long), (pattern(long, r" \w+"), short)])
        .collect()
});

/// Up to ten rewrites of a text. A rule that moves words applies to the first sentence that it fits.
pub fn rewrites(text: &str, tagger: &Synonyms) -> Vec<String> {
    let text = text.trim();
    // What has no space before it is part of an address or a number, and a question's words cannot move freely.
    let sentences = text
        .split_sentence_bound_indices()
        .filter(|&(at, own)| (at == 0 || text[..at].ends_with(' ')) && !own.contains('?'));
    let sentences = sentences.map(|(at, own)| Sentence::of(text, at, own, tagger)).collect_vec();
    let moved = MOVES.iter().filter_map(|(pattern, result)| sentences.iter().find_map(|it| it.moved(pattern, result)));
    let framed =
        if text.contains(char::is_alphabetic) { Sentence::of(text, 0, text, tagger).framed() } else { Vec::new() };
    let all = moved.chain([0, 1].map(|direction| contracted(text, direction))).chain(framed);
    all.filter(|rewrite| rewrite != text).unique().take(MAX_CANDIDATES).collect()
}

/// Direction 0 spells every contraction out, and 1 forms them.
fn contracted(text: &str, direction: usize) -> String {
    SHORT_FORMS.iter().map(|forms| &forms[direction]).fold(text.into(), |text, (pattern, form)| {
        let replace = |found: &Captures| match &found["after"] {
            " been" | " got" if form.ends_with(" is") => found[0].to_string(),
            after if found[0].starts_with(char::is_uppercase) => capitalised(form) + after,
            after => form.to_lowercase() + after,
        };
        pattern.replace_all(&text, replace).into()
    })
}

struct Sentence<'a> {
    before: &'a str,
    /// Without its final punctuation, and without a capital that it has only for being first.
    body: String,
    after: &'a str,
    has_capital: bool,
    tagger: &'a Synonyms,
}

impl<'a> Sentence<'a> {
    fn of(text: &'a str, at: usize, own: &str, tagger: &'a Synonyms) -> Sentence<'a> {
        let body = own.trim_end_matches(|c: char| c.is_whitespace() || ".!".contains(c));
        let first = body.split(' ').next().unwrap_or(body);
        let (word, has_capital) = (first.trim_end_matches(',').to_lowercase(), first.starts_with(char::is_uppercase));
        let is_common = word != "i"
            && (stop_words::get("en").contains(&word.as_str())
                || [SUBORDINATORS, FREE_PREPOSITIONS, ADVERBS]
                    .iter()
                    .any(|list| list.split('|').contains(word.as_str())));
        let lowered = if is_common { first.to_lowercase() + &body[first.len()..] } else { body.into() };
        Sentence { before: &text[..at], body: lowered, after: &text[at + body.len()..], has_capital, tagger }
    }

    fn moved(&self, pattern: &Regex, result: &str) -> Option<String> {
        let has_break = [" - ", "--", ";", ":"].iter().any(|mark| self.body.contains(mark));
        let parts = pattern.captures(&self.body).filter(|_| !has_break)?;
        let is_whole = |name| parts.name(name).is_none_or(|part| self.is_clause(part.as_str()));
        let mut body = String::new();
        parts.expand(&self.punctuated(result), &mut body);
        (is_whole("main") && is_whole("other")).then(|| self.with(&body))
    }

    fn framed(&self) -> Vec<String> {
        let frames =
            CLAUSE_FRAMES.iter().filter(|_| self.is_clause(&self.body) && !self.body.contains('?')).chain(&FRAMES);
        frames.map(|frame| self.with(&format!("{} {}", self.punctuated(frame), self.body))).collect()
    }

    /// A subject, then a finite verb that no relative pronoun claims, and no word left hanging at the end.
    fn is_clause(&self, text: &str) -> bool {
        let words = text.split_whitespace().collect_vec();
        let tags = self.tagger.tags(&words);
        let verb = tags.iter().position(|tag| ["VBZ", "VBP", "VBD", "MD"].contains(&tag.as_str()));
        let is_relative = |word: &&str| ["that", "which", "who", "whose", "but", "and"].contains(word);
        let hangs = words.last().is_some_and(|word| {
            ["as", "even", "only", "just", "especially", "and", "but", "or", "not", "that", "is", "'s", "--"]
                .contains(word)
        });
        !hangs
            && verb.is_some_and(|verb| {
                verb > 0 && !words[1..verb].iter().any(is_relative) && !["but", "and"].contains(&words[0])
            })
    }

    /// Commas as the text sets them.
    fn punctuated(&self, pattern: &str) -> String {
        let is_tokenised = self.after.starts_with(" .") || self.body.contains(" ,");
        if is_tokenised { pattern.into() } else { pattern.replace(" ,", ",") }
    }

    fn with(&self, body: &str) -> String {
        [self.before, &if self.has_capital { capitalised(body) } else { body.into() }, self.after].concat()
    }
}
