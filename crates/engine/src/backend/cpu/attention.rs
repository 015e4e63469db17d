//! Attention on the CPU, over each sequence's real length and with no copy of a past per sequence.
//!
//! A thread takes whole heads, so no two write the same column and the sums do not depend on the thread count.
//! Queries go sixteen at a time, one to a lane, which makes the softmax a plain loop over the keys.

use super::lanes::{
    BLOCK, Buffer, LANES, Lanes, Number, Strided, View, add_product, convert, exp, for_kind, keep_loop_scalar, lanes,
};
use crate::backend::attention::{Attention, Weighting};
use crate::bridge::{parallel_for, with_backward};
use crate::layout::{Queries, Span, used_rows};
use crate::tensors::download;
use multiversion::multiversion;
use std::{ops::Range, sync::Arc};
use tch::Tensor;

pub struct Unpadded {
    pub spans: Arc<[Span]>,
    pub queried: Queries,
    pub heads: usize,
}

impl Attention for Unpadded {
    fn apply(&self, queries: &Tensor, keys_values: &Tensor, past_kv: &Tensor, weighting: Weighting) -> Tensor {
        let call = Call {
            spans: self.spans.clone(),
            queried: self.queried,
            heads: self.heads,
            inputs: [queries, keys_values, past_kv].map(Tensor::detach),
            reaches_tokens: queries.requires_grad() || keys_values.requires_grad(),
            dropout: weighting.dropout.map(|it| (it.table.view([1, -1]), download(&it.starts), it.stride)),
        };
        for_kind!(queries.kind(), run(call, [queries, keys_values, past_kv]))
    }
}

fn run<T: Number>(call: Call, inputs: [&Tensor; 3]) -> Tensor {
    with_backward(call.forward::<T>(), inputs, move |gradient| call.backward::<T>(&gradient))
}

/// All that the backward pass needs. It computes the weights again.
struct Call {
    spans: Arc<[Span]>,
    queried: Queries,
    heads: usize,
    inputs: [Tensor; 3],
    /// Whether the tokens want a gradient. In the first block often only the pasts do.
    reaches_tokens: bool,
    dropout: Option<(Tensor, Vec<i64>, usize)>,
}

/// The same, as threads may share it.
struct Operands<'a, T> {
    spans: &'a [Span],
    queried: Queries,
    width: usize,
    head_width: usize,
    /// How many heads share one head of keys and values.
    group: usize,
    queries: View<'a, T>,
    keys_values: View<'a, T>,
    past_kv: View<'a, f32>,
    dropout: Option<(View<'a, f32>, &'a [i64], usize)>,
}

struct Gradients<'a, T> {
    reaches_tokens: bool,
    output: View<'a, T>,
    queries: View<'a, T>,
    keys_values: View<'a, T>,
    past_kv: View<'a, f32>,
}

impl Call {
    fn inputs<T: Number>(&self) -> Operands<'_, T> {
        let [queries, keys_values, past_kv] = &self.inputs;
        let width = queries.size()[1] as usize;
        Operands {
            spans: &self.spans,
            queried: self.queried,
            width,
            head_width: width / self.heads,
            group: 2 * width / keys_values.size()[1] as usize,
            queries: View::of(queries),
            keys_values: View::of(keys_values),
            past_kv: View::of(past_kv),
            dropout: self.dropout.as_ref().map(|(table, starts, stride)| (View::of(table), &starts[..], *stride)),
        }
    }

    /// Zeroes the padding rows of a new tensor. The kernels fill in the rest.
    fn without_padding(&self, blank: Tensor, queried: Queries) -> Tensor {
        let _ = blank.slice(0, used_rows(&self.spans, queried) as i64, None, 1).zero_();
        blank
    }

    fn forward<T: Number>(&self) -> Tensor {
        let output = self.without_padding(self.inputs[0].empty_like(), self.queried);
        let (inputs, rows) = (self.inputs::<T>(), View::of(&output));
        parallel_for(self.heads, 1, |heads| forward(&inputs, &rows, heads));
        output
    }

    fn backward<T: Number>(&self, gradient: &Tensor) -> [Tensor; 3] {
        let [queries, keys_values, past_kv] = &self.inputs;
        // Each head has columns of its own for its keys' gradients, and those of a group are summed afterwards.
        let inputs = self.inputs::<T>();
        let for_all_heads = |memory: &Tensor| {
            memory.new_empty([memory.size()[0], 2 * inputs.width as i64], (memory.kind(), memory.device()))
        };
        let mut results = [
            self.without_padding(queries.empty_like(), self.queried),
            self.without_padding(for_all_heads(keys_values), Queries::All),
            for_all_heads(past_kv).zero_(),
        ];
        let gradient = gradient.contiguous();
        let gradients = Gradients {
            reaches_tokens: self.reaches_tokens,
            output: View::of(&gradient),
            queries: View::of(&results[0]),
            keys_values: View::of(&results[1]),
            past_kv: View::of(&results[2]),
        };
        parallel_for(self.heads, 1, |heads| backward(&inputs, &gradients, heads));
        if !self.reaches_tokens {
            results[..2].fill_with(Tensor::new);
        }
        for by_head in results[1..].iter_mut().filter(|result| inputs.group > 1 && result.defined()) {
            let by_group = by_head.unflatten(1, [-1, inputs.group as i64, inputs.head_width as i64]);
            *by_head = by_group.sum_dim_intlist(2, false, by_head.kind()).flatten(1, -1);
        }
        results
    }
}

