//! The back end for x86-64: weights laid out for oneDNN, and everything between the products as one pass in Rust.

mod activation;
mod attention;
mod lanes;
mod linear;
mod norm;
mod rotary;

use super::attention::Attention;
use super::{Backend, Heads, Reference};
use crate::bridge;
use crate::layers::{Activation, Linear, Norm, Projection, Rotation, Update};
use crate::layout::{Extent, Layout, Purpose, Queries};
use crate::stage::Stage;
use tch::{Kind, Tensor};

pub struct Cpu;

impl Backend for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    /// oneDNN compiles and keeps a kernel for each shape. Beyond 256 rows this adds at most 3%.
    fn bucket(&self, rows: usize, _: Purpose) -> usize {
        rows.next_multiple_of((rows.next_power_of_two() / 64).max(8))
    }

    fn admits(&self, _: Extent, _: Purpose, _: Heads, _: usize) -> bool {
        true
    }

    fn attention(&self, layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Box<dyn Attention> {
        if layout.purpose == Purpose::Maps && queried == Queries::Reads {
            return Reference.attention(layout, queried, heads, stage);
        }
        Box::new(attention::Unpadded { spans: layout.spans.clone(), queried, heads: heads.count })
    }

    fn lay_out(&self, weight: Tensor, bias: Option<Tensor>) -> Linear {
        linear::lay_out(weight, bias)
    }

    /// A weight that is laid out cannot be sliced.
    fn lay_out_projection(&self, weight: Tensor, bias: Option<Tensor>, query_width: i64) -> Projection {
        let parts = Linear::new(weight, bias).split(query_width);
        let [queries, keys_values] = parts.map(|part| linear::lay_out(part.weight, part.bias));
        Projection { queries, keys_values, joined: None }
    }

    fn prepare_backward(&self, layer: &Linear) {
        linear::transpose(layer);
    }

    fn linear(&self, layer: &Linear, x: &Tensor) -> Tensor {
        linear::apply(layer, x)
    }

    fn activated_linear(&self, layer: &Linear, activation: Activation, x: &Tensor) -> Tensor {
        activation::apply(activation, &self.linear(layer, x))
    }

    fn add_norm(&self, stream: &Tensor, update: Update, norm: &Norm, kind: Kind) -> [Tensor; 2] {
        if update.values.kind() == kind {
            norm::add_norm(stream, update, norm)
        } else {
            Reference.add_norm(stream, update, norm, kind)
        }
    }

    fn rotate(&self, rotation: &Rotation, x: &Tensor, width: i64) -> Tensor {
        rotary::rotate(rotation, x, width as usize)
    }

    /// With few rows, oneDNN is three times as fast at this as the BLAS behind `matmul`.
    fn product(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        bridge::linear(x, weight, None)
    }

    /// So many stay in the cache.
    fn gradient_rows(&self) -> i64 {
        512
    }
}
