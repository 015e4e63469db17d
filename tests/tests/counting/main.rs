//! The worker under the real CUDA libtorch, on a runtime that counts its calls and computes nothing. The models have
//! real shapes and no weights.
//!
//! These need the whole of torch, 5 GB, so `make test` leaves them to `make check-gpu`.

mod budgets;
mod memory;

use prefixlab_models::{Config, tiny};
use prefixlab_tests::Project;
use serde_json::{Map, Value, json};
use std::fs::File;
use std::io::Write;

fn gpt2_medium() -> Value {
    json!({
        "model_type": "gpt2", "n_layer": 24, "n_head": 16, "n_embd": 1024, "n_positions": 1024, "vocab_size": 50257,
        "eos_token_id": 0,
    })
}

/// A project on a counting GPU, whose model is `config` with zeros for weights, in a file that takes no room.
/// Its rows have so many `words`, of one token each, and 7 more tokens around them.
fn project(config: &Value, words: std::ops::RangeInclusive<usize>, in_mig: bool) -> Project {
    let project = Project::default().with_counting_gpu(in_mig);
    project.write("model/config.json", config.to_string());
    let mut end = 0;
    let tensors =
        Config::read(&project.path("model/config.json")).unwrap().tensors().into_iter().map(|(name, shape)| {
            let start = end;
            end = start + 2 * shape.iter().product::<usize>();
            (name, json!({ "dtype": "BF16", "shape": shape, "data_offsets": [start, end] }))
        });
    let header = Value::Object(tensors.collect::<Map<_, _>>()).to_string();
    let mut file = File::create(project.path("model/model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();

    for (file, count, seed) in [("train.jsonl", 128, 1), ("dev.jsonl", 2, 2), ("test.jsonl", 128, 3)] {
        let spread = words.clone().count();
        let rows = (0..count).map(|row| {
            let many = tiny::reviews(*words.end(), 1000 * seed + row as u64);
            let text = many.iter().flat_map(|(text, _)| text.split(' ')).take(words.start() + row * 7 % spread);
            (text.collect::<Vec<_>>().join(" "), row % 2)
        });
        project.write_rows(file, &rows.collect::<Vec<_>>());
    }
    project
}

/// gpt2-medium on rows of 31 tokens, as SST-2 has.
fn reviews() -> Project {
    project(&gpt2_medium(), 8..=40, false)
}
