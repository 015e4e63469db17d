//! A model's `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::path::Path;

/// Far above any real size, and low enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;

/// Keys that a file leaves out have the defaults of transformers' `GPT2Config`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Config {
    #[serde(rename = "n_layer")]
    pub layers: usize,
    #[serde(rename = "n_head")]
    pub heads: usize,
    #[serde(rename = "n_embd")]
    pub width: usize,
    #[serde(rename = "n_positions")]
    pub positions: usize,
    #[serde(rename = "vocab_size")]
    pub vocabulary: usize,
    #[serde(rename = "eos_token_id")]
    pub end_of_text: u32,
    pub layer_norm_epsilon: f64,
    pub embd_pdrop: f64,
    pub attn_pdrop: f64,
    pub resid_pdrop: f64,
    n_inner: Option<usize>,
    activation_function: String,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: bool,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            layers: 12,
            heads: 12,
            width: 768,
            positions: 1024,
            vocabulary: 50257,
            end_of_text: 50256,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
            n_inner: None,
            activation_function: "gelu_new".into(),
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Config> {
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| Config::parse(&text)).with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> Result<Config> {
        let json: serde_json::Value = serde_json::from_str(text).context("expected a model's configuration as JSON")?;
        match json["model_type"].as_str() {
            Some("gpt2") => {}
            other => bail!("the architecture `{}` is not supported; use a GPT-2 model", other.unwrap_or("unnamed")),
        }
        let config = Config::deserialize(json)?;
        let sizes = [
            config.layers,
            config.heads,
            config.width,
            config.positions,
            config.vocabulary,
            config.n_inner.unwrap_or(1),
        ];
        let rates = [config.embd_pdrop, config.attn_pdrop, config.resid_pdrop];
        let possible = sizes.iter().all(|size| (1..=MAX_SIZE).contains(size))
            && config.width.is_multiple_of(config.heads)
            && (config.end_of_text as usize) < config.vocabulary
            && rates.iter().all(|rate| (0.0..1.0).contains(rate));
        ensure!(
            possible,
            "its sizes, end-of-text token or dropout rates cannot be those of a GPT-2; restore the model's own file"
        );
        let usual = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"].contains(&config.activation_function.as_str())
            && config.scale_attn_weights
            && !config.scale_attn_by_inverse_layer_idx
            && config.tie_word_embeddings;
        ensure!(usual, "only GPT-2 with tanh GELU, the usual attention scale and tied embeddings is supported");
        Ok(config)
    }

    /// The width inside the MLP.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.width)
    }

    /// The numbers in one row of a prefix: a key and a value for every layer.
    pub fn prefix_width(&self) -> usize {
        self.layers * 2 * self.width
    }

    /// Every tensor of the checkpoint, with its shape.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let (width, inner) = (self.width, self.inner());
        let with_bias = |name: String, shape: Vec<usize>| {
            [(format!("{name}.bias"), shape[shape.len() - 1..].to_vec()), (format!("{name}.weight"), shape)]
        };
        let blocks = (0..self.layers).flat_map(move |layer| {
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
        let embeddings =
            [("wte.weight".into(), vec![self.vocabulary, width]), ("wpe.weight".into(), vec![self.positions, width])];
        embeddings.into_iter().chain(blocks).chain(with_bias("ln_f".into(), vec![width]))
    }
}
