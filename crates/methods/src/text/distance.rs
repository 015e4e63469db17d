//! How far an attack has moved a text.

use crate::text::words::tokens;
use prefixlab_core::rows::Distance;

/// `edited_tokens` comes from the attack's list of edits. Without one, the tokens' Levenshtein distance stands in.
pub fn between(clean: &str, kept: &str, edited_tokens: Option<usize>) -> Distance {
    let (clean, kept) = (clean.trim(), kept.trim());
    let clean_tokens = tokens(clean);
    let edited_tokens = edited_tokens.unwrap_or_else(|| strsim::generic_levenshtein(&clean_tokens, &tokens(kept)));
    let edit_distance = strsim::levenshtein(clean, kept);
    Distance {
        words_changed: edited_tokens as f64 / clean_tokens.len().max(1) as f64,
        edit_distance,
        characters_changed: edit_distance as f64 / clean.chars().count().max(1) as f64,
    }
}
