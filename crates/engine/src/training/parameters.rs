//! What the optimiser changes, and how the prefix follows from it.

use crate::adam::{AdamStep, Parameter};
use crate::backend::Backend;
use crate::model::Model;
use crate::prefix::keys_values_of;
use crate::tensors::{gradients, upload};
use itertools::Itertools;
use prefixlab_core::random::stream;
use prefixlab_core::training::{NETWORK_WIDTH, Parameters, PrefixStart, Training};
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::{Kind, Tensor};

const DIRECT_SPREAD: f32 = 0.1;

pub struct PrefixParameters {
    pub tensors: Vec<Parameter>,
    layers: i64,
    backend: &'static dyn Backend,
}

impl PrefixParameters {
    /// `prompt` is the tokens that [`PrefixStart::Prompt`] repeats.
    pub fn new(model: &Model, training: &Training, seed: u64, prompt: &[u32]) -> PrefixParameters {
        let values = match training.start {
            PrefixStart::Random => PrefixParameters::drawn(model, training, seed),
            // After Li & Liang (2021). A model parks its spare attention on a text's first token, which a random
            // prefix takes away from it, so the prompt follows an end-of-text token.
            PrefixStart::Prompt => {
                let tokens = [model.config.end_of_text].into_iter().chain(prompt.iter().copied().cycle());
                vec![keys_values_of(model, &tokens.take(training.length).collect_vec()).flatten(1, -1)]
            }
        };
        let tensors = values.into_iter().map(Parameter::new).collect();
        PrefixParameters { tensors, layers: model.config.layers as i64, backend: model.runtime.backend }
    }

    /// Drawn on the host, so that a seed gives the same start on every device. The network starts as PyTorch's would.
    fn drawn(model: &Model, training: &Training, seed: u64) -> Vec<Tensor> {
        enum Init {
            Normal(f32),
            /// Uniform within ±1/√inputs.
            Layer(usize),
        }
        let (length, width, outputs) = (training.length, model.config.hidden_size, model.config.prefix_width());
        let parts = match training.parameters {
            Parameters::Direct => vec![([length, outputs], Init::Normal(DIRECT_SPREAD))],
            Parameters::Network => vec![
                ([length, width], Init::Normal(1.0)),
                ([NETWORK_WIDTH, width], Init::Layer(width)),
                ([1, NETWORK_WIDTH], Init::Layer(width)),
                ([outputs, NETWORK_WIDTH], Init::Layer(NETWORK_WIDTH)),
                ([1, outputs], Init::Layer(NETWORK_WIDTH)),
            ],
        };
        let mut random = stream(seed, "initial prefix", &[]);
        let tensors = parts.into_iter().map(|([rows, columns], init)| {
            let values = (0..rows * columns).map(|_| match init {
                Init::Normal(spread) => spread * random.sample::<f32, _>(StandardNormal),
                Init::Layer(inputs) => (2.0 * random.random::<f32>() - 1.0) / (inputs as f32).sqrt(),
            });
            upload(&values.collect_vec(), model.runtime.device).view([rows as i64, columns as i64]).detach()
        });
        tensors.collect()
    }

