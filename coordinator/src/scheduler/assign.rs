//! Which ready job goes to which free worker.

use super::runs::{NodeState, Run};
use super::workers::{Held, Worker};
use super::{Change, Order, RunId, Scheduler, Start, WorkState};
use itertools::{Itertools, iproduct};
use prefixlab_core::precision::Precision;
use prefixlab_proto::{Assignment, named_to_wire};
use std::cmp::Reverse;

/// A job whose model the worker has loaded counts as having a path this many times longer. Without it, a lone worker
/// would swap models at almost every job.
const LOADED_MODEL_BONUS: f64 = 2.0;

impl Scheduler {
    pub(super) fn assign_ready(&mut self) {
        while let Some((run, node, worker)) = self.next_pair() {
            if self.start(run, node, worker).is_none() {
                debug_assert!(false, "a queued node is keyed and ready");
                return;
            }
        }
    }

    /// Sweeps go by priority, and then in turn.
    fn next_pair(&self) -> Option<(RunId, usize, String)> {
        let free = self.workers.iter().filter(|(_, worker)| worker.is_free()).collect_vec();
        let runs = self.runs.iter().filter(|(_, run)| !free.is_empty() && !run.ready.is_empty());
        let mut runs = runs.sorted_by_key(|(_, run)| (Reverse(run.priority), run.last_turn));
        runs.find_map(|(id, run)| {
            best_pair(run, run.precision(self.precision)?, &free).map(|(node, worker)| (*id, node, worker.clone()))
        })
    }

    fn start(&mut self, id: RunId, node: usize, name: String) -> Option<()> {
        let (run, worker) = (self.runs.get_mut(&id)?, self.workers.get_mut(&name)?);
        let NodeState::Keyed(key) = run.states[node] else { return None };
        let WorkState::Ready { since } = self.work.get(&key)?.state else { return None };
        let (planned, precision, inputs) = (&run.plan.nodes[node], run.precision(self.precision)?, run.inputs(node)?);
        let history = self.histories.entry(key).or_default();
        history.attempts += 1;
        self.last_attempt += 1;
        let attempt = self.last_attempt;

        let assignment = Assignment {
            attempt,
            job: planned.job.clone(),
            spec: planned.spec.clone(),
            version: planned.version,
            precision: precision.to_string(),
            inputs: named_to_wire(&inputs),
            checkpoint: history.checkpoint.map(|checkpoint| checkpoint.to_string()),
            checkpoint_seconds: self.limits.checkpoint_every.as_secs_f64(),
            memory_bytes: planned.needs.bytes(worker.offer.is_gpu, precision),
        };
        let (number, offer, queued) = (history.attempts, worker.offer.clone(), self.now - since);
        worker.held = Some(Held::new(attempt, Some(key)));
        worker.loaded_model = planned.needs.model.or(worker.loaded_model);
        worker.cached_models.extend(planned.needs.model);
        run.last_turn = attempt;
        self.set_state(key, WorkState::Running { worker: name.clone() });
        self.store(Change::Started(Start {
            attempt,
            key,
            run: id,
            node,
            number,
            worker: name.clone(),
            offer,
            precision,
            queued,
        }));
        self.send(&name, Order::Assign(assignment));
        Some(())
    }
}

/// The longest remaining path, on a worker that has the model loaded, or else on disk.
fn best_pair<'a>(run: &Run, precision: Precision, free: &[(&'a String, &Worker)]) -> Option<(usize, &'a String)> {
    let heads = run.ready.iter().filter_map(|(needs, queue)| Some((needs, queue.first()?.1)));
    let pairs = iproduct!(heads, free).filter(|((needs, _), (_, worker))| worker.fits(needs, precision));
    let ranked = pairs.map(|((needs, node), (name, worker))| {
        let loaded = needs.model.is_none() || needs.model == worker.loaded_model;
        let cached = needs.model.is_some_and(|model| worker.cached_models.contains(&model));
        let urgency = run.paths[node] * if loaded { LOADED_MODEL_BONUS } else { 1.0 };
        ((urgency.to_bits(), loaded, cached, Reverse(node), Reverse(*name)), (node, *name))
    });
    ranked.max_by_key(|(rank, _)| *rank).map(|(_, pair)| pair)
}
