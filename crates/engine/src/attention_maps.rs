//! The top layer's attention, and how much each of its weights matters.

use crate::classifier::Classifier;
use crate::layout::{Purpose, Sequence, Sharing};
use crate::model::Pass;
use crate::pack::Pack;
use crate::tensors::{download, gradient};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::behaviour::Matrix;
use std::cell::RefCell;
use tch::{Kind, Tensor};

/// For one input. Each matrix is from each of its tokens to each; the prefix's columns are left out.
pub struct Maps {
    /// The mean over the heads.
    pub attention: Matrix,
    /// The mean over the heads of |a · ∂d/∂a|, with d as in [`certainty`].
    pub importance: Matrix,
}

/// The sum over a pack's positions of d: the largest next-token probability, or at the answer that of the predicted
/// class's first token. In the top layer each row of weights reaches its own position alone, so one backward pass serves them all.
pub fn certainty(classifier: &Classifier, pack: &Pack, states: &Tensor) -> Tensor {
    let model = classifier.model;
    let largest = |logits: Tensor| logits.softmax(-1, Kind::Float).amax(-1, false).sum(Kind::Float);
    let each = pack.layout.spans.iter().map(|span| {
        let own = states.narrow(0, span.reads.start as i64, span.reads.len() as i64);
        let [before, answer] = own.split_with_sizes([span.reads.len() as i64 - 1, 1], 0).try_into().expect("two sizes");
        largest(model.logits(&before, model.output_embeddings())) + largest(classifier.logits_at(&answer))
    });
    each.sum()
}

/// `past` is the prefix's keys and values, tuned or not.
pub fn maps(classifier: &Classifier, past: &Tensor, inputs: &[&[u32]]) -> Result<Vec<Maps>> {
    let (model, length) = (classifier.model, past.size()[0]);
    let sequences = inputs.iter().map(|tokens| Sequence { tokens, past: 0..length as usize, reads: tokens.len() });
    let sequences = sequences.collect_vec();
    let mut all = Vec::new();
    // With no sharing, packs keep the order of the inputs.
    for pack in model.packs(&sequences, Sharing::Nothing, Purpose::Maps) {
        let tapped = RefCell::new(None);
        let tap =
            |weights: Tensor| tapped.borrow_mut().insert(weights.detach().set_requires_grad(true)).shallow_clone();
        let output = model.forward(&pack, past, Pass { tap: Some(&tap), ..model.whole() });
        let weights = tapped.take().context("the pass has no attention")?;
        let effect = (&weights * gradient(&certainty(classifier, &pack, &output.last), &weights)).abs();
        for (index, span) in pack.layout.spans.iter().enumerate() {
            let count = span.reads.len();
            let own = |all: &Tensor| {
                let heads = all.detach().get(index as i64).narrow(1, 0, count as i64).narrow(2, length, count as i64);
                download::<f32>(&heads.mean_dim(0, false, Kind::Float)).chunks(count).map(Vec::from).collect()
            };
            all.push(Maps { attention: own(&weights), importance: own(&effect) });
        }
    }
    Ok(all)
}
