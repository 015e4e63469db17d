//! A frozen model as a classifier: the class is the label word with the highest logit at the answer position, or where
//! labels start alike the one whose tokens are likeliest together.

use crate::Progress;
use crate::layout::{Purpose, Sequence, Sharing};
use crate::model::Model;
use crate::pack::{Pack, in_given_order};
use crate::prefix::Prefix;
use crate::tensors::{download, pick, upload};
use crate::whole_labels::WholeLabels;
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::training::Loss;
use prefixlab_models::{Encoded, Labelled};
use tch::{Kind, Reduction, Tensor};

/// Bounds the memory that reading whole labels takes.
const NODES_AT_A_TIME: usize = 16_384;

pub struct Classifier<'m> {
    pub model: &'m Model,
    /// Each label's tokens.
    pub labels: Vec<Vec<u32>>,
    /// The embeddings of their first ones.
    head: Tensor,
    whole_labels: Option<WholeLabels>,
}

impl<'m> Classifier<'m> {
    pub fn new(model: &'m Model, labels: &[Vec<u32>]) -> Classifier<'m> {
        let first_tokens = labels.iter().map(|tokens| i64::from(tokens[0])).collect_vec();
        let head = pick(model.output_embeddings(), &upload(&first_tokens, model.runtime.device));
        let whole_labels = WholeLabels::new(model, labels);
        if whole_labels.is_some() {
            model.head();
        }
        Classifier { model, labels: labels.into(), head, whole_labels }
    }

    pub fn reads_whole_labels(&self) -> bool {
        self.whole_labels.is_some()
    }

    /// `[reads, classes]`, by the labels' first tokens.
    pub fn logits_at(&self, last_state: &Tensor) -> Tensor {
        self.model.logits(last_state, &self.head)
    }

    /// `[sequences, classes]`, for at least one sequence.
    pub fn logits(&self, past_kv: &Tensor, sequences: &[Sequence], progress: Progress) -> Result<Tensor> {
        let Some(labels) = &self.whole_labels else {
            return self.read(past_kv, sequences, progress, |state, _| self.logits_at(state));
        };
        let (size, mut scores) = (NODES_AT_A_TIME.div_ceil(labels.nodes()), Vec::new());
        for inputs in sequences.chunks(size) {
            let (tokens, done) = (labels.extended(inputs), scores.len() * size);
            let nodes = tokens
                .iter()
                .enumerate()
                .map(|(index, tokens)| Sequence { tokens, ..inputs[index / labels.nodes()].clone() });
            let within = |share: f64| progress((done as f64 + share * inputs.len() as f64) / sequences.len() as f64);
            scores.push(labels.scores(
                &self.read(past_kv, &nodes.collect_vec(), &within, |state, _| labels.read(self.model, state))?,
            ));
        }
        Ok(Tensor::cat(&scores, 0))
    }

    /// `[rows]`: the loss of each gold class, among the labels or among all tokens.
    pub fn losses_at(&self, last_state: &Tensor, gold: &[usize], loss: Loss) -> Tensor {
        match loss {
            Loss::Labels => cross_entropy(&self.logits_at(last_state), &self.classes(gold.iter().copied())),
            Loss::Vocabulary => {
                let tokens = self.classes(gold.iter().map(|&class| self.labels[class][0] as usize));
                cross_entropy(&self.model.centred_vocabulary_logits(last_state), &tokens)
            }
        }
    }

    /// What `reading` makes of each pack's last states, joined in the order of the sequences.
    fn read(
        &self,
        past_kv: &Tensor,
        sequences: &[Sequence],
        progress: Progress,
        reading: impl Fn(&Tensor, &Pack) -> Tensor,
    ) -> Result<Tensor> {
        let _no_grad = tch::no_grad_guard();
        let (mut parts, mut laid) = (Vec::new(), Vec::new());
        for pack in self.model.packs(sequences, Sharing::Starts, Purpose::Scoring) {
            parts.push(reading(&pack.used(&self.model.forward(&pack, past_kv, self.model.whole()).last), &pack));
            laid.extend(pack.layout.sequences());
            progress(laid.len() as f64 / sequences.len() as f64)?;
        }
        Ok(in_given_order(&parts, laid))
    }

    pub fn probabilities(&self, prefix: &Prefix, inputs: &[Encoded], progress: Progress) -> Result<Vec<Vec<f32>>> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let sequences = prefix.sequences(inputs.iter().map(|input| &input.ids[..]));
        probabilities(&self.logits(&prefix.keys_values, &sequences, progress)?)
    }

    /// The mean loss and the accuracy of each group of rows. The groups share packs.
    pub fn evaluate(
        &self,
        prefix: &Prefix,
        groups: &[&[Labelled]],
        loss: Loss,
        progress: Progress,
    ) -> Result<Vec<(f64, f64)>> {
        let rows = groups.iter().copied().flatten().collect_vec();
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let sequences = prefix.sequences(rows.iter().map(|row| &row.input.ids[..]));
        let scores = |losses: Tensor, logits: Tensor, gold: Tensor| {
            Tensor::stack(&[losses, logits.argmax(1, false).eq_tensor(&gold).to_kind(Kind::Float)], 1)
        };
        let each = if loss == Loss::Labels || self.reads_whole_labels() {
            let (logits, gold) = (
                self.logits(&prefix.keys_values, &sequences, progress)?,
                self.classes(rows.iter().map(|row| row.label)),
            );
            scores(cross_entropy(&logits, &gold), logits, gold)
        } else {
            self.read(&prefix.keys_values, &sequences, progress, |state, pack| {
                let gold = pack.layout.sequences().map(|row| rows[row].label).collect_vec();
                scores(self.losses_at(state, &gold, loss), self.logits_at(state), self.classes(gold))
            })?
        };
        let parts = each.split_with_sizes(groups.iter().map(|group| group.len() as i64).collect_vec(), 0);
        let means = parts.iter().map(|part| part.mean_dim(0, false, Kind::Double)).collect_vec();
        Ok(download(&Tensor::cat(&means, 0)).into_iter().tuples().collect())
    }

    /// Gold classes as a tensor on the model's device.
    pub fn classes(&self, labels: impl IntoIterator<Item = usize>) -> Tensor {
        upload(&labels.into_iter().map(|label| label as i64).collect_vec(), self.model.runtime.device)
    }
}

pub fn probabilities(logits: &Tensor) -> Result<Vec<Vec<f32>>> {
    let all: Vec<f32> = download(&logits.softmax(-1, Kind::Float));
    ensure!(
        all.iter().all(|p| p.is_finite()),
        "the model's scores are not finite; check the prefix, and lower `lr` if it was tuned"
    );
    Ok(all.chunks(logits.size()[1] as usize).map(Vec::from).collect())
}

/// Each row's loss.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    const NO_CLASS_IS_IGNORED: i64 = -1;
    logits.log_softmax(-1, Kind::Float).g_nll_loss(targets, None::<Tensor>, Reduction::None, NO_CLASS_IS_IGNORED)
}
