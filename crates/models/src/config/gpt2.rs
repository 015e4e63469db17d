//! GPT-2 (Radford et al., 2019).

use super::{Config, DropoutRates, Family};
use anyhow::{Result, ensure};
use serde::Deserialize;

/// Keys that a file leaves out have the defaults of transformers' `GPT2Config`.
#[derive(Deserialize)]
struct Keys {
    n_layer: Option<usize>,
    n_head: Option<usize>,
    n_embd: Option<usize>,
    n_inner: Option<usize>,
    n_positions: Option<usize>,
    vocab_size: Option<usize>,
    eos_token_id: Option<u32>,
    layer_norm_epsilon: Option<f64>,
    embd_pdrop: Option<f64>,
    attn_pdrop: Option<f64>,
    resid_pdrop: Option<f64>,
    activation_function: Option<String>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

pub fn config(json: &serde_json::Value) -> Result<Config> {
    let keys = Keys::deserialize(json)?;
    let (width, heads) = (keys.n_embd.unwrap_or(768), keys.n_head.unwrap_or(12));
    let is_usual = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]
        .contains(&keys.activation_function.as_deref().unwrap_or("gelu_new"))
        && keys.scale_attn_weights != Some(false)
        && keys.scale_attn_by_inverse_layer_idx != Some(true);
    ensure!(is_usual, "only GPT-2 with tanh GELU and the usual attention scale is supported");
    let [embeddings, attention, residuals] =
        [keys.embd_pdrop, keys.attn_pdrop, keys.resid_pdrop].map(|rate| rate.unwrap_or(0.1));
    Ok(Config {
        family: Family::Gpt2,
        layers: keys.n_layer.unwrap_or(12),
        hidden_size: width,
        intermediate_size: keys.n_inner.unwrap_or(width.saturating_mul(4)),
        heads,
        num_key_value_heads: heads,
        head_dim: width.checked_div(heads).filter(|_| width.is_multiple_of(heads)).unwrap_or(0),
        max_position_embeddings: keys.n_positions.unwrap_or(1024),
        vocabulary: keys.vocab_size.unwrap_or(50257),
        end_of_text: keys.eos_token_id.unwrap_or(50256),
        norm_epsilon: keys.layer_norm_epsilon.unwrap_or(1e-5),
        is_tied: keys.tie_word_embeddings.unwrap_or(true),
        rotary_rates: Vec::new(),
        dropout: DropoutRates { embeddings, attention, residuals },
    })
}

pub fn tensors(config: &Config) -> Vec<(String, Vec<usize>)> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let with_bias = |name: String, shape: Vec<usize>| {
        [(format!("{name}.bias"), shape[shape.len() - 1..].to_vec()), (format!("{name}.weight"), shape)]
    };
    let blocks = (0..config.layers).flat_map(|layer| {
        let parts = [
            ("ln_1", vec![width]),
            ("attn.c_attn", vec![width, 3 * width]),
            ("attn.c_proj", vec![width, width]),
            ("ln_2", vec![width]),
            ("mlp.c_fc", vec![width, inner]),
            ("mlp.c_proj", vec![inner, width]),
        ];
        parts.into_iter().flat_map(move |(name, shape)| with_bias(format!("h.{layer}.{name}"), shape))
    });
    let embeddings = [
        ("wte.weight".into(), vec![config.vocabulary, width]),
        ("wpe.weight".into(), vec![config.max_position_embeddings, width]),
    ];
    embeddings.into_iter().chain(blocks).chain(with_bias("ln_f".into(), vec![width])).collect()
}
