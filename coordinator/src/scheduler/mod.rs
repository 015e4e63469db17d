//! The scheduler is a state machine: `(event, now) → effects`, with no socket, clock or SQL in it.
//!
//! Each sweep's latest plan is a [`Run`]. When a node's inputs exist it gets its key, and the key is either a result
//! already or becomes [`Work`], which any number of nodes may wait for. A worker holds one attempt at a time, for as
//! long as it is heard from.

mod assign;
mod events;
mod runs;
#[cfg(test)]
mod simulation;
mod status;
mod workers;

use prefixlab_core::digest::Digest;
use prefixlab_core::plan::Named;
use prefixlab_core::precision::Precision;
use runs::Run;
use std::collections::{BTreeMap, HashMap};
use std::{sync::Arc, time::Duration};
use workers::Worker;

pub use events::*;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How long a worker may be silent before its job goes to another.
    pub lease: Duration,
    /// How many attempts at a job may fail or be lost in a row.
    pub attempts: u32,
    pub checkpoint_every: Duration,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { lease: Duration::from_secs(60), attempts: 3, checkpoint_every: Duration::from_secs(300) }
    }
}

/// What is known of a key that has no result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub attempts: u32,
    /// Since the last checkpoint, so that a long training which gets on is never given up.
    pub failures: u32,
    pub checkpoint: Option<Digest>,
    /// The cause, once it has been given up.
    pub given_up: Option<String>,
}

/// What the store remembers from earlier coordinators.
#[derive(Default)]
pub struct Past {
    pub precision: Option<Precision>,
    pub results: HashMap<Digest, Arc<Named>>,
    pub histories: HashMap<Digest, History>,
    pub last_attempt: AttemptId,
    /// Attempts that were running, with their keys and workers.
    pub running: Vec<(AttemptId, Digest, String)>,
    pub runs: Vec<Admission>,
}

/// A key that some nodes are waiting for.
struct Work {
    users: Vec<(RunId, usize)>,
    state: WorkState,
}

#[derive(Clone, Debug, PartialEq)]
enum WorkState {
    Ready { since: Duration },
    Running { worker: String },
    GivenUp,
}

pub struct Scheduler {
    limits: Limits,
    /// That of the first worker that ever joined the lab.
    precision: Option<Precision>,
    results: HashMap<Digest, Arc<Named>>,
    histories: HashMap<Digest, History>,
    runs: BTreeMap<RunId, Run>,
    work: HashMap<Digest, Work>,
    workers: BTreeMap<String, Worker>,
    last_attempt: AttemptId,
    now: Duration,
    last_tick: Duration,
    /// While runs are taken up again after a restart, which asks for nothing new.
    is_resuming: bool,
    effects: Vec<Effect>,
}

impl Scheduler {
    /// Takes up where `past` left off, at time zero. Workers that were running jobs have one lease to come back.
    pub fn resume(limits: Limits, past: Past) -> (Scheduler, Vec<Effect>) {
        let Past { precision, results, histories, last_attempt, running, runs } = past;
        let mut scheduler = Scheduler {
            limits,
            precision,
            results,
            histories,
            runs: BTreeMap::new(),
            work: HashMap::new(),
            workers: BTreeMap::new(),
            last_attempt,
            now: Duration::ZERO,
            last_tick: Duration::ZERO,
            is_resuming: true,
            effects: Vec::new(),
        };
        for (attempt, key, worker) in &running {
            scheduler
                .work
                .insert(*key, Work { users: Vec::new(), state: WorkState::Running { worker: worker.clone() } });
            scheduler.workers.insert(worker.clone(), Worker::awaited(*attempt, *key));
        }
        runs.into_iter().for_each(|admission| scheduler.admit(admission));
        scheduler.drop_unwanted(running.into_iter().map(|(_, key, _)| key), Ending::Lost);
        scheduler.is_resuming = false;
        let effects = std::mem::take(&mut scheduler.effects);
        (scheduler, effects)
    }

    /// The caller commits the effects that are stored before it acts on those that are sent.
    pub fn on(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        self.now = self.now.max(now);
        match event {
            Event::Submitted(admission) => self.admit(admission),
            Event::Cancelled { run, job } => self.cancel(run, job.as_deref()),
            Event::Vanished(keys) => keys.iter().for_each(|key| drop(self.results.remove(key))),
            Event::Joined { worker, arrival } => self.join(worker, arrival),
            Event::Heard { worker, attempt, progress, memory_bytes } => {
                self.renew_lease(&worker, attempt, progress);
                memory_bytes.into_iter().for_each(|bytes| self.revise_offer(&worker, bytes));
            }
            Event::Checkpointed { worker, attempt, checkpoint } => self.keep_checkpoint(&worker, attempt, checkpoint),
            Event::Ended { worker, attempt, outcome, measures } => self.end(&worker, attempt, outcome, measures),
            Event::Left { worker } => self.leave(&worker),
            Event::Disconnected { worker } => self.disconnect(&worker),
            Event::Tick => self.expire_leases(),
        }
        self.assign_ready();
        std::mem::take(&mut self.effects)
    }

    pub fn results(&self) -> impl Iterator<Item = (&Digest, &Named)> {
        self.results.iter().map(|(key, outputs)| (key, &**outputs))
    }

    /// Moves work to another state, and in or out of the queue of every run that wants it.
    fn set_state(&mut self, key: Digest, state: WorkState) {
        let Some(work) = self.work.get_mut(&key) else { return };
        for (run, node) in &work.users {
            if let Some(run) = self.runs.get_mut(run) {
                run.set_ready(*node, matches!(state, WorkState::Ready { .. }));
            }
        }
        work.state = state;
    }
}
