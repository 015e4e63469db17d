//! The room on a GPU that other processes may share: what to offer, and whose fault it is when a job finds too little.

use crate::link::{Event, Events};
use prefixlab_engine::runtime::Runtime;

/// Less than this share of a GPU is taken by our own context and by a desktop, which will not go away.
const SHARE_ALWAYS_TAKEN: u64 = 8;
/// Others must give back this share of the GPU before a job that they crowded out is tried here again.
const SHARE_GIVEN_BACK: u64 = 64;

pub struct Room {
    runtime: Runtime,
    total_bytes: u64,
    events: Events,
    last_squeeze: Option<Squeeze>,
}

/// A job ran out of memory, although it was planned to fit.
#[derive(Clone, Copy)]
struct Squeeze {
    available_bytes: u64,
    planned_bytes: u64,
}

impl Room {
    pub fn new(runtime: Runtime, total_bytes: u64, events: Events) -> Room {
        Room { runtime, total_bytes, events, last_squeeze: None }
    }

    /// Tells the coordinator what a job can have now. After a squeeze that is too little for a job of the same size, which
    /// would otherwise come straight back.
    pub fn offer(&mut self) {
        let Some(available) = self.runtime.available_bytes() else { return };
        self.last_squeeze.take_if(|it| available > it.available_bytes + self.total_bytes / SHARE_GIVEN_BACK);
        let most = self.last_squeeze.map_or(u64::MAX, |squeeze| squeeze.planned_bytes / 16 * 15);
        let _ = self.events.send(Event::Offer(available.min(most)));
    }

    /// A job that was planned to need `planned_bytes` has run out of memory. If other processes are the cause, this says so.
    pub fn blame_others(&mut self, planned_bytes: u64) -> Option<String> {
        let available_bytes = self.runtime.available_bytes()?;
        let taken = self.total_bytes.saturating_sub(available_bytes);
        if available_bytes >= planned_bytes && taken <= self.total_bytes / SHARE_ALWAYS_TAKEN {
            return None;
        }
        self.last_squeeze = (available_bytes >= planned_bytes).then_some(Squeeze { available_bytes, planned_bytes });
        let [taken, total] = [taken, self.total_bytes].map(|bytes| bytes as f64 / 1e9);
        Some(format!("out of memory, as others hold {taken:.1} GB of the GPU's {total:.1}; the job waits for room"))
    }
}
