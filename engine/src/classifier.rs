//! A frozen model as a classifier: the class is the label word with the highest logit at the answer position.

use crate::Progress;
use crate::gpt2::Gpt2;
use crate::pack::{Pack, Sequence, Sharing, in_given_order};
use crate::prefix::Prefix;
use crate::runtime::{download, pick, upload};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_experiment::methods::Loss;
use prefixlab_models::Encoded;
use tch::{Kind, Tensor};

/// An input and its gold class.
#[derive(Clone)]
pub struct Labelled {
    pub input: Encoded,
    pub label: usize,
}

pub struct Classifier<'m> {
    pub model: &'m Gpt2,
    /// Each label's tokens.
    pub labels: Vec<Vec<u32>>,
    /// The embeddings of their first ones.
    head: Tensor,
}

impl<'m> Classifier<'m> {
    pub fn new(model: &'m Gpt2, labels: &[Vec<u32>]) -> Classifier<'m> {
        let first_tokens = labels.iter().map(|tokens| i64::from(tokens[0])).collect_vec();
        let head = pick(&model.embeddings(), &upload(&first_tokens, model.runtime.device));
        Classifier { model, labels: labels.into(), head }
    }

    /// `[reads, classes]`
    pub fn logits_at(&self, last_state: &Tensor) -> Tensor {
        self.model.logits(last_state, &self.head)
    }

    /// `[sequences, classes]`, for at least one sequence.
    pub fn logits(&self, contexts: &Tensor, sequences: &[Sequence], progress: Progress) -> Result<Tensor> {
        self.read(contexts, sequences, progress, |state, _| self.logits_at(state))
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
        contexts: &Tensor,
        sequences: &[Sequence],
        progress: Progress,
        reading: impl Fn(&Tensor, &Pack) -> Tensor,
    ) -> Result<Tensor> {
        let _no_grad = tch::no_grad_guard();
        let (mut parts, mut laid) = (Vec::new(), Vec::new());
        for pack in Pack::all(sequences, Sharing::Starts, self.model.runtime) {
            parts.push(reading(self.model.forward(&pack, contexts, self.model.whole()).last(), &pack));
            laid.extend(pack.spans.iter().map(|span| span.sequence));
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
    pub fn judge(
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
        let each = self.read(&prefix.keys_values, &sequences, progress, |state, pack| {
            let gold = pack.spans.iter().map(|span| rows[span.sequence].label).collect_vec();
            let is_right = self.logits_at(state).argmax(1, false).eq_tensor(&self.classes(gold.iter().copied()));
            Tensor::stack(&[self.losses_at(state, &gold, loss), is_right.to_kind(Kind::Float)], 1)
        })?;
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
    -logits.log_softmax(-1, Kind::Float).gather(1, &targets.unsqueeze(1), false).squeeze_dim(1)
}
