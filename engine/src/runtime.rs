//! The device that the engine computes on.

use crate::kernels::{Kernels, bridge, linear::Linear};
use crate::tensors::kind;
use anyhow::{Context, Result, ensure};
use prefixlab_devices::{Precision, Slot, cpu_has_fast_bf16, proc_bytes};
use std::time::{Duration, Instant};
use tch::{Device, Kind, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub device: Device,
    pub kernels: Kernels,
    /// The tokens at which a pack is closed. It changes speed and memory, and results only by rounding.
    pub pack_tokens: usize,
}

impl Runtime {
    /// Call this before any other use of libtorch.
    pub fn start(device: &prefixlab_devices::Device, threads: usize) -> Result<Runtime> {
        let runtime =
            match device.slot {
                Slot::Cpu => Runtime::cpu(),
                Slot::Cuda(index) => {
                    // SAFETY: libtorch's own library, whose initialisers register the CUDA back end. The linker drops it,
                    // since no symbol of it is named.
                    let library = unsafe { libloading::Library::new("libtorch_cuda.so") };
                    std::mem::forget(library.context(
                        "libtorch's CUDA libraries do not load; `prefixlab doctor` says how to install them",
                    )?);
                    ensure!(
                        index < tch::Cuda::device_count() as usize,
                        "libtorch does not see cuda:{index}; is the driver recent enough for CUDA 13?"
                    );
                    let pack_tokens = if device.memory_bytes >= 32 << 30 { 8192 } else { 2048 };
                    Runtime { device: Device::Cuda(index), kernels: Kernels::Plain, pack_tokens }
                }
            };
        tch::set_num_threads(threads as i32);
        keep_freed_memory();
        // The allocator's counters exist only once it has been used.
        let _ = Tensor::f_zeros([1], (Kind::Float, runtime.device))?;
        Ok(runtime)
    }

    pub fn cpu() -> Runtime {
        let kernels = if cfg!(target_arch = "x86_64") { Kernels::Cpu } else { Kernels::Plain };
        Runtime { device: Device::Cpu, kernels, pack_tokens: 512 }
    }

    /// oneDNN refuses bf16 on older CPUs.
    pub(crate) fn linear_kernels(&self, precision: Precision) -> Kernels {
        if precision == Precision::Bf16 && !cpu_has_fast_bf16() { Kernels::Plain } else { self.kernels }
    }

    /// The operations per second of a product like a model's, as the median over a fifth of a second.
    pub fn product_speed(&self, precision: Precision) -> f64 {
        let (rows, inputs, outputs) = (self.pack_tokens as i64, 1024, 2048);
        let [x, weight] = [rows, outputs].map(|rows| Tensor::randn([rows, inputs], (kind(precision), self.device)));
        let layer = Linear::new(weight, None, self.linear_kernels(precision));
        let mut times = Vec::new();
        while times.iter().sum::<Duration>() < Duration::from_millis(200) {
            let started = Instant::now();
            drop(layer.apply(&x));
            self.synchronize();
            times.push(started.elapsed());
        }
        times.sort();
        (2 * rows * inputs * outputs) as f64 / times[(times.len() - 1) / 2].as_secs_f64()
    }

    /// Waits for the device to finish what it has been given.
    pub fn synchronize(&self) {
        if let Device::Cuda(index) = self.device {
            tch::Cuda::synchronize(index as i64);
        }
    }

    pub fn reset_peak_memory(&self) {
        match self.device {
            Device::Cuda(index) => drop(bridge::gpu_peak_bytes(index, true)),
            // Where this is not allowed, the peak is that of the whole process.
            _ => drop(std::fs::write("/proc/self/clear_refs", "5")),
        }
    }

    /// Tensor memory on a GPU, and resident memory on the CPU.
    pub fn peak_memory_bytes(&self) -> u64 {
        match self.device {
            Device::Cuda(index) => bridge::gpu_peak_bytes(index, false),
            _ => proc_bytes("/proc/self/status", "VmHWM").unwrap_or(0),
        }
    }
}

/// By default glibc returns each large tensor to the kernel, which must then zero and map its pages again. A pass's
/// tensors are all under this threshold, which is the highest that glibc allows.
fn keep_freed_memory() {
    // SAFETY: these only set parameters of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}

/// Returns what earlier jobs freed, so that it does not count towards the next one's peak.
pub fn release_freed_memory() {
    // SAFETY: it has no preconditions.
    unsafe { libc::malloc_trim(0) };
}
