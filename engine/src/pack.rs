//! Sequences laid end to end, with no padding between them.
//!
//! A causal model gives the same keys and values to the same start under the same context. So a start that sequences
//! share is computed once: the unchanged words before an attack's edit, a trigger, or a premise.

use crate::kernels::Kernels;
use crate::kernels::plain_attention::Padded;
use crate::runtime::Runtime;
use crate::tensors::upload;
use itertools::Itertools;
use prefixlab_models::MARKER;
use std::{cell::OnceCell, ops::Range, sync::Arc};
use tch::{Device, Tensor};

#[derive(Clone, Debug)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// The rows of the pass's contexts that it attends to first. Two contexts are the same or do not overlap.
    pub context: Range<usize>,
    /// How many of its last positions are read.
    pub reads: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Starts,
    /// For passes in which equal tokens differ: under dropout, or with offsets of their own.
    Nothing,
}

/// Which positions ask a query in a block. In the last one, only those that are read do.
#[derive(Clone, Copy, PartialEq)]
pub enum Asking {
    All,
    Reads,
}

/// One sequence's place in its pack.
#[derive(Debug)]
pub struct Span {
    /// Its index among the sequences that were packed.
    pub sequence: usize,
    pub context: Range<usize>,
    /// The row in the pack of each of its tokens.
    pub path: Vec<usize>,
    /// How many of its keys, the context's included, are those of the span before it.
    pub shared_keys: usize,
    /// The rows that it adds to the pack, which end its path.
    pub own: Range<usize>,
    /// Its rows among the pack's outputs.
    pub reads: Range<usize>,
}

impl Span {
    pub fn keys(&self) -> usize {
        self.context.len() + self.path.len()
    }

    pub fn queries(&self, asking: Asking) -> Range<usize> {
        if asking == Asking::All { self.own.clone() } else { self.reads.clone() }
    }
}

pub struct Pack {
    pub spans: Arc<[Span]>,
    pub(crate) device: Device,
    /// The marker is −1, the last row of the embeddings.
    pub(crate) tokens: Tensor,
    pub(crate) positions: Tensor,
    /// The row of each position that is read.
    pub(crate) reads: Tensor,
    padded: [OnceCell<Padded>; 2],
}

impl Pack {
    /// Cuts sequences into packs of about equal size. [`in_given_order`] undoes the order in which they are laid.
    pub fn all<'a>(sequences: &'a [Sequence], sharing: Sharing, runtime: Runtime) -> impl Iterator<Item = Pack> + 'a {
        let order = match sharing {
            Sharing::Starts => {
                (0..sequences.len()).sorted_by_key(|&i| (sequences[i].context.start, sequences[i].tokens))
            }
            Sharing::Nothing => (0..sequences.len()).sorted_by_key(|&i| sequences[i].context.start),
        };
        // In sorted order, a sequence shares its longest start with the one just before it.
        let mut laid = order.map(|index| (index, 0)).collect_vec();
        for next in (1..laid.len()).filter(|_| sharing == Sharing::Starts) {
            laid[next].1 = shared_start(&sequences[laid[next - 1].0], &sequences[laid[next].0]);
        }
        cut(sequences, &laid, runtime).into_iter().map(move |range| Pack::new(sequences, &laid[range], runtime.device))
    }

    /// `laid` is each sequence's index, and the tokens that it shares with the one before.
    fn new(sequences: &[Sequence], laid: &[(usize, usize)], device: Device) -> Pack {
        let (mut tokens, mut positions, mut reads) = (Vec::new(), Vec::new(), Vec::new());
        let mut spans: Vec<Span> = Vec::new();
        for &(index, shared) in laid {
            let Sequence { tokens: ids, context, reads: read_count } = &sequences[index];
            let neighbour = spans.last().filter(|span| span.context == *context);
            let mut path = neighbour.map_or(Vec::new(), |span| span.path[..shared].to_vec());
            let shared_keys = neighbour.map_or(0, |_| context.len() + shared);
            let own = tokens.len()..tokens.len() + ids.len() - path.len();
            tokens.extend(ids[path.len()..].iter().map(|&id| if id == MARKER { -1 } else { i64::from(id) }));
            positions.extend((path.len()..ids.len()).map(|place| (context.len() + place) as i64));
            path.extend(own.clone());
            reads.extend((own.end - read_count..own.end).map(|row| row as i64));
            let reads = reads.len() - read_count..reads.len();
            spans.push(Span { sequence: index, context: context.clone(), path, shared_keys, own, reads });
        }
        let [tokens, positions, reads] = [tokens, positions, reads].map(|mut rows| {
            rows.resize(bucket(rows.len()), 0);
            upload(&rows, device)
        });
        Pack { spans: spans.into(), device, tokens, positions, reads, padded: Default::default() }
    }

    /// The rows that a block computes, padding included.
    pub fn rows(&self, asking: Asking) -> usize {
        if asking == Asking::All { self.tokens.numel() } else { self.reads.numel() }
    }

    /// The same without the padding.
    pub fn used_rows(&self, asking: Asking) -> usize {
        self.spans.last().map_or(0, |span| span.queries(asking).end)
    }

    pub(crate) fn padded(&self, asking: Asking) -> &Padded {
        self.padded[asking as usize].get_or_init(|| Padded::new(self, asking, self.device))
    }
}

/// Positions that are read are never shared, so each sequence has rows of its own for them.
fn shared_start(before: &Sequence, next: &Sequence) -> usize {
    let common = before.tokens.iter().zip(next.tokens).take_while(|(a, b)| a == b).count();
    if before.context == next.context { common.min(next.tokens.len() - next.reads) } else { 0 }
}

fn cut(sequences: &[Sequence], laid: &[(usize, usize)], runtime: Runtime) -> Vec<Range<usize>> {
    let own = |&(index, shared): &(usize, usize)| sequences[index].tokens.len() - shared;
    let total: usize = laid.iter().map(own).sum();
    let share = total.div_ceil(total.div_ceil(runtime.pack_tokens).max(1));
    let mut packs: Vec<Range<usize>> = Vec::new();
    let (mut tokens, mut longest) = (0, 0);
    for (place, entry) in laid.iter().enumerate() {
        let keys = sequences[entry.0].context.len() + sequences[entry.0].tokens.len();
        longest = keys.max(longest);
        // Plain attention pads every sequence to the longest, so one long text must not join many short ones.
        let pads_too_much = |count: usize| {
            runtime.kernels == Kernels::Plain && count * longest * longest.max(64) > 256 * runtime.pack_tokens
        };
        match packs.last_mut().filter(|pack| tokens < share && !pads_too_much(pack.len() + 1)) {
            Some(pack) => pack.end += 1,
            None => {
                packs.push(place..place + 1);
                (tokens, longest) = (0, keys);
            }
        }
        tokens += own(entry);
    }
    packs
}

/// CPU kernels are compiled and kept for each shape, so row counts are rounded up, by at most 3% beyond 256.
fn bucket(rows: usize) -> usize {
    rows.next_multiple_of((rows.next_power_of_two() / 64).max(8))
}

/// Joins one row for each span, pack after pack, into the order in which the sequences were given.
pub fn in_given_order(parts: &[Tensor], laid: impl IntoIterator<Item = usize>) -> Tensor {
    let places = laid.into_iter().enumerate().sorted_by_key(|&(_, sequence)| sequence).map(|(place, _)| place as i64);
    crate::tensors::pick(&Tensor::cat(parts, 0), &upload(&places.collect_vec(), parts[0].device()))
}
