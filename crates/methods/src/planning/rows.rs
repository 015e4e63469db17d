//! The rows of a cell, cut into shards.

use super::setting::{Split, TaskData};
use anyhow::Result;
use prefixlab_core::plan::Role;
use prefixlab_core::rows::Example;
use prefixlab_core::values::Count;

pub const SHARD_ROWS: usize = 128;

pub struct Rows<'a> {
    pub split: &'a Split,
    pub role: Role,
    /// The size that was asked for, if they are a sample.
    pub sample: Option<usize>,
    pub shards: Vec<Vec<&'a Example>>,
}

impl<'a> Rows<'a> {
    pub fn of(data: &'a TaskData, role: Role, sample: Option<Count>) -> Result<Rows<'a>> {
        let (split, sample) = (data.split(role)?, sample.map(|size| size.0));
        let Some(size) = sample else {
            let shards = split.examples.chunks(SHARD_ROWS).map(Vec::from_iter).collect();
            return Ok(Rows { split, role, sample, shards });
        };
        let mut shards = Vec::new();
        for (before, example) in prefixlab_core::sample::draw(&split.examples, data.data_seed).take(size).enumerate() {
            match shards.last_mut().filter(|_| !ends_a_shard(before)) {
                Some(shard) => Vec::push(shard, example),
                None => shards.push(vec![example]),
            }
        }
        Ok(Rows { split, role, sample, shards })
    }

    pub fn count(&self) -> usize {
        self.shards.iter().map(Vec::len).sum()
    }
}

/// A sample's shards end at the sizes that people choose, so that a larger sample reuses all of a smaller one.
fn ends_a_shard(rows: usize) -> bool {
    rows.is_multiple_of(100) || rows == 50 || (rows >= 16 && rows.is_power_of_two())
}
