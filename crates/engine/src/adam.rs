use crate::bridge;
use crate::stage::Stage;
use tch::{Kind, Tensor};

const BETAS: (f64, f64) = (0.9, 0.999);

/// A tensor and the state with which Adam (Kingma & Ba, 2015) trains it.
pub struct Parameter {
    pub value: Tensor,
    mean: Tensor,
    square: Tensor,
}

/// One step's settings. Those that change are on the device, so that one graph serves every step.
pub struct AdamStep {
    /// From 1.
    pub number: Tensor,
    lr: Tensor,
    epsilon: f64,
}

impl AdamStep {
    /// One for each `(number, lr, epsilon)`.
    pub fn stage(settings: &[(usize, f64, f64)], stage: &mut Stage) -> Vec<AdamStep> {
        let numbers: Vec<_> = settings.iter().map(|&(number, ..)| number as f32).collect();
        let sizes: Vec<_> = settings.iter().map(|&(_, lr, _)| lr).collect();
        let numbers = stage.put(&numbers, &[settings.len()]);
        // A GPU's kernel reads the step size as f32.
        let kind = if numbers.device().is_cuda() { Kind::Float } else { Kind::Double };
        let sizes = stage.hold(Tensor::from_slice(&sizes).to_kind(kind));
        let each = itertools::izip!(numbers.unbind(0), sizes.unbind(0), settings);
        each.map(|(number, lr, &(.., epsilon))| AdamStep { number, lr, epsilon }).collect()
    }
}

impl Parameter {
    pub fn new(value: Tensor) -> Parameter {
        Parameter { mean: value.zeros_like(), square: value.zeros_like(), value: value.set_requires_grad(true) }
    }

    /// The same, where the graph of a step will find it.
    pub fn held(self, stage: &mut Stage) -> Parameter {
        let [value, mean, square] = self.state().map(|tensor| stage.hold(tensor.detach()));
        Parameter { value: value.set_requires_grad(true), mean, square }
    }

    pub fn step(&self, gradient: &Tensor, step: &AdamStep) {
        self.step_rows(0, gradient, step);
    }

    /// Steps as many rows as `gradient` has, from `first` on.
    pub fn step_rows(&self, first: i64, gradient: &Tensor, step: &AdamStep) {
        let [value, mean, square] = self.state().map(|all| all.detach().narrow(0, first, gradient.size()[0]));
        bridge::adam(&value, &gradient.contiguous(), [&mean, &square, &step.number, &step.lr], BETAS, step.epsilon);
    }

    /// Everything that changes from step to step.
    pub fn state(&self) -> [&Tensor; 3] {
        [&self.value, &self.mean, &self.square]
    }
}
