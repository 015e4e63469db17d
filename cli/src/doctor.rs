//! `doctor`: checks what a run needs, and says how to mend what it lacks.

use crate::arguments::DeviceOptions;
use crate::output::say;
use crate::worker_config::{WorkerConfig, ask_worker};
use anyhow::{Context, Result, bail};
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::precision::Precision;
use prefixlab_devices::{Device, Slot};
use prefixlab_models::hub;
use prefixlab_report::format::{bytes, harmless};
use std::path::Path;

/// Enough for a small model and a lab.
const ENOUGH_BYTES: u64 = 2 << 30;

/// Returns whether all is well.
pub fn doctor(place: &LabLocation, options: &DeviceOptions) -> Result<bool> {
    let mut checks = vec![("libtorch".to_string(), probe(Slot::Cpu))];
    let config = WorkerConfig::choose(options, false);
    match &config {
        Ok(config) => checks.extend(
            config.devices.iter().map(|device| (device.slot.to_string(), check_device(device, config.threads))),
        ),
        Err(error) => checks.push(("devices".into(), Err(anyhow::anyhow!("{error:#}")))),
    }
    match place {
        LabLocation::Folder(lab) => checks.push(("lab".into(), check_folder(&lab.folder, "--dir"))),
        LabLocation::Remote(_) => {
            let reached = tokio::runtime::Handle::current().block_on(place.connect());
            checks.push(("coordinator".into(), reached.map(|_| "it answers".into())));
        }
    }
    checks.extend(config.iter().map(|config| ("worker cache".into(), check_folder(&config.cache, "--cache"))));
    checks.push(("model cache".into(), check_folder(&hub::cache_folder(), "HF_HOME")));
    let offline = "HF_HUB_OFFLINE is set, so only what is cached can be used";
    checks.push((
        "hub".into(),
        if hub::is_offline() {
            Ok(offline.into())
        } else {
            tokio::task::block_in_place(hub::check_reachable).map(|()| "it answers".into())
        },
    ));

    for (name, outcome) in &checks {
        let (verdict, text) = outcome
            .as_ref()
            .map_or_else(|error| ("FAILED", prefixlab_proto::describe(error)), |text| ("ok", text.clone()));
        say(&format!("{verdict:7}{name:14}{}", harmless(&text, &[])))?;
    }
    Ok(checks.iter().all(|(_, outcome)| outcome.is_ok()))
}

fn probe(slot: Slot) -> Result<String> {
    ask_worker(&["probe", &slot.to_string()])
}

fn check_device(device: &Device, threads: usize) -> Result<String> {
    let facts = format!("{}, {}, {}", device.kind(threads), bytes(device.memory_bytes as f64), device.precision);
    if device.is_gpu() {
        return probe(device.slot).map(|found| format!("{facts}; {found}"));
    }
    let hint = if Path::new("/dev/nvidiactl").exists() {
        "; no GPU is in use: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    } else {
        "; no NVIDIA driver was found"
    };
    Ok(facts + hint + if device.precision == Precision::F32 { ", and this CPU has no fast bf16" } else { "" })
}

/// The folder need not exist yet.
fn check_folder(folder: &Path, option: &str) -> Result<String> {
    let whole = std::path::absolute(folder)?;
    let existing = whole.ancestors().find(|folder| folder.exists()).unwrap_or(&whole);
    tempfile::tempfile_in(existing)
        .with_context(|| format!("cannot write in {}; choose another folder with {option}", existing.display()))?;
    let facts = rustix::fs::statvfs(existing)?;
    let free = facts.f_bavail.saturating_mul(facts.f_frsize);
    if free < ENOUGH_BYTES {
        bail!(
            "only {} is free in {}; free some with `prefixlab gc`, or choose another folder with {option}",
            bytes(free as f64),
            existing.display()
        );
    }
    Ok(format!("{} free for {}", bytes(free as f64), folder.display()))
}
