//! For `prefixlab doctor` and a dry run: shows that libtorch can compute on a device, and how fast.

use anyhow::{Result, ensure};
use prefixlab_devices::{Device, Slot};
use prefixlab_engine::runtime::Runtime;
use prefixlab_engine::tensors::{download, upload};

/// Prints libtorch's version and folder.
pub fn check(slot: &str) -> Result<()> {
    let runtime = Runtime::start(&Device::at(slot.parse()?)?, 1)?;
    let matrix = upload(&[1f32, 2.0, 3.0, 4.0], runtime.device).view([2, 2]);
    ensure!(download::<f32>(&matrix.f_matmul(&matrix)?) == [7.0, 10.0, 15.0, 22.0], "a matrix product came out wrong");
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let folder = maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/libtorch_cpu.so"));
    println!("libtorch {} in {}", prefixlab_engine::libtorch_version(), folder.unwrap_or("an unknown folder"));
    Ok(())
}

/// Prints the CPU's operations per second.
pub fn speed(threads: &str, precision: &str) -> Result<()> {
    let runtime = Runtime::start(&Device::at(Slot::Cpu)?, threads.parse()?)?;
    println!("{}", runtime.product_speed(precision.parse()?));
    Ok(())
}