/// Rows of one head's width, in f32.
struct Matrix {
    values: Buffer,
    /// Groups of lanes to a row.
    groups: usize,
    width: usize,
}

impl Matrix {
    fn new(rows: usize, width: usize) -> Matrix {
        let groups = width.div_ceil(LANES);
        Matrix { values: Buffer::filled(0.0, rows.next_multiple_of(BLOCK) * groups), groups, width }
    }

    #[inline(always)]
    fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.groups..].as_flattened_mut()[..self.width]
    }

    #[inline(always)]
    fn scalars(&self) -> Strided<'_> {
        Strided { values: self.values.as_flattened(), row_stride: self.groups * LANES, column_stride: 1 }
    }
}

/// Up to sixteen consecutive queries of one sequence, or their output gradients.
struct Tile {
    rows: Range<usize>,
    by_row: Matrix,
    by_lane: Buffer,
}

impl Tile {
    fn new(width: usize) -> Tile {
        Tile { rows: 0..0, by_row: Matrix::new(LANES, width), by_lane: Buffer::filled(0.0, width) }
    }

    #[inline(always)]
    fn load<T: Number>(&mut self, source: &View<T>, rows: Range<usize>, columns: &Range<usize>) {
        for (lane, row) in rows.clone().enumerate() {
            let widened = self.by_row.row(lane);
            convert(widened, source.read(row, columns.clone()));
            fill_lane(&mut self.by_lane, lane, widened);
        }
        self.rows = rows;
    }

    /// `out[key][lane]` = that key's row of `memory` · that lane's row of the tile.
    #[inline(always)]
    fn dot(&self, memory: &Matrix, keys: usize, out: &mut [Lanes]) {
        out[..keys.next_multiple_of(BLOCK)].fill([0.0; LANES]);
        add_product(out, memory.scalars(), &self.by_lane, keys, memory.width, 1);
        out[keys..keys.next_multiple_of(BLOCK)].fill([0.0; LANES]);
    }

    /// `sums[key] += Σ factors[key][lane] · that lane's row`
    #[inline(always)]
    fn scatter(&self, factors: &[Lanes], keys: usize, sums: &mut Matrix) {
        let factors = Strided { values: factors.as_flattened(), row_stride: LANES, column_stride: 1 };
        add_product(&mut sums.values, factors, &self.by_row.values, keys, self.rows.len(), sums.groups);
    }
}

#[inline(always)]
fn fill_lane(groups: &mut [Lanes], lane: usize, values: &[f32]) {
    for (group, value) in groups.iter_mut().zip(values) {
        keep_loop_scalar();
        group[lane] = *value;
    }
}

/// One thread's view of one head.
struct Head<'a, T> {
    inputs: &'a Operands<'a, T>,
    number: usize,
    keys: Matrix,
    values: Matrix,
    queries: Tile,
    /// `[key][lane]`, like the dropout factors.
    weights: Buffer,
    factors: Buffer,
    mixed: Matrix,
}

