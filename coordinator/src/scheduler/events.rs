//! What the scheduler hears, and what it asks for.

use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Named, Plan};
use prefixlab_core::precision::Precision;
use prefixlab_core::records::Records;
use prefixlab_proto::{Assignment, Measures, Offer};
use std::{collections::HashSet, sync::Arc, time::Duration};

/// A revision's row in the database.
pub type RunId = i64;
/// It rises with every attempt in the lab, and so fences off late results.
pub type AttemptId = u64;

#[derive(Clone, Debug)]
pub struct Admission {
    pub id: RunId,
    pub number: u32,
    /// It has passed [`Plan::check`].
    pub plan: Arc<Plan>,
    pub priority: i32,
    /// Nodes that stay cancelled, when a restarted coordinator takes the run up again.
    pub cancelled: HashSet<usize>,
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub offer: Arc<Offer>,
    pub precision: Precision,
    pub cached_models: HashSet<Digest>,
    pub holding: Option<AttemptId>,
    pub crash: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Outcome {
    Finished {
        outputs: Arc<Named>,
        report: Arc<Records>,
    },
    Failed {
        cause: String,
        worth_retrying: bool,
    },
    /// Other processes left the job too little of the worker's GPU.
    CrowdedOut {
        cause: String,
    },
}

#[derive(Clone, Debug)]
pub enum Event {
    /// It replaces the run of the same sweep.
    Submitted(Admission),
    /// One job of a run, or all of it.
    Cancelled {
        run: RunId,
        job: Option<String>,
    },
    /// These results have lost an artifact, so later submissions must compute them again.
    Vanished(Vec<Digest>),
    Joined {
        worker: String,
        arrival: Arrival,
    },
    Heard {
        worker: String,
        attempt: Option<AttemptId>,
        progress: f64,
        /// What it offers now.
        memory_bytes: Option<u64>,
    },
    Checkpointed {
        worker: String,
        attempt: AttemptId,
        checkpoint: Digest,
    },
    Ended {
        worker: String,
        attempt: AttemptId,
        outcome: Outcome,
        measures: Option<Measures>,
    },
    /// The worker said goodbye.
    Left {
        worker: String,
    },
    /// Its connection broke. It may come back.
    Disconnected {
        worker: String,
    },
    /// Comes many times in a lease.
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    Failed,
    /// The worker died or fell silent.
    Lost,
    /// The worker handed the job back, as it was told to stop or was crowded out.
    Interrupted,
    Cancelled,
}

impl Ending {
    pub fn name(self) -> &'static str {
        match self {
            Ending::Finished => "finished",
            Ending::Failed => "failed",
            Ending::Lost => "lost",
            Ending::Interrupted => "interrupted",
            Ending::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Start {
    pub attempt: AttemptId,
    pub key: Digest,
    pub run: RunId,
    pub node: usize,
    /// Among the attempts at this key, from 1.
    pub number: u32,
    pub worker: String,
    pub offer: Arc<Offer>,
    pub precision: Precision,
    pub queued: Duration,
}

#[derive(Clone, Debug)]
pub enum Effect {
    Store(Change),
    /// Nothing needs this checkpoint any more.
    Delete(Digest),
    Send {
        worker: String,
        order: Order,
    },
}

#[derive(Clone, Debug)]
pub enum Change {
    Settled(Precision),
    Keyed {
        run: RunId,
        node: usize,
        key: Digest,
    },
    /// The node has its result, computed or reused.
    Done {
        run: RunId,
        node: usize,
    },
    Cancelled {
        run: RunId,
        nodes: Vec<usize>,
    },
    Started(Start),
    Checkpointed {
        attempt: AttemptId,
        key: Digest,
        checkpoint: Digest,
    },
    Ended {
        attempt: AttemptId,
        ending: Ending,
        cause: Option<String>,
        measures: Option<Measures>,
    },
    Finished {
        attempt: AttemptId,
        key: Digest,
        outputs: Arc<Named>,
        report: Arc<Records>,
    },
    /// With no cause, it has been given another chance.
    GivenUp {
        key: Digest,
        cause: Option<String>,
    },
}

#[derive(Clone, Debug)]
pub enum Order {
    Assign(Assignment),
    Abort(AttemptId),
    Release(AttemptId),
}
