//! A prefix on disk: PEFT's tensor `prompt_embeddings`, whose rows view as `[layer, key|value, head, head width]`.

use crate::Config;
use crate::tensor_file::{self, Array, Arrays};
use anyhow::{Context, Result, bail, ensure};
use prefixlab_core::digest::Digest;
use prefixlab_core::task::Answer;
use serde::{Deserialize, Serialize};
use std::path::Path;

const TENSOR: &str = "prompt_embeddings";

pub struct PrefixFile {
    pub length: usize,
    pub values: Vec<f32>,
    pub answer: Answer,
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    weights: Digest,
    answer: Answer,
}

impl PrefixFile {
    /// `answer` applies to a file that does not say where it is read.
    pub fn read(path: &Path, config: &Config, weights: Digest, answer: Answer) -> Result<PrefixFile> {
        let cannot_read =
            || format!("cannot read the prefix {} (paths are relative to the sweep file)", path.display());
        let limit = config.max_position_embeddings * config.prefix_width() * size_of::<f32>() + (1 << 20);
        let size = path.metadata().with_context(cannot_read)?.len();
        ensure!(
            size <= limit as u64,
            "{} has {size} bytes, more than any prefix of this model ({limit})",
            path.display()
        );
        let bytes = std::fs::read(path).with_context(cannot_read)?;
        PrefixFile::parse_or(&bytes, config, weights, answer).with_context(|| path.display().to_string())
    }

    pub fn parse(bytes: &[u8], config: &Config, weights: Digest) -> Result<PrefixFile> {
        PrefixFile::parse_or(bytes, config, weights, Answer::Marker)
    }

    fn parse_or(bytes: &[u8], config: &Config, weights: Digest, answer: Answer) -> Result<PrefixFile> {
        let (mut arrays, metadata) = tensor_file::read::<Metadata>(bytes)?;
        let Some(Array { shape, values }) = arrays.remove(TENSOR) else {
            bail!(
                "expected a tensor named `{TENSOR}`, as PEFT saves a prefix; found {:?}",
                Vec::from_iter(arrays.keys().take(5))
            );
        };
        let (layers, width, expected) = (config.layers, config.key_width(), config.prefix_width());
        ensure!(
            matches!(shape[..], [length, found] if length > 0 && found == expected),
            "the prefix has the wrong shape: expected [length, {expected}] ({layers} layers x 2 x {width}), found {shape:?}; \
             use the model that it was trained on"
        );
        tensor_file::check_weights(metadata.as_ref().map(|metadata| metadata.weights), weights)?;
        ensure!(values.iter().all(|value| value.is_finite()), "the prefix holds NaN or infinity; train it again");
        Ok(PrefixFile { length: shape[0], values, answer: metadata.map_or(answer, |metadata| metadata.answer) })
    }

    pub fn to_bytes(&self, weights: Digest) -> Result<Vec<u8>> {
        let array = Array { shape: vec![self.length, self.values.len() / self.length], values: self.values.clone() };
        tensor_file::write(&Arrays::from([(TENSOR.into(), array)]), &Metadata { weights, answer: self.answer })
    }
}
