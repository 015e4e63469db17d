//! Safe wrappers for `bridge.cpp`. Like tch's own methods, they panic when libtorch throws.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut};
use tch::Tensor;
use torch_sys::C_tensor;

type In = *const C_tensor;
type Owned = *mut C_tensor;
type Failure = *const c_char;

unsafe extern "C" {
    fn pl_pack_weight(weight: In, out: *mut Owned) -> Failure;
    fn pl_linear(x: In, weight: In, bias: In, out: *mut Owned) -> Failure;
    fn pl_set_backward(
        outputs: *const In,
        output_count: usize,
        inputs: *const In,
        input_count: usize,
        closure: *mut c_void,
        backward: unsafe extern "C" fn(*mut c_void, *const Owned, *mut Owned) -> bool,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Failure;
    safe fn pl_version() -> *const c_char;
    safe fn pl_grad_enabled() -> bool;
    fn pl_parallel_for(
        count: i64,
        grain: i64,
        closure: *const c_void,
        body: unsafe extern "C" fn(*const c_void, i64, i64) -> bool,
    ) -> Failure;
    fn pl_adam(
        parameter: In,
        gradient: In,
        mean: In,
        square: In,
        step: In,
        lr: f64,
        b1: f64,
        b2: f64,
        eps: f64,
    ) -> Failure;
    fn pl_gpu_peak_bytes(index: c_int, reset: bool, bytes: *mut i64) -> Failure;
}

thread_local! {
    /// A panic in a backward closure, kept while C++ unwinds to the caller of the backward pass.
    static BACKWARD_PANIC: Cell<Option<Box<dyn Any + Send>>> = const { Cell::new(None) };
}

/// Carries on with the panic that made a backward pass fail, if there was one.
pub fn resume_backward_panic() {
    if let Some(panic) = BACKWARD_PANIC.take() {
        resume_unwind(panic);
    }
}

fn check(failure: Failure) {
    if !failure.is_null() {
        // SAFETY: the bridge returns a C string that lives until its next call on this thread.
        panic!("{}", unsafe { CStr::from_ptr(failure) }.to_string_lossy());
    }
}

fn produce(call: impl FnOnce(*mut Owned) -> Failure) -> Tensor {
    let mut out = null_mut();
    check(call(&mut out));
    // SAFETY: on success the bridge has stored a new tensor, which is ours to free.
    unsafe { Tensor::from_ptr(out) }
}

/// Lays a `[outputs, inputs]` matrix out for oneDNN.
pub fn pack_weight(weight: &Tensor) -> Tensor {
    // SAFETY: the tensor outlives the call.
    produce(|out| unsafe { pl_pack_weight(weight.as_ptr(), out) })
}

/// `weight` may be packed or plain. Autograd does not see this product.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    // SAFETY: the tensors outlive the call, and the bridge allows a null bias.
    produce(|out| unsafe { pl_linear(x.as_ptr(), weight.as_ptr(), bias.map_or(null(), Tensor::as_ptr), out) })
}

/// Tells autograd that `outputs` came from `inputs`, and that `backward` turns the gradients of those that were used
/// into the inputs'. For CPU tensors only: their backward pass runs on the thread that asks for it.
pub fn with_backward<const M: usize, const N: usize, F>(
    outputs: [Tensor; M],
    inputs: [&Tensor; N],
    backward: F,
) -> [Tensor; M]
where
    F: Fn([Option<Tensor>; M]) -> [Tensor; N] + 'static,
{
    unsafe extern "C" fn run<const M: usize, const N: usize, F>(
        closure: *mut c_void,
        given: *const Owned,
        out: *mut Owned,
    ) -> bool
    where
        F: Fn([Option<Tensor>; M]) -> [Tensor; N],
    {
        // SAFETY: `closure` is the box below, `given` hands over M tensors, and `out` has room for N.
        catch_unwind(AssertUnwindSafe(|| unsafe {
            let given =
                std::array::from_fn(|index| Some(Tensor::from_ptr(given.add(index).read())).filter(Tensor::defined));
            for (index, mut result) in (*closure.cast::<F>())(given).into_iter().enumerate() {
                out.add(index).write(result.as_mut_ptr());
                std::mem::forget(result);
            }
        }))
        .map_err(|panic| BACKWARD_PANIC.set(Some(panic)))
        .is_ok()
    }
    unsafe extern "C" fn release<F>(closure: *mut c_void) {
        // SAFETY: the node calls this once, with the box below.
        drop(unsafe { Box::from_raw(closure.cast::<F>()) });
    }
    if pl_grad_enabled() && inputs.iter().any(|input| input.requires_grad()) {
        let (made, from) = (outputs.each_ref().map(Tensor::as_ptr), inputs.map(Tensor::as_ptr));
        let closure = Box::into_raw(Box::new(backward)).cast();
        // SAFETY: the tensors outlive the call, and the node takes over the box.
        check(unsafe { pl_set_backward(made.as_ptr(), M, from.as_ptr(), N, closure, run::<M, N, F>, release::<F>) });
    }
    outputs
}

/// Shares `0..count` out among libtorch's own threads, in parts of at least `grain`. A second pool would fight them
/// for the cores.
pub fn parallel_for<F: Fn(Range<usize>) + Sync>(count: usize, grain: usize, body: F) {
    unsafe extern "C" fn run<F: Fn(Range<usize>)>(closure: *const c_void, start: i64, end: i64) -> bool {
        // SAFETY: `closure` points at `body`, which outlives the loop.
        catch_unwind(AssertUnwindSafe(|| unsafe { (*closure.cast::<F>())(start as usize..end as usize) })).is_ok()
    }
    // SAFETY: `body` may be shared between threads, and the call returns only when all have finished with it.
    check(unsafe { pl_parallel_for(count as i64, grain as i64, (&raw const body).cast(), run::<F>) });
}

/// One Adam step in a single pass over memory. `state` is the two moments and the step's number.
pub fn adam(parameter: &Tensor, gradient: &Tensor, state: [&Tensor; 3], lr: f64, betas: (f64, f64), epsilon: f64) {
    let [mean, square, step] = state.map(Tensor::as_ptr);
    // SAFETY: the tensors outlive the call.
    check(unsafe { pl_adam(parameter.as_ptr(), gradient.as_ptr(), mean, square, step, lr, betas.0, betas.1, epsilon) });
}

pub fn gpu_peak_bytes(index: usize, reset: bool) -> u64 {
    let mut bytes = 0;
    // SAFETY: the pointer is to a live local.
    check(unsafe { pl_gpu_peak_bytes(index as c_int, reset, &mut bytes) });
    bytes as u64
}

/// Of the libtorch that the engine was built against.
pub fn libtorch_version() -> String {
    // SAFETY: it is a string literal.
    unsafe { CStr::from_ptr(pl_version()) }.to_string_lossy().into()
}
