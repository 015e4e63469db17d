//! The room on a GPU that other processes may share: what to offer, and whose fault it is when a job finds too little.

use crate::events::{Event, Events};
use prefixlab_engine::runtime::Runtime;
use prefixlab_proto::Assignment;
use std::time::{Duration, Instant};

/// Up to one part in so many of a GPU is taken by our own context and by a desktop, which will not go away.
const PARTS_ALWAYS_TAKEN: u64 = 8;
/// How long other workers have to take a job that was squeezed out of this one.
const PAUSE: Duration = Duration::from_secs(60);
/// A job that is squeezed out so often in a row may well be too large for the whole GPU, and must get to say so.
const MOST_SQUEEZES: u32 = 10;

pub struct Room {
    runtime: Runtime,
    events: Events,
    tenancy: Tenancy,
}

impl Room {
    pub fn new(runtime: Runtime, total_bytes: u64, events: Events) -> Room {
        Room { runtime, events, tenancy: Tenancy { total_bytes, squeeze: None } }
    }

    /// Tells the coordinator what a job can have now.
    pub fn offer(&self) {
        if let Some(available) = self.runtime.available_bytes() {
            let _ = self.events.send(Event::Offer(self.tenancy.offer(available, Instant::now())));
        }
    }

    /// The job has found the GPU full. If other processes are the cause, this says so.
    pub fn blame_others(&mut self, assignment: &Assignment) -> Option<String> {
        let (available, total) = (self.runtime.available_bytes()?, self.tenancy.total_bytes);
        self.tenancy.is_crowded_out(&assignment.job, assignment.memory_bytes, available, Instant::now()).then(|| {
            let [taken, total] = [total.saturating_sub(available), total].map(|bytes| bytes as f64 / 1e9);
            format!("out of memory, as others hold {taken:.1} GB of the GPU's {total:.1}; the job waits for room")
        })
    }
}

/// The decisions, with no device or clock in them.
struct Tenancy {
    total_bytes: u64,
    squeeze: Option<Squeeze>,
}

/// A job ran out of memory beside others, although by its plan they had left it enough.
struct Squeeze {
    job: String,
    planned_bytes: u64,
    times: u32,
    at: Instant,
}

impl Tenancy {
    /// Just after a squeeze it is too little for that job, which would otherwise come straight back.
    fn offer(&self, available_bytes: u64, now: Instant) -> u64 {
        let recent = self.squeeze.as_ref().filter(|it| it.times <= MOST_SQUEEZES && now < it.at + PAUSE);
        recent.map_or(available_bytes, |squeeze| available_bytes.min(squeeze.planned_bytes / 16 * 15))
    }

    fn is_crowded_out(&mut self, job: &str, planned_bytes: u64, available_bytes: u64, now: Instant) -> bool {
        if available_bytes < planned_bytes {
            return true;
        }
        if self.total_bytes.saturating_sub(available_bytes) <= self.total_bytes / PARTS_ALWAYS_TAKEN {
            return false;
        }
        let times = 1 + self.squeeze.as_ref().filter(|earlier| earlier.job == job).map_or(0, |earlier| earlier.times);
        self.squeeze = Some(Squeeze { job: job.into(), planned_bytes, times, at: now });
        times <= MOST_SQUEEZES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_are_blamed_only_for_what_they_took_and_not_for_ever() {
        let (mut gpu, mut now) = (Tenancy { total_bytes: 8000, squeeze: None }, Instant::now());
        assert!(!gpu.is_crowded_out("a", 3200, 7500, now), "it had the GPU to itself");
        assert!((0..100).all(|_| gpu.is_crowded_out("a", 3200, 3000, now)), "it had less than it was planned to need");
        assert_eq!(gpu.offer(7500, now), 7500);

        for _ in 0..10 {
            assert!(gpu.is_crowded_out("a", 3200, 4000, now));
            assert_eq!(gpu.offer(4000, now + Duration::from_secs(59)), 3000);
            now += Duration::from_secs(60);
            assert_eq!(gpu.offer(4000, now), 4000);
        }
        assert!(!gpu.is_crowded_out("a", 3200, 4000, now));
        assert_eq!(gpu.offer(4000, now), 4000);
        assert!(gpu.is_crowded_out("b", 3200, 4000, now));
    }
}
