//! A small pack as one sequence, under a mask that keeps its texts apart. Nothing is gathered, and the shapes depend
//! only on the counts of rows.

use crate::backend::Heads;
use crate::backend::attention::{Attention, Weighting, keys_and_values, stage_mask, weights};
use crate::bridge::gpu;
use crate::layout::{Layout, Purpose, Queries};
use crate::stage::Stage;
use tch::Tensor;

pub struct Masked {
    heads: Heads,
    /// `[queries, at least tokens + pasts]`
    mask: Tensor,
    /// Under dropout: each key's number within its own sequence, and a bound on those.
    key_numbers: Option<(Tensor, i64)>,
}

impl Masked {
    pub fn stage(layout: &Layout, queried: Queries, heads: Heads, stage: &mut Stage) -> Masked {
        let seen = layout.spans.iter().flat_map(|span| {
            span.queries(queried).map(move |query| (query, layout.keys_of(span).take(span.keys_seen(queried, query))))
        });
        let mask = stage_mask([layout.rows(queried), layout.memory_rows()], seen, stage);
        let key_numbers = (layout.purpose == Purpose::Dropout).then(|| {
            let mut numbers = vec![0; layout.memory_rows()];
            for (key, number) in layout.spans.iter().flat_map(|span| layout.keys_of(span).zip(0i64..)) {
                numbers[key] = number;
            }
            let bound = layout.most_keys().next_power_of_two().max(128).min(layout.positions);
            (stage.put(&numbers, &[numbers.len()]), stage.constant(bound) as i64)
        });
        Masked { heads, mask, key_numbers }
    }
}

impl Attention for Masked {
    fn apply(&self, queries: &Tensor, keys_values: &Tensor, past_kv: &Tensor, weighting: Weighting) -> Tensor {
        let (heads, kind) = (self.heads.count as i64, queries.kind());
        let memory = Tensor::cat(&[keys_values, &past_kv.to_kind(kind)], 0);
        let [keys, values] = keys_and_values(&memory, heads, self.heads.width as i64); // [keys, heads, d]
        let queries = queries.unflatten(1, [heads, -1]);
        let mask = self.mask.to_kind(kind).narrow(1, 0, memory.size()[0]);

        let Some((dropout, (key_numbers, bound))) = weighting.dropout.zip(self.key_numbers.as_ref()) else {
            let mask = mask.expand([1, heads, -1, -1], false);
            let inputs = [queries, keys, values].map(|x| x.unsqueeze(0));
            return gpu::masked_attention(inputs.each_ref(), &mask).view([-1, heads * self.heads.width as i64]);
        };
        // The fused kernel cannot be given a dropout mask, so here the weights are written out.
        let [queries, keys, values] = [queries, keys, values].map(|x| x.transpose(0, 1));
        let factors = dropout.factors(&dropout.starts, heads, *bound).index_select(2, key_numbers);
        (weights(&queries, &keys, &mask) * factors.transpose(0, 1)).bmm(&values).transpose(0, 1).flatten(1, 2)
    }
}