impl<'a, T: Number> Head<'a, T> {
    fn new(inputs: &'a Operands<T>) -> Head<'a, T> {
        let keys = inputs.spans.iter().map(Span::keys).max().unwrap_or(0).next_multiple_of(BLOCK);
        Head {
            inputs,
            number: 0,
            keys: Matrix::new(keys, inputs.head_width),
            values: Matrix::new(keys, inputs.head_width),
            queries: Tile::new(inputs.head_width),
            weights: Buffer::filled(0.0, keys),
            factors: Buffer::filled(1.0, keys),
            mixed: Matrix::new(LANES, inputs.head_width),
        }
    }

    /// This head's columns among the queries and the keys' gradients (0), or the values' (1).
    #[inline(always)]
    fn columns(&self, half: usize) -> Range<usize> {
        let start = half * self.inputs.width + self.number * self.inputs.head_width;
        start..start + self.inputs.head_width
    }

    /// Loads the sequence's keys and values, apart from the first `kept`, which its neighbour has left in place.
    #[inline(always)]
    fn load(&mut self, span: &Span, kept: usize) {
        let Operands { width, head_width, group, .. } = *self.inputs;
        let columns = [0, 1]
            .map(|half| half * width / group + self.number / group * head_width)
            .map(|start| start..start + head_width);
        for key in kept..span.keys() {
            for (memory, columns) in [&mut self.keys, &mut self.values].into_iter().zip(columns.clone()) {
                match key.checked_sub(span.past.len()) {
                    None => convert(memory.row(key), self.inputs.past_kv.read(span.past.start + key, columns)),
                    Some(token) => convert(memory.row(key), self.inputs.keys_values.read(span.path[token], columns)),
                }
            }
        }
    }

    /// Fills `weights` and `factors` for the tile that starts at query `first`. Returns how many keys it sees.
    #[inline(always)]
    fn weigh(&mut self, span: &Span, first: usize) -> usize {
        let end = span.queries(self.inputs.queried).end;
        let rows = first..end.min(first + LANES);
        // Each query sees one key more than the one before.
        let [first_sees, keys] = [first, rows.end - 1].map(|query| span.keys_seen(self.inputs.queried, query));
        self.queries.load(&self.inputs.queries, rows.clone(), &self.columns(0));
        self.queries.dot(&self.keys, keys, &mut self.weights);

        let weights = &mut self.weights[..keys];
        let is_seen = |key: usize, lane: usize| key as i32 - (first_sees as i32) < lane as i32;
        let (mut highest, mut total) = ([f32::MIN; LANES], [0.0; LANES]);
        for (key, scores) in weights.iter().enumerate() {
            highest = lanes(|i| if is_seen(key, i) & (scores[i] > highest[i]) { scores[i] } else { highest[i] });
        }
        let scale = (self.inputs.head_width as f32).sqrt().recip();
        for (key, scores) in weights.iter_mut().enumerate() {
            let all = lanes(|i| exp((scores[i] - highest[i]).max(-NEGLIGIBLE / scale) * scale));
            *scores = lanes(|i| if is_seen(key, i) { all[i] } else { 0.0 });
            total = lanes(|i| total[i] + scores[i]);
        }
        let share = lanes(|i| total[i].recip());
        weights.iter_mut().for_each(|weights| *weights = lanes(|i| weights[i] * share[i]));

        if let Some((table, starts, stride)) = &self.inputs.dropout {
            for (lane, row) in rows.enumerate() {
                let start = starts[row] as usize + self.number * stride;
                fill_lane(&mut self.factors, lane, table.read(0, start..start + keys));
            }
        }
        keys
    }

    #[inline(always)]
    fn drop_out(&mut self, keys: usize) {
        for (weights, factors) in self.weights[..keys].iter_mut().zip(&*self.factors) {
            *weights = lanes(|i| weights[i] * factors[i]);
        }
    }
}

/// Weights below `e^-NEGLIGIBLE` are raised to it. Products of smaller ones would be subnormal, which is slow.
const NEGLIGIBLE: f32 = 40.0;

/// Writes `Σ factors[key][lane] · memory[key]` to each lane's row of `out`.
#[inline(always)]
fn gather<T: Number>(
    factors: &[Lanes],
    memory: &Matrix,
    mixed: &mut Matrix,
    out: &View<T>,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    mixed.values.fill([0.0; LANES]);
    let transposed = Strided { values: factors.as_flattened(), row_stride: 1, column_stride: LANES };
    add_product(&mut mixed.values, transposed, &memory.values, rows.len(), factors.len(), memory.groups);
    for (lane, row) in rows.enumerate() {
        // SAFETY: the columns are those of a head that only this thread has.
        convert(unsafe { out.write(row, columns.clone()) }, mixed.row(lane));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn forward<T: Number>(inputs: &Operands<T>, output: &View<T>, heads: Range<usize>) {
    let mut head = Head::new(inputs);
    for number in heads {
        head.number = number;
        for span in inputs.spans {
            head.load(span, span.shared_keys);
            for first in span.queries(inputs.queried).step_by(LANES) {
                let keys = head.weigh(span, first);
                head.drop_out(keys);
                let (rows, columns) = (head.queries.rows.clone(), head.columns(0));
                gather(&head.weights[..keys], &head.values, &mut head.mixed, output, rows, columns);
            }
        }
    }
}

/// Sequences go in reverse, so that the gradient of a shared key is complete when its first owner is reached.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn backward<T: Number>(inputs: &Operands<T>, gradients: &Gradients<T>, heads: Range<usize>) {
    let mut head = Head::new(inputs);
    let mut at_output = Tile::new(inputs.head_width);
    let mut at_scores = Buffer::filled(0.0, head.weights.len());
    let mut at_memory = [(); 2].map(|()| Matrix::new(at_scores.len(), inputs.head_width));
    let scale = (inputs.head_width as f32).sqrt().recip();
    for number in heads {
        head.number = number;
        let mut kept = 0;
        for span in inputs.spans.iter().rev() {
            head.load(span, kept);
            kept = span.shared_keys;
            // Sums go a block of keys at a time, and all that get one must be cleared again.
            let of_past = span.past.len().max(1).next_multiple_of(BLOCK).min(span.keys());
            let wanted_keys = if gradients.reaches_tokens { span.keys() } else { of_past };
            for first in span.queries(inputs.queried).step_by(LANES) {
                let keys = head.weigh(span, first);
                let (rows, columns) = (head.queries.rows.clone(), head.columns(0));
                at_output.load(&gradients.output, rows.clone(), &columns);
                at_output.dot(&head.values, keys, &mut at_scores);

                // Through the softmax: w ∘ (g − w·g), where g is the gradient at the weights w.
                let mut mean = [0.0; LANES];
                for ((g, w), factors) in at_scores[..keys].iter_mut().zip(&*head.weights).zip(&*head.factors) {
                    *g = lanes(|i| g[i] * factors[i]);
                    mean = lanes(|i| w[i].mul_add(g[i], mean[i]));
                }
                for (g, w) in at_scores[..keys].iter_mut().zip(&*head.weights) {
                    *g = lanes(|i| w[i] * (g[i] - mean[i]) * scale);
                }
                head.drop_out(keys);
                head.queries.scatter(&at_scores, keys.min(wanted_keys), &mut at_memory[0]);
                at_output.scatter(&head.weights, keys.min(wanted_keys), &mut at_memory[1]);
                if gradients.reaches_tokens {
                    gather(&at_scores[..keys], &head.keys, &mut head.mixed, &gradients.queries, rows, columns);
                }
            }
            for key in span.shared_keys..wanted_keys {
                for (half, sums) in at_memory.iter_mut().enumerate() {
                    let (sum, columns) = (sums.row(key), head.columns(half));
                    // SAFETY: the columns are those of a head that only this thread has.
                    unsafe {
                        match key.checked_sub(span.past.len()) {
                            None => convert(gradients.past_kv.write(span.past.start + key, columns), sum),
                            Some(token) => convert(gradients.keys_values.write(span.path[token], columns), sum),
                        }
                    }
                    sum.fill(0.0);
                }
            }
        }
    }
}
