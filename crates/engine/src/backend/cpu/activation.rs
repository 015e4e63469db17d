//! What an MLP does between its two layers.

use super::lanes::{Number, View, exp, for_kind};
use crate::bridge::{parallel_for, with_backward};
use crate::layers::Activation;
use multiversion::multiversion;
use std::ops::Range;
use tch::Tensor;

/// GELU's tanh form is x · σ(u), with u = 2√(2/π) · (x + 0.044715 x³), which takes one `exp`.
const LINEAR: f32 = 1.595_769;
const CUBIC: f32 = LINEAR * 0.044715;
/// Past this σ is 0 or 1 to any precision, and its products would be subnormal, which is slow.
const SATURATED: f32 = 30.0;
const ROWS_PER_THREAD: usize = 8;

pub fn apply(activation: Activation, x: &Tensor) -> Tensor {
    let saved = x.detach();
    with_backward(for_kind!(x.kind(), map(activation, x, None)), [x], move |gradient| {
        [for_kind!(saved.kind(), map(activation, &saved, Some(&gradient.contiguous())))]
    })
}

/// The function of `x`, or with `gradient` that at `x`.
fn map<T: Number>(activation: Activation, x: &Tensor, gradient: Option<&Tensor>) -> Tensor {
    let (rows, width) = (x.size()[0], x.size()[1] / if activation == Activation::GatedSilu { 2 } else { 1 });
    let result = if gradient.is_some() { x.empty_like() } else { Tensor::empty([rows, width], (T::KIND, x.device())) };
    let (x, gradient, out) = (View::<T>::of(x), gradient.map(View::of), View::of(&result));
    let map_rows = if activation == Activation::Gelu { gelu_rows } else { gated_silu_rows };
    parallel_for(rows as usize, ROWS_PER_THREAD, |rows| map_rows(&x, gradient.as_ref(), &out, rows, width as usize));
    result
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn gated_silu_rows<T: Number>(
    x: &View<T>,
    gradient: Option<&View<T>>,
    out: &View<T>,
    rows: Range<usize>,
    width: usize,
) {
    for row in rows {
        let pairs = x.read(row, 0..width).iter().zip(x.read(row, width..2 * width));
        let Some(gradient) = gradient else {
            // SAFETY: this row is one thread's alone.
            for (out, (x, up)) in unsafe { out.write(row, 0..width) }.iter_mut().zip(pairs) {
                *out = T::narrow(x.widen() * sigmoid(x.widen()) * up.widen());
            }
            continue;
        };
        // SAFETY: the same.
        let (at_x, at_up) = unsafe { out.write(row, 0..2 * width) }.split_at_mut(width);
        for (((at_x, at_up), (x, up)), gradient) in
            at_x.iter_mut().zip(at_up).zip(pairs).zip(gradient.read(row, 0..width))
        {
            let (x, gate) = (x.widen(), gradient.widen() * sigmoid(x.widen()));
            (*at_x, *at_up) = (T::narrow(gate * up.widen() * x.mul_add(1.0 - sigmoid(x), 1.0)), T::narrow(gate * x));
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn gelu_rows<T: Number>(x: &View<T>, gradient: Option<&View<T>>, out: &View<T>, rows: Range<usize>, width: usize) {
    for row in rows {
        // SAFETY: this row is one thread's alone.
        let (out, x) = (unsafe { out.write(row, 0..width) }, x.read(row, 0..width));
        let Some(gradient) = gradient else {
            for (out, x) in out.iter_mut().zip(x) {
                *out = T::narrow(x.widen() * gate(x.widen()));
            }
            continue;
        };
        for ((out, x), gradient) in out.iter_mut().zip(x).zip(gradient.read(row, 0..width)) {
            let (x, gate) = (x.widen(), gate(x.widen()));
            let slope = (x * x).mul_add(3.0 * CUBIC, LINEAR);
            *out = T::narrow(gradient.widen() * (x * slope).mul_add(gate * (1.0 - gate), gate));
        }
    }
}

#[inline(always)]
fn gate(x: f32) -> f32 {
    sigmoid(x * (x * x).mul_add(CUBIC, LINEAR))
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x.clamp(-SATURATED, SATURATED))).recip()
}
