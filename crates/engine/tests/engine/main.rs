//! The engine on tiny generated models, on a stand-in for a GPU, and against PyTorch and the paper's released prefix.

mod forward;
mod gpu;
mod gradients;
mod published;
mod pytorch;
mod robust;
mod training;

use prefixlab_core::precision::Precision;
use prefixlab_core::random::stream;
use prefixlab_core::task::{Answer, PromptFormat};
use prefixlab_engine::backend::{Backend, Cpu, Reference};
use prefixlab_engine::{model::Model, prefix::Prefix, runtime::Runtime};
use prefixlab_models::Labelled;
use prefixlab_models::tiny::{self, Tiny};
use prefixlab_models::{Config, PrefixFile, Prompter, Tokenizer, Weights};
use rand::RngExt;
use std::path::Path;
use tch::{Kind, Tensor};

const ON_THE_CPU: [&dyn Backend; 2] = [&Cpu, &Reference];

struct World {
    model: Model,
    tokenizer: Tokenizer,
    task: PromptFormat,
}

impl World {
    fn tiny(backend: &'static dyn Backend, precision: Precision) -> World {
        World::of(Tiny::default(), backend, precision)
    }

    /// GPT-2, and the two families that between them have every other part.
    fn of_each_family(backend: &'static dyn Backend, precision: Precision) -> [World; 3] {
        ["gpt2", "qwen2", "qwen3"]
            .map(|architecture| World::of(Tiny { architecture, ..Tiny::default() }, backend, precision))
    }

    /// With small packs, so that every test crosses their borders.
    fn of(tiny: Tiny, backend: &'static dyn Backend, precision: Precision) -> World {
        World::on(tiny, Runtime { backend, pack_tokens: Some(96), ..Runtime::cpu() }, precision)
    }

    fn on(tiny: Tiny, runtime: Runtime, precision: Precision) -> World {
        let folder = tempfile::tempdir().unwrap();
        tiny.write(folder.path()).unwrap();
        let [config, tokenizer, weights] =
            ["config.json", "tokenizer.json", "model.safetensors"].map(|file| folder.path().join(file));
        World::load([&config, &tokenizer, &weights], tiny::TEMPLATE, precision, runtime)
    }

    fn load([config, tokenizer, weights]: [&Path; 3], template: &str, precision: Precision, runtime: Runtime) -> World {
        let model = load_model([config, weights], precision, runtime);
        let tokenizer = Tokenizer::read(tokenizer, &model.config).unwrap();
        let task = PromptFormat {
            template: template.to_string().try_into().unwrap(),
            labels: tiny::LABELS.map(String::from).into(),
            max_tokens: None,
        };
        World { model, tokenizer, task }
    }

    fn encoder(&self) -> Prompter<'_> {
        Prompter::new(&self.tokenizer, &self.task, 10, Answer::Marker).unwrap()
    }

    fn rows(&self, count: usize, seed: u64) -> Vec<Labelled> {
        let row =
            |(text, label): (String, usize)| Labelled { input: self.encoder().encode(&text, &[], &[]).unwrap(), label };
        tiny::reviews(count, seed).into_iter().map(row).collect()
    }

    fn random_prefix(&self, length: usize, seed: u64) -> Prefix {
        let values = noise(length * self.model.config.prefix_width(), seed);
        Prefix::new(&PrefixFile { length, values, answer: Answer::Marker }, &self.model)
    }
}

fn load_model([config, weights]: [&Path; 2], precision: Precision, runtime: Runtime) -> Model {
    // Kernels must not be registered while another test computes, so every test waits for this.
    gpu::load_stand_in();
    let config = Config::read(config).unwrap();
    let weights = Weights::open(&[weights], &config).unwrap();
    Model::load(config, weights, precision, runtime)
}

fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut random = stream(seed, "test", &[]);
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn ids(rows: &[Labelled]) -> Vec<&[u32]> {
    rows.iter().map(|row| &row.input.ids[..]).collect()
}

fn quiet(_: f64) -> anyhow::Result<()> {
    Ok(())
}

/// The largest difference, as a share of the largest expected value.
fn relative_error(found: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(found.size(), expected.size());
    let [found, expected] = [found, expected].map(|x| x.to_device(tch::Device::Cpu));
    let largest = |x: Tensor| x.abs().max().double_value(&[]);
    largest(found.to_kind(Kind::Double) - &expected) / largest(expected.to_kind(Kind::Double))
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64) {
    let error = relative_error(found, expected);
    assert!(error <= tolerance, "relative error {error} exceeds {tolerance}");
}
