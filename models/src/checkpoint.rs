//! A model's weights, mapped from its safetensors file.

use crate::Config;
use anyhow::{Context, Result, bail, ensure};
use memmap2::{Mmap, UncheckedAdvice};
use safetensors::{Dtype, SafeTensors};
use std::collections::HashMap;
use std::{fs::File, ops::Range, path::Path};

#[derive(Clone, Copy, Debug)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    pub(crate) fn of(name: &str, dtype: Dtype) -> Result<Format> {
        Ok(match dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => bail!("`{name}` is stored as {other:?}; save it as F32, F16 or BF16"),
        })
    }
}

pub struct Stored<'a> {
    pub format: Format,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

pub struct Checkpoint {
    file: Mmap,
    tensors: HashMap<String, (Format, Vec<usize>, Range<usize>)>,
}

impl Checkpoint {
    /// Refuses a file that lacks a tensor of `config`, or has it in another shape.
    pub fn open(path: &Path, config: &Config) -> Result<Checkpoint> {
        Self::map(path, config).with_context(|| path.display().to_string())
    }

    fn map(path: &Path, config: &Config) -> Result<Checkpoint> {
        // SAFETY: the file is only read. Like every loader that maps weights, we rely on nobody rewriting it meanwhile.
        let file = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header, stored) =
            SafeTensors::read_metadata(&file).context("not a whole safetensors file; fetch it again")?;
        let data = size_of::<u64>() + header;
        let mut tensors = HashMap::new();
        for (name, shape) in config.tensors() {
            let info = stored.info(&name).or_else(|| stored.info(&format!("transformer.{name}")));
            let info =
                info.with_context(|| format!("the tensor `{name}` is missing; are these the weights of config.json?"))?;
            ensure!(
                info.shape == shape,
                "`{name}` should have the shape {shape:?} by config.json, but has {:?}",
                info.shape
            );
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            tensors.insert(name.clone(), (Format::of(&name, info.dtype)?, shape, bytes));
        }
        Ok(Checkpoint { file, tensors })
    }

    /// Lends a tensor that [`Config::tensors`] names, and then lets its pages go, so that the file does not count
    /// towards the process's memory.
    pub fn with<T>(&self, name: &str, copy: impl FnOnce(Stored) -> T) -> T {
        let (format, shape, bytes) = &self.tensors[name];
        let copied = copy(Stored { format: *format, shape, bytes: &self.file[bytes.clone()] });
        // SAFETY: the mapping is read-only and backed by a file, so dropped pages read the same when touched again.
        let _ = unsafe { self.file.unchecked_advise(UncheckedAdvice::DontNeed) };
        copied
    }
}
