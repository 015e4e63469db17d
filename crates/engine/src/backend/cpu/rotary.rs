//! Rotary positions, as one pass over each row.

use super::lanes::{LANES, Number, View, for_kind, keep_loop_scalar};
use crate::bridge::{parallel_for, with_backward};
use crate::layers::Rotation;
use itertools::izip;
use multiversion::multiversion;
use std::ops::Range;
use tch::Tensor;

const ROWS_PER_THREAD: usize = 32;

pub fn rotate(rotation: &Rotation, x: &Tensor, width: usize) -> Tensor {
    let turns = rotation.0.shallow_clone();
    with_backward(for_kind!(x.kind(), turned(x, &turns, width, 1.0)), [x], move |gradient| {
        [for_kind!(gradient.kind(), turned(&gradient.contiguous(), &turns, width, -1.0))]
    })
}

/// A `direction` of −1 turns back, which is the backward pass.
fn turned<T: Number>(x: &Tensor, turns: &Tensor, width: usize, direction: f32) -> Tensor {
    let (result, size) = (x.empty_like(), x.size());
    let (x, turns_of, out) = (View::<T>::of(x), View::of(turns), View::of(&result));
    let widths = [turns.size()[1] as usize / 2, width, size[1] as usize];
    parallel_for(size[0] as usize, ROWS_PER_THREAD, |rows| turn_rows(&x, &turns_of, &out, rows, widths, direction));
    result
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2+fma"))]
fn turn_rows<T: Number>(
    x: &View<T>,
    turns: &View<f32>,
    out: &View<T>,
    rows: Range<usize>,
    widths: [usize; 3],
    direction: f32,
) {
    let [head_width, turned, whole] = widths;
    for row in rows {
        // SAFETY: this row is one thread's alone.
        let (out, x) = (unsafe { out.write(row, 0..whole) }, x.read(row, 0..whole));
        let (cos, sin) = (turns.read(row, 0..head_width / 2), turns.read(row, 3 * head_width / 2..2 * head_width));
        out[turned..].copy_from_slice(&x[turned..]);
        for (out, x) in out[..turned].chunks_exact_mut(head_width).zip(x.chunks_exact(head_width)) {
            // Left to the compiler, a loop as short as half a head stays scalar.
            if cos.len() % LANES == 0 {
                turn_head::<T, LANES>(x, [cos, sin], direction, out);
            } else {
                turn_head::<T, 1>(x, [cos, sin], direction, out);
            }
        }
    }
}

/// `N` pairs at a time.
#[inline(always)]
fn turn_head<T: Number, const N: usize>(x: &[T], turns: [&[f32]; 2], direction: f32, out: &mut [T]) {
    let [cos, sin] = turns.map(|all| all.as_chunks::<N>().0);
    let (a, b) = x.as_chunks::<N>().0.split_at(cos.len());
    let (first, second) = out.as_chunks_mut::<N>().0.split_at_mut(cos.len());
    for (first, second, &a, &b, &cos, &sin) in izip!(first, second, a, b, cos, sin) {
        keep_loop_scalar();
        for i in 0..N {
            let (a, b, sin) = (a[i].widen(), b[i].widen(), direction * sin[i]);
            (first[i], second[i]) = (T::narrow(a * cos[i] - b * sin), T::narrow(b * cos[i] + a * sin));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Backend, Reference};

    #[test]
    fn heads_of_any_width_turn_as_under_tensor_operations() {
        tch::manual_seed(1);
        for head_width in [6, 32, 64] {
            let draw = |shape: &[i64]| Tensor::randn(shape, tch::kind::FLOAT_CPU);
            let rotation = Rotation::new(&Tensor::from_slice(&[0, 3, 17]), &draw(&[head_width / 2]));
            let x = draw(&[3, 3 * head_width]);
            let (ours, plain) =
                (rotate(&rotation, &x, 2 * head_width as usize), Reference.rotate(&rotation, &x, 2 * head_width));
            assert!(ours.allclose(&plain, 0.0, 1e-6, false), "{head_width}");
        }
    }
}
