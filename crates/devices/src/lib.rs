//! This machine's devices, found without libtorch so that the command starts at once.

mod cuda;

use prefixlab_core::precision::Precision;
use procfs::Current;
use std::{fmt, str::FromStr};

pub use cuda::{driver_cuda_version, hides_all};

/// Where a worker computes, as users write it: `cpu` or `cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Debug)]
pub struct Device {
    pub slot: Slot,
    /// The maker's name for it. Times are only compared within one name.
    pub name: String,
    pub memory_bytes: u64,
    /// The format in which it multiplies matrices fastest.
    pub precision: Precision,
}

#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("`{0}` is not a device; write `cpu`, `cuda` or `cuda:N`")]
    Spelling(String),
    #[error("cuda:{index} was asked for, but {visible} GPUs are visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoSuchGpu { index: usize, visible: usize },
    #[error(
        "NVIDIA's driver does not start: {text} (CUDA error {code}); check `nvidia-smi`, restart the machine if its driver \
         was just updated, or pass --device cpu"
    )]
    Driver { code: i32, text: String },
}

impl Device {
    /// Every visible GPU, or the CPU if there is none.
    pub fn all() -> Result<Vec<Device>, DeviceError> {
        let gpus = cuda::visible_gpus()?;
        Ok(if gpus.is_empty() { vec![Device::cpu()] } else { gpus })
    }

    pub fn at(slot: Slot) -> Result<Device, DeviceError> {
        match slot {
            Slot::Cpu => Ok(Device::cpu()),
            Slot::Cuda(index) => {
                let gpus = cuda::visible_gpus()?;
                gpus.get(index).cloned().ok_or(DeviceError::NoSuchGpu { index, visible: gpus.len() })
            }
        }
    }

    pub fn is_gpu(&self) -> bool {
        self.slot != Slot::Cpu
    }

    /// What jobs can have with nothing else running. A worker's own CUDA context takes some of a GPU.
    pub fn usable_bytes(&self) -> u64 {
        self.memory_bytes - if self.is_gpu() { (self.memory_bytes / 8).min(1 << 30) } else { 0 }
    }

    /// What decides its speed: the name, and for a CPU the threads in use.
    pub fn kind(&self, threads: usize) -> String {
        match self.slot {
            Slot::Cpu => format!("{} (CPU x{threads})", self.name),
            Slot::Cuda(_) => self.name.clone(),
        }
    }

    fn cpu() -> Device {
        let name = procfs::CpuInfo::current().ok().and_then(|cpus| cpus.model_name(0).map(String::from));
        let system = rustix::system::sysinfo();
        Device {
            slot: Slot::Cpu,
            name: name.unwrap_or_else(|| std::env::consts::ARCH.into()),
            memory_bytes: system.totalram * u64::from(system.mem_unit),
            precision: if cpu_has_fast_bf16() { Precision::Bf16 } else { Precision::F32 },
        }
    }
}

/// Every CPU with AMX has these instructions too.
pub fn cpu_has_fast_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl FromStr for Slot {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Slot, DeviceError> {
        match text {
            "cpu" => Ok(Slot::Cpu),
            "cuda" => Ok(Slot::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Slot::Cuda)
                .ok_or_else(|| DeviceError::Spelling(text.into())),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Slot::Cpu => f.write_str("cpu"),
            Slot::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}
