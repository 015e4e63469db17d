//! One process for one device. `prefixlab run` and `prefixlab worker` start it, and start it again if it dies.
//!
//! The model runs on the main thread, in [`runner`]. The [`link`] to the coordinator has a thread of its own, so
//! heartbeats flow however long a pass takes.

mod attempt;
mod dial;
mod engine;
mod events;
mod host;
mod link;
mod loaded;
mod predict;
mod probe;
mod room;
mod runner;
mod training;
mod transfer;

use anyhow::Result;
use clap::Parser;
use prefixlab_core::precision::Precision;
use prefixlab_devices::{Device, Slot};
use prefixlab_engine::thrown::{Thrown, caught};
use prefixlab_engine::{backend::Reference, runtime::Runtime};
use prefixlab_proto::{Hello, Offer, PROTOCOL, describe, supervision::Exit};
use std::path::PathBuf;

/// Runs prefixlab's jobs on one device. Start it with `prefixlab worker`.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Option<Options>,
}

/// `prefixlab predict`, `doctor` and a dry run need libtorch too, but no coordinator.
#[derive(clap::Subcommand)]
enum Command {
    Predict { request: String },
    Probe { device: Slot },
    Speed { threads: usize, precision: Precision },
}

#[derive(clap::Args)]
struct Options {
    #[arg(long)]
    access: PathBuf,
    #[arg(long)]
    cache: PathBuf,
    #[arg(long)]
    device: Slot,
    #[arg(long)]
    threads: usize,
    #[arg(long)]
    name: String,
    #[arg(long)]
    allow_commands: bool,
    /// How the process before this one died.
    #[arg(long)]
    crash: Option<String>,
}

fn main() {
    prefixlab_core::log::start();
    let Arguments { command, options } = Arguments::parse();
    if let Some(command) = command {
        let done = caught(|| match &command {
            Command::Predict { request } => predict::serve(request),
            Command::Probe { device } => probe::check(*device),
            Command::Speed { threads, precision } => probe::speed(*threads, *precision),
        });
        std::process::exit(done.map_err(|error| prefixlab_core::note!("{}", describe(&error))).map_or(1, |()| 0));
    }
    if let Some(Err(error)) = options.map(serve) {
        // A GPU that is too full even to start on may have room later.
        let is_full = error.downcast_ref().is_some_and(Thrown::is_out_of_memory);
        link::die(if is_full { Exit::Unfit } else { Exit::Refused }, &describe(&error));
    }
}

fn serve(options: Options) -> Result<()> {
    let Options { access, cache, device, threads, name, allow_commands, crash } = options;
    let device = Device::at(device)?;
    let mut runtime = Runtime::start(&device, threads)?;
    if crash.as_ref().is_some_and(|how| how.contains(loaded::FAILED_CHECK)) {
        runtime.backend = &Reference;
    }
    let network = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;

    let (events, inbox) = tokio::sync::mpsc::unbounded_channel();
    let (attempts, queue) = std::sync::mpsc::channel();
    let (clients, client) = tokio::sync::watch::channel(None);
    let transfer = transfer::Transfer::new(&access, cache, client, network.handle().clone());
    let offer = Offer {
        device: device.kind(threads),
        memory_bytes: runtime.available_bytes().unwrap_or(device.memory_bytes),
        is_gpu: device.is_gpu(),
        threads: threads as u32,
        precision: device.precision.to_string(),
        allows_commands: allow_commands,
        software: format!("prefixlab {}, libtorch {}", env!("CARGO_PKG_VERSION"), prefixlab_engine::libtorch_version()),
    };
    let hello = Hello {
        protocol: PROTOCOL,
        name,
        offer: Some(offer),
        cached_models: transfer.cached_models(),
        holding: None,
        crash,
    };
    let dialling = network.spawn(dial::keep_connected(access, clients, events.clone()));
    let talking = network.spawn(link::Link::new(hello, attempts, events.clone()).run(inbox));
    network.spawn(async {
        // Neither ever returns, and without either the process would hold its device for nothing.
        tokio::select! {
            _ = dialling => {}
            _ = talking => {}
        }
        link::die(Exit::Stuck, "its link to the coordinator failed")
    });

    let room = room::Room::new(runtime, device.memory_bytes, events);
    runner::Runner::new(runtime, room, transfer, allow_commands).serve(&queue);
    Ok(())
}
