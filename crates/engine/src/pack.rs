//! A [`Layout`] on the device: all that the forward pass reads of some sequences.

use crate::backend::attention::Attention;
use crate::backend::gather::Gather;
use crate::layout::{Layout, Queries, given_order};
use crate::tensors::{pick, upload};
use itertools::Itertools;
use tch::Tensor;

pub struct Pack {
    pub layout: Layout,
    /// As rows of the embeddings, whose last is the marker's.
    pub(crate) tokens: Tensor,
    pub(crate) positions: Tensor,
    /// The row of each position that is read.
    pub(crate) reads: Gather,
    /// For each kind of [`Queries`].
    pub(crate) attention: [Box<dyn Attention>; 2],
}

impl Pack {
    /// What a pass gave at the positions that are read, without the padding.
    pub fn used(&self, at_reads: &Tensor) -> Tensor {
        at_reads.narrow(0, 0, self.layout.used_rows(Queries::Reads) as i64)
    }
}

/// Joins one row for each sequence, pack after pack, into the order in which the sequences were given.
pub fn in_given_order(parts: &[Tensor], laid: impl IntoIterator<Item = usize>) -> Tensor {
    let places = given_order(laid).map(|place| place as i64).collect_vec();
    pick(&Tensor::cat(parts, 0), &upload(&places, parts[0].device()))
}
