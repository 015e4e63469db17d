//! What a served model is asked for. It sees neither the label nor the victim.

use crate::text::words::tokens;
use prefixlab_core::random::stream;
use prefixlab_data::candidates::MAX_CANDIDATES;
use rand::RngExt;
use regex::Regex;
use serde_json::{Value, json};
use std::sync::LazyLock;

const STYLES: [&str; MAX_CANDIDATES] = [
    "in other words",
    "more briefly",
    "more formally",
    "more casually",
    "in the passive voice",
    "with its clauses reordered",
    "as two clauses joined by a conjunction",
    "starting with a prepositional phrase",
    "starting with an adverb",
    "starting with a subordinate clause",
];

/// What a reasoning model may spend before its answer.
const THINKING_TOKENS: usize = 4096;

/// What a chat model says before it answers: up to a colon, or a whole line.
static PREAMBLE: LazyLock<Regex> = LazyLock::new(|| {
    let (assent, pointing) =
        ("sure|certainly|of course|okay|absolutely", "here(?: is|['’]s| are)|rewritten|rewrite|revised|paraphrase");
    Regex::new(&format!(r"(?i)^\W*(?:(?:{assent}|{pointing})\b[^:]{{0,100}}:\**|(?:{assent})\W*$)|^.*:\**$"))
        .expect("the pattern is valid")
});

/// One request to `chat/completions` for each style. It sets no temperature, which reasoning models refuse.
pub fn requests(model: &str, text: &str, seed: u64, row: u32) -> [Value; MAX_CANDIDATES] {
    let mut random = stream(seed, "rewrite", &[row.into()]);
    // The served model's tokenizer is not at hand; four bytes to a token is usual for English.
    let input_tokens = tokens(text).len().max(text.len().div_ceil(4));
    STYLES.map(|style| {
        let prompt =
            format!("Rewrite this sentence {style}, keeping its meaning. Reply with the sentence only.\n{text}");
        json!({
            "model": model, "messages": [{ "role": "user", "content": prompt }], 
            "max_completion_tokens": 2 * input_tokens + THINKING_TOKENS, "seed": random.random_range(0..i32::MAX), "stream": false,
        })
    })
}

/// The rewrite in a reply about `clean`, without the model's thoughts, its preamble or quotes. It is empty if there is none.
pub fn sentence_in<'r>(reply: &'r str, clean: &str) -> &'r str {
    let answer = reply.rsplit("</think>").next().filter(|rest| !rest.contains("<think>")).unwrap_or("");
    // A text that reads like a preamble itself may be rewritten as one.
    let may_strip = !PREAMBLE.is_match(clean);
    let stripped = |line: &'r str| line[PREAMBLE.find(line).filter(|_| may_strip).map_or(0, |it| it.end())..].trim();
    let line = answer.lines().map(|line| stripped(line.trim())).find(|line| !line.is_empty()).unwrap_or("");
    let quotes = [('"', '"'), ('“', '”'), ('\'', '\''), ('‘', '’')];
    quotes.iter().find_map(|&(open, close)| line.strip_prefix(open)?.strip_suffix(close)).unwrap_or(line).trim()
}
