//! The calls of `bridge.cpp` that only a GPU needs: its fused kernels, its stream and its memory.

use super::{Failure, In, Owned, check, produce};
use std::ffi::c_int;
use tch::{Device, Tensor};

unsafe extern "C" {
    fn pl_linear_gelu(x: In, weight: In, bias: In, out: *mut Owned) -> Failure;
    fn pl_add_product_into(out: In, x: In, a: In, b: In, scale: f64) -> Failure;
    fn pl_masked_attention(queries: In, keys: In, values: In, mask: In, out: *mut Owned) -> Failure;
    fn pl_varlen_attention(q: In, k: In, v: In, q_offsets: In, k_offsets: In, bound: i64, out: *mut Owned) -> Failure;
    fn pl_copy_without_waiting(to: In, from: In) -> Failure;
    safe fn pl_start_gpu(index: c_int) -> Failure;
    safe fn pl_leave_default_stream(index: c_int) -> Failure;
    safe fn pl_keep_pace(index: c_int, most_ahead: usize) -> Failure;
    safe fn pl_gpu_held_bytes(index: c_int, now: &mut i64, peak: &mut i64) -> Failure;
    safe fn pl_gpu_reset_peak(index: c_int) -> Failure;
    safe fn pl_gpu_free_bytes(index: c_int, bytes: &mut usize) -> Failure;
    safe fn pl_gpu_empty_cache() -> Failure;
}

/// A linear layer and GELU in one of a GPU's kernels. tch's own binding of it always gives ReLU.
pub fn linear_gelu(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    // SAFETY: the tensors outlive the call.
    produce(|out| unsafe { pl_linear_gelu(x.as_ptr(), weight.as_ptr(), bias.as_ptr(), out) })
}

/// `out = x + scale · a ∘ b` in one kernel, which also casts to the kind of `out`.
pub fn add_product_into(out: &Tensor, x: &Tensor, [a, b]: [&Tensor; 2], scale: f64) {
    // SAFETY: the tensors outlive the call.
    check(unsafe { pl_add_product_into(out.as_ptr(), x.as_ptr(), a.as_ptr(), b.as_ptr(), scale) });
}

/// Fused attention on a GPU. Queries, keys and values are `[1, rows, heads, d]`, and the additive `mask` is
/// `[1, heads, queries, keys]`.
pub fn masked_attention(inputs: [&Tensor; 3], mask: &Tensor) -> Tensor {
    let [queries, keys, values] = inputs.map(Tensor::as_ptr);
    // SAFETY: the tensors outlive the call.
    produce(|out| unsafe { pl_masked_attention(queries, keys, values, mask.as_ptr(), out) })
}

/// Fused causal attention on a GPU, over sequences that lie end to end as `[rows, heads, d]`. `offsets` has where each
/// one's queries start, and its keys, in i32. None is longer than `bound`.
pub fn varlen_attention(inputs: [&Tensor; 3], offsets: [&Tensor; 2], bound: i64) -> Tensor {
    let ([queries, keys, values], [of_queries, of_keys]) = (inputs.map(Tensor::as_ptr), offsets.map(Tensor::as_ptr));
    // SAFETY: the tensors outlive the call.
    produce(|out| unsafe { pl_varlen_attention(queries, keys, values, of_queries, of_keys, bound, out) })
}

/// Into a GPU's memory. What is on the host goes by pinned memory, since from any other a large copy waits for the queue.
pub fn copy_without_waiting(to: &Tensor, from: &Tensor) {
    // SAFETY: the tensors outlive the call, and libtorch keeps the pinned copy until it has been read.
    check(unsafe { pl_copy_without_waiting(to.as_ptr(), from.as_ptr()) });
}

/// Makes this thread's work on a GPU repeatable, since fused attention's backward pass would otherwise race, and keeps
/// its backward passes on this thread.
pub fn start(index: usize) {
    check(pl_start_gpu(index as c_int));
}

/// Moves this thread's work to a stream that can be captured, for good, so that no two streams are ever in use.
pub fn leave_default_stream(device: Device) {
    check(pl_leave_default_stream(index_of(device)));
}

/// Marks the end of a step, and lets the host get only a few steps ahead. Replays are queued so fast that it could
/// otherwise queue minutes of work, which a checkpoint or a cancellation would have to wait for.
pub fn keep_pace(device: Device) {
    const MOST_AHEAD: usize = 4;
    check(pl_keep_pace(index_of(device), MOST_AHEAD));
}

fn index_of(device: Device) -> c_int {
    let Device::Cuda(index) = device else { panic!("{device:?} is not a GPU") };
    index as c_int
}

/// What libtorch's allocator has taken from a GPU: now, and at most since the last reset.
pub fn held_bytes(index: usize) -> (u64, u64) {
    let (mut now, mut peak) = (0, 0);
    check(pl_gpu_held_bytes(index as c_int, &mut now, &mut peak));
    (now as u64, peak as u64)
}

pub fn reset_peak(index: usize) {
    check(pl_gpu_reset_peak(index as c_int));
}

/// What no process has taken, if the driver says.
pub fn free_bytes(index: usize) -> Option<u64> {
    let mut bytes = 0;
    pl_gpu_free_bytes(index as c_int, &mut bytes).is_null().then_some(bytes as u64)
}

/// Gives back what the allocator holds and no tensor uses.
pub fn empty_cache() {
    check(pl_gpu_empty_cache());
}

pub fn synchronize(device: Device) {
    if let Device::Cuda(index) = device {
        tch::Cuda::synchronize(index as i64);
    }
}
