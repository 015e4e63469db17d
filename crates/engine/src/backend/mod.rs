//! The few operations that the one forward pass is made of, and three ways to compute them.
//!
//! The trait's own methods are the reference: libtorch's tensor operations, written as plainly as possible, on any
//! device. [`Cpu`] and [`Cuda`] replace those that their device can do faster, and are held to the reference.

pub mod attention;
mod cpu;
mod cuda;
pub mod gather;
mod padded;

use crate::layers::{Activation, Linear, Norm, Projection, Rotation, Update};
use crate::layout::{Extent, Layout, Purpose, Queries};
use crate::stage::Stage;
use attention::Attention;
use gather::Gather;
use tch::{Device, Kind, Tensor};

pub use cpu::Cpu;
pub use cuda::Cuda;

/// The attention over a pack must know these of the model.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub width: usize,
}

pub trait Backend: Sync {
    /// The `backend` column of the `timings` view.
    fn name(&self) -> &'static str;

    /// Makes the device ready for this back end. It may be called again.
    fn start(&self, _: Device) {}

    /// Whether a step that comes again is replayed as a CUDA graph.
    fn replays_graphs(&self) -> bool {
        false
    }

    /// What a count of rows is rounded up to, so that few shapes arise.
    fn bucket(&self, rows: usize, _: Purpose) -> usize {
        rows
    }

    /// Whether a pack may grow to this extent.
    fn admits(&self, extent: Extent, _: Purpose, _: Heads, pack_tokens: usize) -> bool {
        padded::admits(extent, pack_tokens)
    }

    /// Stages the picking of `rows` out of `sources` rows. A place with none is padding, whose gradient is ignored.
    fn gather(&self, rows: &[Option<usize>], _sources: usize, _: Purpose, stage: &mut Stage) -> Gather {
        Gather::plain(rows, stage)
    }

    /// Stages what the attention of every block needs to know of a pack.
    fn attention(&self, layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Box<dyn Attention> {
        Box::new(padded::Padded::stage(&Reference, layout, queried, heads, stage))
    }

    /// The format in which attention takes the pasts, among blocks of this `kind`.
    fn past_kind(&self, _kind: Kind) -> Kind {
        Kind::Float
    }

    /// `weight` is `[outputs, inputs]`.
    fn lay_out(&self, weight: Tensor, bias: Option<Tensor>) -> Linear {
        Linear::new(weight, bias)
    }

    /// The first `query_width` outputs are the queries.
    fn lay_out_projection(&self, weight: Tensor, bias: Option<Tensor>, query_width: i64) -> Projection {
        let joined = Linear::new(weight, bias);
        let [queries, keys_values] = joined.split(query_width);
        Projection { queries, keys_values, joined: Some(joined) }
    }

    /// Does now what the first backward pass through the layer would do, so that it is not timed as training.
    fn prepare_backward(&self, _: &Linear) {}

    fn linear(&self, layer: &Linear, x: &Tensor) -> Tensor {
        x.linear(&layer.weight, layer.bias.as_ref())
    }

    /// An MLP's first layer and its activation.
    fn activated_linear(&self, layer: &Linear, activation: Activation, x: &Tensor) -> Tensor {
        let inner = self.linear(layer, x);
        match activation {
            Activation::Gelu => inner.gelu("tanh"),
            Activation::GatedSilu => {
                let halves = inner.chunk(2, 1);
                halves[0].silu() * &halves[1]
            }
        }
    }

    /// Adds a sublayer's output to the residual stream. The stream stays in f32 whatever the products' precision:
    /// rounded to bf16 at every sum, it moves gpt2-medium's label margins ten times as far.
    fn add(&self, stream: &Tensor, update: &Update) -> Tensor {
        match &update.mask {
            Some(mask) => stream.addcmul(&update.values.to_kind(Kind::Float), &mask.factors()),
            None => stream + &update.values,
        }
    }

    /// The updated stream, and its normalised form as `kind`.
    fn add_norm(&self, stream: &Tensor, update: Update, norm: &Norm, kind: Kind) -> [Tensor; 2] {
        let stream = self.add(stream, &update);
        let normed = norm.apply(&stream).to_kind(kind);
        [stream, normed]
    }

    /// Turns the heads in the first `width` columns of `x`, and leaves the rest.
    fn rotate(&self, rotation: &Rotation, x: &Tensor, width: i64) -> Tensor {
        let ([cos, sin], pairs) = (rotation.cos_sin(), rotation.pairs(x, width));
        let turned = (&pairs * cos + pairs.flip(2) * sin).flatten(1, -1).to_kind(x.kind());
        Tensor::cat(&[turned, x.slice(1, width, None, 1)], 1)
    }

    /// `x · weightᵀ` in f32, for a weight that is being trained. Autograd does not see it.
    fn product(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        x.detach().matmul(&weight.detach().tr())
    }

    /// How many rows of a large weight's gradient to form at a time.
    fn gradient_rows(&self) -> i64 {
        i64::MAX
    }
}

pub struct Reference;

impl Backend for Reference {
    fn name(&self) -> &'static str {
        "reference"
    }
}
