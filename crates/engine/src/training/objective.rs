//! The training loss of some rows, and its gradient at their pasts.

use super::pgd::Adversary;
use crate::classifier::{Classifier, cross_entropy};
use crate::dropout::{self, Dropout};
use crate::layout::{Layout, Purpose, Queries, Sequence, Sharing};
use crate::model::{Model, Pass};
use crate::stage::{Graphs, Stage};
use crate::tensors::gradient;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::training::{Loss, Training};
use prefixlab_models::Labelled;
use std::ops::Range;
use tch::{Kind, Tensor};

/// One row of one prefix's batch.
pub struct BatchRow<'a> {
    pub example: &'a Labelled,
    /// Which prefix it trains, and that prefix's rows among the pasts.
    pub prefix: usize,
    pub past: Range<usize>,
    /// Its share of the batch's loss.
    pub weight: f32,
    /// Drives its dropout and its first perturbation.
    pub seed: u64,
}

pub struct Objective<'a> {
    pub classifier: &'a Classifier<'a>,
    /// Its loss, dropout and adversary apply.
    pub training: &'a Training,
    pub rows: &'a [BatchRow<'a>],
}

/// What the packs of a step read and add to. It stays in place from step to step, as their graphs need.
pub struct Sums {
    /// Every prefix, one after another.
    pub past_kv: Tensor,
    /// `[prefixes]`
    pub losses: Tensor,
    /// At the pasts.
    pub gradient: Tensor,
    graphs: Graphs,
}

impl Sums {
    pub fn new(model: &Model, prefixes: &[Tensor]) -> Sums {
        let (past_kv, graphs) = (Tensor::cat(prefixes, 0), model.runtime.graphs());
        let losses = Tensor::zeros([prefixes.len() as i64], (Kind::Float, model.runtime.device));
        Sums { gradient: past_kv.zeros_like(), past_kv, losses, graphs }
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
        let tokens = self.rows.iter().map(|row| [&row.example.input.ids, self.fed_label(row)].concat()).collect_vec();
        let sequence = |(row, tokens): (&BatchRow, _)| Sequence {
            tokens,
            past: row.past.clone(),
            reads: 1 + self.fed_label(row).len(),
        };
        let sequences = self.rows.iter().zip(tokens.iter().map(Vec::as_slice)).map(sequence).collect_vec();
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
        let seed = |sequence: usize| self.rows[sequence].seed;
        let dropouts = dropout.then(|| Dropout::stage(model.dropout_tables(), &pack, passes, seed, &mut stage));
        let row = |sequence: usize| (seed(sequence), &self.rows[sequence].example.input.is_text[..]);
        let adversary =
            adversary.map(|pgd| Adversary::stage(pgd, &pack.layout, model.config.hidden_size, row, &mut stage));

        stage.run(|| {
            // Each round has its own dropout. Round 0 is the one that trains.
            let losses = |past_kv: &Tensor, offsets: Option<&Tensor>, round: usize| {
                let pass = Pass { offsets, dropout: dropouts.as_ref().map(|each| &each[round]), ..model.whole() };
                self.losses(&model.forward(&pack, past_kv, pass).last, &targets)
            };
            let eta = adversary.map(|adversary| {
                adversary.perturbation(|eta, round| losses(&sums.past_kv, Some(eta), round).sum(Kind::Float))
            });
            let trained = sums.past_kv.detach().set_requires_grad(true);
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
        let reads = if on_a_gpu { layout.rows(Queries::Reads) } else { layout.used_rows(Queries::Reads) };
        let (mut classes, mut weights) = (vec![0; reads], vec![0.0; reads * prefixes]);
        for span in layout.spans.iter() {
            let row = &self.rows[span.sequence];
            for (read, class) in span.reads.clone().zip(self.classes(row)) {
                (classes[read], weights[read * prefixes + row.prefix]) = (class, row.weight / span.reads.len() as f32);
            }
        }
        Targets { classes: stage.put(&classes, &[reads]), weights: stage.put(&weights, &[reads, prefixes]) }
    }

    /// Over the vocabulary, the label's tokens are fed after the input and each predicts the next.
    fn fed_label(&self, row: &BatchRow) -> &[u32] {
        match self.training.loss {
            Loss::Labels => &[],
            Loss::Vocabulary => &self.classifier.labels[row.example.label],
        }
    }

    fn classes(&self, row: &BatchRow) -> Vec<i64> {
        match self.training.loss {
            Loss::Labels => vec![row.example.label as i64],
            Loss::Vocabulary => self
                .fed_label(row)
                .iter()
                .chain([&self.classifier.model.config.end_of_text])
                .map(|&id| id.into())
                .collect(),
        }
    }
}
