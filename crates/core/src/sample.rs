//! Seeded samples and splits that keep the classes in proportion.

use crate::random;
use crate::rows::Example;
use itertools::Itertools;
use rand::seq::SliceRandom;
use std::collections::HashSet;

/// Takes about `size` rows out of `examples`. Copies of a text go together, so that none stands on both sides.
pub fn cut(examples: &mut Vec<Example>, size: usize, seed: u64) -> Vec<Example> {
    // Not the stream of `sample`, or a small sample of what is left would be the rows next in line.
    let drawn: HashSet<_> = draw(examples, !seed).take(size).map(|it| (it.text.clone(), it.others.clone())).collect();
    let texts: HashSet<_> = drawn.iter().map(|(text, others)| (text, others)).collect();
    examples.extract_if(.., |it| texts.contains(&(&it.text, &it.others))).collect()
}

/// A seeded sample with the classes in the proportions of the whole, in file order.
/// A larger sample holds every smaller one.
pub fn sample(examples: &[Example], size: usize, seed: u64) -> Vec<Example> {
    draw(examples, seed).take(size).cloned().sorted_by_key(|example| example.row).collect()
}

/// The rows in the order in which samples take them.
pub fn draw(examples: &[Example], seed: u64) -> impl Iterator<Item = &Example> {
    let mut spread = Vec::with_capacity(examples.len());
    for (_, mut class) in examples.iter().into_group_map_by(|example| example.label) {
        // Named by its first row, so that the order of the task's labels does not matter.
        let first_row = class[0].row;
        class.shuffle(&mut random::stream(seed, "sample", &[first_row.into()]));
        let count = class.len() as f64;
        spread.extend(class.into_iter().enumerate().map(|(rank, example)| ((rank as f64 + 0.5) / count, example)));
    }
    spread.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.row.cmp(&b.1.row)));
    spread.into_iter().map(|(_, example)| example)
}
