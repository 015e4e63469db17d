//! A seeded, two-class toy world, for tests and for `doctor`: a model of a few thousand weights, its tokenizer, and reviews to classify.

use crate::Config;
use crate::tensor_file::{self, Array};
use anyhow::Result;
use prefixlab_core::random::{Stream, stream};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_distr::StandardNormal;
use serde_json::{Map, json};
use std::{fs, path::Path};

pub const TEMPLATE: &str = "{text} is this negative or positive ?";
pub const LABELS: [&str; 2] = ["negative", "positive"];
const VERDICTS: [[&str; 3]; 2] = [["awful", "boring", "dreadful"], ["great", "lovely", "superb"]];
const FILLERS: [&str; 8] = ["the", "movie", "story", "was", "quite", "acting", "music", "really"];

#[derive(Clone, Copy)]
pub struct Tiny {
    /// A `model_type`. All but GPT-2 have a start token, and one key head for every two heads.
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    /// Of all but GPT-2, whose heads divide its width.
    pub head_width: usize,
    pub positions: usize,
    /// The embeddings are padded to so many tokens, if the tokenizer has fewer.
    pub least_vocabulary: usize,
    pub seed: u64,
}

impl Default for Tiny {
    fn default() -> Tiny {
        Tiny {
            architecture: "gpt2",
            layers: 3,
            width: 48,
            inner: 192,
            heads: 2,
            head_width: 20,
            positions: 128,
            least_vocabulary: 0,
            seed: 1,
        }
    }
}

impl Tiny {
    /// Writes a folder like the one that `save_pretrained` leaves.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let tokens = write_tokenizer(&folder.join("tokenizer.json"), self.architecture != "gpt2")?;
        let vocabulary = tokens.max(self.least_vocabulary);
        let llama = json!({
            "model_type": self.architecture, "num_hidden_layers": self.layers, "hidden_size": self.width,
            "intermediate_size": self.inner, "num_attention_heads": 2 * self.heads, "num_key_value_heads": self.heads,
            "head_dim": self.head_width, "max_position_embeddings": self.positions, "vocab_size": vocabulary,
            "eos_token_id": [tokens - 1], "attention_dropout": 0.1,
        });
        let gpt2 = json!({
            "model_type": "gpt2", "n_layer": self.layers, "n_head": self.heads, "n_embd": self.width,
            "n_inner": self.inner,
            "n_positions": self.positions, "vocab_size": vocabulary, "eos_token_id": tokens - 1,
        });
        fs::write(folder.join("config.json"), if self.architecture == "gpt2" { gpt2 } else { llama }.to_string())?;

        let mut random = stream(self.seed, "tiny weights", &[]);
        let config = Config::read(&folder.join("config.json"))?;
        let arrays = config.tensors().into_iter().map(|(name, shape)| {
            let (mean, spread) = match name.as_str() {
                "wte.weight" | "embed_tokens.weight" | "lm_head.weight" => (0.0, 0.5),
                "wpe.weight" => (0.0, 0.1),
                name if name.ends_with("bias") => (0.0, 0.02),
                name if name.contains("ln_") || name.contains("norm") => (1.0, 0.1),
                _ => (0.0, (shape[usize::from(self.architecture != "gpt2")] as f32).sqrt().recip()),
            };
            let values = (0..shape.iter().product()).map(|_| mean + spread * random.sample::<f32, _>(StandardNormal));
            (name, Array { values: values.collect(), shape })
        });
        Ok(fs::write(folder.join("model.safetensors"), tensor_file::write(&arrays.collect(), &())?)?)
    }
}

/// A byte-level BPE in which each word of the toy world, with a space in front, is one token. Returns its size.
fn write_tokenizer(path: &Path, has_start: bool) -> Result<usize> {
    let mut tokens: Vec<String> =
        tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().iter().map(char::to_string).collect();
    tokens.sort();
    let mut merges = Vec::new();
    for word in [&LABELS[..], &FILLERS, VERDICTS.as_flattened(), &["is", "this", "or", "?"]].concat() {
        for (index, next) in word.char_indices() {
            let start = format!("Ġ{}", &word[..index]);
            if !tokens.contains(&format!("{start}{next}")) {
                tokens.push(format!("{start}{next}"));
                merges.push((start, next));
            }
        }
    }
    tokens.push("<|endoftext|>".into());
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let vocabulary: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (token.clone(), id.into())).collect();
    let parts =
        json!([{ "SpecialToken": { "id": "start", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let start = json!({
        "type": "TemplateProcessing", "single": parts, "pair": parts,
        "special_tokens": { "start": { "id": "start", "ids": [tokens.len() - 1], "tokens": ["<|endoftext|>"] } },
    });
    let tokenizer = json!({
        "version": "1.0", "post_processor": has_start.then_some(start), "pre_tokenizer": bytes, "decoder": bytes,
        "added_tokens": [{
            "id": tokens.len() - 1, "content": "<|endoftext|>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    });
    fs::write(path, tokenizer.to_string())?;
    Ok(tokens.len())
}

/// Reviews and their classes, in turn. Two words of each give its class away.
pub fn reviews(count: usize, seed: u64) -> Vec<(String, usize)> {
    let mut random = stream(seed, "tiny reviews", &[]);
    let pick = |words: &[&'static str], random: &mut Stream| words.choose(random).copied().unwrap_or_default();
    let review = |index: usize| {
        let mut words: Vec<_> = (0..random.random_range(1..6)).map(|_| pick(&FILLERS, &mut random)).collect();
        for _ in 0..2 {
            words.insert(random.random_range(0..=words.len()), pick(&VERDICTS[index % 2], &mut random));
        }
        (words.join(" "), index % 2)
    };
    (0..count).map(review).collect()
}
