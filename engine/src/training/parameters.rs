//! What the optimiser changes, and how the prefix follows from it.

use crate::adam::{Step, Trained};
use crate::gpt2::Gpt2;
use crate::runtime::{gradients, upload};
use itertools::Itertools;
use prefixlab_experiment::methods::{Parameters, Training};
use prefixlab_experiment::random::stream;
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::{Kind, Tensor};

const DIRECT_SPREAD: f32 = 0.1;
const HIDDEN: usize = 512;

pub struct Trainable {
    pub tensors: Vec<Trained>,
    layers: i64,
}

impl Trainable {
    /// Drawn on the host, so that a seed gives the same start on every device. The network starts as PyTorch's would.
    pub fn new(model: &Gpt2, training: &Training, seed: u64) -> Trainable {
        enum Draw {
            Normal(f32),
            /// Uniform within ±1/√inputs.
            Layer(usize),
        }
        let (length, width, outputs) = (training.length, model.config.width, model.config.prefix_width());
        let parts = match training.parameters {
            Parameters::Direct => vec![([length, outputs], Draw::Normal(DIRECT_SPREAD))],
            Parameters::Network => vec![
                ([length, width], Draw::Normal(1.0)),
                ([HIDDEN, width], Draw::Layer(width)),
                ([1, HIDDEN], Draw::Layer(width)),
                ([outputs, HIDDEN], Draw::Layer(HIDDEN)),
                ([1, outputs], Draw::Layer(HIDDEN)),
            ],
        };
        let mut random = stream(seed, "initial prefix", &[]);
        let tensors = parts.into_iter().map(|([rows, columns], draw)| {
            let values = (0..rows * columns).map(|_| match draw {
                Draw::Normal(spread) => spread * random.sample::<f32, _>(StandardNormal),
                Draw::Layer(inputs) => (2.0 * random.random::<f32>() - 1.0) / (inputs as f32).sqrt(),
            });
            Trained::new(
                upload(&values.collect_vec(), model.runtime.device).view([rows as i64, columns as i64]).detach(),
            )
        });
        Trainable { tensors: tensors.collect(), layers: model.config.layers as i64 }
    }

    pub fn count(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.value.numel() as u64).sum()
    }

    /// `[length, layers, 2 * width]`
    pub fn prefix(&self) -> Tensor {
        let flat = match &self.values()[..] {
            [embeddings, w1, b1, w2, b2] => b2.addmm(&b1.addmm(embeddings, &w1.tr()).tanh(), &w2.tr()),
            direct => direct[0].shallow_clone(),
        };
        flat.unflatten(1, [self.layers, -1])
    }

    /// One step, from the gradient at a `prefix` that [`Self::prefix`] gave. `clip` is the largest norm, or 0.
    pub fn step(&self, prefix: &Tensor, gradient: &Tensor, clip: f64, step: Step) {
        let mut gradients = gradients(&(prefix * gradient).sum(Kind::Float), &self.values());
        if clip > 0.0 {
            let norm = Tensor::stack(&gradients.iter().map(Tensor::norm).collect_vec(), 0).norm();
            let factor = (clip / (norm + 1e-6f64)).clamp_max(1.0);
            gradients.iter_mut().for_each(|gradient| *gradient *= &factor);
        }
        self.tensors.iter().zip(&gradients).for_each(|(tensor, gradient)| tensor.step(gradient, step));
    }

    fn values(&self) -> Vec<&Tensor> {
        self.tensors.iter().map(|tensor| &tensor.value).collect()
    }
}
