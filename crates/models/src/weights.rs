//! A model's weights, mapped from its safetensors files.

use crate::Config;
use anyhow::{Context, Result, bail, ensure};
use memmap2::{Mmap, UncheckedAdvice};
use prefixlab_core::digest::Digest;
use safetensors::{Dtype, SafeTensors};
use std::collections::HashMap;
use std::{fs::File, ops::Range, path::Path};

/// What may stand before a tensor's name.
const STARTS: [&str; 3] = ["", "transformer.", "model."];
/// Masks and rates that older checkpoints hold, and that transformers computes afresh.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

#[derive(Clone, Copy, Debug)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl FloatType {
    pub(crate) fn of(name: &str, dtype: Dtype) -> Result<FloatType> {
        Ok(match dtype {
            Dtype::F32 => FloatType::F32,
            Dtype::F16 => FloatType::F16,
            Dtype::BF16 => FloatType::Bf16,
            other => bail!("`{name}` is stored as {other:?}; save it as F32, F16 or BF16"),
        })
    }
}

pub struct Stored<'a> {
    pub format: FloatType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

pub struct Weights {
    files: Vec<Mmap>,
    /// With the file that holds each, and where.
    tensors: HashMap<String, (FloatType, Vec<usize>, usize, Range<usize>)>,
}

impl Weights {
    /// Refuses files that lack a tensor of `config`, or have it in another shape.
    pub fn open(paths: &[impl AsRef<Path>], config: &Config) -> Result<Weights> {
        let (mut weights, expected) = (Weights { files: Vec::new(), tensors: HashMap::new() }, config.tensors());
        for path in paths.iter().map(AsRef::as_ref) {
            weights.add(path, &expected).with_context(|| path.display().to_string())?;
        }
        match expected.iter().find(|(name, _)| !weights.has(name)) {
            Some((name, _)) => bail!("the tensor `{name}` is missing; are these the weights of config.json?"),
            None => Ok(weights),
        }
    }

    fn add(&mut self, path: &Path, expected: &[(String, Vec<usize>)]) -> Result<()> {
        // SAFETY: the file is only read. Like every loader that maps weights, we rely on nobody rewriting it meanwhile.
        let file = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header, stored) =
            SafeTensors::read_metadata(&file).context("not a whole safetensors file; fetch it again")?;
        let data = size_of::<u64>() + header;
        for (name, shape) in expected {
            let Some(info) = STARTS.iter().find_map(|start| stored.info(&format!("{start}{name}"))) else {
                continue;
            };
            ensure!(
                info.shape == *shape,
                "`{name}` should have the shape {shape:?} by config.json, but has {:?}",
                info.shape
            );
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            self.tensors
                .insert(name.clone(), (FloatType::of(name, info.dtype)?, shape.clone(), self.files.len(), bytes));
        }
        self.files.push(file);
        Ok(())
    }

    /// Refuses a checkpoint with more in it than the language model, whose predictions would not be its own.
    pub fn check_all_used(&self) -> Result<()> {
        for file in &self.files {
            let stored = SafeTensors::deserialize(file)?;
            for (name, tensor) in stored.iter() {
                let is_used = STARTS.iter().any(|start| name.strip_prefix(start).is_some_and(|name| self.has(name)));
                if is_used || BUFFERS.iter().any(|end| name.ends_with(end)) {
                    continue;
                }
                ensure!(
                    name == "lm_head.weight",
                    "the tensor `{name}` is no part of the language model that config.json describes, and would be ignored. \
                     Labels are read as words, never through a classifier's head; name the causal language model"
                );
                let embeddings = if self.has("wte.weight") { "wte.weight" } else { "embed_tokens.weight" };
                ensure!(
                    self.with(embeddings, |tied| tied.bytes == tensor.data()),
                    "`{name}` differs from the embeddings to which config.json ties it; set `tie_word_embeddings` to false there"
                );
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Lends a tensor that [`Config::tensors`] names, and then lets its pages go, so that the file does not count
    /// towards the process's memory.
    pub fn with<T>(&self, name: &str, copy: impl FnOnce(Stored) -> T) -> T {
        let (format, shape, file, bytes) = &self.tensors[name];
        let copied = copy(Stored { format: *format, shape, bytes: &self.files[*file][bytes.clone()] });
        // SAFETY: the mapping is read-only and backed by a file, so dropped pages read the same when touched again.
        let _ = unsafe { self.files[*file].unchecked_advise(UncheckedAdvice::DontNeed) };
        copied
    }
}

/// What names a model's weights, however many files hold them.
pub fn identity(files: &[Digest]) -> Digest {
    if let [only] = files { *only } else { Digest::of(&files.iter().flat_map(|file| file.bytes()).collect::<Vec<_>>()) }
}
