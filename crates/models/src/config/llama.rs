//! Llama (Touvron et al., 2023), and Qwen2 and Qwen3, which differ from it in little.

use super::{Config, DropoutRates, Family, LlamaExtras, MAX_SIZE};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::f64::consts::TAU;

/// These models allow far more, but attention's time and memory grow with the square.
const MOST_POSITIONS: usize = 8192;

#[derive(Deserialize)]
struct Keys {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    vocab_size: usize,
    rms_norm_eps: Option<f64>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    attention_dropout: Option<f64>,
    use_sliding_window: Option<bool>,
}

pub fn config(name: &str, json: &Value) -> Result<Config> {
    let keys = Keys::deserialize(json)?;
    ensure!(
        keys.hidden_act.as_deref().is_none_or(|name| ["silu", "swish"].contains(&name)),
        "only a SiLU gate is supported"
    );
    let has_windows =
        json["layer_types"].as_array().is_some_and(|kinds| kinds.iter().any(|kind| kind != "full_attention"));
    ensure!(keys.use_sliding_window != Some(true) && !has_windows, "sliding-window attention is not supported");
    let (heads, attention_bias) = (keys.num_attention_heads, keys.attention_bias.unwrap_or(false));
    let usual_width = if name == "qwen3" { Some(128) } else { keys.hidden_size.checked_div(heads) };
    let head_dim =
        keys.head_dim.or(usual_width).filter(|width| width.is_multiple_of(2) && *width <= MAX_SIZE).unwrap_or(0);
    let end = &json["eos_token_id"];
    Ok(Config {
        family: Family::Llama(LlamaExtras {
            qkv_bias: name == "qwen2" || attention_bias,
            output_bias: name != "qwen2" && attention_bias,
            mlp_bias: name == "llama" && keys.mlp_bias.unwrap_or(false),
            head_norms: name == "qwen3",
        }),
        layers: keys.num_hidden_layers,
        hidden_size: keys.hidden_size,
        intermediate_size: keys.intermediate_size,
        heads,
        num_key_value_heads: keys.num_key_value_heads.unwrap_or(heads),
        head_dim,
        max_position_embeddings: keys.max_position_embeddings.unwrap_or(2048).min(MOST_POSITIONS),
        vocabulary: keys.vocab_size,
        end_of_text: end.as_u64().or(end[0].as_u64()).and_then(|id| id.try_into().ok()).unwrap_or(0),
        norm_epsilon: keys.rms_norm_eps.unwrap_or(1e-6),
        is_tied: keys.tie_word_embeddings.unwrap_or(false),
        rotary_rates: rotary_rates(json, head_dim)?,
        dropout: DropoutRates { attention: keys.attention_dropout.unwrap_or(0.0), ..DropoutRates::default() },
    })
}

/// transformers 5 keeps all the settings in `rope_parameters`. Earlier ones have `rope_theta` and `rope_scaling`,
/// and that replaces the whole of `rope_parameters` where a file has both.
fn rotary_rates(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    let group = if json["rope_scaling"].as_object().is_some_and(|it| !it.is_empty()) {
        "rope_scaling"
    } else {
        "rope_parameters"
    };
    let setting = |key: &str| [&json[group][key], &json[key]].into_iter().find(|it| !it.is_null());
    let number = |key| {
        setting(key)
            .and_then(Value::as_f64)
            .filter(|&it| it > 0.0)
            .with_context(|| format!("the rotary setting `{key}` is missing"))
    };
    ensure!(number("partial_rotary_factor").unwrap_or(1.0) == 1.0, "partial rotary positions are not supported");
    let base = number("rope_theta").unwrap_or(10_000.0);
    let rates = (0..head_dim / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_dim as f64));
    let scaled: Result<Vec<f64>> = match setting("rope_type").or(setting("type")).and_then(Value::as_str) {
        None | Some("default") => Ok(rates.collect()),
        Some("linear") => rates.map(|rate| Ok(rate / number("factor")?)).collect(),
        // Slow pairs are stretched by the factor, fast ones stay, and those between are blended.
        Some("llama3") => {
            let (low, high, factor) = (number("low_freq_factor")?, number("high_freq_factor")?, number("factor")?);
            let original = number("original_max_position_embeddings")?;
            let kept = |rate: f64| ((original * rate / TAU - low) / (high - low)).clamp(0.0, 1.0);
            Ok(rates.map(|rate| kept(rate) * rate + (1.0 - kept(rate)) * rate / factor).collect())
        }
        Some(other) => {
            bail!("the rotary scaling `{other}` is not supported; the supported ones are default, linear and llama3")
        }
    };
    Ok(scaled?.into_iter().map(|rate| rate as f32).collect())
}

pub fn tensors(config: &Config, extras: LlamaExtras) -> Vec<(String, Vec<usize>)> {
    let LlamaExtras { qkv_bias, output_bias, mlp_bias, head_norms } = extras;
    let (width, inner, queries, keys) =
        (config.hidden_size, config.intermediate_size, config.heads * config.head_dim, config.key_width());
    let mut tensors =
        vec![("embed_tokens.weight".into(), vec![config.vocabulary, width]), ("norm.weight".into(), vec![width])];
    for layer in 0..config.layers {
        let mut parts = vec![
            ("input_layernorm", vec![width], false),
            ("self_attn.q_proj", vec![queries, width], qkv_bias),
            ("self_attn.k_proj", vec![keys, width], qkv_bias),
            ("self_attn.v_proj", vec![keys, width], qkv_bias),
            ("self_attn.o_proj", vec![width, queries], output_bias),
            ("post_attention_layernorm", vec![width], false),
            ("mlp.gate_proj", vec![inner, width], mlp_bias),
            ("mlp.up_proj", vec![inner, width], mlp_bias),
            ("mlp.down_proj", vec![width, inner], mlp_bias),
        ];
        parts.extend(
            ["self_attn.q_norm", "self_attn.k_norm"]
                .into_iter()
                .filter(|_| head_norms)
                .map(|name| (name, vec![config.head_dim], false)),
        );
        for (name, shape, has_bias) in parts {
            tensors.extend(has_bias.then(|| (format!("layers.{layer}.{name}.bias"), vec![shape[0]])));
            tensors.push((format!("layers.{layer}.{name}.weight"), shape));
        }
    }
    tensors
}
