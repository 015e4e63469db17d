//! Runs one attempt after another, and keeps the model between them.

use crate::attempt::Attempt;
use crate::jobs::{self, Job};
use crate::loaded::Loaded;
use crate::room::Room;
use crate::transfer::{Transfer, TransferError};
use crate::{events::Event, link::die};
use anyhow::{Result, bail, ensure};
use prefixlab_core::note;
use prefixlab_core::plan::{Named, json};
use prefixlab_core::precision::Precision;
use prefixlab_engine::runtime::Runtime;
use prefixlab_engine::thrown::{Thrown, caught};
use prefixlab_proto::{
    CHUNK_BYTES, Ended, Measures, from_worker::Message, named_from_wire, named_to_wire, supervision::Exit,
};
use prefixlab_sweep::job::{PACK_TOKENS, Spec};
use std::num::NonZeroUsize;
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
    loaded: Option<Loaded>,
    /// Why the model is not on the fast back end, until a finished job has told the user.
    warning: Option<String>,
    /// The job whose memory is still held, since its next shard will want the same.
    last_job: Option<String>,
}

impl Runner {
    pub fn new(runtime: Runtime, room: Room, transfer: Transfer, allows_commands: bool) -> Runner {
        Runner { runtime, room, transfer, allows_commands, loaded: None, warning: None, last_job: None }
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
        let spec =
            serde_json::from_str::<Spec>(&assignment.spec).ok().filter(|spec| spec.version() >= assignment.version);
        let different_build =
            "this worker has another version of the job's method; install the same prefixlab everywhere";
        let spec = spec.ok_or_else(|| TransferError::Worker(different_build.into()))?;
        ensure!(spec.version() == assignment.version, "an earlier prefixlab planned this job; submit the sweep again");
        // The plan says what its jobs need, but only the job itself can be trusted on this.
        ensure!(self.allows_commands || !spec.reaches_outside(), "this worker was started without --allow-commands");
        let (inputs, precision) = (named_from_wire(&assignment.inputs)?, assignment.precision.parse()?);
        let no_room = "out of memory; use a device with more memory, or a smaller model";
        with_remedy(no_room, || self.load_model(&inputs, precision, attempt))?;

        let checkpoint = assignment.checkpoint.as_deref().map(str::parse).transpose()?;
        let loaded = self.loaded.as_ref().filter(|_| Loaded::files_in(&inputs).is_some());
        let mut job = Job::new(attempt, &self.transfer, &inputs, loaded, checkpoint);
        with_remedy(jobs::memory_remedy(&spec), || jobs::run(&spec, &mut job))?;
        self.runtime.synchronize();
        let measures = job.measures(started);
        self.warning.take().into_iter().for_each(|warning| job.report.warn(warning));

        let uploads = job.outputs.iter().map(|(name, bytes)| Ok((name.clone(), self.transfer.upload(bytes, attempt)?)));
        let outputs = named_to_wire(&uploads.collect::<Result<Named>>()?);
        let Measures { load_seconds, compute_seconds, .. } = measures;
        attempt.log(format!("finished: {load_seconds:.2} s to load, {compute_seconds:.2} s to compute"));
        let ended = Ended { attempt: attempt.id(), measures: Some(measures), outputs, ..Ended::default() };
        Ok(json(&job.report)
            .chunks(CHUNK_BYTES)
            .map(|piece| Message::Report(piece.into()))
            .chain([Message::Ended(ended)])
            .collect())
    }

    fn load_model(&mut self, inputs: &Named, precision: Precision, attempt: &Attempt) -> Result<()> {
        let Some(files) = Loaded::files_in(inputs) else { return Ok(()) };
        let kept = self.loaded.take().filter(|loaded| loaded.files == files && loaded.model.precision == precision);
        let loaded = match kept {
            Some(loaded) => self.loaded.insert(loaded),
            None => {
                self.runtime.release_freed_memory();
                let mut loaded = Loaded::read(files, |it| self.transfer.path(it, attempt), precision, self.runtime)?;
                self.warning = match loaded.prove()? {
                    Some(failure) if failure.downcast_ref().is_some_and(Thrown::spoils_the_process) => {
                        bail!(TransferError::Worker(format!("{failure:#}")))
                    }
                    failure => failure.map(|it| format!("{it:#}")).inspect(|warning| note!("warning: {warning}")),
                };
                self.runtime.release_freed_memory();
                self.loaded.insert(loaded)
            }
        };
        let pack_tokens = inputs.get(PACK_TOKENS).map(|&input| self.transfer.read(input, attempt)).transpose()?;
        let pack_tokens: Option<NonZeroUsize> = pack_tokens.map(|bytes| serde_json::from_slice(&bytes)).transpose()?;
        loaded.model.runtime.pack_tokens = pack_tokens.map(usize::from);
        Ok(())
    }
}

/// `remedy` is for when `work` runs out of memory.
fn with_remedy(remedy: &'static str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    caught(work).map_err(|error| match error.downcast_ref() {
        Some(thrown) if Thrown::is_out_of_memory(thrown) => error.context(remedy),
        _ => error,
    })
}
