//! The canonical manifold: where the activations of correctly classified training rows lie.

use crate::Progress;
use crate::classifier::{Classifier, Labelled};
use crate::gpt2::{Gpt2, Pass};
use crate::pack::{Pack, Sharing};
use crate::prefix::Prefix;
use crate::runtime::{download, from_array, to_array};
use anyhow::{Context, Result, ensure};
use prefixlab_experiment::{digest::Digest, methods::Collection};
use prefixlab_models::tensor_file::{self, Arrays};
use tch::{Device, Kind, Tensor};

/// One entry for each of the first blocks.
pub struct Manifold(pub Vec<Subspace>);

pub struct Subspace {
    /// V, `[width, rank]`, orthonormal.
    pub basis: Tensor,
    /// The mean activation. Files from other programs may lack it.
    pub mean: Option<Tensor>,
}

/// Sums from which the singular vectors follow, so that memory does not grow with the rows.
struct Moments {
    sum: Tensor,
    products: Tensor,
}

/// The pass in which activations are collected. bf16's noise would land in the small directions, which are the ones
/// that the tuning loss reads.
pub fn collecting_pass(model: &Gpt2, collection: Collection) -> Pass<'static> {
    Pass { exact_blocks: collection.blocks.0, ..model.whole() }
}

/// Returns the manifold, and how many of the rows were correct.
pub fn collect(
    classifier: &Classifier,
    prefix: &Prefix,
    rows: &[Labelled],
    collection: Collection,
    progress: Progress,
) -> Result<(Manifold, usize)> {
    let _no_grad = tch::no_grad_guard();
    let model = classifier.model;
    let zeros = |shape: &[i64]| Tensor::zeros(shape, (Kind::Double, model.runtime.device));
    let width = model.config.width as i64;
    let mut blocks: Vec<_> =
        (0..collection.blocks.0).map(|_| Moments { sum: zeros(&[width]), products: zeros(&[width, width]) }).collect();
    let (mut correct, mut seen) = (zeros(&[]), 0);

    let sequences = prefix.sequences(rows.iter().map(|row| &row.input.ids[..]));
    for pack in Pack::all(&sequences, Sharing::Starts, model.runtime) {
        let output = model.forward(&pack, &prefix.keys_values, collecting_pass(model, collection));
        let gold = classifier.classes(pack.spans.iter().map(|span| rows[span.sequence].label));
        let is_correct = classifier.logits_at(output.last()).argmax(1, false).eq_tensor(&gold).to_kind(Kind::Double);
        correct += is_correct.sum(Kind::Double);
        for (moments, h) in blocks.iter_mut().zip(&output.states) {
            let h = h.to_kind(Kind::Double) * is_correct.unsqueeze(1);
            moments.sum += h.sum_dim_intlist(0, false, Kind::Double);
            let _ = moments.products.addmm_(&h.tr(), &h);
        }
        seen += pack.spans.len();
        progress(seen as f64 / rows.len() as f64)?;
    }

    let correct = correct.double_value(&[]);
    ensure!(
        correct >= 2.0,
        "the prefix classifies {correct} training rows correctly, too few for a manifold; train it longer"
    );
    let subspaces =
        blocks.iter().map(|moments| principal_subspace(moments, correct, collection.share.0, model.runtime.device));
    Ok((Manifold(subspaces.collect()), correct as usize))
}

/// The right singular vectors of the centred activations, as many as it takes for the singular values (not their
/// squares) to pass `share` of their sum.
fn principal_subspace(moments: &Moments, rows: f64, share: f64, device: Device) -> Subspace {
    let mean = moments.sum.to_device(Device::Cpu) / rows;
    let scatter = moments.products.to_device(Device::Cpu) - mean.outer(&mean) * rows;
    let (squares, vectors) = scatter.linalg_eigh("L"); // ascending
    let running: Vec<f64> = download(&squares.flip(0).clamp_min(0.0).sqrt().cumsum(0, Kind::Double));
    let needed = running.iter().take_while(|&&sum| sum <= share * running[running.len() - 1]).count() + 1;
    let rank = needed.min(running.len()).min(rows as usize - 1);
    let on_device = |tensor: Tensor| tensor.to_kind(Kind::Float).to_device(device);
    Subspace { basis: on_device(vectors.flip(1).narrow(1, 0, rank as i64)), mean: Some(on_device(mean)) }
}

impl Manifold {
    pub fn ranks(&self) -> Vec<usize> {
        self.0.iter().map(|subspace| subspace.basis.size()[1] as usize).collect()
    }

    /// Safetensors with `basis.j` and `mean.j` for each block `j`, from 1.
    pub fn to_bytes(&self, weights: Digest) -> Result<Vec<u8>> {
        let mut arrays = Arrays::new();
        for (subspace, block) in self.0.iter().zip(1..) {
            arrays.insert(format!("basis.{block}"), to_array(&subspace.basis));
            arrays.extend(subspace.mean.as_ref().map(|mean| (format!("mean.{block}"), to_array(mean))));
        }
        tensor_file::write(&arrays, &weights)
    }

    pub fn parse(bytes: &[u8], model: &Gpt2, weights: Digest) -> Result<Manifold> {
        let (arrays, made_on) = tensor_file::read(bytes).context("cannot read the manifold")?;
        let (width, layers, device) = (model.config.width, model.config.layers, model.runtime.device);
        let mut subspaces = Vec::new();
        while let Some(basis) = arrays.get(&format!("basis.{}", subspaces.len() + 1)) {
            let mean = arrays.get(&format!("mean.{}", subspaces.len() + 1));
            let fits =
                matches!(basis.shape[..], [rows, _] if rows == width) && mean.is_none_or(|mean| mean.shape == [width]);
            ensure!(fits, "the manifold has the wrong shape: expected [{width}, rank], found {:?}", basis.shape);
            subspaces
                .push(Subspace { basis: from_array(basis, device), mean: mean.map(|mean| from_array(mean, device)) });
        }
        ensure!(
            (1..=layers).contains(&subspaces.len()),
            "expected a manifold of 1 to {layers} blocks, found {}",
            subspaces.len()
        );
        tensor_file::check_weights(made_on, weights).context("the manifold")?;
        Ok(Manifold(subspaces))
    }
}
