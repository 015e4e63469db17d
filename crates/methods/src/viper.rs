//! VIPER (Eger et al., 2019): letters swapped at random for ones that look alike.

use crate::driver::Oracle;
use crate::look_alikes::Table;
use crate::pool::Outcome;
use crate::words::Draft;
use prefixlab_core::random::{Stream, stream};
use prefixlab_sweep::methods::Viper;
use rand::{RngExt, seq::IndexedRandom};

/// Draws new disguises of the clean text until one fools the victim.
pub async fn search(oracle: &Oracle<'_, '_>, text: &str, table: &Table, settings: Viper, seed: u64) -> Outcome {
    if !text.chars().any(|letter| table.contains_key(&letter)) {
        return Outcome::NoCandidates;
    }
    let mut random = stream(seed, "viper", &[oracle.example.row.into()]);
    for _ in 0..settings.generations.0 {
        let draft = Draft::replacing(text, |token| Some(disguise(token, table, settings.probability.0, &mut random)));
        match oracle.ask_one(&draft.text()).await {
            Some(verdict) if verdict.fooled => return draft.fooled(),
            Some(_) => {}
            None => break,
        }
    }
    Outcome::Failed
}

pub fn disguise(text: &str, table: &Table, probability: f64, random: &mut Stream) -> String {
    let mut neighbour =
        |letter| table.get(&letter).filter(|_| random.random_bool(probability))?.choose(random).copied();
    text.chars().map(|letter| neighbour(letter).unwrap_or(letter)).collect()
}
