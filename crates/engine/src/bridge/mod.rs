//! Safe wrappers for `bridge.cpp`. Like tch's own methods, they panic when libtorch throws.

pub mod gpu;
pub mod graph;

use crate::thrown::panic_text;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use tch::Tensor;
use torch_sys::C_tensor;

type In = *const C_tensor;
type Owned = *mut C_tensor;
/// Null, or the message of an exception.
pub(crate) type Failure = *const c_char;

unsafe extern "C" {
    fn pl_pack_weight(weight: In, out: *mut Owned) -> Failure;
    fn pl_linear(x: In, weight: In, bias: In, out: *mut Owned) -> Failure;
    fn pl_set_backward(
        outputs: *const In,
        output_count: usize,
        inputs: *const In,
        input_count: usize,
        closure: *mut c_void,
        backward: unsafe extern "C" fn(*mut c_void, *const Owned, *mut Owned) -> Failure,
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
        lr: In,
        b1: f64,
        b2: f64,
        eps: f64,
    ) -> Failure;
    fn pl_add_scaled(x: In, y: In, scale: f64, out: *mut Owned) -> Failure;
}

pub(crate) fn check(failure: Failure) {
    if !failure.is_null() {
        // SAFETY: the bridge returns a C string that lives until its next failure on this thread.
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

/// Whether autograd is recording what is done to `x`.
pub fn is_differentiated(x: &Tensor) -> bool {
    pl_grad_enabled() && x.requires_grad()
}

/// Tells autograd that `output` came from `inputs`, and that `backward` turns its gradient into theirs.
pub fn with_backward<const N: usize>(
    output: Tensor,
    inputs: [&Tensor; N],
    backward: impl Fn(Tensor) -> [Tensor; N] + Send + 'static,
) -> Tensor {
    let nothing = || std::array::from_fn(|_| Tensor::new());
    let [output] = with_joint_backward([output], inputs, move |[gradient]| gradient.map_or_else(nothing, &backward));
    output
}

/// The same for several outputs, of which `backward` gets the gradients of those that were used. The outputs own it
/// from here on, and autograd may call it on a thread of its own.
pub fn with_joint_backward<const M: usize, const N: usize, F>(
    outputs: [Tensor; M],
    inputs: [&Tensor; N],
    backward: F,
) -> [Tensor; M]
where
    F: Fn([Option<Tensor>; M]) -> [Tensor; N] + Send + 'static,
{
    thread_local! {
        /// Why a closure panicked. C++ copies it into an exception before this thread does anything else.
        static FAILURE: RefCell<CString> = RefCell::default();
    }
    unsafe extern "C" fn run<const M: usize, const N: usize, F>(
        closure: *mut c_void,
        given: *const Owned,
        out: *mut Owned,
    ) -> Failure
    where
        F: Fn([Option<Tensor>; M]) -> [Tensor; N],
    {
        // SAFETY: `closure` is the box below, `given` hands over M tensors, and `out` has room for N.
        let ran = catch_unwind(AssertUnwindSafe(|| unsafe {
            let given =
                std::array::from_fn(|index| Some(Tensor::from_ptr(given.add(index).read())).filter(Tensor::defined));
            for (index, mut result) in (*closure.cast::<F>())(given).into_iter().enumerate() {
                out.add(index).write(result.as_mut_ptr());
                std::mem::forget(result);
            }
        }));
        let Err(panic) = ran else { return null() };
        FAILURE.set(CString::new(panic_text(&*panic)).unwrap_or_default());
        FAILURE.with_borrow(|failure| failure.as_ptr())
    }
    unsafe extern "C" fn release<F>(closure: *mut c_void) {
        // SAFETY: the node calls this once, with the box below.
        drop(unsafe { Box::from_raw(closure.cast::<F>()) });
    }
    if inputs.into_iter().any(is_differentiated) {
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

/// One Adam step in a single pass over memory. `state` is the two moments, the step's number and its size.
pub fn adam(parameter: &Tensor, gradient: &Tensor, state: [&Tensor; 4], betas: (f64, f64), epsilon: f64) {
    let [mean, square, step, lr] = state.map(Tensor::as_ptr);
    // SAFETY: the tensors outlive the call.
    check(unsafe { pl_adam(parameter.as_ptr(), gradient.as_ptr(), mean, square, step, lr, betas.0, betas.1, epsilon) });
}

/// `x + scale · y` in one kernel.
pub fn add_scaled(x: &Tensor, y: &Tensor, scale: f64) -> Tensor {
    // SAFETY: the tensors outlive the call.
    produce(|out| unsafe { pl_add_scaled(x.as_ptr(), y.as_ptr(), scale, out) })
}

/// Of the libtorch that the engine was built against.
pub fn libtorch_version() -> String {
    // SAFETY: it is a string literal.
    unsafe { CStr::from_ptr(pl_version()) }.to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensors::gradient;
    use crate::thrown::caught;

    #[test]
    fn a_panic_in_a_backward_closure_reaches_whichever_thread_differentiates() {
        let x = Tensor::from(2f32).set_requires_grad(true);
        let y = with_backward(x.detach() * 3, [&x], |_| panic!("no room for the gradient"));
        let failure = std::thread::spawn(move || caught(|| Ok(gradient(&y, &x))).unwrap_err()).join().unwrap();
        assert_eq!(failure.to_string(), "no room for the gradient");
    }
}
