//! Cuts sequences into packs, and stages them for the forward pass.
//!
//! A causal model gives the same keys and values to the same start under the same past. So a start that sequences
//! share is computed once: the unchanged words before an attack's edit, a trigger, or a premise.

use super::Model;
use crate::layout::{Extent, Layout, Purpose, Queries, Sequence, Sharing, Span, used_rows};
use crate::pack::Pack;
use crate::stage::Stage;
use itertools::Itertools;
use prefixlab_models::MARKER;
use std::ops::Range;

impl Model {
    /// Cuts sequences into packs of about equal size. [`crate::layout::given_order`] undoes the order in which they are laid.
    pub fn layouts<'a>(
        &'a self,
        sequences: &'a [Sequence],
        sharing: Sharing,
        purpose: Purpose,
    ) -> impl Iterator<Item = Layout> + 'a {
        let past = |index: usize| (sequences[index].past.start, sequences[index].past.end);
        let order = match sharing {
            Sharing::Starts => (0..sequences.len()).sorted_by_key(|&i| (past(i), sequences[i].tokens)),
            Sharing::Nothing => (0..sequences.len()).sorted_by_key(|&i| past(i)),
        };
        // In sorted order, a sequence shares its longest start with the one just before it.
        let mut laid = order.map(|index| (index, 0)).collect_vec();
        for next in (1..laid.len()).filter(|_| sharing == Sharing::Starts) {
            laid[next].1 = shared_start(&sequences[laid[next - 1].0], &sequences[laid[next].0]);
        }
        let past_rows = sequences.iter().map(|sequence| sequence.past.end).max().unwrap_or(0);
        cut(self, sequences, &laid, purpose).into_iter().map(move |range| {
            let (spans, tokens) = lay(sequences, &laid[range]);
            let rows = [Queries::All, Queries::Reads]
                .map(|queried| self.runtime.backend.bucket(used_rows(&spans, queried), purpose));
            Layout {
                spans: spans.into(),
                purpose,
                past_rows,
                positions: self.config.max_position_embeddings,
                tokens,
                rows,
            }
        })
    }

    /// For passes that are not repeated. Each pack is staged when it is reached.
    pub fn packs<'a>(
        &'a self,
        sequences: &'a [Sequence],
        sharing: Sharing,
        purpose: Purpose,
    ) -> impl Iterator<Item = Pack> + 'a {
        self.layouts(sequences, sharing, purpose)
            .map(|layout| self.stage_pack(layout, 1, &mut Stage::once(self.runtime.device)))
    }

    /// `passes` is how often it will go through the model. A replayed pass runs no code that could count it.
    pub fn stage_pack(&self, layout: Layout, passes: usize, stage: &mut Stage) -> Pack {
        self.tokens.set(self.tokens.get() + (passes * layout.used_rows(Queries::All)) as u64);
        let (backend, rows) = (self.runtime.backend, layout.rows(Queries::All));
        let padded = || layout.tokens.iter().copied().pad_using(rows, |_| (0, 0));
        let tokens = padded().map(|(id, _)| if id == MARKER { self.config.vocabulary as i64 } else { id.into() });
        let both = stage.put(&tokens.chain(padded().map(|(_, position)| position as i64)).collect_vec(), &[2, rows]);

        let reads = layout.spans.iter().flat_map(|span| span.own.end - span.reads.len()..span.own.end);
        let reads = reads.map(Some).pad_using(layout.rows(Queries::Reads), |_| None).collect_vec();
        stage.constant(layout.past_rows);
        Pack {
            tokens: both.get(0),
            positions: both.get(1),
            reads: backend.gather(&reads, rows, layout.purpose, stage),
            attention: [Queries::All, Queries::Reads].map(|it| backend.attention(&layout, it, self.heads(), stage)),
            layout,
        }
    }
}

/// `laid` is each sequence's index, and the tokens that it shares with the one before.
fn lay(sequences: &[Sequence], laid: &[(usize, usize)]) -> (Vec<Span>, Vec<(u32, usize)>) {
    let (mut spans, mut tokens) = (Vec::<Span>::new(), Vec::new());
    for &(index, shared) in laid {
        let Sequence { tokens: ids, past, reads } = &sequences[index];
        let neighbour = spans.last().filter(|span| span.past == *past);
        let mut path = neighbour.map_or(Vec::new(), |span| span.path[..shared].to_vec());
        let shared_keys = neighbour.map_or(0, |_| past.len() + shared);
        let own = tokens.len()..tokens.len() + ids.len() - path.len();
        tokens.extend(ids.iter().copied().zip(past.len()..).skip(path.len()));
        path.extend(own.clone());
        let first_read = used_rows(&spans, Queries::Reads);
        let reads = first_read..first_read + reads;
        spans.push(Span { sequence: index, past: past.clone(), path, shared_keys, own, reads });
    }
    (spans, tokens)
}

/// Positions that are read are never shared, so each sequence has rows of its own for them.
fn shared_start(before: &Sequence, next: &Sequence) -> usize {
    let common = before.tokens.iter().zip(next.tokens).take_while(|(a, b)| a == b).count();
    if before.past == next.past { common.min(next.tokens.len() - next.reads) } else { 0 }
}

fn cut(model: &Model, sequences: &[Sequence], laid: &[(usize, usize)], purpose: Purpose) -> Vec<Range<usize>> {
    let (backend, pack_tokens) = (model.runtime.backend, model.pack_tokens(purpose));
    let own = |&(index, shared): &(usize, usize)| sequences[index].tokens.len() - shared;
    let total: usize = laid.iter().map(own).sum();
    let share = total.div_ceil(total.div_ceil(pack_tokens).max(1));
    let (mut packs, mut extent) = (Vec::<Range<usize>>::new(), Extent::default());
    for (place, entry) in laid.iter().enumerate() {
        let keys = sequences[entry.0].past.len() + sequences[entry.0].tokens.len();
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
