//! The frozen layers that a block is made of, as data. A [`crate::backend::Backend`] computes with them.

use std::cell::OnceCell;
use tch::{Kind, Tensor};

/// A frozen linear layer. Going backward it needs no weight gradient and no saved input.
pub struct Linear {
    /// `[outputs, inputs]`, as its back end laid it out.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// For a layout that cannot be read both ways. Only layers that a gradient passes through pay for it.
    pub transpose: OnceCell<Tensor>,
}

impl Linear {
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Linear {
        Linear { weight, bias, transpose: OnceCell::new() }
    }

    /// The first `outputs` outputs, and the rest. They share this layer's memory.
    pub fn split(&self, outputs: i64) -> [Linear; 2] {
        [(None, Some(outputs)), (Some(outputs), None)].map(|(start, end)| {
            let part = |all: &Tensor| all.slice(0, start, end, 1);
            Linear::new(part(&self.weight), self.bias.as_ref().map(part))
        })
    }
}

/// The layers that make queries, keys and values.
pub struct Projection {
    /// Apart from the keys and values, since the last block needs queries only where it is read.
    pub queries: Linear,
    pub keys_values: Linear,
    /// Both as one product, where that takes no more memory.
    pub joined: Option<Linear>,
}

/// With a bias it is a layer norm. Without, it is an RMS norm, which does not centre.
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f64,
}

impl Norm {
    /// In f32, over the last dimension.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => x.layer_norm(self.weight.size(), Some(&self.weight), Some(bias), self.epsilon, false),
            None => x.rms_norm(self.weight.size(), Some(&self.weight), self.epsilon),
        }
    }
}

/// What an MLP does between its two layers.
#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    /// In its tanh form.
    Gelu,
    /// x · σ(x) of the first half of a row, times the second half.
    GatedSilu,
}

/// A sublayer's output, and its dropout.
pub struct Update {
    pub values: Tensor,
    pub mask: Option<Mask>,
}

/// Row `i` is multiplied by `windows[starts[i]]`.
pub struct Mask {
    pub windows: Tensor,
    pub starts: Tensor,
}

impl Mask {
    pub fn factors(&self) -> Tensor {
        self.windows.index_select(0, &self.starts)
    }
}

/// Rotary positions (Su et al., 2021). In each head, number `i` of the first half and of the second turn as a pair.
///
/// It is `[rows, 2 * head width]` in f32, and a head `x` becomes `x ∘ cos + (x with its halves swapped) ∘ sin`.
/// Each row holds that `cos` and then that `sin`, whose first half is negated.
pub struct Rotation(pub Tensor);

impl Rotation {
    pub fn new(positions: &Tensor, rates: &Tensor) -> Rotation {
        let angles = positions.to_kind(Kind::Float).outer(rates);
        let (cos, sin) = (angles.cos(), angles.sin());
        Rotation(Tensor::cat(&[&cos, &cos, &-&sin, &sin], 1))
    }

    pub fn head_width(&self) -> i64 {
        self.0.size()[1] / 2
    }

    /// Each is `[rows, 1, 2, half a head]`, to multiply what [`Self::pairs`] gives.
    pub fn cos_sin(&self) -> [Tensor; 2] {
        [0, 1].map(|part| self.0.unflatten(1, [2, 1, 2, -1]).select(1, part))
    }

    /// The first `width` columns of `x` as `[rows, heads, 2, half a head]`.
    pub fn pairs(&self, x: &Tensor, width: i64) -> Tensor {
        x.narrow(1, 0, width).unflatten(1, [-1, 2, self.head_width() / 2])
    }
}
