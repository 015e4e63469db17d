//! Runs one attempt after another, and keeps the model between them.

use crate::attempt::Attempt;
use crate::jobs::{self, Job};
use crate::link::{Event, die};
use crate::loaded::Loaded;
use crate::transfer::{Mishap, Transfer};
use anyhow::{Result, anyhow, ensure};
use prefixlab_devices::Precision;
use prefixlab_engine::runtime::{Runtime, release_freed_memory};
use prefixlab_experiment::job::Spec;
use prefixlab_experiment::plan::{Named, json};
use prefixlab_proto::{
    CHUNK_BYTES, Ended, Measures, from_worker::Message, keeper::Exit, named_from_wire, named_to_wire,
};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

/// Below this a smaller pack saves next to nothing.
const SMALLEST_PACK: usize = 128;

pub struct Runner {
    runtime: Runtime,
    transfer: Transfer,
    allows_commands: bool,
    loaded: Option<Loaded>,
}

/// What libtorch threw, which tch turns into a panic.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Thrown(String);

impl Runner {
    pub fn new(runtime: Runtime, transfer: Transfer, allows_commands: bool) -> Runner {
        Runner { runtime, transfer, allows_commands, loaded: None }
    }

    pub fn run(&mut self, attempt: &Attempt) {
        let ending = match self.compute(attempt) {
            Ok(ending) => ending,
            Err(_) if attempt.is_recalled() => Vec::new(),
            // After such an error every later call fails too, and only a new process gets a new context.
            Err(error) if error.downcast_ref::<Thrown>().is_some_and(|Thrown(text)| text.contains("CUDA error")) => {
                die(Exit::Stuck, &format!("{error:#}"))
            }
            Err(error) if matches!(error.downcast_ref(), Some(Mishap::Worker(_))) => {
                attempt.log(format!("handed back: {error:#}"));
                return attempt.tell(Event::Unfit(format!("{error:#}")));
            }
            Err(error) => {
                let worth_retrying = error.is::<Mishap>() || error.is::<Thrown>();
                vec![Message::Ended(Ended {
                    attempt: attempt.id(),
                    failure: Some(format!("{error:#}")),
                    worth_retrying,
                    ..Ended::default()
                })]
            }
        };
        attempt.tell(Event::Stopped(ending));
    }

    fn compute(&mut self, attempt: &Attempt) -> Result<Vec<Message>> {
        let (started, assignment) = (Instant::now(), &attempt.assignment);
        let spec =
            serde_json::from_str::<Spec>(&assignment.spec).ok().filter(|spec| spec.version() >= assignment.version);
        let different_build =
            "this worker has another version of the job's method; install the same prefixlab everywhere";
        let spec = spec.ok_or_else(|| Mishap::Worker(different_build.into()))?;
        ensure!(spec.version() == assignment.version, "an earlier prefixlab planned this job; submit the sweep again");
        // The plan says what its jobs need, but only the job itself can be trusted on this.
        ensure!(self.allows_commands || !spec.reaches_outside(), "this worker was started without --allow-commands");
        let (inputs, precision) = (named_from_wire(&assignment.inputs)?, assignment.precision.parse()?);
        caught(|| self.load_model(&inputs, precision, attempt))?;

        let mut checkpoint = assignment.checkpoint.as_deref().map(str::parse).transpose()?;
        let mut pack_tokens = self.runtime.pack_tokens;
        let mut job = loop {
            if let Some(loaded) = &mut self.loaded {
                loaded.model.runtime.pack_tokens = pack_tokens;
            }
            let mut job = Job::new(attempt, &self.transfer, &inputs, self.loaded.as_ref(), checkpoint);
            match caught(|| jobs::run(&spec, &mut job)) {
                Ok(()) => break job,
                Err(error) if !is_out_of_memory(&error) => return Err(error),
                Err(error) if pack_tokens <= SMALLEST_PACK => return Err(error.context(jobs::memory_remedy(&spec))),
                Err(_) => (checkpoint, pack_tokens) = (job.checkpoint, pack_tokens / 2),
            }
            release_freed_memory();
        };
        self.runtime.synchronize();
        let measures = job.measures(started);
        if pack_tokens < self.runtime.pack_tokens {
            job.report.warn(format!(
                "memory ran out, so packs were cut from {} to {pack_tokens} tokens; batch sizes are unchanged",
                self.runtime.pack_tokens
            ));
        }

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
        if self.loaded.as_ref().is_some_and(|loaded| loaded.files == files && loaded.model.precision == precision) {
            return Ok(());
        }
        self.loaded = None;
        self.loaded = Some(Loaded::read(files, |digest| self.transfer.path(digest, attempt), precision, self.runtime)?);
        release_freed_memory();
        Ok(())
    }
}

fn caught(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("a panic");
        // tch wraps libtorch's first line in an unwrap message, and follows it with a C++ backtrace.
        let text = text.split_once("Torch(\"").map_or(text, |(_, thrown)| thrown);
        Err(anyhow!(Thrown(text.split("\\n").next().unwrap_or(text).into())))
    })
}

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    // The last is all that oneDNN says when it has no memory for a kernel.
    let signs = ["out of memory", "can't allocate memory", "bad_alloc", "could not create a primitive"];
    error.downcast_ref::<Thrown>().is_some_and(|Thrown(text)| signs.iter().any(|sign| text.contains(sign)))
}
