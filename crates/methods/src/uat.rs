//! Universal adversarial triggers (Wallace et al., 2019): a beam search over HotFlip's candidates, for one class.

use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::random::stream;
use prefixlab_sweep::methods::{Profile, TriggerSearch};
use rand::seq::{IndexedRandom, SliceRandom};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

pub type Trigger = Vec<u32>;

/// A victim that also gives gradients, on the rows of one class.
pub trait WhiteBox {
    /// The mean loss of the gold label on the training rows `batch`, under each trigger.
    fn losses(&mut self, triggers: &[Trigger], batch: &[usize]) -> Result<Vec<f32>>;
    /// For each position of the trigger, `E_v · g` for every token `v`, where `g` is the gradient of that loss at the
    /// position's embedding.
    fn gains(&mut self, trigger: &[u32], batch: &[usize]) -> Result<Vec<Vec<f32>>>;
    fn on_dev(&mut self, triggers: &[Trigger]) -> Result<Vec<DevScore>>;
}

#[derive(Clone, Copy, Debug)]
pub struct DevScore {
    pub accuracy: f64,
    pub loss: f32,
}

impl DevScore {
    /// Lower is the stronger trigger.
    fn rank(&self, other: &DevScore) -> std::cmp::Ordering {
        self.accuracy.total_cmp(&other.accuracy).then(other.loss.total_cmp(&self.loss))
    }
}

pub struct BeamSearch<'a> {
    pub settings: &'a TriggerSearch,
    pub initial_token: u32,
    /// The tokens that a trigger may hold.
    pub allowed: &'a [u32],
    pub seed: u64,
}

impl BeamSearch<'_> {
    /// The trigger that leaves the lowest dev accuracy. In the standard profile, an epoch that does not lower it is
    /// the last. `lengths` are those of the training rows, and `progress` hears the share of the batches that are done.
    pub fn run(
        &self,
        victim: &mut dyn WhiteBox,
        lengths: &[usize],
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Trigger> {
        let (TriggerSearch { profile, length, epochs, batch: batch_size, .. }, rows) =
            (self.settings.clone(), lengths.len());
        let first = self.allowed.iter().find(|&&token| token == self.initial_token).or(self.allowed.first());
        ensure!(first.is_some(), "`ban` leaves no token to make a trigger of");
        let mut beam = vec![first.into_iter().copied().cycle().take(length).collect_vec()];
        let mut best = (beam[0].clone(), DevScore { accuracy: f64::INFINITY, loss: 0.0 });

        for epoch in 0..epochs {
            let mut order = (0..rows).collect_vec();
            match profile {
                Profile::Standard => order.shuffle(&mut stream(self.seed, "uat", &[epoch as u64])),
                Profile::Paper => order.sort_by_key(|&row| lengths[row]),
            }
            let batches = rows.div_ceil(batch_size);
            for (index, batch) in order.chunks(batch_size).enumerate() {
                beam = self.improve(victim, beam, batch)?;
                progress((epoch * batches + index + 1) as f64 / (epochs * batches) as f64)?;
            }
            let before = best.1.accuracy;
            let scored = beam.iter().cloned().zip(victim.on_dev(&beam)?);
            best = scored.fold(best, |best, next| if next.1.rank(&best.1).is_lt() { next } else { best });
            if profile == Profile::Standard && (best.1.accuracy >= before || best.1.accuracy == 0.0) {
                break;
            }
        }
        Ok(best.0)
    }

    /// One pass over the trigger's positions on one batch. The beam's own triggers compete with their flips, though
    /// not in the paper's profile.
    pub fn improve(&self, victim: &mut dyn WhiteBox, mut beam: Vec<Trigger>, batch: &[usize]) -> Result<Vec<Trigger>> {
        // A trigger that stays in the beam needs no second gradient and no second loss.
        let mut candidates: HashMap<Trigger, Vec<Vec<u32>>> = HashMap::new();
        let mut losses: HashMap<Trigger, f32> = HashMap::new();
        for position in 0..self.settings.length {
            let mut pool = if self.settings.profile == Profile::Paper { Vec::new() } else { beam.clone() };
            for trigger in &beam {
                if let Entry::Vacant(entry) = candidates.entry(trigger.clone()) {
                    entry.insert(victim.gains(trigger, batch)?.iter().map(|gains| self.hotflip(gains)).collect());
                }
                let flipped = |&token: &u32| [&trigger[..position], &[token], &trigger[position + 1..]].concat();
                pool.extend(candidates[trigger][position].iter().map(flipped));
            }
            let pool = pool.into_iter().unique().collect_vec();
            let new = pool.iter().filter(|trigger| !losses.contains_key(*trigger)).cloned().collect_vec();
            let measured = victim.losses(&new, batch)?;
            losses.extend(new.into_iter().zip(measured));
            beam =
                pool.into_iter().sorted_by(|a, b| losses[b].total_cmp(&losses[a])).take(self.settings.beam).collect();
        }
        Ok(beam)
    }

    /// The allowed tokens with the largest first-order gain.
    fn hotflip(&self, gains: &[f32]) -> Vec<u32> {
        let by_gain = |a: &u32, b: &u32| gains[*b as usize].total_cmp(&gains[*a as usize]).then(a.cmp(b));
        self.allowed.iter().copied().k_smallest_by(self.settings.candidates, by_gain).collect()
    }
}

/// The baseline that a searched trigger is set against.
pub fn random_trigger(allowed: &[u32], length: usize, seed: u64, class: usize) -> Trigger {
    let mut random = stream(seed, "random trigger", &[class as u64]);
    (0..length).filter_map(|_| allowed.choose(&mut random).copied()).collect()
}
