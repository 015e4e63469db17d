//! The device that the engine computes on.

use crate::backend::{Backend, Cpu, Cuda, Reference};
use crate::bridge::{gpu, graph::Graph};
use crate::stage::Graphs;
use crate::tensors::kind;
use crate::thrown::caught;
use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use prefixlab_core::precision::Precision;
use prefixlab_devices::Slot;
use procfs::process::{MMapPath, Process};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tch::{Device, Kind, Tensor};

/// Names the back end for a GPU, in place of the fastest.
const BACKEND_VARIABLE: &str = "PREFIXLAB_GPU_BACKEND";
const GPU_BACKENDS: [&dyn Backend; 3] = [&Cuda { graphs: true }, &Cuda { graphs: false }, &Reference];
const OLDER_BUILD: &str = "install the CUDA 12.6 build of torch 2.11.0 (2.11.0+cu126), as PyTorch's instructions say";

#[derive(Clone, Copy)]
pub struct Runtime {
    pub device: Device,
    pub backend: &'static dyn Backend,
    /// In place of [`crate::model::Model::pack_tokens`]'s own.
    pub pack_tokens: Option<usize>,
}

impl Runtime {
    /// Call this before any other use of libtorch, on the thread that will compute.
    pub fn start(device: &prefixlab_devices::Device, threads: usize) -> Result<Runtime> {
        let runtime = match device.slot {
            Slot::Cpu => Runtime::cpu(),
            Slot::Cuda(index) => Runtime::gpu(device, index)?,
        };
        tch::set_num_threads(threads as i32);
        keep_freed_memory();
        Ok(runtime)
    }

    pub fn cpu() -> Runtime {
        let backend: &dyn Backend = if cfg!(target_arch = "x86_64") { &Cpu } else { &Reference };
        Runtime { device: Device::Cpu, backend, pack_tokens: None }
    }

    fn gpu(device: &prefixlab_devices::Device, index: usize) -> Result<Runtime> {
        let named = std::env::var(BACKEND_VARIABLE).ok();
        let backend = GPU_BACKENDS.into_iter().find(|it| named.as_ref().is_none_or(|name| name == it.name()));
        let names = GPU_BACKENDS.map(|it| it.name()).join(", ");
        let backend = backend.with_context(|| format!("{BACKEND_VARIABLE} must be one of {names}, or not set"))?;

        load_cuda_libraries()?;
        let runtime = Runtime { device: Device::Cuda(index), backend, pack_tokens: None };
        let (name, driver) = (&device.name, prefixlab_devices::driver_cuda_version());
        ensure!(
            caught(|| Ok(tch::Cuda::device_count())).is_ok_and(|count| index < count as usize),
            "libtorch does not see cuda:{index} ({name}). Its driver supports CUDA {driver}, and torch's usual build \
             needs 13.0 (driver 580); update the driver, or {OLDER_BUILD}"
        );
        let first_kernel = caught(|| {
            gpu::start(index);
            drop(Tensor::ones([1], (Kind::Float, runtime.device)));
            Ok(())
        });
        match first_kernel {
            Err(error) if error.to_string().contains("no kernel image") => bail!(
                "this torch has no kernels for {name}. Its usual build needs compute capability 7.5 (Turing) or later; \
                 for an older GPU, {OLDER_BUILD}"
            ),
            started => started.map(|()| runtime),
        }
    }

    /// The operations per second of a product like a model's, as the median over a fifth of a second.
    pub fn product_speed(&self, precision: Precision) -> f64 {
        let (rows, inputs, outputs) = (512, 1024, 2048);
        let [x, weight] = [rows, outputs].map(|rows| Tensor::randn([rows, inputs], (kind(precision), self.device)));
        let layer = self.backend.lay_out(weight, None);
        let mut times = Vec::new();
        while times.iter().sum::<Duration>() < Duration::from_millis(200) {
            let started = Instant::now();
            drop(self.backend.linear(&layer, &x));
            self.synchronize();
            times.push(started.elapsed());
        }
        times.sort();
        (2 * rows * inputs * outputs) as f64 / times[(times.len() - 1) / 2].as_secs_f64()
    }

    /// For one kind of step.
    pub fn graphs(&self) -> Graphs {
        Graphs::new(self.device, self.backend.replays_graphs())
    }

    /// Waits for the device to finish what it has been given.
    pub fn synchronize(&self) {
        gpu::synchronize(self.device);
    }

    pub fn reset_peak_memory(&self) {
        match self.device {
            Device::Cuda(index) => gpu::reset_peak(index),
            // Where this is not allowed, the peak is that of the whole process.
            _ => drop(std::fs::write("/proc/self/clear_refs", "5")),
        }
    }

    /// What libtorch has held of a GPU, and resident memory on the CPU.
    pub fn peak_memory_bytes(&self) -> u64 {
        match self.device {
            Device::Cuda(index) => gpu::held_bytes(index).1,
            _ => 1024 * Process::myself().and_then(|it| it.status()).ok().and_then(|status| status.vmhwm).unwrap_or(0),
        }
    }

    /// What a job could have of a GPU: the memory that is free, and what this process would give up for it.
    pub fn available_bytes(&self) -> Option<u64> {
        let Device::Cuda(index) = self.device else { return None };
        Some(gpu::free_bytes(index)? + gpu::held_bytes(index).0)
    }

    /// Returns what earlier jobs freed, so that others can use it and it does not count towards the next job's peak.
    pub fn release_freed_memory(&self) {
        if self.device.is_cuda() {
            Graph::release_pool();
            gpu::empty_cache();
        }
        // SAFETY: it has no preconditions.
        unsafe { libc::malloc_trim(0) };
    }
}

/// The linker drops libtorch's CUDA library, since no symbol of it is named.
fn load_cuda_libraries() -> Result<()> {
    // SAFETY: it is libtorch's own library, whose initialisers register the CUDA kernels. Its symbols are global for the
    // sake of the graphs' library.
    let library = unsafe { Library::open(Some("libtorch_cuda.so"), RTLD_LAZY | RTLD_GLOBAL) };
    std::mem::forget(library.with_context(|| {
        let folder = libtorch_folder().unwrap_or_default();
        let cause =
            if folder.join("libtorch_cuda.so").exists() { "lacks NVIDIA's libraries" } else { "is for CPUs only" };
        format!(
            "the torch in {} {cause}; run `pip install --force-reinstall torch==2.11.0` beside prefixlab, or in a \
             checkout `make build TORCH=full`",
            folder.display()
        )
    })?);
    Ok(())
}

/// Where the libtorch that this process has loaded lies.
pub fn libtorch_folder() -> Option<PathBuf> {
    Process::myself().ok()?.maps().ok()?.into_iter().find_map(|map| match map.pathname {
        MMapPath::Path(file) if file.ends_with("libtorch_cpu.so") => file.parent().map(PathBuf::from),
        _ => None,
    })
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
