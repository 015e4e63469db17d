//! A [`Layout`] on the device: all that the forward pass reads of some sequences.

use crate::backend::attention::Attention;
use crate::backend::gather::Gather;
use crate::layout::{Asking, Layout, Purpose, Sequence, Sharing, given_order};
use crate::model::Model;
use crate::stage::Stage;
use crate::tensors::{pick, upload};
use itertools::Itertools;
use prefixlab_models::MARKER;
use tch::Tensor;

pub struct Pack {
    pub layout: Layout,
    /// As rows of the embeddings, whose last is the marker's.
    pub(crate) tokens: Tensor,
    pub(crate) positions: Tensor,
    /// The row of each position that is read.
    pub(crate) reads: Gather,
    /// For each way of [`Asking`].
    pub(crate) attention: [Box<dyn Attention>; 2],
}

impl Pack {
    /// For passes that are not repeated. Each pack is staged when it is reached.
    pub fn all<'a>(
        model: &'a Model,
        sequences: &'a [Sequence],
        sharing: Sharing,
        purpose: Purpose,
    ) -> impl Iterator<Item = Pack> + 'a {
        Layout::all(model, sequences, sharing, purpose)
            .map(|layout| Pack::stage(model, layout, 1, &mut Stage::once(model.runtime.device)))
    }

    /// `passes` is how often it will go through the model. A replayed pass runs no code that could count it.
    pub fn stage(model: &Model, layout: Layout, passes: usize, stage: &mut Stage) -> Pack {
        model.count_tokens(passes * layout.used_rows(Asking::All));
        let (backend, rows) = (model.runtime.backend, layout.rows(Asking::All));
        let padded = || layout.tokens.iter().copied().pad_using(rows, |_| (0, 0));
        let tokens = padded().map(|(id, _)| if id == MARKER { model.config.vocabulary as i64 } else { id.into() });
        let both = stage.put(&tokens.chain(padded().map(|(_, position)| position as i64)).collect_vec(), &[2, rows]);

        let reads = layout.spans.iter().flat_map(|span| span.own.end - span.reads.len()..span.own.end);
        let reads = reads.map(Some).pad_using(layout.rows(Asking::Reads), |_| None).collect_vec();
        stage.constant(layout.context_rows);
        Pack {
            tokens: both.get(0),
            positions: both.get(1),
            reads: backend.gather(&reads, rows, layout.purpose, stage),
            attention: [Asking::All, Asking::Reads].map(|it| backend.attention(&layout, it, model.heads(), stage)),
            layout,
        }
    }

    /// What a pass gave at the positions that are read, without the padding.
    pub fn used(&self, at_reads: &Tensor) -> Tensor {
        at_reads.narrow(0, 0, self.layout.used_rows(Asking::Reads) as i64)
    }
}

/// Joins one row for each sequence, pack after pack, into the order in which the sequences were given.
pub fn in_given_order(parts: &[Tensor], laid: impl IntoIterator<Item = usize>) -> Tensor {
    let places = given_order(laid).map(|place| place as i64).collect_vec();
    pick(&Tensor::cat(parts, 0), &upload(&places, parts[0].device()))
}
