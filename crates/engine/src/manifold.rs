//! The canonical manifold: where the activations of correctly classified training rows lie.

use crate::Progress;
use crate::classifier::Classifier;
use crate::layout::{Purpose, Sharing};
use crate::model::{Model, Pass};
use crate::prefix::Prefix;
use crate::tensors::{download, from_array, gaussian_like, pick, to_array};
use anyhow::{Context, Result, ensure};
use prefixlab_core::digest::Digest;
use prefixlab_core::random::stream;
use prefixlab_core::tuning::Collection;
use prefixlab_models::Labelled;
use prefixlab_models::tensor_file::{self, Arrays};
use tch::{Device, Kind, Tensor};

/// One entry for each of the first blocks.
pub struct Manifold(pub Vec<Subspace>);

pub struct Subspace {
    /// V, `[width, rank]`, orthonormal.
    pub basis: Tensor,
    /// The mean activation.
    pub mean: Tensor,
}

/// Sums from which the singular vectors follow, so that memory does not grow with the rows.
struct Moments {
    sum: Tensor,
    products: Tensor,
}

/// The pass in which activations are collected. bf16's noise would land in the small directions, which are the ones
/// that the tuning loss reads.
fn collecting_pass(model: &Model, collection: Collection) -> Pass<'static> {
    Pass { exact_blocks: collection.blocks.0, kept_states: collection.blocks.0, ..model.whole() }
}

/// Sums up activations, some rows at a time.
pub struct Collector<'a> {
    classifier: &'a Classifier<'a>,
    prefix: &'a Prefix,
    collection: Collection,
    blocks: Vec<Moments>,
    correct: Tensor,
}

impl<'a> Collector<'a> {
    pub fn new(classifier: &'a Classifier, prefix: &'a Prefix, collection: Collection) -> Collector<'a> {
        let (model, width) = (classifier.model, classifier.model.config.hidden_size as i64);
        model.prepare(collecting_pass(model, collection), false);
        let zeros = |shape: &[i64]| Tensor::zeros(shape, (Kind::Double, model.runtime.device));
        let blocks =
            (0..collection.blocks.0).map(|_| Moments { sum: zeros(&[width]), products: zeros(&[width, width]) });
        Collector { classifier, prefix, collection, blocks: blocks.collect(), correct: zeros(&[]) }
    }

    pub fn add(&mut self, rows: &[Labelled], progress: Progress) -> Result<()> {
        let (_no_grad, classifier, past) = (tch::no_grad_guard(), self.classifier, &self.prefix.keys_values);
        let (model, sequences) = (classifier.model, self.prefix.sequences(rows.iter().map(|row| &row.input.ids[..])));
        // Whole labels take passes of their own, and then this one need go no deeper than the collected blocks.
        let logits =
            classifier.reads_whole_labels().then(|| classifier.logits(past, &sequences, progress)).transpose()?;
        let depth = if logits.is_some() { self.blocks.len() } else { model.config.layers };
        let mut seen = if logits.is_some() { rows.len() } else { 0 };
        for pack in model.packs(&sequences, Sharing::Starts, Purpose::Scoring) {
            let output = model.forward(&pack, past, Pass { depth, ..collecting_pass(model, self.collection) });
            let own = || pack.layout.sequences();
            let logits = logits.as_ref().map_or_else(
                || classifier.logits_at(&pack.used(&output.last)),
                |all| pick(all, &classifier.classes(own())),
            );
            let is_correct = logits
                .argmax(1, false)
                .eq_tensor(&classifier.classes(own().map(|row| rows[row].label)))
                .to_kind(Kind::Double);
            self.correct += is_correct.sum(Kind::Double);
            for (moments, h) in self.blocks.iter_mut().zip(&output.states) {
                let h = pack.used(h).to_kind(Kind::Double) * is_correct.unsqueeze(1);
                moments.sum += h.sum_dim_intlist(0, false, Kind::Double);
                let _ = moments.products.addmm_(&h.tr(), &h);
            }
            seen = rows.len().min(seen + pack.layout.spans.len());
            progress(seen as f64 / rows.len() as f64)?;
        }
        Ok(())
    }

    /// The manifold, and how many of the rows were correct.
    pub fn finish(self) -> Result<(Manifold, usize)> {
        let (correct, device) = (self.correct.double_value(&[]), self.classifier.model.runtime.device);
        ensure!(
            correct >= 2.0,
            "the prefix classifies {correct} training rows correctly, too few for a manifold; train it longer"
        );
        let subspaces =
            self.blocks.iter().map(|moments| principal_subspace(moments, correct, self.collection.share.0, device));
        Ok((Manifold(subspaces.collect()), correct as usize))
    }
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
    Subspace { basis: on_device(vectors.flip(1).narrow(1, 0, rank as i64)), mean: on_device(mean) }
}

impl Manifold {
    pub fn ranks(&self) -> Vec<usize> {
        self.0.iter().map(|subspace| subspace.basis.size()[1] as usize).collect()
    }

    /// A control: random subspaces of the same ranks.
    pub fn randomised(self, seed: u64) -> Manifold {
        let subspaces = self.0.into_iter().zip(0..).map(|(Subspace { basis, mean }, block)| {
            let drawn = gaussian_like(&basis, &mut stream(seed, "random subspace", &[block]));
            Subspace {
                basis: Tensor::linalg_qr(&drawn.to_device(Device::Cpu), "reduced")
                    .0
                    .contiguous()
                    .to_device(basis.device()),
                mean,
            }
        });
        Manifold(subspaces.collect())
    }

    /// Safetensors with `basis.j` and `mean.j` for each block `j`, from 1.
    pub fn to_bytes(&self, weights: Digest) -> Result<Vec<u8>> {
        let mut arrays = Arrays::new();
        for (subspace, block) in self.0.iter().zip(1..) {
            arrays.insert(format!("basis.{block}"), to_array(&subspace.basis));
            arrays.insert(format!("mean.{block}"), to_array(&subspace.mean));
        }
        tensor_file::write(&arrays, &weights)
    }

    pub fn parse(bytes: &[u8], model: &Model, weights: Digest) -> Result<Manifold> {
        let (arrays, made_on) = tensor_file::read(bytes).context("cannot read the manifold")?;
        let (width, layers, device) = (model.config.hidden_size, model.config.layers, model.runtime.device);
        let mut subspaces = Vec::new();
        while let Some(basis) = arrays.get(&format!("basis.{}", subspaces.len() + 1)) {
            let mean = arrays.get(&format!("mean.{}", subspaces.len() + 1)).context("the manifold lacks a mean")?;
            let fits = matches!(basis.shape[..], [rows, _] if rows == width) && mean.shape == [width];
            ensure!(fits, "the manifold has the wrong shape: expected [{width}, rank], found {:?}", basis.shape);
            subspaces.push(Subspace { basis: from_array(basis, device), mean: from_array(mean, device) });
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
