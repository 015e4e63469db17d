//! Asks NVIDIA's driver what it has. The driver applies CUDA_VISIBLE_DEVICES itself.

use crate::{Device, Precision, Slot};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
/// Ampere, the first generation with bf16 tensor cores.
const FIRST_WITH_BF16: c_int = 8;

// SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

pub(crate) fn visible_gpus() -> Vec<Device> {
    DRIVER.as_ref().and_then(list).unwrap_or_default()
}

fn list(driver: &Library) -> Option<Vec<Device>> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Count = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut count = 0;
    // SAFETY: the signatures are those of cuda.h, and the pointer is to a live local.
    unsafe {
        succeeded(driver.get::<Init>(b"cuInit").ok()?(0))?;
        succeeded(driver.get::<Count>(b"cuDeviceGetCount").ok()?(&mut count))?;
    }
    (0..count).map(|ordinal| describe(driver, ordinal)).collect()
}

fn describe(driver: &Library, ordinal: c_int) -> Option<Device> {
    type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
    type Name = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
    type Memory = unsafe extern "C" fn(*mut usize, c_int) -> c_int;
    type Attribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    let (mut gpu, mut name, mut memory, mut major) = (0, [0u8; 256], 0, 0);
    // SAFETY: the signatures are those of cuda.h, and every pointer is to a live local of the stated size.
    unsafe {
        succeeded(driver.get::<Get>(b"cuDeviceGet").ok()?(&mut gpu, ordinal))?;
        succeeded(driver.get::<Name>(b"cuDeviceGetName").ok()?(name.as_mut_ptr().cast(), 255, gpu))?;
        succeeded(driver.get::<Memory>(b"cuDeviceTotalMem_v2").ok()?(&mut memory, gpu))?;
        succeeded(driver.get::<Attribute>(b"cuDeviceGetAttribute").ok()?(&mut major, COMPUTE_CAPABILITY_MAJOR, gpu))?;
    }
    Some(Device {
        slot: Slot::Cuda(ordinal as usize),
        name: CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned(),
        memory_bytes: memory as u64,
        precision: if major >= FIRST_WITH_BF16 { Precision::Bf16 } else { Precision::F32 },
    })
}

fn succeeded(status: c_int) -> Option<()> {
    (status == 0).then_some(())
}
