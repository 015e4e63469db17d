//! Runs one attempt after another, and keeps its models between them.

use crate::attempt::Attempt;
use crate::host::{Employer, Host};
use crate::loaded::Loaded;
use crate::room::Room;
use crate::transfer::{Transfer, TransferError};
use crate::{events::Event, link::die};
use anyhow::{Result, bail, ensure};
use prefixlab_core::note;
use prefixlab_core::plan::{Named, json};
use prefixlab_core::precision::Precision;
use prefixlab_core::spec::{self, Input};
use prefixlab_engine::runtime::Runtime;
use prefixlab_engine::thrown::{Thrown, caught};
use prefixlab_methods::job::{Context, Worker};
use prefixlab_methods::{jobs::AnyJob, model::ModelInput};
use prefixlab_proto::{
    CHUNK_BYTES, Ended, Measures, from_worker::Message, named_from_wire, named_to_wire, supervision::Exit,
};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How often a worker with nothing to do looks at its GPU's free memory.
const IDLE_LOOK: Duration = Duration::from_millis(500);

pub struct Runner {
    runtime: Runtime,
    room: Room,
    transfer: Transfer,
    allows_commands: bool,
    /// Those of the last job that had any.
    loaded: Vec<Loaded>,
    /// Why the model is not on the fast back end, until a finished job has told the user.
    warning: Option<String>,
    /// The job whose memory is still held, since its next shard will want the same.
    last_job: Option<String>,
}

impl Runner {
    pub fn new(runtime: Runtime, room: Room, transfer: Transfer, allows_commands: bool) -> Runner {
        Runner { runtime, room, transfer, allows_commands, loaded: Vec::new(), warning: None, last_job: None }
    }

