//! Sentence rewriting. It stands where the paper ran SCPN, but is another attack, and its numbers are not SCPN's.

pub mod filters;
pub mod prompts;
pub mod rules;

use crate::driver::Oracle;
use crate::pool::Outcome;

/// Tries the rewrites in order, and stops at the first that fools the victim.
pub async fn search(oracle: &Oracle<'_, '_>, rewrites: &[&str]) -> Outcome {
    for &text in rewrites {
        if oracle.ask_one(text).await.is_some_and(|verdict| verdict.fooled) {
            return Outcome::Fooled { text: text.into(), edits: Vec::new() };
        }
    }
    if rewrites.is_empty() { Outcome::NoCandidates } else { Outcome::Failed }
}
