//! GPT-2's GELU on the CPU: x · σ(u), with u = 2√(2/π) · (x + 0.044715 x³). That is its tanh form, by one `exp`.

use super::bridge::{parallel_for, with_backward};
use super::lanes::{Number, Rows, exp, for_kind};
use multiversion::multiversion;
use std::ops::Range;
use tch::Tensor;

const LINEAR: f32 = 1.595_769;
const CUBIC: f32 = LINEAR * 0.044715;
/// Past this σ is 0 or 1 to any precision, and its products would be subnormal, which is slow.
const SATURATED: f32 = 30.0;
const ROWS_PER_THREAD: usize = 8;

pub fn gelu(x: &Tensor) -> Tensor {
    let saved = x.detach();
    let [y] = with_backward([for_kind!(x.kind(), map(x, None))], [x], move |[gradient]| {
        [gradient
            .map_or_else(Tensor::new, |gradient| for_kind!(saved.kind(), map(&saved, Some(&gradient.contiguous()))))]
    });
    y
}

/// The function of `x`, or its derivative times `gradient`.
fn map<T: Number>(x: &Tensor, gradient: Option<&Tensor>) -> Tensor {
    let (result, size) = (x.empty_like(), x.size());
    let (x, gradient, out) = (Rows::<T>::of(x), gradient.map(Rows::of), Rows::of(&result));
    parallel_for(size[0] as usize, ROWS_PER_THREAD, |rows| {
        map_rows(&x, gradient.as_ref(), &out, rows, size[1] as usize)
    });
    result
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn map_rows<T: Number>(x: &Rows<T>, gradient: Option<&Rows<T>>, out: &Rows<T>, rows: Range<usize>, width: usize) {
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
    let u = x * (x * x).mul_add(CUBIC, LINEAR);
    (1.0 + exp(-u.clamp(-SATURATED, SATURATED))).recip()
}
