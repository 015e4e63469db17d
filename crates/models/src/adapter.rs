//! A prefix as PEFT keeps it: a folder with a configuration and one tensor.

use crate::Config;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const TENSOR_FILE: &str = "adapter_model.safetensors";

/// The safetensors file that `path` names or holds, and whether it is a PEFT adapter's.
pub fn tensor_file(path: &Path) -> Result<(PathBuf, bool)> {
    let file = if path.is_dir() { path.join(TENSOR_FILE) } else { path.into() };
    let config = file.with_file_name(CONFIG_FILE);
    let Ok(text) = std::fs::read(&config) else { return Ok((file, false)) };
    let json: Value = serde_json::from_slice(&text)
        .with_context(|| format!("{} is not JSON; save the adapter again", config.display()))?;
    let kind = json["peft_type"].as_str().unwrap_or("PREFIX_TUNING");
    ensure!(
        kind == "PREFIX_TUNING",
        "{} is of a {kind} adapter; only one made with `PrefixTuningConfig` is a prefix",
        config.display()
    );
    let task = json["task_type"].as_str().unwrap_or("CAUSAL_LM");
    ensure!(
        task == "CAUSAL_LM" && json["modules_to_save"].as_array().is_none_or(Vec::is_empty),
        "{} is of a {task} adapter with layers of its own, such as a head, which would be ignored; train a CAUSAL_LM prefix alone",
        config.display()
    );
    Ok((file, true))
}

pub fn configuration(model: &str, config: &Config, length: usize) -> Value {
    let (name, revision) = model.split_once('@').map_or((model, None), |(name, revision)| (name, Some(revision)));
    json!({
        "peft_type": "PREFIX_TUNING", "task_type": "CAUSAL_LM", "inference_mode": true,
        "base_model_name_or_path": name, "revision": revision,
        "num_virtual_tokens": length, "num_layers": config.layers, "num_transformer_submodules": 1,
        "num_attention_heads": config.num_key_value_heads, "token_dim": config.key_width(),
        "encoder_hidden_size": config.key_width(), "prefix_projection": false,
    })
}
