//! Which workers this machine would start, and the program that they run.

use crate::arguments::DeviceOptions;
use crate::prepare::Prepared;
use anyhow::{Context, Result, bail, ensure};
use prefixlab_core::plan::{Means, Node};
use prefixlab_devices::{Device, Slot, hides_all};
use std::{path::PathBuf, process::Command};

/// A GPU's worker only feeds it.
const MOST_THREADS_PER_GPU: usize = 4;
/// The status of a program whose libraries do not load.
pub const CANNOT_LOAD: i32 = 127;
const INSTALL: &str =
    "install torch with `pip install torch==2.11.0` beside prefixlab, or in a checkout run `make build`";

pub struct WorkerConfig {
    pub devices: Vec<Device>,
    pub threads: usize,
    pub cache: PathBuf,
    pub allows_commands: bool,
}

impl WorkerConfig {
    pub fn choose(options: &DeviceOptions, allows_commands: bool) -> Result<WorkerConfig> {
        let devices = match &options.device[..] {
            [] => Device::all()?,
            slots => slots.iter().map(|&slot| Device::at(slot)).collect::<Result<_, _>>()?,
        };
        let wanted = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        ensure!(
            !options.device.is_empty() || devices[0].is_gpu() || hides_all(&wanted),
            "CUDA_VISIBLE_DEVICES asks for `{wanted}`, but no GPU is visible; check `nvidia-smi`, or pass --device cpu"
        );
        // More threads than cores would slow every worker far more than in proportion.
        let share = (std::thread::available_parallelism()?.get() / devices.len()).max(1);
        let share =
            if devices.iter().any(|device| device.slot == Slot::Cpu) { share } else { share.min(MOST_THREADS_PER_GPU) };
        let cache = options.cache.clone().or_else(|| Some(std::env::home_dir()?.join(".cache/prefixlab")));
        Ok(WorkerConfig {
            devices,
            allows_commands,
            threads: options.threads.map_or(share, usize::from),
            cache: cache.context("there is no home folder; pass --cache")?,
        })
    }

    /// Refuses a plan with a job that would wait for ever.
    pub fn check_fits(&self, prepared: &Prepared) -> Result<()> {
        let (first, allows_commands) = (&self.devices[0], self.allows_commands);
        let precision = prepared.precision.unwrap_or(first.precision);
        let fits = |node: &Node| {
            self.devices.iter().any(|it| {
                let (device, memory_bytes) = (&it.kind(self.threads), it.usable_bytes());
                node.needs.are_met_by(Means { device, is_gpu: it.is_gpu(), memory_bytes, allows_commands }, precision)
            })
        };
        let mut to_run =
            prepared.planned.plan.nodes.iter().zip(&prepared.reused).filter(|(_, reused)| reused.is_none());
        let Some((Node { job, needs, .. }, _)) = to_run.find(|(node, _)| !fits(node)) else { return Ok(()) };
        bail!(
            "{job} needs {}, but this machine offers {} with {:.1} GB; change `time_on`, `pack_tokens`, `max_tokens` or \
             the model, or use `serve` with other workers",
            needs.describe(first.is_gpu(), precision),
            self.kind(),
            first.usable_bytes() as f64 / 1e9
        )
    }

    pub fn kind(&self) -> String {
        self.devices[0].kind(self.threads)
    }
}

pub fn worker_program() -> Result<PathBuf> {
    let program = std::env::current_exe()?.with_file_name("prefixlab-worker");
    ensure!(
        program.is_file(),
        "{} is missing; it belongs beside `prefixlab`, so install or build that again",
        program.display()
    );
    Ok(program)
}

/// What the worker prints for a subcommand that needs libtorch.
pub fn ask_worker(arguments: &[&str]) -> Result<String> {
    let output = Command::new(worker_program()?).args(arguments).output()?;
    let [said, complaint] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text).trim().to_string());
    // A worker that has started gives its own remedy.
    ensure!(output.status.code() != Some(CANNOT_LOAD), "{complaint:.300}; {INSTALL}");
    ensure!(output.status.success(), "{:.600} ({})", complaint.lines().last().unwrap_or_default(), output.status);
    Ok(said)
}
