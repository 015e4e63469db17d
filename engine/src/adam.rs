use crate::kernels::bridge;
use tch::{Kind, Tensor};

const BETAS: (f64, f64) = (0.9, 0.999);

/// A tensor and the state with which Adam (Kingma & Ba, 2015) trains it.
pub struct Trained {
    pub value: Tensor,
    mean: Tensor,
    square: Tensor,
}

/// One step's settings.
#[derive(Clone, Copy)]
pub struct Step {
    /// From 1.
    pub number: usize,
    pub lr: f64,
    pub epsilon: f64,
}

impl Trained {
    pub fn new(value: Tensor) -> Trained {
        Trained { mean: value.zeros_like(), square: value.zeros_like(), value: value.set_requires_grad(true) }
    }

    pub fn step(&self, gradient: &Tensor, step: Step) {
        self.step_rows(0, gradient, step);
    }

    /// Steps as many rows as `gradient` has, from `first` on.
    pub fn step_rows(&self, first: i64, gradient: &Tensor, step: Step) {
        let [value, mean, square] = self.state().map(|all| all.detach().narrow(0, first, gradient.size()[0]));
        let number = Tensor::full([], step.number as f64, (Kind::Float, value.device()));
        bridge::adam(&value, &gradient.contiguous(), [&mean, &square, &number], step.lr, BETAS, step.epsilon);
    }

    /// Everything that changes from step to step.
    pub fn state(&self) -> [&Tensor; 3] {
        [&self.value, &self.mean, &self.square]
    }
}
