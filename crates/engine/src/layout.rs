//! Sequences laid end to end, with no padding between them. All of this happens on the host.

use itertools::Itertools;
use std::{ops::Range, sync::Arc};

#[derive(Clone, Debug)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// Its past: the rows of the pass's past keys and values that it attends to first.
    /// Two pasts are the same or do not overlap.
    pub past: Range<usize>,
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
pub enum Queries {
    All,
    Reads,
}

/// One sequence's place in its pack.
#[derive(Debug)]
pub struct Span {
    /// Its index among the sequences that were packed.
    pub sequence: usize,
    pub past: Range<usize>,
    /// The row in the pack of each of its tokens.
    pub path: Vec<usize>,
    /// How many of its keys, the past's included, are those of the span before it.
    pub shared_keys: usize,
    /// The rows that it adds to the pack, which end its path.
    pub own: Range<usize>,
    /// Its rows among the pack's outputs.
    pub reads: Range<usize>,
}

impl Span {
    pub fn keys(&self) -> usize {
        self.past.len() + self.path.len()
    }

    pub fn queries(&self, queried: Queries) -> Range<usize> {
        if queried == Queries::All { self.own.clone() } else { self.reads.clone() }
    }

    /// How many of its keys, from the first, a query sees. This is the causal mask: its queries are its last keys.
    pub fn keys_seen(&self, queried: Queries, query: usize) -> usize {
        self.keys() - (self.queries(queried).end - 1 - query)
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
    /// The rows of the pass's pasts that any sequence attends to, in this pack or another.
    pub past_rows: usize,
    /// No sequence of the model has more keys.
    pub positions: usize,
    /// Each row's token, and its position.
    pub(crate) tokens: Vec<(u32, usize)>,
    pub(crate) rows: [usize; 2],
}

impl Layout {
    /// The rows that a block computes, padding included.
    pub fn rows(&self, queried: Queries) -> usize {
        self.rows[queried as usize]
    }

    /// The same without the padding.
    pub fn used_rows(&self, queried: Queries) -> usize {
        used_rows(&self.spans, queried)
    }

    /// The keys and values that attention draws on are the pack's own, and then the pasts'.
    pub fn memory_rows(&self) -> usize {
        self.rows(Queries::All) + self.past_rows
    }

    /// A sequence's keys in order, as rows among those.
    pub fn keys_of<'a>(&self, span: &'a Span) -> impl Iterator<Item = usize> + use<'a> {
        let tokens = self.rows(Queries::All);
        span.past.clone().map(move |row| tokens + row).chain(span.path.iter().copied())
    }

    pub fn most_keys(&self) -> usize {
        self.spans.iter().map(Span::keys).max().unwrap_or(0)
    }

    pub fn most_queries(&self, queried: Queries) -> usize {
        self.spans.iter().map(|span| span.queries(queried).len()).max().unwrap_or(0)
    }

    /// The index of each of its sequences among those that were packed.
    pub fn sequences(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().map(|span| span.sequence)
    }
}

pub(crate) fn used_rows(spans: &[Span], queried: Queries) -> usize {
    spans.last().map_or(0, |span| span.queries(queried).end)
}

/// `laid` is the index of each sequence, pack after pack. This gives the place of each among those.
pub fn given_order(laid: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    laid.into_iter().enumerate().sorted_by_key(|&(_, sequence)| sequence).map(|(place, _)| place)
}
