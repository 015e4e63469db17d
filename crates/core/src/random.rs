//! Random streams named by their purpose, so that no draw depends on what ran before it.

use crate::digest::Digest;
use rand::SeedableRng;

/// ChaCha's output is the same on every platform and in every release.
pub type Stream = rand_chacha::ChaCha8Rng;

pub fn stream(seed: u64, purpose: &str, place: &[u64]) -> Stream {
    let numbers = [seed].into_iter().chain(place.iter().copied()).flat_map(u64::to_le_bytes);
    let name: Vec<u8> = purpose.bytes().chain([0]).chain(numbers).collect();
    Stream::from_seed(Digest::of(&name).bytes())
}