    pub fn count(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.value.numel() as u64).sum()
    }

    /// `[length, layers, 2 * key width]`
    pub fn prefix(&self) -> Tensor {
        let flat = match &self.tensors[..] {
            [.., w2, b2] => self.backend.product(&self.hidden(), &w2.value) + b2.value.detach(),
            direct => direct[0].value.detach().copy(),
        };
        flat.unflatten(1, [self.layers, -1])
    }

    /// One step, from the gradient at the prefix. `clip` is the largest gradient norm, or 0.
    pub fn step(&self, at_prefix: &Tensor, clip: f64, step: &AdamStep) {
        let g = at_prefix.flatten(1, -1);
        let clipping = |squared_norm: &dyn Fn() -> Tensor| {
            (clip > 0.0).then(|| (clip / (squared_norm().sqrt() + 1e-6f64)).clamp_max(1.0))
        };
        let scaled = |x: &Tensor, factor: &Option<Tensor>| {
            factor.as_ref().map_or_else(|| x.shallow_clone(), |factor| x * factor)
        };
        let squares = |x: &Tensor| x.square().sum(Kind::Float);
        let [embeddings, w1, b1, w2, b2] = &self.tensors[..] else {
            return self.tensors[0].step(&scaled(&g, &clipping(&|| squares(&g))), step);
        };

        let hidden = self.hidden();
        let through_w2 = (&hidden * self.backend.product(&g, &w2.value.tr())).sum(Kind::Float);
        let mut small = gradients(&through_w2, &[embeddings, w1, b1].map(|tensor| &tensor.value));
        small.push(g.sum_dim_intlist(0, true, Kind::Float));
        // The gradient of w2, which is nearly all the parameters, is gᵀ·hidden. On the CPU it is never formed whole:
        // its norm follows from the two small Gram matrices, and each block of it goes straight into Adam.
        let hidden = hidden.detach();
        let of_w2 = || (g.matmul(&g.tr()) * hidden.matmul(&hidden.tr())).sum(Kind::Float);
        let factor = clipping(&|| small.iter().map(squares).sum::<Tensor>() + of_w2());
        for (tensor, gradient) in [embeddings, w1, b1, b2].into_iter().zip(&small) {
            tensor.step(&scaled(gradient, &factor), step);
        }
        let rows = self.backend.gradient_rows().min(g.size()[1]);
        let hidden = scaled(&hidden, &factor).tr().contiguous();
        for (block, first) in g.tr().contiguous().split(rows, 0).iter().zip((0..).step_by(rows as usize)) {
            w2.step_rows(first, &self.backend.product(block, &hidden), step);
        }
    }

    /// The network's first layer.
    fn hidden(&self) -> Tensor {
        let [embeddings, w1, b1] = [0, 1, 2].map(|index| &self.tensors[index].value);
        b1.addmm(embeddings, &w1.tr()).tanh()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Cpu, Reference};
    use crate::stage::Stage;
    use tch::nn::{self, OptimizerConfig};

    #[test]
    fn the_network_steps_as_it_does_under_autograd_and_libtorchs_adam() {
        for (backend, clip) in [(&Cpu as &dyn Backend, 0.0), (&Cpu, 0.5), (&Reference, 0.5)] {
            tch::manual_seed(1);
            let draw = |shape: [i64; 2]| Tensor::randn(shape, tch::kind::FLOAT_CPU) * 0.3;
            let store = nn::VarStore::new(tch::Device::Cpu);
            let shapes = [[3, 8], [16, 8], [1, 16], [1200, 16], [1, 1200]];
            let plain = shapes.map(|shape| store.root().var_copy(&format!("{shape:?}"), &draw(shape)));
            let ours = PrefixParameters {
                tensors: plain.iter().map(|it| Parameter::new(it.detach().copy())).collect(),
                layers: 2,
                backend,
            };
            let mut adam = nn::Adam { eps: 1e-3, ..Default::default() }.build(&store, 0.01).unwrap();
            let [embeddings, w1, b1, w2, b2] = &plain;
            let prefix = || (embeddings.matmul(&w1.tr()) + b1).tanh().matmul(&w2.tr()) + b2;

            for number in 1..=4 {
                let at_prefix = draw([3, 1200]);
                let loss = (prefix() * &at_prefix).sum(Kind::Float);
                if clip > 0.0 {
                    adam.backward_step_clip_norm(&loss, clip)
                } else {
                    adam.backward_step(&loss)
                }
                let step = AdamStep::stage(&[(number, 0.01, 1e-3)], &mut Stage::once(tch::Device::Cpu));
                ours.step(&at_prefix.view([3, 2, -1]), clip, &step[0]);
            }
            assert!(
                ours.prefix().flatten(1, -1).allclose(&prefix(), 0.0, 1e-5, false),
                "{}, clip {clip}",
                backend.name()
            );
        }
    }
}
