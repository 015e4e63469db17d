//! The settings of the robust prefix that the engine computes by.

use crate::values::{Count, Share};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How often each random control is drawn.
pub const CONTROL_SEEDS: u64 = 5;

/// How the canonical manifold is estimated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collection {
    pub blocks: Count,
    /// The share of the singular values' sum that the kept directions must pass.
    pub share: Share,
}

/// Test-time tuning, apart from its step size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub steps: Count,
    pub batch: Count,
    pub centre: Centre,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Centre {
    /// On the batch's own mean. A batch of one row is not centred.
    Batch,
    /// On the mean of the collected training rows.
    Training,
}

/// A robust prefix with one part made senseless, to see whether that part matters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", content = "value", rename_all = "kebab-case")]
pub enum Control {
    /// Each holds its seed.
    RandomOffset(u64),
    RandomSubspace(u64),
    Shuffled(u64),
    /// The per cent of rows that are attacked.
    Mixed(u64),
    Size(usize),
}

impl Tuning {
    /// Cuts `rows` into batches. A last batch of one row joins the one before it.
    pub fn batches(&self, rows: usize) -> Vec<std::ops::Range<usize>> {
        let size = self.batch.0;
        let mut batches: Vec<_> = (0..rows).step_by(size).map(|start| start..rows.min(start + size)).collect();
        if let [.., before, last] = batches.as_mut_slice()
            && size > 1
            && last.len() == 1
        {
            before.end = rows;
            batches.pop();
        }
        batches
    }
}
