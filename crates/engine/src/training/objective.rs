//! The training loss of some rows, and its gradient at their contexts.

use super::pgd::Adversary;
use crate::classifier::{Classifier, Labelled, cross_entropy};
use crate::dropout::{self, Dropout};
use crate::layout::{Asking, Layout, Purpose, Sequence, Sharing};
use crate::model::{Model, Pass};
use crate::pack::Pack;
use crate::stage::{Graphs, Stage};
use crate::tensors::gradient;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::training::{Loss, Training};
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

/// What the packs of a step read and add to. It stays in place from step to step, as their graphs need.
pub struct Sums {
    /// Every prefix, one after another.
    pub contexts: Tensor,
    /// `[prefixes]`
    pub losses: Tensor,
    /// At the contexts.
    pub gradient: Tensor,
    graphs: Graphs,
}

impl Sums {
    pub fn new(model: &Model, prefixes: &[Tensor]) -> Sums {
        let (contexts, graphs) = (Tensor::cat(prefixes, 0), model.runtime.graphs());
        let losses = Tensor::zeros([prefixes.len() as i64], (Kind::Float, model.runtime.device));
        Sums { gradient: contexts.zeros_like(), contexts, losses, graphs }
    }
}

/// What each position that is read should give.
struct Targets {
    /// `[reads]`
    classes: Tensor,
    /// `[reads, prefixes]`: its share of each prefix's loss.
    weights: Tensor,
}

impl Objective<'_> {
    /// Adds each prefix's loss and its gradient. Packs are differentiated one by one, so memory does not grow with the
    /// batch. `go_on` is asked between packs.
    pub fn add_to(&self, sums: &mut Sums, go_on: &dyn Fn() -> Result<()>) -> Result<()> {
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
        let purpose = if self.training.dropout { dropout::purpose(&model.config) } else { Purpose::Gradient };

        for layout in model.layouts(&sequences, sharing, purpose) {
            go_on()?;
            self.add_pack(layout, sums);
        }
        Ok(())
    }

    fn add_pack(&self, layout: Layout, sums: &mut Sums) {
        let (model, Training { adversary, dropout, .. }) = (self.classifier.model, self.training);
        let passes = 1 + adversary.map_or(0, |pgd| pgd.pgd_steps);
        let mut stage = sums.graphs.stage(model.is_worth_a_graph(std::slice::from_ref(&layout), model.config.layers));
        let pack = model.stage_pack(layout, passes, &mut stage);
        let targets = self.targets(&pack.layout, sums.losses.numel(), &mut stage);
        let seed = |sequence: usize| self.draws[sequence].seed;
        let dropouts = dropout.then(|| Dropout::stage(model.dropout_tables(), &pack, passes, seed, &mut stage));
        let row = |sequence: usize| (seed(sequence), &self.draws[sequence].row.input.is_text[..]);
        let adversary = adversary.map(|pgd| Adversary::stage(pgd, &pack.layout, model.config.width, row, &mut stage));

        stage.run(|| {
            // Each round has its own dropout. Round 0 is the one that trains.
            let losses = |contexts: &Tensor, offsets: Option<&Tensor>, round: usize| {
                let pass = Pass { offsets, dropout: dropouts.as_ref().map(|each| &each[round]), ..model.whole() };
                self.losses(&model.forward(&pack, contexts, pass).last, &targets)
            };
            let eta = adversary.map(|adversary| {
                adversary.perturbation(|eta, round| losses(&sums.contexts, Some(eta), round).sum(Kind::Float))
            });
            let trained = sums.contexts.detach().set_requires_grad(true);
            let losses = losses(&trained, eta.as_ref(), 0);
            sums.gradient += gradient(&losses.sum(Kind::Float), &trained);
            sums.losses += losses.detach();
        });
    }

    /// A pack's part of each prefix's loss.
    fn losses(&self, last_state: &Tensor, targets: &Targets) -> Tensor {
        let last_state = &last_state.narrow(0, 0, targets.classes.size()[0]);
        let logits = match self.training.loss {
            Loss::Labels => self.classifier.logits_at(last_state),
            Loss::Vocabulary => self.classifier.model.centred_vocabulary_logits(last_state),
        };
        let each = cross_entropy(&logits, &targets.classes).unsqueeze(1);
        // Not a plain product, in which one prefix's NaN would reach the others.
        (each * &targets.weights).masked_fill(&targets.weights.eq(0.0), 0.0).sum_dim_intlist(0, false, Kind::Float)
    }

    fn targets(&self, layout: &Layout, prefixes: usize, stage: &mut Stage) -> Targets {
        // On a GPU the padding stays, with no weight, so that a graph serves more packs.
        let on_a_gpu = self.classifier.model.runtime.device.is_cuda();
        let reads = if on_a_gpu { layout.rows(Asking::Reads) } else { layout.used_rows(Asking::Reads) };
        let (mut classes, mut weights) = (vec![0; reads], vec![0.0; reads * prefixes]);
        for span in layout.spans.iter() {
            let draw = &self.draws[span.sequence];
            for (read, class) in span.reads.clone().zip(self.classes(draw)) {
                (classes[read], weights[read * prefixes + draw.prefix]) =
                    (class, draw.weight / span.reads.len() as f32);
            }
        }
        Targets { classes: stage.put(&classes, &[reads]), weights: stage.put(&weights, &[reads, prefixes]) }
    }

    /// Over the vocabulary, the label's tokens are fed after the input and each predicts the next.
    fn fed_label(&self, draw: &Draw) -> &[u32] {
        match self.training.loss {
            Loss::Labels => &[],
            Loss::Vocabulary => &self.classifier.labels[draw.row.label],
        }
    }

    fn classes(&self, draw: &Draw) -> Vec<i64> {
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
