//! Attention over a pack: each sequence attends to its past, then to its own tokens.

use crate::stage::Stage;
use half::bf16;
use tch::{Kind, Tensor};

/// A back end's attention over one staged pack. It serves every block.
pub trait Attention {
    /// `queries` is `[queries, heads * d]`. `keys_values` is `[tokens, 2 * key heads * d]`, and `past_kv` the same for
    /// the pasts' rows.
    fn apply(&self, queries: &Tensor, keys_values: &Tensor, past_kv: &Tensor, weighting: Weighting) -> Tensor;
}

/// What is done to the attention weights. The pack must have been laid out for it, by its
/// [`Purpose`](crate::layout::Purpose).
pub struct Weighting<'a> {
    pub dropout: Option<WeightDropout>,
    pub tap: Option<&'a Tap<'a>>,
}

/// Is shown the weights, `[sequences, heads, queries, keys]`, and gives those to use.
pub type Tap<'a> = dyn Fn(Tensor) -> Tensor + 'a;

/// The factor on the weight that a query gives to a key is `table[starts[query] + head * stride + key]`, where `key`
/// counts from the first key of the query's own sequence.
pub struct WeightDropout {
    pub table: Tensor,
    pub starts: Tensor,
    pub stride: usize,
}

impl WeightDropout {
    /// `[starts, heads, keys]`
    pub fn factors(&self, starts: &Tensor, heads: i64, keys: i64) -> Tensor {
        let (stride, length) = (self.stride as i64, self.table.size()[0]);
        let windows = self.table.as_strided([length - (heads - 1) * stride - keys + 1, heads, keys], [1, stride, 1], 0);
        windows.index_select(0, starts)
    }
}

/// Stages `[queries, keys]`, to add to the scores: zero where a query sees a key, and −∞ elsewhere.
///
/// A query that sees nothing is padding. It is shown the first key, so that its weights are numbers.
pub fn stage_mask<Seen: Iterator<Item = usize>>(
    [queries, keys]: [usize; 2],
    seen: impl Iterator<Item = (usize, Seen)>,
    stage: &mut Stage,
) -> Tensor {
    // The fused kernels read whole aligned groups of a row.
    let stride = keys.next_multiple_of(16);
    // As bits, since tch would upload a slice of bf16 as f16.
    let [shown, hidden] = [bf16::ZERO, bf16::NEG_INFINITY].map(|value| value.to_bits().cast_signed());
    let mut mask = vec![hidden; queries * stride];
    mask.iter_mut().step_by(stride).for_each(|first| *first = shown);
    for (query, seen) in seen {
        let row = &mut mask[query * stride..][..keys];
        row[0] = hidden;
        seen.for_each(|key| row[key] = shown);
    }
    stage.put(&mask, &[queries, stride]).view_dtype(Kind::BFloat16)
}

/// The keys and the values of `[.., 2 * key heads * d]`, each as `[.., heads, d]`. Where they have fewer heads than
/// that, each stands for several.
pub fn keys_and_values(memory: &Tensor, heads: i64, head_width: i64) -> [Tensor; 2] {
    let mut by_head = memory.unflatten(-1, [2, -1, head_width]);
    let mut shape = by_head.size();
    let group = heads / shape[shape.len() - 2];
    if group > 1 {
        shape.insert(shape.len() - 1, group);
        by_head = by_head.unsqueeze(-2).expand(shape, false).flatten(-3, -2);
    }
    by_head.unbind(-3).try_into().expect("keys and values")
}

/// softmax(Q Kᵀ / √d + mask), for queries and keys that are `[.., heads, rows, d]`.
pub fn weights(queries: &Tensor, keys: &Tensor, mask: &Tensor) -> Tensor {
    let (scores, width) = (queries.matmul(&keys.transpose(-1, -2)), queries.size()[queries.dim() - 1]);
    crate::bridge::add_scaled(mask, &scores, (width as f64).sqrt().recip()).softmax(-1, None::<Kind>)
}
