//! Asks NVIDIA's driver what it has. The driver applies CUDA_VISIBLE_DEVICES itself.

use crate::{Device, DeviceError, Precision, Slot};
use libloading::{Library, Symbol};
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

const NO_DEVICE: c_int = 100;
const SYMBOL_NOT_FOUND: c_int = 500;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
/// Ampere, the first generation with bf16 tensor cores.
const FIRST_WITH_BF16: c_int = 8;

// SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

/// There are none where there is no driver, or where CUDA_VISIBLE_DEVICES hides all. A driver that fails is an error.
pub(crate) fn visible_gpus() -> Result<Vec<Device>, DeviceError> {
    let are_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| hides_all(&list));
    match DRIVER.as_ref().filter(|_| !are_hidden).map(list) {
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
    type Version = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut version = 0;
    // SAFETY: the signature is that of cuda.h, and the pointer is to a live local.
    let asked =
        DRIVER.as_ref().map(|it| unsafe { succeeded(function::<Version>(it, "cuDriverGetVersion")?(&mut version)) });
    if asked == Some(Ok(())) {
        format!("{}.{}", version / 1000, version % 1000 / 10)
    } else {
        "of an unknown version".into()
    }
}

fn error_text(code: c_int) -> String {
    type Text = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the signature is that of cuda.h, and on success the driver has stored a static C string.
    unsafe {
        let asked = DRIVER.as_ref().map(|it| succeeded(function::<Text>(it, "cuGetErrorString")?(code, &mut text)));
        if asked == Some(Ok(())) { CStr::from_ptr(text).to_string_lossy().into() } else { "unknown error".into() }
    }
}

fn list(driver: &Library) -> Result<Vec<Device>, c_int> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Count = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut count = 0;
    // SAFETY: the signatures are those of cuda.h, and the pointer is to a live local.
    unsafe {
        succeeded(function::<Init>(driver, "cuInit")?(0))?;
        succeeded(function::<Count>(driver, "cuDeviceGetCount")?(&mut count))?;
    }
    (0..count).map(|ordinal| describe(driver, ordinal)).collect()
}

fn describe(driver: &Library, ordinal: c_int) -> Result<Device, c_int> {
    type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
    type Name = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
    type Memory = unsafe extern "C" fn(*mut usize, c_int) -> c_int;
    type Attribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    let (mut gpu, mut name, mut memory, mut major) = (0, [0u8; 256], 0, 0);
    // SAFETY: the signatures are those of cuda.h, and every pointer is to a live local of the stated size.
    unsafe {
        succeeded(function::<Get>(driver, "cuDeviceGet")?(&mut gpu, ordinal))?;
        succeeded(function::<Name>(driver, "cuDeviceGetName")?(name.as_mut_ptr().cast(), 255, gpu))?;
        succeeded(function::<Memory>(driver, "cuDeviceTotalMem_v2")?(&mut memory, gpu))?;
        succeeded(function::<Attribute>(driver, "cuDeviceGetAttribute")?(&mut major, COMPUTE_CAPABILITY_MAJOR, gpu))?;
    }
    Ok(Device {
        slot: Slot::Cuda(ordinal as usize),
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        memory_bytes: memory as u64,
        precision: if major >= FIRST_WITH_BF16 { Precision::Bf16 } else { Precision::F32 },
    })
}

/// # Safety
/// `F` must be the function's signature.
unsafe fn function<'a, F>(driver: &'a Library, name: &str) -> Result<Symbol<'a, F>, c_int> {
    // SAFETY: the caller vouches for the signature.
    unsafe { driver.get(name.as_bytes()) }.map_err(|_| SYMBOL_NOT_FOUND)
}

fn succeeded(status: c_int) -> Result<(), c_int> {
    if status == 0 { Ok(()) } else { Err(status) }
}
