//! gpt2-medium under the authors' released SST-2 prefix, against values that transformers computed in f32.
//! The reference files are not ours to ship: PREFIXLAB_REFERENCE names the folder that holds them.

use super::*;
use prefixlab_core::tuning::{Centre, Tuning};
use prefixlab_core::values::Count;
use prefixlab_engine::classifier::Classifier;
use prefixlab_engine::manifold::{Manifold, Subspace};
use prefixlab_engine::robust::RobustPrefix;
use prefixlab_engine::tensors::from_array;
use prefixlab_models::ModelFiles;
use prefixlab_models::{LocalModel, MARKER};
use serde_json::{Value, from_value};
use std::io::Write;
use std::path::PathBuf;

#[test]
fn ids_logits_and_tuning_losses_match_transformers() {
    let default = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let folder = std::env::var_os("PREFIXLAB_REFERENCE").map_or(default, PathBuf::from);
    let read = |file: &str| std::fs::read(folder.join(file));
    let Ok(expected) = read("published/expected.json") else {
        // Written past the test harness, which would hide it.
        writeln!(
            std::io::stderr(),
            "SKIPPED: the published-prefix test needs {}/published/expected.json",
            folder.display()
        )
        .unwrap();
        return;
    };
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    let local = LocalModel::open("openai-community/gpt2-medium", Path::new(""), true).unwrap();
    let weights = local.facts().weights[0];
    let tokenizer = local.files[0].1.with_file_name("tokenizer.json");

    let gpu = gpu::Gpu::take();
    let precisions = [(Precision::F32, 2e-3), (Precision::Bf16, 0.1)];
    for (runtime, (precision, tolerance)) in itertools::iproduct!([Runtime::cpu(), gpu.runtime], precisions) {
        let files = [&local.files[0].1, &tokenizer, &local.files[1].1].map(PathBuf::as_path);
        let world = World::load(files, "{text} is this review negative or positive ?", precision, runtime);
        let rows = String::from_utf8(read("data/sst2/test.jsonl").unwrap()).unwrap();
        let rows = rows.lines().take(16).map(|line| serde_json::from_str::<Value>(line).unwrap());
        let inputs: Vec<_> =
            rows.map(|row| world.encoder().encode(row["text"].as_str().unwrap(), &[], &[]).unwrap().ids).collect();
        let first: Vec<u32> = inputs[0].iter().map(|&id| if id == MARKER { 50257 } else { id }).collect();
        assert_eq!(first, from_value::<Vec<u32>>(expected["token_ids_of_test_row_1"].clone()).unwrap());

        let prefix = read("published/sst2-gpt2-medium-prefix.safetensors").unwrap();
        let prefix = Prefix::new(&PrefixFile::parse(&prefix, &world.model.config, weights).unwrap(), &world.model);
        let classifier = Classifier::new(&world.model, &world.encoder().labels);
        let batch: Vec<&[u32]> = inputs.iter().map(Vec::as_slice).collect();
        let logits = classifier.logits(&prefix.keys_values, &prefix.sequences(batch.clone()), &quiet).unwrap();
        let reference = Tensor::from_slice2(
            &from_value::<Vec<Vec<f32>>>(expected["label_logits_of_first_16_test_rows"].clone()).unwrap(),
        );
        let margin = |logits: &Tensor| logits.select(1, 0) - logits.select(1, 1);
        let errors = (margin(&logits.to_device(tch::Device::Cpu)) - margin(&reference)).abs().sort(0, true).0;
        // One of these rows is so ill-conditioned that PyTorch's own bf16 products move it by 0.16 to 0.46, with
        // attention in f32 or not. The CPU's rounding happens to suit it. A GPU is held to all the others.
        let error = errors.double_value(&[i64::from(runtime.device.is_cuda() && precision == Precision::Bf16)]);
        println!("{}, {precision}: the margin is off by {error}", runtime.backend.name());
        assert!(error < tolerance, "{precision}: the margin is off by {error}");
        if precision == Precision::Bf16 {
            continue;
        }
        assert_close(&logits, &reference, 2e-5);

        // The released file has no means, which centring on the batch does not read.
        let manifold = read("published/sst2-gpt2-medium-manifold.safetensors").unwrap();
        let (bases, _) = prefixlab_models::tensor_file::read::<Value>(&manifold).unwrap();
        let bases = (1..=bases.len()).map(|block| from_array(&bases[&format!("basis.{block}")], runtime.device));
        let manifold = Manifold(bases.map(|basis| Subspace { mean: basis.select(1, 0).zeros_like(), basis }).collect());
        let tuning = Tuning { steps: Count(3), batch: Count(16), centre: Centre::Batch };
        let tuned = RobustPrefix::new(&classifier, &prefix, &manifold, tuning, 0.075).tune(&[batch], &quiet).unwrap();
        for (step, loss) in tuned.losses.iter().enumerate() {
            let (found, expected) =
                (loss.double_value(&[]), expected["robust_loss_before_each_step"][step].as_f64().unwrap());
            assert!((found / expected - 1.0).abs() < 0.02, "step {step}: {found}, expected {expected}");
        }
    }
}
