//! Seeded samples that keep the classes in proportion.
//!
//! A row's chance follows from its texts and the seed alone, so adding, deleting or reordering rows gives no other row
//! another chance.

use crate::rows::Example;
use itertools::Itertools;
use std::collections::BTreeMap;

/// A number from 0 to 1 that copies of a text share. Each `purpose` has an independent one.
pub fn lot(example: &Example, seed: u64, purpose: &str) -> f64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes()).update(purpose.as_bytes());
    for text in [&example.text].into_iter().chain(&example.others) {
        hasher.update(&[0xff]).update(text.trim().as_bytes());
    }
    let bits = hasher.finalize().as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// Takes a sample from rows that pass by, and holds no more than twice its size of each class.
pub struct Sampler<T> {
    size: usize,
    /// For each class: how many rows it has had, and those with the lowest lots.
    classes: BTreeMap<usize, (usize, Vec<(f64, T)>)>,
}

impl<T> Sampler<T> {
    pub fn new(size: usize) -> Sampler<T> {
        Sampler { size, classes: BTreeMap::new() }
    }

    pub fn add(&mut self, class: usize, lot: f64, row: T) {
        let (count, kept) = self.classes.entry(class).or_default();
        *count += 1;
        kept.push((lot, row));
        if kept.len() > self.size.saturating_mul(2) {
            kept.sort_by(|a, b| a.0.total_cmp(&b.0));
            kept.truncate(self.size);
        }
    }

    /// In the order in which samples take them, so that a larger sample holds every smaller one.
    pub fn finish(self) -> impl Iterator<Item = T> {
        let spread = self.classes.into_values().flat_map(|(count, kept)| {
            let by_lot = kept.into_iter().sorted_by(|a, b| a.0.total_cmp(&b.0)).enumerate();
            by_lot.map(move |(rank, (lot, row))| ((rank as f64 + 0.5) / count as f64, lot, row))
        });
        spread.sorted_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))).take(self.size).map(|it| it.2)
    }
}

/// The rows in the order in which samples take them.
pub fn draw(examples: &[Example], seed: u64) -> impl Iterator<Item = &Example> {
    let mut sampler = Sampler::new(usize::MAX);
    examples.iter().for_each(|example| sampler.add(example.label, lot(example, seed, SAMPLE), example));
    sampler.finish()
}

pub const SAMPLE: &str = "sample";

/// In the order of their file.
pub fn sample(examples: &[Example], size: usize, seed: u64) -> Vec<Example> {
    draw(examples, seed).take(size).cloned().sorted_by_key(|example| example.row).collect()
}
