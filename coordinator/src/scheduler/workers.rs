//! Workers, their leases, and how an attempt ends.

use super::{Arrival, AttemptId, Change, Effect, Ending, Order, Outcome, Scheduler, WorkState};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Means, Needs};
use prefixlab_core::precision::Precision;
use prefixlab_proto::{Measures, Offer};
use std::{collections::HashSet, sync::Arc, time::Duration};

#[derive(Default)]
pub(super) struct Worker {
    pub offer: Arc<Offer>,
    pub cached_models: HashSet<Digest>,
    /// That of its last job that had one.
    pub loaded_model: Option<Digest>,
    pub link: Link,
    pub held: Option<Held>,
    last_heard: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Link {
    Up,
    /// Connected, but not heard from for a whole lease.
    Silent,
    #[default]
    Down,
}

pub(super) struct Held {
    pub attempt: AttemptId,
    /// None once the attempt has been revoked. The worker is busy until it has stopped.
    pub key: Option<Digest>,
    /// Whether the worker has said that it is at work on it. If not, losing it is no fault of the job's.
    pub begun: bool,
    pub progress: f64,
}

impl Held {
    pub fn new(attempt: AttemptId, key: Option<Digest>) -> Held {
        Held { attempt, key, begun: false, progress: 0.0 }
    }
}

impl Worker {
    /// One that was running a job under the coordinator before this one.
    pub fn awaited(attempt: AttemptId, key: Digest) -> Worker {
        Worker { held: Some(Held::new(attempt, Some(key))), ..Worker::default() }
    }

    pub fn is_free(&self) -> bool {
        self.link == Link::Up && self.held.is_none()
    }

    pub fn fits(&self, needs: &Needs, precision: Precision) -> bool {
        let Offer { ref device, is_gpu, memory_bytes, allows_commands, .. } = *self.offer;
        needs.are_met_by(Means { device, is_gpu, memory_bytes, allows_commands }, precision)
    }
}

impl Scheduler {
    /// Whether an attempt still counts.
    pub fn is_current(&self, attempt: AttemptId) -> bool {
        self.workers.keys().any(|worker| self.current_key(worker, attempt).is_some())
    }

    pub(super) fn join(&mut self, name: String, arrival: Arrival) {
        let held = self.workers.get(&name).and_then(|worker| worker.held.as_ref());
        if held.is_some_and(|held| Some(held.attempt) != arrival.holding) {
            let cause = arrival
                .crash
                .as_ref()
                .map_or("the worker never received the job".into(), |how| format!("the worker {how}"));
            self.take_back(&name, Ending::Lost, Some(cause), arrival.crash.is_some());
        }
        let current = arrival.holding.and_then(|attempt| self.current_key(&name, attempt));
        if let (Some(attempt), None) = (arrival.holding, current) {
            self.send(&name, Order::Abort(attempt));
        }
        let worker = Worker {
            offer: arrival.offer,
            cached_models: arrival.cached_models,
            loaded_model: None,
            link: Link::Up,
            held: arrival.holding.map(|attempt| Held { begun: true, ..Held::new(attempt, current) }),
            last_heard: self.now,
        };
        self.workers.insert(name, worker);
        self.settle_precision(arrival.precision);
    }

    /// Any word from a worker renews its lease: an assignment may still be waiting for a slow commit.
    pub(super) fn renew_lease(&mut self, name: &str, attempt: Option<AttemptId>, progress: f64) {
        let Some(worker) = self.workers.get_mut(name).filter(|worker| worker.link != Link::Down) else { return };
        (worker.link, worker.last_heard) = (Link::Up, self.now);
        if let Some(held) = worker.held.as_mut().filter(|held| Some(held.attempt) == attempt) {
            (held.begun, held.progress) = (true, if progress.is_finite() { progress.clamp(0.0, 1.0) } else { 0.0 });
        }
    }

    pub(super) fn revise_offer(&mut self, name: &str, memory_bytes: u64) {
        if let Some(worker) = self.workers.get_mut(name).filter(|worker| worker.offer.memory_bytes != memory_bytes) {
            Arc::make_mut(&mut worker.offer).memory_bytes = memory_bytes;
        }
    }

    pub(super) fn keep_checkpoint(&mut self, name: &str, attempt: AttemptId, checkpoint: Digest) {
        let Some(key) = self.current_key(name, attempt) else { return };
        let history = self.histories.entry(key).or_default();
        let earlier = history.checkpoint.replace(checkpoint);
        if earlier != Some(checkpoint) {
            history.failures = 0;
            self.store(Change::Checkpointed { attempt, key, checkpoint });
            earlier.into_iter().for_each(|earlier| self.effects.push(Effect::Delete(earlier)));
        }
    }

