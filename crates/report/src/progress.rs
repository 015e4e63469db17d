//! How far a sweep has come, and what the workers are doing.

use crate::format::{bytes, duration};
use crate::sheet::Sheet;
use prefixlab_proto::job_status::State;
use prefixlab_proto::{JobStatus, SweepStatus, WorkerStatus};
use std::time::Instant;

/// Estimates the time left from the pace that it has seen.
#[derive(Default)]
pub struct Pace {
    /// When work was first seen to advance, and how much was done then.
    first_advance: Option<(Instant, f64)>,
}

impl Pace {
    pub fn time_left(&mut self, status: &SweepStatus) -> String {
        if status.jobs.iter().any(|job| job.state() == State::Running && job.progress > 0.0) {
            self.first_advance.get_or_insert((Instant::now(), status.cost_computed));
        }
        match self
            .first_advance
            .map(|(since, computed)| (since.elapsed().as_secs_f64(), status.cost_computed - computed))
        {
            Some((seconds, computed)) if seconds > 1.0 && computed > 0.0 => {
                format!("{} left", duration(status.cost_left * seconds / computed))
            }
            _ => "time left not known yet".into(),
        }
    }
}

pub fn share_done(status: &SweepStatus) -> f64 {
    if status.done == status.total {
        1.0
    } else {
        status.cost_computed / (status.cost_computed + status.cost_left).max(1.0)
    }
}

/// Such as `3 of 9 shards done, 1 running`.
pub fn counts(sweep: &SweepStatus) -> String {
    let counts =
        [(sweep.running, "running"), (sweep.ready, "ready"), (sweep.failed, "failed"), (sweep.cancelled, "cancelled")];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    format!("{} of {} shards done{}", sweep.done, sweep.total, counts.collect::<Vec<_>>().concat())
}

/// Whether it is only a call of `prefixlab explain` that has ended.
pub fn is_ended_explain(sweep: &SweepStatus) -> bool {
    sweep.ended && sweep.sweep.starts_with("explain:") && sweep.sweep.contains('@')
}

pub fn state_name(job: &JobStatus) -> String {
    job.state().as_str_name().to_lowercase()
}

pub fn workers(workers: &[WorkerStatus]) -> Sheet {
    let rows = workers.iter().cloned().map(|WorkerStatus { name, offer, state, job }| {
        let offer = offer.unwrap_or_default();
        [name, offer.device, bytes(offer.memory_bytes as f64), state, job].map(Into::into).into()
    });
    Sheet { rows: rows.collect(), ..Sheet::new(["worker", "device", "memory", "state", "job"]) }
}
