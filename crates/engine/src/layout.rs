//! Sequences laid end to end, with no padding between them. All of this happens on the host.
//!
//! A causal model gives the same keys and values to the same start under the same context. So a start that sequences
//! share is computed once: the unchanged words before an attack's edit, a trigger, or a premise.

use crate::model::Model;
use itertools::Itertools;
use std::{ops::Range, sync::Arc};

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

/// What a pack is for. Its size and the form of its attention follow from that.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A pass with no gradient.
    Scoring,
    Gradient,
    /// A gradient, with dropout on the attention weights.
    Dropout,
    /// A pass whose last attention weights are tapped.
    Maps,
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

    /// How many of its keys, from the first, a query sees. This is the causal mask: its queries are its last keys.
    pub fn keys_seen(&self, asking: Asking, query: usize) -> usize {
        self.keys() - (self.queries(asking).end - 1 - query)
    }
}

/// The sizes of a pack that is being filled.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub sequences: usize,
    /// Those that are computed.
    pub tokens: usize,
    /// Of all its sequences, with what they share counted for each.
    pub keys: usize,
    pub most_keys: usize,
}

/// The sequences of one pack.
pub struct Layout {
    pub spans: Arc<[Span]>,
    pub purpose: Purpose,
    /// The rows of the pass's contexts that any sequence attends to, in this pack or another.
    pub context_rows: usize,
    /// No sequence of the model has more keys.
    pub positions: usize,
    /// Each row's token, and its position.
    pub(crate) tokens: Vec<(u32, usize)>,
    rows: [usize; 2],
}

impl Layout {
    /// Cuts sequences into packs of about equal size. [`given_order`] undoes the order in which they are laid.
    pub fn all<'a>(
        model: &'a Model,
        sequences: &'a [Sequence],
        sharing: Sharing,
        purpose: Purpose,
    ) -> impl Iterator<Item = Layout> + 'a {
        let context = |index: usize| (sequences[index].context.start, sequences[index].context.end);
        let order = match sharing {
            Sharing::Starts => (0..sequences.len()).sorted_by_key(|&i| (context(i), sequences[i].tokens)),
            Sharing::Nothing => (0..sequences.len()).sorted_by_key(|&i| context(i)),
        };
        // In sorted order, a sequence shares its longest start with the one just before it.
        let mut laid = order.map(|index| (index, 0)).collect_vec();
        for next in (1..laid.len()).filter(|_| sharing == Sharing::Starts) {
            laid[next].1 = shared_start(&sequences[laid[next - 1].0], &sequences[laid[next].0]);
        }
        let context_rows = sequences.iter().map(|sequence| sequence.context.end).max().unwrap_or(0);
        cut(model, sequences, &laid, purpose).into_iter().map(move |range| {
            let (spans, tokens) = lay(sequences, &laid[range]);
            let rows = [Asking::All, Asking::Reads]
                .map(|asking| model.runtime.backend.bucket(used_rows(&spans, asking), purpose));
            Layout { spans: spans.into(), purpose, context_rows, positions: model.config.positions, tokens, rows }
        })
    }

    /// The rows that a block computes, padding included.
    pub fn rows(&self, asking: Asking) -> usize {
        self.rows[asking as usize]
    }

    /// The same without the padding.
    pub fn used_rows(&self, asking: Asking) -> usize {
        used_rows(&self.spans, asking)
    }

    /// The keys and values that attention draws on are the pack's own, and then the contexts'.
    pub fn memory_rows(&self) -> usize {
        self.rows(Asking::All) + self.context_rows
    }

    /// A sequence's keys in order, as rows among those.
    pub fn keys_of<'a>(&self, span: &'a Span) -> impl Iterator<Item = usize> + use<'a> {
        let tokens = self.rows(Asking::All);
        span.context.clone().map(move |row| tokens + row).chain(span.path.iter().copied())
    }

    pub fn most_keys(&self) -> usize {
        self.spans.iter().map(Span::keys).max().unwrap_or(0)
    }

    pub fn most_queries(&self, asking: Asking) -> usize {
        self.spans.iter().map(|span| span.queries(asking).len()).max().unwrap_or(0)
    }

    /// The index of each of its sequences among those that were packed.
    pub fn sequences(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().map(|span| span.sequence)
    }
}

pub(crate) fn used_rows(spans: &[Span], asking: Asking) -> usize {
    spans.last().map_or(0, |span| span.queries(asking).end)
}

/// `laid` is each sequence's index, and the tokens that it shares with the one before.
fn lay(sequences: &[Sequence], laid: &[(usize, usize)]) -> (Vec<Span>, Vec<(u32, usize)>) {
    let (mut spans, mut tokens) = (Vec::<Span>::new(), Vec::new());
    for &(index, shared) in laid {
        let Sequence { tokens: ids, context, reads } = &sequences[index];
        let neighbour = spans.last().filter(|span| span.context == *context);
        let mut path = neighbour.map_or(Vec::new(), |span| span.path[..shared].to_vec());
        let shared_keys = neighbour.map_or(0, |_| context.len() + shared);
        let own = tokens.len()..tokens.len() + ids.len() - path.len();
        tokens.extend(ids.iter().copied().zip(context.len()..).skip(path.len()));
        path.extend(own.clone());
        let first_read = used_rows(&spans, Asking::Reads);
        let reads = first_read..first_read + reads;
        spans.push(Span { sequence: index, context: context.clone(), path, shared_keys, own, reads });
    }
    (spans, tokens)
}

/// Positions that are read are never shared, so each sequence has rows of its own for them.
fn shared_start(before: &Sequence, next: &Sequence) -> usize {
    let common = before.tokens.iter().zip(next.tokens).take_while(|(a, b)| a == b).count();
    if before.context == next.context { common.min(next.tokens.len() - next.reads) } else { 0 }
}

fn cut(model: &Model, sequences: &[Sequence], laid: &[(usize, usize)], purpose: Purpose) -> Vec<Range<usize>> {
    let (backend, pack_tokens) = (model.runtime.backend, model.pack_tokens(purpose));
    let own = |&(index, shared): &(usize, usize)| sequences[index].tokens.len() - shared;
    let total: usize = laid.iter().map(own).sum();
    let share = total.div_ceil(total.div_ceil(pack_tokens).max(1));
    let (mut packs, mut extent) = (Vec::<Range<usize>>::new(), Extent::default());
    for (place, entry) in laid.iter().enumerate() {
        let keys = sequences[entry.0].context.len() + sequences[entry.0].tokens.len();
        let with_it = |before: Extent| Extent {
            sequences: before.sequences + 1,
            tokens: before.tokens + own(entry),
            keys: before.keys + keys,
            most_keys: before.most_keys.max(keys),
        };
        let fits = extent.tokens < share && backend.admits(with_it(extent), purpose, model.heads(), pack_tokens);
        match packs.last_mut().filter(|_| fits) {
            Some(pack) => pack.end += 1,
            None => {
                packs.push(place..place + 1);
                extent = Extent::default();
            }
        }
        extent = with_it(extent);
    }
    packs
}

/// `laid` is the index of each sequence, pack after pack. This gives the place of each among those.
pub fn given_order(laid: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    laid.into_iter().enumerate().sorted_by_key(|&(_, sequence)| sequence).map(|(place, _)| place)
}
