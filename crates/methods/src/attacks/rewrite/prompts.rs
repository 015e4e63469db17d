//! What a served model is asked for. It sees neither the label nor the victim.

use crate::text::words::tokens;
use prefixlab_core::random::stream;
use prefixlab_data::candidates::MAX_CANDIDATES;
use rand::RngExt;
use serde_json::{Value, json};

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

/// One request to `chat/completions` for each style.
pub fn requests(model: &str, text: &str, seed: u64, row: u32) -> [Value; MAX_CANDIDATES] {
    let mut random = stream(seed, "rewrite", &[row.into()]);
    // The served model's tokenizer is not at hand; four bytes to a token is usual for English.
    let input_tokens = tokens(text).len().max(text.len().div_ceil(4));
    STYLES.map(|style| {
        let prompt =
            format!("Rewrite this sentence {style}, keeping its meaning. Reply with the sentence only.\n{text}");
        json!({
            "model": model, "messages": [{ "role": "user", "content": prompt }], "temperature": 0.8, "top_p": 0.95,
            "max_tokens": 2 * input_tokens + 16, "seed": random.random_range(0..i32::MAX), "stream": false,
        })
    })
}

/// The first line that is not empty, without quotes around it.
pub fn sentence_in(reply: &str) -> &str {
    let line = reply.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or("");
    let quotes = [('"', '"'), ('“', '”'), ('\'', '\''), ('‘', '’')];
    quotes.iter().find_map(|&(open, close)| line.strip_prefix(open)?.strip_suffix(close)).unwrap_or(line).trim()
}
