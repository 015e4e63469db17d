//! Attention in tensor operations and in f32, with a pack's sequences as the rows of a rectangle.

use super::attention::{Attention, Weighting, keys_and_values, stage_mask, weights};
use super::gather::Gather;
use super::{Backend, Heads};
use crate::layout::{Extent, Layout, Queries};
use crate::stage::Stage;
use tch::{Kind, Tensor};

/// Every sequence is padded to the longest, so one long text must not join many short ones.
pub fn admits(extent: Extent, pack_tokens: usize) -> bool {
    extent.sequences * extent.most_keys * extent.most_keys.max(64) <= pack_tokens.saturating_mul(256)
}

pub struct Padded {
    heads: Heads,
    /// `[sequences * keys]`, out of the tokens and then the pasts.
    keys: Gather,
    /// `[sequences * queries]`
    queries: Gather,
    /// `[sequences, 1, queries, keys]`
    mask: Tensor,
    /// For each query of the pack, its place in the rectangle.
    places: Gather,
}

impl Padded {
    pub fn stage(backend: &dyn Backend, layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Padded {
        let (spans, purpose) = (&layout.spans, layout.purpose);
        let mut side =
            |length: usize| stage.constant(backend.bucket(length, purpose).min(layout.positions.max(length)));
        let (most_queries, most_keys) = (side(layout.most_queries(queried)), side(layout.most_keys()));
        let count = stage.constant(backend.bucket(spans.len(), purpose));

        let (mut keys, mut queries) = (vec![None; count * most_keys], vec![None; count * most_queries]);
        let mut places = vec![None; layout.rows(queried)];
        for (index, span) in spans.iter().enumerate() {
            for (slot, key) in keys[index * most_keys..].iter_mut().zip(layout.keys_of(span)) {
                *slot = Some(key);
            }
            for (place, query) in (index * most_queries..).zip(span.queries(queried)) {
                (queries[place], places[query]) = (Some(query), Some(place));
            }
        }
        let seen = spans.iter().enumerate().flat_map(|(index, span)| {
            (index * most_queries..).zip(span.queries(queried).map(move |query| 0..span.keys_seen(queried, query)))
        });
        let mask = stage_mask([queries.len(), most_keys], seen, stage);
        Padded {
            heads,
            mask: mask.narrow(1, 0, most_keys as i64).unflatten(0, [count as i64, 1, -1]),
            keys: backend.gather(&keys, layout.memory_rows(), purpose, stage),
            queries: backend.gather(&queries, places.len(), purpose, stage),
            places: backend.gather(&places, queries.len(), purpose, stage),
        }
    }
}

impl Attention for Padded {
    fn apply(&self, queries: &Tensor, keys_values: &Tensor, past_kv: &Tensor, weighting: Weighting) -> Tensor {
        let (heads, head_width) = (self.heads.count as i64, self.heads.width as i64);
        let (sequences, _, _, most_keys) = self.mask.size4().expect("the mask is a rectangle for each sequence");
        let memory = Tensor::cat(&[keys_values.to_kind(Kind::Float), past_kv.to_kind(Kind::Float)], 0);
        let by_sequence = |x: Tensor| x.unflatten(0, [sequences, -1]).transpose(1, 2); // [sequences, heads, n, d]
        let [keys, values] = keys_and_values(&self.keys.apply(&memory), heads, head_width).map(by_sequence);
        let asked = by_sequence(self.queries.apply(&queries.to_kind(Kind::Float)).unflatten(1, [heads, -1]));

        let mut weights = weights(&asked, &keys, &self.mask);
        if let Some(tap) = weighting.tap {
            weights = tap(weights);
        }
        if let Some(dropout) = weighting.dropout {
            let starts = self.queries.apply(&dropout.starts);
            weights = &weights * by_sequence(dropout.factors(&starts, heads, most_keys));
        }
        let mixed = weights.matmul(&values).transpose(1, 2).reshape([-1, heads * head_width]);
        self.places.apply(&mixed).to_kind(queries.kind())
    }
}
