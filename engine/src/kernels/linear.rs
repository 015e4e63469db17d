//! A frozen linear layer. Going backward it needs no weight gradient and no saved input.

use super::Kernels;
use super::bridge;
use std::{cell::OnceCell, rc::Rc};
use tch::Tensor;

/// `x · weightᵀ` in f32, for a weight that changes. Autograd does not see it. With few rows, oneDNN is three times as
/// fast at this as the BLAS behind `matmul`.
pub fn product(x: &Tensor, weight: &Tensor, kernels: Kernels) -> Tensor {
    match kernels {
        Kernels::Plain => x.detach().matmul(&weight.detach().tr()),
        Kernels::Cpu => bridge::linear(x, weight, None),
    }
}

pub struct Linear {
    weight: Weight,
    bias: Option<Tensor>,
}

enum Weight {
    Plain(Tensor),
    Packed(Rc<Packed>),
}

struct Packed {
    forward: Tensor,
    /// The transpose, which only layers that a gradient passes through pay for.
    backward: OnceCell<Tensor>,
}

impl Packed {
    fn backward(&self) -> &Tensor {
        self.backward.get_or_init(|| bridge::pack_weight(&self.forward.to_dense(None, false).tr().contiguous()))
    }

    fn input_gradient(&self, gradient: &Tensor) -> Tensor {
        let transpose = self.backward();
        bridge::linear(&gradient.to_kind(transpose.kind()), transpose, None).to_kind(gradient.kind())
    }
}

impl Linear {
    /// `weight` is `[outputs, inputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>, kernels: Kernels) -> Linear {
        let weight = match kernels {
            Kernels::Plain => Weight::Plain(weight),
            Kernels::Cpu => Weight::Packed(Rc::new(Packed {
                forward: bridge::pack_weight(&weight.contiguous()),
                backward: OnceCell::new(),
            })),
        };
        Linear { weight, bias }
    }

    /// Goes backward through `weight`, an f32 matrix that is in memory anyway, in place of a second layout.
    pub fn with_gradient_through(self, weight: &Tensor) -> Linear {
        if let Weight::Packed(packed) = &self.weight {
            let _ = packed.backward.set(weight.tr());
        }
        self
    }

    /// Does now what the first backward pass would do, so that it is not timed as training.
    pub fn prepare_backward(&self) {
        if let Weight::Packed(packed) = &self.weight {
            packed.backward();
        }
    }

    pub fn apply(&self, x: &Tensor) -> Tensor {
        match &self.weight {
            Weight::Plain(weight) => x.linear(weight, self.bias.as_ref()),
            Weight::Packed(packed) => {
                let (y, packed) = (bridge::linear(x, &packed.forward, self.bias.as_ref()), packed.clone());
                let [y] = bridge::with_backward([y], [x], move |[gradient]| {
                    [gradient.map_or_else(Tensor::new, |gradient| packed.input_gradient(&gradient))]
                });
                y
            }
        }
    }
}
