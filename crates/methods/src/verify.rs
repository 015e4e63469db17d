//! Verification by enumeration: a row is certified if the victim is right on every text within the threat.

use crate::driver::Oracle;
use crate::pool::Outcome;
use crate::words::{Draft, Layout};
use itertools::Itertools;

pub const MOST_TEXTS: u64 = 10_000;
const TEXTS_AT_A_TIME: usize = 64;

/// The texts with at most `radius` changes, the clean one included: the first coefficients of Π(1 + cᵢ z), summed.
pub fn count(alternatives: impl IntoIterator<Item = usize>, radius: usize) -> u64 {
    let mut coefficients = vec![1u64];
    for choices in alternatives.into_iter().filter(|&choices| choices > 0) {
        coefficients.resize((coefficients.len() + 1).min(radius.saturating_add(1)), 0);
        for power in (1..coefficients.len()).rev() {
            coefficients[power] =
                coefficients[power].saturating_add(coefficients[power - 1].saturating_mul(choices as u64));
        }
    }
    coefficients.into_iter().fold(0, u64::saturating_add)
}

/// `alternatives` are those of each token. Failing to find a counterexample is the certificate.
pub async fn search(oracle: &Oracle<'_, '_>, text: &str, alternatives: Vec<Vec<String>>, radius: usize) -> Outcome {
    if count(alternatives.iter().map(Vec::len), radius) > MOST_TEXTS {
        return Outcome::Undecided;
    }
    let (clean, places) =
        (Draft::new(text, Layout::Original), alternatives.iter().positions(|words| !words.is_empty()).collect_vec());
    let chosen = (1..=radius.min(places.len())).flat_map(|changes| places.iter().copied().combinations(changes));
    let picks = chosen.flat_map(|places| {
        places
            .into_iter()
            .map(|place| alternatives[place].iter().map(move |word| (place, word)))
            .multi_cartesian_product()
    });
    let drafts = picks.map(|picks| {
        let mut draft = clean.clone();
        picks.into_iter().for_each(|(place, word)| draft.replace(&[place], word));
        draft
    });
    for drafts in &drafts.chunks(TEXTS_AT_A_TIME) {
        let drafts = drafts.collect_vec();
        if let Some(place) = oracle.ask(drafts.iter().map(Draft::text)).await.iter().position(|verdict| verdict.fooled)
        {
            return drafts[place].fooled();
        }
    }
    Outcome::Failed
}
