//! The scorer that reads batches: a prefix with test-time tuning.

use super::{Answer, Query, Scorer, direct_answers};
use crate::Progress;
use crate::model::{Robust, Victim};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::random::stream;
use prefixlab_core::tuning::Tuning;
use prefixlab_models::Encoded;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, num::NonZeroUsize};

/// A job's part of some rows or batches: those whose number is `index` modulo `of`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shard {
    pub index: usize,
    pub of: NonZeroUsize,
}

impl Shard {
    pub const WHOLE: Shard = Shard { index: 0, of: NonZeroUsize::MIN };

    pub fn all(count: usize) -> impl Iterator<Item = Shard> {
        NonZeroUsize::new(count).into_iter().flat_map(|of| (0..of.get()).map(move |index| Shard { index, of }))
    }

    pub fn take<T>(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        all.into_iter().skip(self.index).step_by(self.of.get()).collect()
    }
}

pub struct Tuner<'a> {
    pub victim: &'a Victim<'a>,
    pub robust: Box<dyn Robust + 'a>,
    pub tuning: Tuning,
    /// With a seed, batches are drawn at random.
    pub shuffle: Option<u64>,
}

impl Tuner<'_> {
    /// The inputs that are tuned together, by their places, in order of length.
    pub fn batches(&self, inputs: &[Encoded]) -> Vec<Vec<usize>> {
        let mut order = (0..inputs.len()).sorted_by_key(|&place| inputs[place].ids.len()).collect_vec();
        self.shuffle.iter().for_each(|&seed| order.shuffle(&mut stream(seed, "shuffled batches", &[])));
        self.tuning.batches(order.len()).into_iter().map(|places| order[places].into()).collect()
    }

    /// The prefix as it is tuned on one batch, held fixed.
    pub fn frozen(&self, batch: &[Query], progress: Progress) -> Result<Victim<'_>> {
        let inputs = self.victim.encode_all(batch)?;
        Ok(self.victim.under(self.robust.tune(inputs.iter().map(|input| &input.ids[..]).collect(), progress)?))
    }

    /// Cuts all the queries into batches, and answers those of one shard, with their places.
    pub fn score_shard(&self, queries: Vec<Query>, shard: Shard, progress: Progress) -> Result<Vec<(usize, Answer)>> {
        let inputs = self.victim.encode_all(&queries)?;
        let batches = shard.take(self.batches(&inputs).into_iter().enumerate());
        let ids = batches.iter().map(|(_, batch)| batch.iter().map(|&place| &inputs[place].ids[..]).collect());
        let probabilities = self.robust.classify(&ids.collect_vec(), None, progress)?;
        let places = batches.iter().flat_map(|(number, batch)| batch.iter().map(|&place| (*number, place)));
        let answers = places.zip(probabilities).map(|((number, place), probabilities)| {
            let (texts, batch) = (queries[place].texts.clone(), self.shared(number));
            (place, Answer { probabilities, texts, is_direct: false, cut: inputs[place].cut, batch })
        });
        Ok(answers.sorted_by_key(|(place, _)| *place).collect())
    }

    /// The number of a batch, unless rows are tuned alone.
    pub fn shared(&self, number: usize) -> Option<usize> {
        (self.tuning.batch.0 > 1).then_some(number)
    }

    pub fn among(&self, companions: &[Query]) -> Result<AmongCompanions<'_>> {
        let inputs = self.victim.encode_all(companions)?;
        let batches = self.batches(&inputs);
        let slots = batches.iter().enumerate().flat_map(|(number, batch)| {
            batch.iter().enumerate().map(move |(slot, &place)| (companions[place].row, (number, slot)))
        });
        Ok(AmongCompanions { tuner: self, slots: slots.collect(), inputs, batches })
    }
}

/// The queries of one call are all the rows that there are.
impl Scorer for Tuner<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        Ok(self.score_shard(queries, Shard::WHOLE, progress)?.into_iter().map(|(_, answer)| answer).collect())
    }

    fn depends_on_row(&self) -> bool {
        true
    }
}

/// Each query takes its row's slot in that row's batch, which is then tuned from zero.
pub struct AmongCompanions<'a> {
    tuner: &'a Tuner<'a>,
    inputs: Vec<Encoded>,
    batches: Vec<Vec<usize>>,
    /// By row: its batch, and its slot there.
    slots: HashMap<u32, (usize, usize)>,
}

impl Scorer for AmongCompanions<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        let (candidates, mut batches, mut slots) = (self.tuner.victim.encode_all(&queries)?, Vec::new(), Vec::new());
        for (query, candidate) in queries.iter().zip(&candidates) {
            let &(number, slot) = self.slots.get(&query.row).context("a query comes from no row")?;
            let mut batch = self.batches[number].iter().map(|&place| &self.inputs[place].ids[..]).collect_vec();
            batch[slot] = &candidate.ids;
            batches.push(batch);
            slots.push(slot);
        }
        Ok(direct_answers(queries, &candidates, self.tuner.robust.classify(&batches, Some(&slots), progress)?))
    }

    fn depends_on_row(&self) -> bool {
        true
    }
}
