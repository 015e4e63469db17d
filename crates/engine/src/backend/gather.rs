//! Picking rows out of a tensor, with a gradient that is summed in a fixed order.

use crate::bridge::with_backward;
use crate::stage::Stage;
use crate::tensors::pick;
use itertools::Itertools;
use tch::Tensor;

/// Padding is summed too, and thrown away. It is spread over segments of this length, since one thread sums each.
const PADDING_SEGMENT: usize = 32;

pub struct Gather {
    pub rows: Tensor,
    segments: Option<Segments>,
}

/// The picks in the order of the rows that they pick, and where each row's picks start.
struct Segments {
    order: Tensor,
    offsets: Tensor,
    sources: i64,
}

impl Gather {
    /// Its gradient is libtorch's own, which on a GPU sorts the indices every time.
    pub fn plain(rows: &[Option<usize>], stage: &mut Stage) -> Gather {
        Gather { rows: stage.put(&indices(rows).collect_vec(), &[rows.len()]), segments: None }
    }

    /// Its gradient is one sum over segments, which the host sorts once for all the blocks.
    pub fn by_segments(rows: &[Option<usize>], sources: usize, stage: &mut Stage) -> Gather {
        let source = |pick: usize| rows[pick].unwrap_or(sources);
        let order = (0..rows.len()).sorted_by_key(|&pick| source(pick)).collect_vec();
        let start_of = |row: usize| order.partition_point(|&pick| source(pick) < row);
        let padding = (start_of(sources)..).step_by(PADDING_SEGMENT).take(rows.len() / PADDING_SEGMENT + 1);
        let offsets = (0..sources).map(start_of).chain(padding.map(|start| start.min(rows.len())));

        let all = indices(rows).chain(order.iter().copied().chain(offsets).map(|it| it as i64)).collect_vec();
        let all = stage.put(&all, &[all.len()]);
        let [sources, picks] = [sources, rows.len()].map(|count| stage.constant(count) as i64);
        let (order, offsets) = (all.narrow(0, picks, picks), all.slice(0, 2 * picks, None, 1));
        Gather { rows: all.narrow(0, 0, picks), segments: Some(Segments { order, offsets, sources }) }
    }

    /// `x` is a matrix.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        match &self.segments {
            _ if !x.requires_grad() => x.index_select(0, &self.rows),
            None => pick(x, &self.rows),
            Some(Segments { order, offsets, sources }) => {
                let (order, offsets, sources) = (order.shallow_clone(), offsets.shallow_clone(), *sources);
                with_backward(x.detach().index_select(0, &self.rows), [x], move |gradient| {
                    [segment_sums(&gradient.contiguous(), &order, &offsets).narrow(0, 0, sources)]
                })
            }
        }
    }
}

fn indices(rows: &[Option<usize>]) -> impl Iterator<Item = i64> {
    rows.iter().map(|row| row.unwrap_or(0) as i64)
}

fn segment_sums(rows: &Tensor, order: &Tensor, offsets: &Tensor) -> Tensor {
    const SUM: i64 = 0;
    Tensor::internal_embedding_bag_forward_only(rows, order, offsets, false, SUM, false, None::<Tensor>, false, -1).0
}
