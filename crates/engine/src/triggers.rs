//! The gradients that a trigger search needs.

use crate::classifier::{Classifier, cross_entropy};
use crate::layout::{Purpose, Queries, Sequence, Sharing};
use crate::model::Pass;
use crate::prefix::Prefix;
use crate::tensors::{download, gradient};
use prefixlab_core::training::Loss;
use prefixlab_models::Labelled;
use tch::{Kind, Tensor};

/// `[length, width]`: the gradient of the rows' mean loss at the embeddings of their trigger, which is the same in every
/// row. Where labels are read whole, the loss is that of the gold label's tokens.
pub fn embedding_gradient(classifier: &Classifier, prefix: &Prefix, rows: &[Labelled], loss: Loss) -> Tensor {
    let (model, trigger) = (classifier.model, &rows[0].input.trigger);
    let read = |row: &Labelled| {
        &classifier.labels[row.label]
            [..if classifier.reads_whole_labels() { classifier.labels[row.label].len() } else { 1 }]
    };
    let tokens: Vec<_> = rows.iter().map(|row| [&row.input.ids, &read(row)[..read(row).len() - 1]].concat()).collect();
    let sequence =
        |(row, tokens): (&Labelled, _)| Sequence { tokens, past: 0..prefix.length(), reads: read(row).len() };
    let sequences: Vec<_> = rows.iter().zip(tokens.iter().map(Vec::as_slice)).map(sequence).collect();
    let parts = model.packs(&sequences, Sharing::Starts, Purpose::Gradient).map(|pack| {
        let shape = [pack.layout.rows(Queries::All) as i64, model.config.hidden_size as i64];
        let offsets = Tensor::zeros(shape, (Kind::Float, model.runtime.device)).set_requires_grad(true);
        let output = model.forward(&pack, &prefix.keys_values, Pass { offsets: Some(&offsets), ..model.whole() });
        let (last, own) = (pack.used(&output.last), || pack.layout.sequences().map(|row| &rows[row]));
        let losses = if classifier.reads_whole_labels() {
            let targets = classifier.classes(own().flat_map(read).map(|&token| token as usize));
            cross_entropy(&model.centred_vocabulary_logits(&last), &targets)
        } else {
            classifier.losses_at(&last, &own().map(|row| row.label).collect::<Vec<_>>(), loss)
        };
        let loss = losses.sum(Kind::Float) / rows.len() as f64;
        // As their shared start, the trigger is among the first rows of the pack.
        gradient(&loss, &offsets).narrow(0, trigger.start as i64, trigger.len() as i64)
    });
    parts.sum()
}

/// For each position of the trigger, every token's embedding times the gradient there.
pub fn gains(classifier: &Classifier, prefix: &Prefix, rows: &[Labelled], loss: Loss) -> Vec<Vec<f32>> {
    let gains = embedding_gradient(classifier, prefix, rows, loss).matmul(&classifier.model.embeddings().tr());
    gains.unbind(0).iter().map(download).collect()
}
