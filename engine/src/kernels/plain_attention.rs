//! Attention in tensor operations. The pack's sequences are padded here, and only here.

use super::attention::Attention;
use crate::pack::{Asking, Pack};
use crate::tensors::{pick, upload};
use tch::{Device, Kind, Tensor};

/// A pack's sequences as rows of a rectangle. It is the same for every layer.
pub struct Padded {
    /// `[sequences, keys]`, into the tokens and then the contexts.
    keys: Tensor,
    /// `[sequences, queries]`
    queries: Tensor,
    /// `[sequences, 1, queries, keys]`: true where a key lies in a query's future.
    hidden: Tensor,
    /// For each query of the pack, its place in the rectangle.
    places: Tensor,
}

impl Padded {
    pub fn new(pack: &Pack, asking: Asking, device: Device) -> Padded {
        let spans = &pack.spans;
        let most_keys = spans.iter().map(|span| span.keys()).max().unwrap_or(0);
        let most_queries = spans.iter().map(|span| span.queries(asking).len()).max().unwrap_or(0);
        let (mut keys, mut queries, mut last_seen) = (Vec::new(), Vec::new(), Vec::new());
        let mut places = vec![0; pack.rows(asking)];
        for span in spans.iter() {
            let contexts = span.context.clone().map(|row| pack.rows(Asking::All) + row);
            let own_keys = contexts.chain(span.path.iter().copied());
            keys.extend(own_keys.chain(std::iter::repeat(span.path[0])).take(most_keys).map(|key| key as i64));
            let own = span.queries(asking);
            for slot in 0..most_queries {
                if slot < own.len() {
                    places[own.start + slot] = queries.len() as i64;
                }
                // Padding repeats the last query, so that no row of weights is empty.
                let slot = slot.min(own.len() - 1);
                queries.push((own.start + slot) as i64);
                last_seen.push((span.keys() - own.len() + slot) as i64);
            }
        }
        let count = spans.len() as i64;
        let key_numbers = Tensor::arange(most_keys as i64, (Kind::Int64, device));
        Padded {
            keys: upload(&keys, device).view([count, -1]),
            queries: upload(&queries, device).view([count, -1]),
            hidden: upload(&last_seen, device).view([count, 1, -1, 1]).lt_tensor(&key_numbers),
            places: upload(&places, device),
        }
    }
}

pub fn attend(attention: &Attention, queries: &Tensor, keys_values: &Tensor, contexts: &Tensor) -> Tensor {
    let padded = attention.pack.padded(attention.asking);
    let head_width = queries.size()[1] / attention.heads as i64;
    // [sequences, heads, n, d]. Where keys have fewer heads, each stands for several.
    let by_head = |x: &Tensor| {
        let own = x.unflatten(-1, [-1, head_width]).transpose(1, 2);
        own.unsqueeze(2).expand([-1, -1, attention.heads as i64 / own.size()[1], -1, -1], false).flatten(1, 2)
    };
    let memory = Tensor::cat(&[&keys_values.to_kind(Kind::Float), contexts], 0);
    let memory = pick(&memory, &padded.keys).chunk(2, -1);
    let (keys, values) = (by_head(&memory[0]), by_head(&memory[1]));
    let mut weights = weights(&by_head(&pick(&queries.to_kind(Kind::Float), &padded.queries)), &keys, &padded.hidden);

    if let Some(tap) = attention.tap {
        weights = tap(weights);
    }
    if let Some(dropout) = &attention.dropout {
        let numbers = |count: i64| Tensor::arange(count, (Kind::Int64, weights.device()));
        let starts = pick(&dropout.starts, &padded.queries).unsqueeze(1).unsqueeze(-1);
        let within = numbers(attention.heads as i64).view([-1, 1, 1]) * dropout.stride as i64 + numbers(keys.size()[2]);
        weights = &weights * pick(&dropout.table, &(starts + within));
    }
    let mixed = weights.matmul(&values).transpose(1, 2).reshape([-1, queries.size()[1]]);
    pick(&mixed, &padded.places).to_kind(queries.kind())
}

/// `[sequences, heads, queries, keys]`
fn weights(queries: &Tensor, keys: &Tensor, hidden: &Tensor) -> Tensor {
    let scores = queries.matmul(&keys.transpose(-1, -2)) / (queries.size()[3] as f64).sqrt();
    scores.masked_fill(hidden, f64::NEG_INFINITY).softmax(-1, Kind::Float)
}
