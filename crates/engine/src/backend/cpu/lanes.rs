//! What the CPU kernels are written in: sixteen floats at a time, and tensors as rows of plain numbers.
//!
//! Everything here is inlined into callers that `multiversion` compiles once for each instruction set.

use half::bf16;
use std::ops::Range;
use tch::{Device, Kind, Tensor};

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];
/// The rows of a product that are summed at once. Its operands are padded to a multiple of this.
pub const BLOCK: usize = 8;

/// Stops the compiler from vectorising the enclosing loop. Left to itself it would gather across that loop's rounds,
/// which is ten times slower than vectorising across the lanes inside each.
#[inline(always)]
pub fn keep_loop_scalar() {
    // SAFETY: it emits no instruction.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}

/// Groups of lanes that each fill one cache line, so that no load straddles two.
pub struct Buffer {
    values: Vec<f32>,
    start: usize,
}

impl Buffer {
    pub fn filled(value: f32, groups: usize) -> Buffer {
        let values = vec![value; (groups + 1) * LANES - 1];
        Buffer { start: values.as_ptr().align_offset(size_of::<Lanes>()) % LANES, values }
    }
}

impl std::ops::Deref for Buffer {
    type Target = [Lanes];

    #[inline(always)]
    fn deref(&self) -> &[Lanes] {
        self.values[self.start..].as_chunks().0
    }
}

impl std::ops::DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Lanes] {
        self.values[self.start..].as_chunks_mut().0
    }
}

#[inline(always)]
pub fn lanes(mut value: impl FnMut(usize) -> f32) -> Lanes {
    keep_loop_scalar();
    let mut lanes = [0.0; LANES];
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = value(index);
    }
    lanes
}

/// Σ term(a[i], b[i]), added up lane by lane.
#[inline(always)]
pub fn sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, rest_of_a), (b, rest_of_b)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums = lanes(|i| sums[i] + term(a[i], b[i]));
    }
    sums.iter().sum::<f32>() + rest_of_a.iter().zip(rest_of_b).map(|(a, b)| term(*a, *b)).sum::<f32>()
}

/// `e^x` to a relative 2e-7, in a form that vectorises. `x` is clamped to the range of normal results.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = x.clamp(-87.0, 87.0);
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = r.mul_add(series, coefficient);
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// A matrix of scalars with free strides, so that a transpose costs nothing.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

/// `out[rows, width] += a[rows, depth] · b[depth, width]`, where `width` counts groups of lanes.
#[inline(always)]
pub fn add_product(out: &mut [Lanes], a: Strided, b: &[Lanes], rows: usize, depth: usize, width: usize) {
    let rows = rows.next_multiple_of(BLOCK);
    assert!(out.len() >= rows * width && b.len() >= depth * width && rows > 0 && depth > 0);
    assert!((rows - 1) * a.row_stride + (depth - 1) * a.column_stride < a.values.len());
    for first in (0..rows).step_by(BLOCK) {
        for column in 0..width {
            let mut sums = [[0.0; LANES]; BLOCK];
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = out[(first + row) * width + column];
            }
            for k in 0..depth {
                // SAFETY: in bounds by the first assertion.
                let b = unsafe { b.get_unchecked(k * width + column) };
                for (row, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: in bounds by the second assertion.
                    let a = unsafe { *a.values.get_unchecked((first + row) * a.row_stride + k * a.column_stride) };
                    *sum = lanes(|lane| a.mul_add(b[lane], sum[lane]));
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                out[(first + row) * width + column] = sum;
            }
        }
    }
}

pub trait Number: Copy + Send + Sync + 'static {
    const KIND: Kind;
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Number for f32 {
    const KIND: Kind = Kind::Float;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> f32 {
        value
    }
}

impl Number for bf16 {
    const KIND: Kind = Kind::BFloat16;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Rounds to the nearest even without a branch. The NaNs that arithmetic makes stay NaN.
    #[inline(always)]
    fn narrow(value: f32) -> bf16 {
        let bits = value.to_bits();
        bf16::from_bits((bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
    }
}

/// Calls a function for the [`Number`] that a tensor's kind names.
macro_rules! for_kind {
    ($kind:expr, $function:ident($($argument:expr),*)) => {
        match $kind {
            tch::Kind::BFloat16 => $function::<half::bf16>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}
pub(super) use for_kind;

/// The rows of a two-dimensional CPU tensor, for threads to read and write.
pub struct View<'a, T> {
    first: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    tensor: std::marker::PhantomData<&'a Tensor>,
}

// SAFETY: reading is harmless, and callers of `write` promise that no two threads touch the same place.
unsafe impl<T: Number> Sync for View<'_, T> {}

impl<'a, T: Number> View<'a, T> {
    pub fn of(tensor: &'a Tensor) -> View<'a, T> {
        let (size, stride) = (tensor.size(), tensor.stride());
        assert!(tensor.device() == Device::Cpu && tensor.kind() == T::KIND && size.len() == 2 && stride[1] == 1);
        let (rows, columns, stride) = (size[0] as usize, size[1] as usize, stride[0] as usize);
        View { first: tensor.data_ptr().cast(), rows, columns, stride, tensor: std::marker::PhantomData }
    }

    #[inline(always)]
    pub fn read(&self, row: usize, columns: Range<usize>) -> &[T] {
        // SAFETY: the part lies inside a tensor that outlives `self`.
        unsafe { &*self.part(row, columns) }
    }

    /// # Safety
    /// Nothing else may use these columns of this row while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads write disjoint parts of one tensor")]
    pub unsafe fn write(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        // SAFETY: the part lies inside the tensor, and the caller vouches for the rest.
        unsafe { &mut *self.part(row, columns) }
    }

    #[inline(always)]
    fn part(&self, row: usize, columns: Range<usize>) -> *mut [T] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.columns);
        std::ptr::slice_from_raw_parts_mut(self.first.wrapping_add(row * self.stride + columns.start), columns.len())
    }
}

#[inline(always)]
pub fn convert<A: Number, B: Number>(to: &mut [B], from: &[A]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = B::narrow(from.widen());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_rounding_match_the_libraries() {
        for x in (-8600..8600).map(|step| step as f32 * 0.01013) {
            let x = x.clamp(-87.0, 87.0);
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
            assert_eq!(bf16::narrow(x), bf16::from_f32(x));
        }
        assert!(exp(f32::NAN).is_nan() && bf16::narrow(f32::NAN).is_nan());
    }
}
