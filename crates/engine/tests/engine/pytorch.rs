//! Collection and robust tuning against the values that `../pytorch/make.py` computed.

use super::*;
use prefixlab_core::tuning::{Centre, Collection, Tuning};
use prefixlab_core::values::{Count, Share};
use prefixlab_engine::classifier::Classifier;
use prefixlab_engine::manifold::Collector;
use prefixlab_engine::robust::{Batch, RobustPrefix};
use prefixlab_models::Encoded;
use serde::Deserialize;

#[derive(Deserialize)]
struct Expected {
    settings: Settings,
    prefix: Vec<Vec<f32>>,
    train: Vec<(Vec<u32>, usize)>,
    correct: usize,
    ranks: Vec<usize>,
    batches: Vec<TunedBatch>,
}

#[derive(Deserialize)]
struct Settings {
    blocks: Count,
    share: Share,
    steps: Count,
    lr: f64,
    labels: Vec<u32>,
}

#[derive(Deserialize)]
struct TunedBatch {
    rows: Vec<Vec<u32>>,
    losses: Vec<f64>,
    probabilities: Vec<Vec<f32>>,
}

fn labelled((ids, label): &(Vec<u32>, usize)) -> Labelled {
    let input = Encoded { ids: ids.clone(), trigger: 0..0, is_text: vec![true; ids.len()], cut: false, kept_bytes: 0 };
    Labelled { input, label: *label }
}

#[test]
fn every_back_end_collects_and_tunes_as_pytorch_does() {
    let gpu = gpu::Gpu::take();
    let on_the_cpu = ON_THE_CPU.map(|backend| Runtime { backend, pack_tokens: Some(96), ..Runtime::cpu() });
    for (family, runtime) in itertools::iproduct!(["gpt2", "llama"], on_the_cpu.into_iter().chain([gpu.runtime])) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch").join(family);
        let expected: Expected = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let Settings { blocks, share, steps, lr, labels } = expected.settings;
        let model =
            load_model([&folder.join("config.json"), &folder.join("model.safetensors")], Precision::F32, runtime);
        let classifier = Classifier::new(&model, &labels.into_iter().map(|token| vec![token]).collect::<Vec<_>>());
        let file =
            PrefixFile { length: expected.prefix.len(), values: expected.prefix.concat(), answer: Answer::LastToken };
        let prefix = Prefix::new(&file, &model);

        let mut collector = Collector::new(&classifier, &prefix, Collection { blocks, share });
        collector.add(&expected.train.iter().map(labelled).collect::<Vec<_>>(), &quiet).unwrap();
        let (manifold, correct) = collector.finish().unwrap();
        assert_eq!((correct, manifold.ranks()), (expected.correct, expected.ranks));

        let tuning = Tuning { steps, batch: Count(64), centre: Centre::Batch };
        let robust = RobustPrefix::new(&classifier, &prefix, &manifold, tuning, lr);
        for TunedBatch { rows, losses, probabilities } in &expected.batches {
            let batch: [Batch; 1] = [rows.iter().map(Vec::as_slice).collect()];
            let found = Tensor::stack(&robust.tune(&batch, &quiet).unwrap().losses, 0);
            assert_close(&found, &Tensor::from_slice(losses), 1e-4);
            let found = Tensor::from_slice2(&robust.classify(&batch, None, &quiet).unwrap());
            assert_close(&found, &Tensor::from_slice2(probabilities), 1e-3);
        }
    }
}
