//! The training loss of some rows, and its gradient at their contexts.

use super::pgd;
use crate::classifier::{Classifier, Labelled, cross_entropy};
use crate::dropout::Dropout;
use crate::model::Pass;
use crate::pack::{Pack, Sequence, Sharing};
use crate::tensors::{gradient, upload};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_experiment::methods::{Loss, Training};
use std::ops::Range;
use tch::{Kind, Tensor};

/// One row of one prefix's batch.
pub struct Draw<'a> {
    pub row: &'a Labelled,
    /// Which prefix it trains, and that prefix's rows among the contexts.
    pub prefix: usize,
    pub context: Range<usize>,
    /// Its share of the batch's loss.
    pub weight: f32,
    /// Drives its dropout and its first perturbation.
    pub seed: u64,
}

pub struct Objective<'a> {
    pub classifier: &'a Classifier<'a>,
    /// Its loss, dropout and adversary apply.
    pub training: &'a Training,
    pub draws: &'a [Draw<'a>],
}

impl Objective<'_> {
    /// Each prefix's loss, and the gradient at `contexts`. Packs are differentiated one by one, so memory does not
    /// grow with the batch. `go_on` is asked between passes.
    pub fn losses_and_gradient(&self, contexts: &Tensor, go_on: &dyn Fn() -> Result<()>) -> Result<(Tensor, Tensor)> {
        let model = self.classifier.model;
        let tokens = self.draws.iter().map(|draw| [&draw.row.input.ids, self.fed_label(draw)].concat()).collect_vec();
        let sequence = |(draw, tokens): (&Draw, _)| Sequence {
            tokens,
            context: draw.context.clone(),
            reads: 1 + self.fed_label(draw).len(),
        };
        let sequences = self.draws.iter().zip(tokens.iter().map(Vec::as_slice)).map(sequence).collect_vec();
        let rows_differ = self.training.dropout || self.training.adversary.is_some();
        let sharing = if rows_differ { Sharing::Nothing } else { Sharing::Starts };

        let (fixed, trained) = (contexts.detach(), contexts.detach().set_requires_grad(true));
        let (mut losses, mut gradients) = (Vec::new(), Vec::new());
        for pack in Pack::all(&sequences, sharing, model.runtime) {
            go_on()?;
            let eta = self.training.adversary.map(|adversary| {
                let row = |sequence: usize| (self.draws[sequence].seed, &self.draws[sequence].row.input.is_text[..]);
                let loss = |eta: &Tensor, round| self.losses(&pack, &fixed, Some(eta), round).sum(Kind::Float);
                pgd::perturbation(adversary, &pack, model.config.width, row, loss)
            });
            let pack_losses = self.losses(&pack, &trained, eta.as_ref(), 0);
            gradients.push(gradient(&pack_losses.sum(Kind::Float), &trained));
            losses.push(pack_losses.detach());
        }
        Ok((losses.into_iter().sum(), gradients.into_iter().sum()))
    }

    /// The pack's part of each prefix's loss. Each `round` has its own dropout.
    fn losses(&self, pack: &Pack, contexts: &Tensor, offsets: Option<&Tensor>, round: usize) -> Tensor {
        let model = self.classifier.model;
        let seed = |sequence: usize| self.draws[sequence].seed.wrapping_add(round as u64);
        let dropout = self.training.dropout.then(|| Dropout::new(model.dropout_tables(), pack, seed));
        let output = model.forward(pack, contexts, Pass { offsets, dropout: dropout.as_ref(), ..model.whole() });
        let logits = match self.training.loss {
            Loss::Labels => self.classifier.logits_at(output.last()),
            Loss::Vocabulary => model.centred_vocabulary_logits(output.last()),
        };

        let prefixes = self.draws.iter().map(|draw| draw.prefix + 1).max().unwrap_or(0);
        let (mut targets, mut weights) = (Vec::new(), Vec::new()); // [reads], [reads, prefixes]
        for draw in pack.spans.iter().map(|span| &self.draws[span.sequence]) {
            let own = self.targets(draw);
            let weight = draw.weight / own.len() as f32;
            weights.extend(
                own.iter().flat_map(|_| (0..prefixes).map(|prefix| if prefix == draw.prefix { weight } else { 0.0 })),
            );
            targets.extend(own);
        }
        let weights = upload(&weights, pack.device).view([-1, prefixes as i64]);
        let each = cross_entropy(&logits, &upload(&targets, pack.device)).unsqueeze(1);
        // Not a plain product, in which one prefix's NaN would reach the others.
        (each * &weights).masked_fill(&weights.eq(0.0), 0.0).sum_dim_intlist(0, false, Kind::Float)
    }

    /// Over the vocabulary, the label's tokens are fed after the input and each predicts the next.
    fn fed_label(&self, draw: &Draw) -> &[u32] {
        match self.training.loss {
            Loss::Labels => &[],
            Loss::Vocabulary => &self.classifier.labels[draw.row.label],
        }
    }

    fn targets(&self, draw: &Draw) -> Vec<i64> {
        match self.training.loss {
            Loss::Labels => vec![draw.row.label as i64],
            Loss::Vocabulary => self
                .fed_label(draw)
                .iter()
                .chain([&self.classifier.model.config.end_of_text])
                .map(|&id| id.into())
                .collect(),
        }
    }
}
