//! The back end for NVIDIA's GPUs.
//!
//! On short texts a GPU finishes a kernel sooner than the host can launch the next, so this back end spares launches:
//! fused attention, no sort in a gradient, and whole steps replayed as graphs. It shares its weights with the
//! reference, which [`crate::self_check`] holds it to.

mod masked;
mod varlen;

use super::attention::Attention;
use super::gather::Gather;
use super::padded::{self, Padded};
use super::{Backend, Heads, Reference};
use crate::bridge::{gpu, is_differentiated, with_backward};
use crate::layers::{Activation, Linear, Rotation, Update};
use crate::layout::{Extent, Layout, Purpose, Queries};
use crate::stage::Stage;
use masked::Masked;
use prefixlab_core::memory::{KEYS_PER_TOKEN, MASKED_TOKENS};
use tch::{Device, Kind, Tensor};
use varlen::Varlen;

pub struct Cuda {
    pub graphs: bool,
}

/// The fused kernels take no other heads.
fn can_fuse(heads: Heads) -> bool {
    heads.width.is_multiple_of(8) && heads.width <= 256
}

/// The rows up to which a pack is one masked sequence, whose work grows with their square.
fn most_masked_rows(purpose: Purpose) -> usize {
    match purpose {
        Purpose::Scoring | Purpose::Dropout => MASKED_TOKENS,
        // To be repeatable, the fused backward pass gives each head of a sequence to one block of threads.
        Purpose::Gradient => 256,
        Purpose::Maps => 0,
    }
}

/// The variable-length kernels keep their weights to themselves, and their dropout depends on a row's place in its pack.
fn can_be_varlen(purpose: Purpose, heads: Heads) -> bool {
    can_fuse(heads) && matches!(purpose, Purpose::Scoring | Purpose::Gradient)
}

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        if self.graphs { "cuda" } else { "cuda-eager" }
    }

    fn start(&self, device: Device) {
        gpu::leave_default_stream(device);
    }

    fn replays_graphs(&self) -> bool {
        self.graphs
    }

    /// A graph serves one shape, so the passes that are replayed take four sizes to a doubling.
    fn bucket(&self, rows: usize, purpose: Purpose) -> usize {
        match purpose {
            Purpose::Scoring | Purpose::Maps => rows,
            Purpose::Gradient | Purpose::Dropout => rows.next_multiple_of((rows.next_power_of_two() / 8).clamp(1, 256)),
        }
    }

    fn admits(&self, extent: Extent, purpose: Purpose, heads: Heads, pack_tokens: usize) -> bool {
        // Each sequence gets a copy of the keys that it shares.
        extent.tokens <= pack_tokens
            && extent.keys <= pack_tokens.saturating_mul(KEYS_PER_TOKEN)
            && (can_be_varlen(purpose, heads) || padded::admits(extent, pack_tokens))
    }

    fn gather(&self, rows: &[Option<usize>], sources: usize, purpose: Purpose, stage: &mut Stage) -> Gather {
        if purpose == Purpose::Scoring { Gather::plain(rows, stage) } else { Gather::by_segments(rows, sources, stage) }
    }

    fn attention(&self, layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Box<dyn Attention> {
        let most_rows = most_masked_rows(layout.purpose);
        if can_fuse(heads) && layout.rows(Queries::All) <= most_rows && layout.past_rows <= most_rows {
            Box::new(Masked::stage(layout, queried, heads, stage))
        } else if can_be_varlen(layout.purpose, heads) {
            Box::new(Varlen::stage(self, layout, queried, heads, stage))
        } else {
            Box::new(Padded::stage(self, layout, queried, heads, stage))
        }
    }

    fn past_kind(&self, kind: Kind) -> Kind {
        kind
    }

    /// cuBLAS can apply GELU as it writes a product, but that has no derivative.
    fn activated_linear(&self, layer: &Linear, activation: Activation, x: &Tensor) -> Tensor {
        match (&layer.bias, activation) {
            (Some(bias), Activation::Gelu) if !is_differentiated(x) => gpu::linear_gelu(x, &layer.weight, bias),
            _ => Reference.activated_linear(layer, activation, x),
        }
    }

    /// One launch each way: the casts happen inside the sum and the product.
    fn add(&self, stream: &Tensor, update: &Update) -> Tensor {
        let Some(mask) = &update.mask else { return Reference.add(stream, update) };
        let (factors, kind) = (mask.factors(), update.values.kind());
        let sum = stream.detach().addcmul(&update.values.detach(), &factors);
        with_backward(sum, [stream, &update.values], move |gradient| {
            let at_update = gradient.mul_out(&Tensor::empty(gradient.size(), (kind, gradient.device())), &factors);
            [gradient, at_update]
        })
    }

    fn rotate(&self, rotation: &Rotation, x: &Tensor, width: i64) -> Tensor {
        let saved = Rotation(rotation.0.shallow_clone());
        with_backward(turned(rotation, &x.detach(), width, 1.0), [x], move |gradient| {
            [turned(&saved, &gradient, width, -1.0)]
        })
    }
}

/// A `direction` of −1 turns back, which is the backward pass.
fn turned(rotation: &Rotation, x: &Tensor, width: i64, direction: f64) -> Tensor {
    let ([cos, sin], pairs) = (rotation.cos_sin(), rotation.pairs(x, width));
    let result = Tensor::empty(x.size(), (x.kind(), x.device()));
    gpu::add_product_into(&rotation.pairs(&result, width), &(&pairs * cos), [&pairs.flip(2), &sin], direction);
    result.slice(1, width, None, 1).copy_(&x.slice(1, width, None, 1));
    result
}
