//! Variable-length flash attention (Dao, 2023), whose memory grows with the tokens and not with their square.
//!
//! The queries stay as they are packed. Each sequence's keys are gathered end to end: its past, the start that it
//! shares, and its own tokens. The kernel's causal mask is aligned at the lower right, so a sequence's queries are taken
//! for its last keys, which they are.

use crate::backend::attention::{Attention, Weighting, keys_and_values};
use crate::backend::gather::Gather;
use crate::backend::{Backend, Heads};
use crate::bridge::gpu;
use crate::layout::{Layout, Queries};
use crate::stage::Stage;
use itertools::Itertools;
use tch::{Kind, Tensor};

/// The bound on the lengths only sizes the kernel's grid, so one serves most packs. A bound of 1 would send grouped heads
/// down a path of flash's that takes every sequence to have a query.
const LEAST_BOUND: usize = 256;

pub struct Varlen {
    heads: Heads,
    keys: Gather,
    /// `[2, sequences + 1]`: where each sequence's queries start, and its keys.
    offsets: Tensor,
    /// No sequence has more keys, or queries.
    bound: i64,
}

impl Varlen {
    pub fn stage(backend: &dyn Backend, layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Varlen {
        let (spans, purpose) = (&layout.spans, layout.purpose);
        // Rows past the last offset would never be written, so the padding is one more sequence. Empty ones follow it.
        let padding = layout.rows(queried) - layout.used_rows(queried);
        let lengths = spans.iter().map(|span| [span.queries(queried).len(), span.keys()]).chain([[padding; 2]]);
        let lengths = lengths.pad_using(backend.bucket(spans.len() + 1, purpose), |_| [0; 2]).collect_vec();
        let offsets = [0, 1].into_iter().flat_map(|side| {
            let ends = lengths.iter().scan(0, move |end, lengths| {
                *end += lengths[side] as i32;
                Some(*end)
            });
            std::iter::once(0).chain(ends)
        });

        let mut keys = spans.iter().flat_map(|span| layout.keys_of(span).map(Some)).collect_vec();
        // Rounded apart, the tokens and the other keys make fewer shapes than their sum would.
        let others = keys.len() - layout.used_rows(Queries::All) + if queried == Queries::Reads { padding } else { 0 };
        keys.resize(layout.rows(Queries::All) + backend.bucket(others, purpose), None);
        Varlen {
            heads,
            keys: backend.gather(&keys, layout.memory_rows(), purpose, stage),
            offsets: stage.put(&offsets.collect_vec(), &[2, lengths.len() + 1]),
            bound: stage.constant(layout.most_keys().max(padding).next_power_of_two().max(LEAST_BOUND)) as i64,
        }
    }
}

impl Attention for Varlen {
    fn apply(&self, queries: &Tensor, keys_values: &Tensor, past_kv: &Tensor, _: Weighting) -> Tensor {
        let (heads, head_width, kind) = (self.heads.count as i64, self.heads.width as i64, queries.kind());
        let memory = self.keys.apply(&Tensor::cat(&[keys_values, &past_kv.to_kind(kind)], 0));
        // Flash takes grouped heads as they are. The kernel that serves f32 does not.
        let key_heads = if kind == Kind::Float { heads } else { memory.size()[1] / (2 * head_width) };
        let [keys, values] = keys_and_values(&memory, key_heads, head_width);
        let offsets = [0, 1].map(|side| self.offsets.get(side));
        gpu::varlen_attention([&queries.unflatten(1, [heads, -1]), &keys, &values], offsets.each_ref(), self.bound)
            .view([-1, heads * head_width])
    }
}
