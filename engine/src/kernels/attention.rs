//! Causal attention over a pack: each sequence attends to its context, then to its own tokens.

use super::{Kernels, cpu_attention, plain_attention};
use crate::pack::{Asking, Pack};
use tch::Tensor;

pub struct Attention<'a> {
    pub pack: &'a Pack,
    pub asking: Asking,
    pub heads: usize,
    pub dropout: Option<WeightDropout>,
    pub tap: Option<&'a Tap<'a>>,
}

/// Is shown the weights, `[sequences, heads, queries, keys]`, and gives those to use.
pub type Tap<'a> = dyn Fn(Tensor) -> Tensor + 'a;

/// The factor on the weight that a query gives to a key is `table[starts[query] + head * stride + key]`.
pub struct WeightDropout {
    pub table: Tensor,
    pub starts: Tensor,
    pub stride: usize,
}

impl Attention<'_> {
    /// `queries` is `[queries, heads * d]`. `keys_values` is `[tokens, 2 * key heads * d]`, and `contexts` the same in f32 for the
    /// contexts' rows.
    pub fn apply(self, kernels: Kernels, queries: &Tensor, keys_values: &Tensor, contexts: &Tensor) -> Tensor {
        match kernels {
            Kernels::Cpu if self.tap.is_none() => cpu_attention::attend(self, queries, keys_values, contexts),
            _ => plain_attention::attend(&self, queries, keys_values, contexts),
        }
    }
}
