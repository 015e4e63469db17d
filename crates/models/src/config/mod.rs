//! A model's `config.json`, in terms that all the supported families share. Sizes have the names of Llama's file.

mod gpt2;
mod llama;

use anyhow::{Context, Result, bail, ensure};
use prefixlab_core::memory::Shape;
use std::path::Path;

/// Far above any real size, and low enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;
const MAX_LAYERS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Learned positions, layer norm, GELU.
    Gpt2,
    /// Rotary positions, RMS norm, a gated MLP.
    Llama(LlamaExtras),
}

/// Qwen2 adds biases to Llama, and Qwen3 a norm on queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LlamaExtras {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: usize,
    /// Each serves `heads / num_key_value_heads` neighbouring heads.
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub vocabulary: usize,
    pub end_of_text: u32,
    pub norm_epsilon: f64,
    /// Whether the output layer is the token embeddings.
    pub is_tied: bool,
    /// Radians to a position, for each pair of a head's numbers. Empty where positions are learned.
    pub rotary_rates: Vec<f32>,
    pub dropout: DropoutRates,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DropoutRates {
    pub embeddings: f64,
    pub attention: f64,
    pub residuals: f64,
}

impl Config {
    pub fn read(path: &Path) -> Result<Config> {
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| Config::parse(&text)).with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> Result<Config> {
        let json: serde_json::Value = serde_json::from_str(text).context("expected a model's configuration as JSON")?;
        ensure!(
            json["quantization_config"].is_null(),
            "the model is quantised; use its full or half-precision weights"
        );
        let config = match json["model_type"].as_str() {
            Some("gpt2") => gpt2::config(&json)?,
            Some(name @ ("llama" | "qwen2" | "qwen3")) => llama::config(name, &json)?,
            other => bail!(
                "the architecture `{}` is not supported; use one of gpt2, llama, qwen2 and qwen3",
                other.unwrap_or("unnamed")
            ),
        };
        let Config { layers, hidden_size, heads, num_key_value_heads, head_dim, vocabulary, dropout, .. } = config;
        let sizes = [hidden_size, config.intermediate_size, config.max_position_embeddings, vocabulary];
        let possible = sizes
            .iter()
            .chain(&[heads, num_key_value_heads, head_dim])
            .all(|size| (1..=MAX_SIZE).contains(size))
            && (1..=MAX_LAYERS).contains(&layers)
            && heads.is_multiple_of(num_key_value_heads)
            && (config.end_of_text as usize) < vocabulary
            && [dropout.embeddings, dropout.attention, dropout.residuals].iter().all(|rate| (0.0..1.0).contains(rate));
        ensure!(
            possible,
            "its sizes, end-of-text token or dropout rates cannot be those of a model; restore the model's own file"
        );
        Ok(config)
    }

    /// Of one token's keys in one layer, and so of its values.
    pub fn key_width(&self) -> usize {
        self.num_key_value_heads * self.head_dim
    }

    /// The numbers in one row of a prefix: a key and a value for every layer.
    pub fn prefix_width(&self) -> usize {
        self.layers * 2 * self.key_width()
    }

    pub fn shape(&self) -> Shape {
        let Config {
            layers, hidden_size: width, intermediate_size: inner, heads, vocabulary, is_tied, dropout, ..
        } = *self;
        Shape {
            layers,
            width,
            inner,
            heads,
            query_width: heads * self.head_dim,
            key_width: self.key_width(),
            vocabulary,
            is_gated: self.family != Family::Gpt2,
            is_tied,
            has_head_norms: matches!(self.family, Family::Llama(extras) if extras.head_norms),
            has_dropout: dropout.attention > 0.0 || dropout.residuals > 0.0,
        }
    }

    /// Every tensor of the checkpoint, with its shape. The names lack the `transformer.` or `model.` in front.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let own = match self.family {
            Family::Gpt2 => gpt2::tensors(self),
            Family::Llama(extras) => llama::tensors(self, extras),
        };
        own.into_iter()
            .chain((!self.is_tied).then(|| ("lm_head.weight".into(), vec![self.vocabulary, self.hidden_size])))
            .collect()
    }
}
