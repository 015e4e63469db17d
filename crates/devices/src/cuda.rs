//! Asks NVIDIA's driver what it has. The driver applies CUDA_VISIBLE_DEVICES itself.

use crate::{Device, DeviceError, Precision, Slot};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

const NO_DEVICE: c_int = 100;
const SYMBOL_NOT_FOUND: c_int = 500;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
/// Ampere, the first generation with bf16 tensor cores.
const FIRST_WITH_BF16: c_int = 8;

// Not `libcuda.so`, which on many clusters is the toolkit's stub.
// SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

/// Calls a function of the driver, which is safe if each argument's type is that of cuda.h.
macro_rules! call {
    ($name:ident($($argument:expr => $kind:ty),*)) => {{
        type Function = unsafe extern "C" fn($($kind),*) -> c_int;
        let function = DRIVER.as_ref().and_then(|driver| driver.get::<Function>(stringify!($name).as_bytes()).ok());
        let status = function.map_or(SYMBOL_NOT_FOUND, |function| function($($argument),*));
        if status == 0 { Ok(()) } else { Err(status) }
    }};
}

/// There are none where there is no driver, or where CUDA_VISIBLE_DEVICES hides all. A driver that fails is an error.
pub(crate) fn visible_gpus() -> Result<Vec<Device>, DeviceError> {
    let are_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| hides_all(&list));
    match (DRIVER.is_some() && !are_hidden).then(list) {
        None | Some(Err(NO_DEVICE)) => Ok(Vec::new()),
        Some(listed) => listed.map_err(|code| DeviceError::Driver { code, text: error_text(code) }),
    }
}

/// Whether a value of CUDA_VISIBLE_DEVICES asks for no GPU.
pub fn hides_all(list: &str) -> bool {
    ["", "-1", "NoDevFiles"].contains(&list.trim())
}

/// The latest CUDA that the driver supports, such as `12.4`.
pub fn driver_cuda_version() -> String {
    let mut version = 0;
    // SAFETY: the type is that of cuda.h, and the pointer is to a live local.
    let asked = unsafe { call!(cuDriverGetVersion(&mut version => *mut c_int)) };
    asked.map_or("of an unknown version".into(), |()| format!("{}.{}", version / 1000, version % 1000 / 10))
}

fn error_text(code: c_int) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the types are those of cuda.h, and on success the driver has stored a static C string.
    unsafe {
        let asked = call!(cuGetErrorString(code => c_int, &mut text => *mut *const c_char));
        asked.map_or("unknown error".into(), |()| CStr::from_ptr(text).to_string_lossy().into())
    }
}

fn list() -> Result<Vec<Device>, c_int> {
    let mut count = 0;
    // SAFETY: the types are those of cuda.h, and the pointer is to a live local.
    unsafe {
        call!(cuInit(0 => c_uint))?;
        call!(cuDeviceGetCount(&mut count => *mut c_int))?;
    }
    (0..count).map(describe).collect()
}

fn describe(ordinal: c_int) -> Result<Device, c_int> {
    let (mut gpu, mut name, mut memory, mut major) = (0, [0u8; 256], 0, 0);
    // SAFETY: the types are those of cuda.h, and every pointer is to a live local of the stated size.
    unsafe {
        call!(cuDeviceGet(&mut gpu => *mut c_int, ordinal => c_int))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 255 => c_int, gpu => c_int))?;
        call!(cuDeviceTotalMem_v2(&mut memory => *mut usize, gpu => c_int))?;
        call!(cuDeviceGetAttribute(&mut major => *mut c_int, COMPUTE_CAPABILITY_MAJOR => c_int, gpu => c_int))?;
    }
    Ok(Device {
        slot: Slot::Cuda(ordinal as usize),
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        memory_bytes: memory as u64,
        precision: if major >= FIRST_WITH_BF16 { Precision::Bf16 } else { Precision::F32 },
    })
}
