//! How a plan's nodes get their keys and their results.

use super::{Admission, Change, Effect, Ending, RunId, Scheduler, Work, WorkState};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Named, Needs, Plan};
use prefixlab_core::precision::Precision;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) struct Run {
    pub number: u32,
    pub plan: Arc<Plan>,
    pub priority: i32,
    /// The last attempt that was started for it. Runs of equal priority take turns.
    pub last_turn: u64,
    pub states: Vec<NodeState>,
    /// For each node, the cost of the longest path from it to the end of the plan.
    pub paths: Vec<f64>,
    /// Ready nodes by what they need, longest path first. The bits of a cost order as the cost does.
    pub ready: BTreeMap<Needs, BTreeSet<(Reverse<u64>, usize)>>,
    dependants: Vec<Vec<usize>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum NodeState {
    /// For this many of its inputs. With none left, it waits for the lab's precision.
    Waiting(usize),
    Keyed(Digest),
    Done {
        outputs: Arc<Named>,
        reused: bool,
    },
    Cancelled,
    /// A job before it finished without an output that it reads.
    MissingInput,
}

impl Run {
    fn new(admission: &Admission) -> Run {
        let nodes = &admission.plan.nodes;
        let (mut dependants, mut paths) = (vec![Vec::new(); nodes.len()], vec![0f64; nodes.len()]);
        for (index, node) in nodes.iter().enumerate().rev() {
            paths[index] += node.cost;
            for dependency in node.dependencies() {
                dependants[dependency].push(index);
                paths[dependency] = paths[dependency].max(paths[index]);
            }
        }
        let is_cancelled = |index| admission.cancelled.contains(&index);
        let state = |index| {
            if is_cancelled(index) {
                NodeState::Cancelled
            } else {
                NodeState::Waiting(nodes[index].dependencies().count())
            }
        };
        Run {
            number: admission.number,
            plan: admission.plan.clone(),
            priority: admission.priority,
            last_turn: 0,
            states: (0..nodes.len()).map(state).collect(),
            paths,
            ready: BTreeMap::new(),
            dependants,
        }
    }

    pub fn inputs(&self, node: usize) -> Option<Named> {
        self.plan.nodes[node].resolve(|other| match &self.states[other] {
            NodeState::Done { outputs, .. } => Some(outputs),
            _ => None,
        })
    }

    pub fn precision(&self, of_the_lab: Option<Precision>) -> Option<Precision> {
        self.plan.precision.or(of_the_lab)
    }

    pub fn set_ready(&mut self, node: usize, ready: bool) {
        let (needs, entry) = (&self.plan.nodes[node].needs, (Reverse(self.paths[node].to_bits()), node));
        if ready {
            self.ready.entry(needs.clone()).or_default().insert(entry);
        } else if self.ready.get_mut(needs).is_some_and(|queue| queue.remove(&entry) && queue.is_empty()) {
            self.ready.remove(needs);
        }
    }

    /// Records the node's result, and returns the nodes that waited only for it.
    fn complete(&mut self, node: usize, outputs: Arc<Named>, reused: bool) -> Vec<usize> {
        self.states[node] = NodeState::Done { outputs, reused };
        let mut freed = Vec::new();
        for &dependant in &self.dependants[node] {
            if let NodeState::Waiting(inputs) = &mut self.states[dependant] {
                *inputs -= 1;
                freed.extend((*inputs == 0).then_some(dependant));
            }
        }
        freed
    }
}

impl Scheduler {
    pub(super) fn admit(&mut self, admission: Admission) {
        let earlier = self.runs.iter().find(|(_, run)| run.plan.sweep == admission.plan.sweep).map(|(id, _)| *id);
        let mut released = Vec::new();
        if let Some(id) = earlier {
            released = self.release(id, &Vec::from_iter(0..self.runs[&id].states.len()));
            self.runs.remove(&id);
        }
        self.runs.insert(admission.id, Run::new(&admission));
        self.key_free_nodes(admission.id);
        // Only now, so that a job which both revisions have keeps running.
        self.drop_unwanted(released, Ending::Cancelled);
    }

    pub(super) fn cancel(&mut self, id: RunId, job: Option<&str>) {
        let Some(run) = self.runs.get(&id) else { return };
        let is_open = |&node: &usize| !matches!(run.states[node], NodeState::Done { .. });
        let is_named = |&node: &usize| job.is_none_or(|job| run.plan.nodes[node].job == job);
        let nodes: Vec<usize> = (0..run.states.len()).filter(is_open).filter(is_named).collect();
        let released = self.release(id, &nodes);
        self.store(Change::Cancelled { run: id, nodes });
        self.drop_unwanted(released, Ending::Cancelled);
    }

    pub(super) fn settle_precision(&mut self, precision: Precision) {
        if self.precision.is_none() {
            self.precision = Some(precision);
            self.store(Change::Settled(precision));
            Vec::from_iter(self.runs.keys().copied()).into_iter().for_each(|id| self.key_free_nodes(id));
        }
    }

    /// Hands a result to every node that waits for it.
    pub(super) fn deliver(&mut self, key: Digest, outputs: Arc<Named>) {
        self.results.insert(key, outputs.clone());
        let users = self.work.remove(&key).map_or(Vec::new(), |work| work.users);
        for (place, (id, node)) in users.into_iter().enumerate() {
            let freed = self.runs.get_mut(&id).map(|run| run.complete(node, outputs.clone(), place > 0));
            self.store(Change::Done { run: id, node });
            self.key(id, freed.unwrap_or_default());
        }
    }

    /// Forgets work that no node waits for any more, and stops it if it is running.
    pub(super) fn drop_unwanted(&mut self, keys: impl IntoIterator<Item = Digest>, ending: Ending) {
        for key in keys {
            if self.work.get(&key).is_some_and(|work| work.users.is_empty())
                && let Some(Work { state: WorkState::Running { worker }, .. }) = self.work.remove(&key)
            {
                self.revoke(&worker, ending, None);
            }
        }
    }

    pub(super) fn store(&mut self, change: Change) {
        self.effects.push(Effect::Store(change));
    }

    fn key_free_nodes(&mut self, id: RunId) {
        let states = self.runs[&id].states.iter().enumerate();
        let free = states.filter(|(_, state)| **state == NodeState::Waiting(0)).map(|(node, _)| node);
        self.key(id, free.rev().collect());
    }

    /// Keys nodes whose inputs exist. One whose result is known frees others in turn.
    fn key(&mut self, id: RunId, mut free: Vec<usize>) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let Some(precision) = run.precision(self.precision) else { return };
        let mut asked_again = Vec::new();
        while let Some(node) = free.pop() {
            let Some(inputs) = run.inputs(node) else {
                run.states[node] = NodeState::MissingInput;
                continue;
            };
            let key = run.plan.nodes[node].key(precision, &inputs);
            self.effects.push(Effect::Store(Change::Keyed { run: id, node, key }));
            if let Some(outputs) = self.results.get(&key) {
                self.effects.push(Effect::Store(Change::Done { run: id, node }));
                free.extend(run.complete(node, outputs.clone(), true));
                continue;
            }
            let is_given_up = self.histories.get(&key).is_some_and(|history| history.given_up.is_some());
            let state = if is_given_up { WorkState::GivenUp } else { WorkState::Ready { since: self.now } };
            asked_again.extend((is_given_up && !self.is_resuming).then_some(key));
            let work = self.work.entry(key).or_insert(Work { users: Vec::new(), state });
            work.users.push((id, node));
            run.states[node] = NodeState::Keyed(key);
            run.set_ready(node, matches!(work.state, WorkState::Ready { .. }));
        }
        asked_again.into_iter().for_each(|key| self.retry_given_up(key));
    }

    /// Work that was given up gets another chance whenever a node newly asks for it.
    fn retry_given_up(&mut self, key: Digest) {
        let history = self.histories.entry(key).or_default();
        if history.given_up.take().is_some() {
            history.failures = 0;
            self.store(Change::GivenUp { key, cause: None });
            self.set_state(key, WorkState::Ready { since: self.now });
        }
    }

    /// Cancels nodes, and returns the keys that they were waiting for.
    fn release(&mut self, id: RunId, nodes: &[usize]) -> Vec<Digest> {
        let Some(run) = self.runs.get_mut(&id) else { return Vec::new() };
        let mut keys = Vec::new();
        for &node in nodes {
            if let NodeState::Keyed(key) = std::mem::replace(&mut run.states[node], NodeState::Cancelled) {
                run.set_ready(node, false);
                self.work.entry(key).and_modify(|work| work.users.retain(|user| *user != (id, node)));
                keys.push(key);
            }
        }
        keys
    }
}
