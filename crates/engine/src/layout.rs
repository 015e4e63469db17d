//! Sequences laid end to end, with no padding between them. All of this happens on the host.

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
    pub(crate) rows: [usize; 2],
}

impl Layout {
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

/// `laid` is the index of each sequence, pack after pack. This gives the place of each among those.
pub fn given_order(laid: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    laid.into_iter().enumerate().sorted_by_key(|&(_, sequence)| sequence).map(|(place, _)| place)
}
