//! What libtorch throws, which tch turns into a panic. Only its text tells one cause from another.

use anyhow::Result;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

const SIGNS_OF_A_FULL_GPU: [&str; 4] = [
    "CUDA out of memory",
    "CUDA error: out of memory",
    // cuBLAS takes some memory past libtorch's allocator.
    "CUBLAS_STATUS_ALLOC_FAILED",
    // In a MIG slice, the allocator fails as it lists the GPU's processes for its message.
    "NVML_SUCCESS == r",
];
/// The last is all that oneDNN says when it has no memory for a kernel.
const SIGNS_OF_A_FULL_HOST: [&str; 4] =
    ["out of memory", "can't allocate memory", "bad_alloc", "could not create a primitive"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Thrown(pub String);

impl Thrown {
    pub fn is_out_of_memory(&self) -> bool {
        self.found_the_gpu_full() || SIGNS_OF_A_FULL_HOST.iter().any(|sign| self.0.contains(sign))
    }

    pub fn found_the_gpu_full(&self) -> bool {
        SIGNS_OF_A_FULL_GPU.iter().any(|sign| self.0.contains(sign))
    }

    /// After such an error every later call on the GPU may fail too, and only a new process gets a new context.
    pub fn spoils_the_process(&self) -> bool {
        self.0.contains("CUDA error") && !self.is_out_of_memory()
    }
}

/// Runs `work`, and turns a panic into a [`Thrown`].
pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Thrown(panic_text(&*panic)).into()))
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("a panic");
    // tch wraps libtorch's first line in an unwrap message, and follows it with a C++ backtrace.
    let text = text.split_once("Torch(\"").map_or(text, |(_, thrown)| thrown);
    text.split("\\n").next().and_then(|first| first.lines().next()).unwrap_or(text).into()
}