    pub fn serve(&mut self, queue: &Receiver<Arc<Attempt>>) {
        loop {
            match queue.recv_timeout(IDLE_LOOK) {
                Ok(attempt) => self.run(&attempt),
                Err(RecvTimeoutError::Timeout) => {
                    self.release_memory();
                    self.room.offer();
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn run(&mut self, attempt: &Attempt) {
        if self.last_job.as_ref() != Some(&attempt.assignment.job) {
            self.release_memory();
        }
        self.last_job = Some(attempt.assignment.job.clone());
        let ending = match caught(|| self.compute(attempt)) {
            Ok(ending) => ending,
            Err(_) if attempt.is_recalled() => Vec::new(),
            Err(error) if error.downcast_ref().is_some_and(Thrown::spoils_the_process) => {
                die(Exit::Stuck, &format!("{error:#}"))
            }
            Err(error) if matches!(error.downcast_ref(), Some(TransferError::Worker(_))) => {
                attempt.log(format!("handed back: {error:#}"));
                return attempt.tell(Event::Unfit(format!("{error:#}")));
            }
            Err(error) => vec![Message::Ended(self.failure(attempt, &error))],
        };
        // First, so that the next job is chosen by it.
        self.room.offer();
        attempt.tell(Event::Stopped(ending));
    }

    fn failure(&mut self, attempt: &Attempt, error: &anyhow::Error) -> Ended {
        let is_full = error.downcast_ref().is_some_and(Thrown::found_the_gpu_full);
        let crowding = is_full.then(|| self.room.blame_others(&attempt.assignment)).flatten();
        self.release_memory();
        Ended {
            attempt: attempt.id(),
            was_crowded_out: crowding.is_some(),
            failure: crowding.or_else(|| Some(format!("{error:#}"))),
            worth_retrying: error.is::<TransferError>() || error.is::<Thrown>(),
            ..Ended::default()
        }
    }

    /// Gives back all that the last job held but the model.
    fn release_memory(&mut self) {
        if self.last_job.take().is_some() {
            self.loaded.iter_mut().for_each(|loaded| loaded.model.drop_copies());
            self.runtime.release_freed_memory();
        }
    }

    fn compute(&mut self, attempt: &Attempt) -> Result<Vec<Message>> {
        let (started, assignment) = (Instant::now(), &attempt.assignment);
        let (inputs, precision) = (named_from_wire(&assignment.inputs)?, assignment.precision.parse()?);
        let spec = spec::join(&assignment.spec, |name| inputs.get(name).copied().map(Input::Artifact))?;
        let job = serde_json::from_value::<AnyJob>(spec.clone())
            .ok()
            .filter(|job| job.outline().full_version() >= assignment.version);
        let different_build =
            "this worker has another version of the job's method; install the same prefixlab everywhere";
        let job = job.ok_or_else(|| TransferError::Worker(different_build.into()))?;
        ensure!(
            job.outline().full_version() == assignment.version,
            "an earlier prefixlab planned this job; submit the sweep again"
        );
        let models = ModelInput::all_in(&spec);
        with_remedy("choose a smaller model", || self.load_models(&models, precision, attempt))?;

        let employer =
            Employer::Coordinator { attempt, transfer: &self.transfer, allows_commands: self.allows_commands };
        let host = Host::new(employer, if models.is_empty() { &[] } else { &self.loaded });
        // The plan says what its jobs need, but only the job itself can be trusted on this.
        if job.outline().reaches_outside {
            host.allow_outside()?;
        }
        let cx = Context::new(&host);
        with_remedy(job.outline().workload.map_or("take fewer rows", |it| it.memory_remedy()), || job.run(&cx))?;
        self.runtime.synchronize();
        let measures = host.measures(started);
        self.warning.take().into_iter().for_each(|warning| cx.warn(warning));

        let uploads =
            cx.outputs.take().into_iter().map(|(name, bytes)| Ok((name, self.transfer.upload(&bytes, attempt)?)));
        let outputs = named_to_wire(&uploads.collect::<Result<Named>>()?);
        let Measures { load_seconds, compute_seconds, .. } = measures;
        attempt.log(format!("finished: {load_seconds:.2} s to load, {compute_seconds:.2} s to compute"));
        let ended = Ended { attempt: attempt.id(), measures: Some(measures), outputs, ..Ended::default() };
        Ok(json(&cx.records.take())
            .chunks(CHUNK_BYTES)
            .map(|piece| Message::Report(piece.into()))
            .chain([Message::Ended(ended)])
            .collect())
    }

    /// Keeps those that it has, and makes room for the others by dropping any that the job does not use.
    fn load_models(&mut self, models: &[ModelInput], precision: Precision, attempt: &Attempt) -> Result<()> {
        self.loaded.retain(|it| {
            models.is_empty() || (models.iter().any(|input| it.has_files_of(input)) && it.model.precision == precision)
        });
        for input in models {
            if !self.loaded.iter().any(|loaded| loaded.has_files_of(input)) {
                self.runtime.release_freed_memory();
                let mut loaded =
                    Loaded::read(input.clone(), |it| self.transfer.path(it, attempt), precision, self.runtime)?;
                self.warning = match loaded.prove()? {
                    Some(failure) if failure.downcast_ref().is_some_and(Thrown::spoils_the_process) => {
                        bail!(TransferError::Worker(format!("{failure:#}")))
                    }
                    failure => failure.map(|it| format!("{it:#}")).inspect(|warning| note!("warning: {warning}")),
                };
                self.runtime.release_freed_memory();
                self.loaded.push(loaded);
            }
            self.loaded.iter_mut().filter(|loaded| loaded.has_files_of(input)).for_each(|loaded| loaded.set_for(input));
        }
        Ok(())
    }
}

/// `remedy` is for when `work` runs out of memory.
fn with_remedy(remedy: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    caught(work).map_err(|error| match error.downcast_ref() {
        Some(thrown) if Thrown::is_out_of_memory(thrown) => {
            error.context(format!("out of memory; {remedy}, or use a device with more memory"))
        }
        _ => error,
    })
}
