//! For `prefixlab doctor` and a dry run: shows that libtorch can compute on a device, and how fast.

use crate::loaded::FAILED_CHECK;
use anyhow::{Context, Result, ensure};
use prefixlab_core::precision::Precision;
use prefixlab_devices::{Device, Slot};
use prefixlab_engine::runtime::{Runtime, libtorch_folder};
use prefixlab_engine::tensors::{download, upload};
use prefixlab_engine::{model::Model, self_check, thrown::caught};
use prefixlab_models::{Config, Weights, tiny::Tiny};

/// Prints libtorch's version and folder, or for a GPU how its fast back end fared in the workers' own check.
pub fn check(slot: Slot) -> Result<()> {
    let device = Device::at(slot)?;
    let runtime = Runtime::start(&device, 1)?;
    let matrix = upload(&[1f32, 2.0, 3.0, 4.0], runtime.device).view([2, 2]);
    ensure!(download::<f32>(&matrix.f_matmul(&matrix)?) == [7.0, 10.0, 15.0, 22.0], "a matrix product came out wrong");
    if !device.is_gpu() {
        println!(
            "libtorch {} in {}",
            prefixlab_engine::libtorch_version(),
            libtorch_folder().unwrap_or_default().display()
        );
        return Ok(());
    }
    let difference = caught(|| largest_difference(&device, runtime)).context(FAILED_CHECK)?;
    let free = runtime.available_bytes().unwrap_or(device.memory_bytes) as f64 / 1e9;
    let backend = runtime.backend.name();
    println!("{free:.1} GB free; the back end `{backend}` is within {:.2}% of the reference", 100.0 * difference);
    Ok(())
}

/// Over a small model of each family, with random weights and heads as wide as real models have.
fn largest_difference(device: &Device, runtime: Runtime) -> Result<f64> {
    let mut largest = 0f64;
    for architecture in ["gpt2", "qwen3"] {
        let folder = tempfile::tempdir()?;
        Tiny { architecture, width: 128, head_width: 64, positions: 256, ..Tiny::default() }.write(folder.path())?;
        let config = Config::read(&folder.path().join("config.json"))?;
        let weights = Weights::open(&[folder.path().join("model.safetensors")], &config)?;
        largest = largest.max(self_check::check(&mut Model::load(config, weights, device.precision, runtime))?);
    }
    Ok(largest)
}

/// Prints the CPU's operations per second.
pub fn speed(threads: usize, precision: Precision) -> Result<()> {
    let runtime = Runtime::start(&Device::at(Slot::Cpu)?, threads)?;
    println!("{}", runtime.product_speed(precision));
    Ok(())
}
