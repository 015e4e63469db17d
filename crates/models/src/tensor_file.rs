//! Safetensors files of our own: prefixes, manifolds and checkpoints.

use crate::FloatType;
use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use prefixlab_core::digest::Digest;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::{BTreeMap, HashMap};

/// All our metadata stands under one key, since safetensors writes several in a random order.
const METADATA_KEY: &str = "prefixlab";

pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub type Arrays = BTreeMap<String, Array>;

pub fn write(arrays: &Arrays, metadata: &impl Serialize) -> Result<Vec<u8>> {
    let bytes: Vec<Vec<u8>> =
        arrays.values().map(|array| array.values.iter().flat_map(|x| x.to_le_bytes()).collect()).collect();
    let views = arrays.iter().zip(&bytes);
    let views =
        views.map(|((name, array), bytes)| Ok((name, TensorView::new(Dtype::F32, array.shape.clone(), bytes)?)));
    let metadata = HashMap::from([(METADATA_KEY.into(), serde_json::to_string(metadata)?)]);
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(metadata))?)
}

/// Files from other programs have no metadata of ours.
pub fn read<M: DeserializeOwned>(bytes: &[u8]) -> Result<(Arrays, Option<M>)> {
    let (_, header) =
        SafeTensors::read_metadata(bytes).context("not a whole safetensors file; save it with `save_file`")?;
    let metadata = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY));
    let metadata = serde_json::from_str(metadata.map_or("null", String::as_str)).context("its metadata is damaged")?;
    let mut arrays = Arrays::new();
    for (name, view) in SafeTensors::deserialize(bytes)?.iter() {
        let halves = view.data().as_chunks().0.iter().copied();
        let values = match FloatType::of(name, view.dtype())? {
            FloatType::F32 => view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            FloatType::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            FloatType::Bf16 => halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        };
        arrays.insert(name.into(), Array { shape: view.shape().into(), values });
    }
    Ok((arrays, metadata))
}

/// Refuses a file that says it was made on another model's weights.
pub fn check_weights(made_on: Option<Digest>, weights: Digest) -> Result<()> {
    let made_on = made_on.unwrap_or(weights);
    ensure!(
        made_on == weights,
        "made on other weights: expected {weights:.12}, found {made_on:.12}; use the model that it was made on"
    );
    Ok(())
}