    /// A repeat or a late result is released like any other, and changes nothing.
    pub(super) fn end(&mut self, name: &str, attempt: AttemptId, outcome: Outcome, measures: Option<Measures>) {
        self.renew_lease(name, None, 0.0);
        self.send(name, Order::Release(attempt));
        let held = self.workers.get_mut(name).and_then(|worker| worker.held.take_if(|held| held.attempt == attempt));
        let Some(key) = held.and_then(|held| held.key) else { return };
        match outcome {
            Outcome::Finished { outputs, report } => {
                self.store(Change::Ended { attempt, ending: Ending::Finished, cause: None, measures });
                self.store(Change::Finished { attempt, key, outputs: outputs.clone(), report });
                if let Some(checkpoint) = self.histories.get_mut(&key).and_then(|history| history.checkpoint.take()) {
                    self.effects.push(Effect::Delete(checkpoint));
                }
                self.deliver(key, outputs);
            }
            Outcome::Failed { cause, worth_retrying } => {
                self.store(Change::Ended { attempt, ending: Ending::Failed, cause: Some(cause.clone()), measures });
                self.count_failure(key, cause, worth_retrying);
            }
            Outcome::CrowdedOut { cause } => {
                self.store(Change::Ended { attempt, ending: Ending::Interrupted, cause: Some(cause), measures });
                self.set_state(key, WorkState::Ready { since: self.now });
            }
        }
    }

    pub(super) fn leave(&mut self, name: &str) {
        self.take_back(name, Ending::Interrupted, None, false);
        self.workers.remove(name);
    }

    pub(super) fn disconnect(&mut self, name: &str) {
        self.workers.entry(name.into()).and_modify(|worker| worker.link = Link::Down);
        self.forget_absent_workers();
    }

    pub(super) fn expire_leases(&mut self) {
        // While this process stood still it could not have heard anyone.
        let gap = self.now - std::mem::replace(&mut self.last_tick, self.now);
        let stall = if gap > self.limits.lease / 2 { gap } else { Duration::ZERO };
        let mut expired = Vec::new();
        for (name, worker) in &mut self.workers {
            worker.last_heard = self.now.min(worker.last_heard + stall);
            if self.now - worker.last_heard > self.limits.lease {
                worker.link = if worker.link == Link::Down { Link::Down } else { Link::Silent };
                expired.push((name.clone(), worker.held.as_ref().is_some_and(|held| held.begun)));
            }
        }
        for (name, begun) in expired {
            let cause = format!("nothing was heard from {name} for {} s", self.limits.lease.as_secs_f64());
            self.take_back(&name, Ending::Lost, Some(cause), begun);
        }
        self.forget_absent_workers();
    }

    /// Ends the worker's attempt without its say, and returns the key that it was for.
    pub(super) fn revoke(&mut self, name: &str, ending: Ending, cause: Option<String>) -> Option<Digest> {
        let held = self.workers.get_mut(name)?.held.as_mut()?;
        let (attempt, key) = (held.attempt, held.key.take()?);
        self.store(Change::Ended { attempt, ending, cause, measures: None });
        self.send(name, Order::Abort(attempt));
        Some(key)
    }

    pub(super) fn send(&mut self, worker: &str, order: Order) {
        self.effects.push(Effect::Send { worker: worker.into(), order });
    }

    fn take_back(&mut self, name: &str, ending: Ending, cause: Option<String>, costs_a_retry: bool) {
        match self.revoke(name, ending, cause.clone()) {
            Some(key) if costs_a_retry => self.count_failure(key, cause.unwrap_or_default(), true),
            Some(key) => self.set_state(key, WorkState::Ready { since: self.now }),
            None => {}
        }
    }

    fn count_failure(&mut self, key: Digest, cause: String, worth_retrying: bool) {
        let history = self.histories.entry(key).or_default();
        history.failures += 1;
        if worth_retrying && history.failures < self.limits.attempts {
            return self.set_state(key, WorkState::Ready { since: self.now });
        }
        let cause =
            if history.failures > 1 { format!("{cause} (the last of {} attempts)", history.failures) } else { cause };
        history.given_up = Some(cause.clone());
        self.store(Change::GivenUp { key, cause: Some(cause) });
        self.set_state(key, WorkState::GivenUp);
    }

    fn current_key(&self, name: &str, attempt: AttemptId) -> Option<Digest> {
        self.workers.get(name)?.held.as_ref().filter(|held| held.attempt == attempt)?.key
    }

    fn forget_absent_workers(&mut self) {
        self.workers.retain(|_, worker| {
            worker.link != Link::Down || worker.held.as_ref().is_some_and(|held| held.key.is_some())
        });
    }
}
