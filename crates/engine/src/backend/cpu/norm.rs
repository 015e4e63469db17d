//! The step between sublayers, as one pass over each row: add one's output to the residual stream, and normalise the
//! sum for the next.

use super::lanes::{Number, View, convert, for_kind, sum};
use crate::bridge::{parallel_for, with_joint_backward};
use crate::layers::{Norm, Update};
use crate::tensors::download;
use multiversion::multiversion;
use std::ops::Range;
use tch::Tensor;

const ROWS_PER_THREAD: usize = 16;

struct Affine {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f64,
    centres: bool,
}

/// The updated stream, and its normalised form in the update's own format.
pub fn add_norm(stream: &Tensor, update: Update, norm: &Norm) -> [Tensor; 2] {
    let bias = norm.bias.as_ref().map_or_else(|| vec![0.0; norm.weight.numel()], download);
    let affine = Affine { weight: download(&norm.weight), bias, epsilon: norm.epsilon, centres: norm.bias.is_some() };
    for_kind!(update.values.kind(), fused(affine, stream, update))
}

/// What both directions of the CPU kernel read. `stream` is the updated one.
struct Operands<'a> {
    affine: &'a Affine,
    stream: View<'a, f32>,
    mask: Option<(View<'a, f32>, &'a [i64])>,
}

impl<'a> Operands<'a> {
    fn new(affine: &'a Affine, stream: &'a Tensor, mask: &'a Option<(Tensor, Vec<i64>)>) -> Operands<'a> {
        Operands {
            affine,
            stream: View::of(stream),
            mask: mask.as_ref().map(|(windows, starts)| (View::of(windows), &starts[..])),
        }
    }

    #[inline(always)]
    fn drop_out(&self, row: usize, values: &mut [f32]) {
        if let Some((windows, starts)) = &self.mask {
            let factors = windows.read(starts[row] as usize, 0..values.len());
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        }
    }

    #[inline(always)]
    fn mean(&self, row: &[f32]) -> f32 {
        if self.affine.centres { sum(row, row, |x, _| x) / row.len() as f32 } else { 0.0 }
    }

    /// Writes the row, centred or not, at a mean square of 1, and returns the factor that this took.
    #[inline(always)]
    fn standardise(&self, row: &[f32], standard: &mut [f32]) -> f32 {
        let mean = self.mean(row);
        let variance = sum(row, row, |x, _| (x - mean) * (x - mean)) / row.len() as f32;
        let scale = (variance + self.affine.epsilon as f32).sqrt().recip();
        standard.iter_mut().zip(row).for_each(|(standard, x)| *standard = (x - mean) * scale);
        scale
    }
}

fn fused<T: Number>(affine: Affine, before: &Tensor, update: Update) -> [Tensor; 2] {
    let mask = update.mask.map(|mask| (mask.windows, download(&mask.starts)));
    let (stream, normed, rows) = (before.empty_like(), update.values.empty_like(), before.size()[0] as usize);
    let step = Operands::new(&affine, &stream, &mask);
    let (old, added, out) = (View::of(before), View::<T>::of(&update.values), View::<T>::of(&normed));
    parallel_for(rows, ROWS_PER_THREAD, |rows| forward(&step, &old, &added, &out, rows));

    let saved = stream.detach();
    with_joint_backward([stream, normed], [before, &update.values], move |gradients| {
        let at_stream = saved.empty_like();
        let at_update = Tensor::empty(saved.size(), (T::KIND, saved.device()));
        let [later, at_normed] = gradients.map(|gradient| gradient.map(|gradient| gradient.contiguous()));
        let at_normed = at_normed.unwrap_or_else(|| at_update.zeros_like());
        let (step, later, at_normed) =
            (Operands::new(&affine, &saved, &mask), later.as_ref().map(View::of), View::<T>::of(&at_normed));
        let out = (View::of(&at_stream), View::<T>::of(&at_update));
        parallel_for(rows, ROWS_PER_THREAD, |rows| backward(&step, later.as_ref(), &at_normed, &out, rows));
        [at_stream, at_update]
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn forward<T: Number>(step: &Operands, before: &View<f32>, update: &View<T>, normed: &View<T>, rows: Range<usize>) {
    let Affine { weight, bias, .. } = step.affine;
    let (all, mut standard) = (0..weight.len(), vec![0.0; weight.len()]);
    for row in rows {
        // SAFETY: this row is one thread's alone.
        let (stream, normed) = unsafe { (step.stream.write(row, all.clone()), normed.write(row, all.clone())) };
        convert(stream, update.read(row, all.clone()));
        step.drop_out(row, stream);
        stream.iter_mut().zip(before.read(row, all.clone())).for_each(|(x, before)| *x += before);
        step.standardise(stream, &mut standard);
        for ((out, x), (weight, bias)) in normed.iter_mut().zip(&standard).zip(weight.iter().zip(bias)) {
            *out = T::narrow(x.mul_add(*weight, *bias));
        }
    }
}

/// With x̂ the standardised row and g the gradient there, that at the row is scale · (g − mean(g) − x̂ · mean(g x̂)).
/// `later` is what reaches the stream past this norm.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn backward<T: Number>(
    step: &Operands,
    later: Option<&View<f32>>,
    at_normed: &View<T>,
    out: &(View<f32>, View<T>),
    rows: Range<usize>,
) {
    let weight = &step.affine.weight;
    let (all, mut standard, mut g) = (0..weight.len(), vec![0.0; weight.len()], vec![0.0; weight.len()]);
    for row in rows {
        let scale = step.standardise(step.stream.read(row, all.clone()), &mut standard);
        for ((g, at_normed), weight) in g.iter_mut().zip(at_normed.read(row, all.clone())).zip(weight) {
            *g = at_normed.widen() * weight;
        }
        let (mean, along) = (step.mean(&g), sum(&g, &standard, |g, x| g * x) / g.len() as f32);
        g.iter_mut().zip(&standard).for_each(|(g, x)| *g = scale * (*g - mean - x * along));
        if let Some(later) = later {
            g.iter_mut().zip(later.read(row, all.clone())).for_each(|(g, later)| *g += later);
        }
        // SAFETY: this row is one thread's alone.
        let (at_stream, at_update) = unsafe { (out.0.write(row, all.clone()), out.1.write(row, all.clone())) };
        at_stream.copy_from_slice(&g);
        step.drop_out(row, &mut g);
        convert(at_update, &g);
    }
}
