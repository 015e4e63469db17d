//! The gradients that a trigger search needs.

use crate::classifier::{Classifier, Labelled};
use crate::gpt2::Pass;
use crate::pack::{Pack, Queries, Sharing};
use crate::prefix::Prefix;
use crate::runtime::{download, gradient};
use prefixlab_experiment::methods::Loss;
use tch::{Kind, Tensor};

/// `[length, width]`: the gradient of the rows' mean loss at the embeddings of their first `length` tokens, which are
/// the same in every row.
pub fn embedding_gradient(
    classifier: &Classifier,
    prefix: &Prefix,
    rows: &[Labelled],
    length: usize,
    loss: Loss,
) -> Tensor {
    let model = classifier.model;
    let sequences = prefix.sequences(rows.iter().map(|row| &row.input.ids[..]));
    let parts = Pack::all(&sequences, Sharing::Starts, model.runtime).map(|pack| {
        let shape = [pack.rows(Queries::All) as i64, model.config.width as i64];
        let offsets = Tensor::zeros(shape, (Kind::Float, model.runtime.device)).set_requires_grad(true);
        let output = model.forward(&pack, &prefix.keys_values, Pass { offsets: Some(&offsets), ..model.whole() });
        let gold: Vec<_> = pack.spans.iter().map(|span| rows[span.sequence].label).collect();
        let loss = classifier.losses_at(output.last(), &gold, loss).sum(Kind::Float) / rows.len() as f64;
        // As their shared start, the trigger is the first rows of the pack.
        gradient(&loss, &offsets).narrow(0, 0, length as i64)
    });
    parts.sum()
}

/// For each position of the trigger, every token's embedding times the gradient there.
pub fn gains(classifier: &Classifier, prefix: &Prefix, rows: &[Labelled], length: usize, loss: Loss) -> Vec<Vec<f32>> {
    let gains = embedding_gradient(classifier, prefix, rows, length, loss).matmul(&classifier.model.embeddings().tr());
    gains.unbind(0).iter().map(download).collect()
}
