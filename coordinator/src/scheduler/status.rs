//! Where everything stands, and why each waiting job waits.

use super::runs::{NodeState, Run};
use super::workers::{Link, Worker};
use super::{RunId, Scheduler, WorkState};
use itertools::Itertools;
use prefixlab_core::plan::Needs;
use prefixlab_proto::job_status::State;
use prefixlab_proto::{JobStatus, LabStatus, SweepStatus, WorkerStatus};

const JOBS_LISTED_PER_STATE: usize = 100;

#[derive(Clone, Copy)]
enum Standing<'a> {
    Done,
    Open { state: State, progress: f64, because: Because<'a> },
}

#[derive(Clone, Copy)]
enum Because<'a> {
    Said(&'a str),
    On(&'a str),
    NoFreeWorker,
    /// Of this node: one that it waits for, or the one that will never finish.
    Node(usize),
}

impl Scheduler {
    /// Of one sweep, or of all if the name is empty.
    pub fn status(&self, sweep: &str) -> LabStatus {
        let runs = self.runs.values().filter(|run| sweep.is_empty() || run.plan.sweep == sweep);
        LabStatus {
            sweeps: runs.map(|run| self.sweep_status(run)).collect(),
            workers: self.workers.iter().map(|(name, worker)| self.worker_status(name, worker)).collect(),
        }
    }

    pub fn has_job(&self, run: RunId, job: &str) -> bool {
        self.runs.get(&run).is_some_and(|run| run.plan.nodes.iter().any(|node| node.job == job))
    }

    fn sweep_status(&self, run: &Run) -> SweepStatus {
        let (nodes, standings) = (&run.plan.nodes, self.standings(run));
        let mut status = SweepStatus {
            sweep: run.plan.sweep.clone(),
            revision: run.number,
            priority: run.priority,
            ended: true,
            ..SweepStatus::default()
        };
        for ((node, standing), state) in nodes.iter().zip(&standings).zip(&run.states) {
            status.total += 1;
            let Standing::Open { state, progress, .. } = *standing else {
                let reused = matches!(state, NodeState::Done { reused: true, .. });
                status.done += 1;
                status.reused += u32::from(reused);
                status.cost_computed += if reused { 0.0 } else { node.cost };
                continue;
            };
            status.failed += u32::from(state == State::Failed);
            status.running += u32::from(state == State::Running);
            status.ready += u32::from(state == State::Ready);
            status.cancelled += u32::from(state == State::Cancelled);
            if matches!(state, State::Running | State::Ready | State::Waiting) {
                status.ended = false;
                status.cost_computed += node.cost * progress;
                status.cost_left += node.cost * (1.0 - progress);
            }
        }

        let mut listed = std::collections::HashMap::new();
        for (job, shards) in &(0..nodes.len()).chunk_by(|&node| &nodes[node].job) {
            let shards = shards.collect_vec();
            let open = shards.iter().filter_map(|&node| match standings[node] {
                Standing::Open { state, progress, because } => Some((state, 1.0 - progress, because, node)),
                Standing::Done => None,
            });
            let Some((state, _, because, node)) = open.clone().min_by_key(|shard| shard.0) else { continue };
            if *listed.entry(state).and_modify(|count| *count += 1).or_insert(1) > JOBS_LISTED_PER_STATE {
                status.jobs_not_listed += 1;
                continue;
            }
            let detail = match because {
                Because::Said(cause) => cause.into(),
                Because::On(worker) => format!("on {worker}"),
                Because::NoFreeWorker => self.why_no_worker(run, &nodes[node].needs),
                Because::Node(other) if state == State::Waiting => format!("waits for {}", nodes[other].job),
                Because::Node(other) if run.states[other] == NodeState::Cancelled => {
                    format!("{} was cancelled", nodes[other].job)
                }
                Because::Node(other) => format!("{} failed", nodes[other].job),
            };
            let progress = 1.0 - open.map(|shard| shard.1).sum::<f64>() / shards.len() as f64;
            status.jobs.push(JobStatus {
                job: job.clone(),
                state: state.into(),
                shards: shards.len() as u32,
                progress,
                detail,
            });
        }
        status.jobs.sort_by_key(|job| job.state);
        status
    }

    fn standings<'a>(&'a self, run: &'a Run) -> Vec<Standing<'a>> {
        let mut standings: Vec<Standing> = Vec::with_capacity(run.states.len());
        let open = |state, because| Standing::Open { state, progress: 0.0, because };
        for (node, state) in run.plan.nodes.iter().zip(&run.states) {
            standings.push(match state {
                NodeState::Done { .. } => Standing::Done,
                NodeState::Cancelled => open(State::Cancelled, Because::Said("`retry` starts it again")),
                NodeState::MissingInput => {
                    open(State::Failed, Because::Said("a job before it gave no output of the name that it reads"))
                }
                NodeState::Waiting(0) => open(State::Ready, Because::NoFreeWorker),
                NodeState::Waiting(_) => {
                    let obstacles = node.dependencies().filter_map(|other| match standings[other] {
                        Standing::Done => None,
                        Standing::Open { state: State::Failed | State::Cancelled, .. } => {
                            Some((State::Blocked, Because::Node(other)))
                        }
                        Standing::Open { state: State::Blocked, because, .. } => Some((State::Blocked, because)),
                        Standing::Open { .. } => Some((State::Waiting, Because::Node(other))),
                    });
                    obstacles
                        .min_by_key(|(state, _)| *state)
                        .map_or(Standing::Done, |(state, because)| open(state, because))
                }
                NodeState::Keyed(key) => match self.work.get(key).map(|work| &work.state) {
                    Some(WorkState::Running { worker }) => {
                        let held = self.workers.get(worker).and_then(|worker| worker.held.as_ref());
                        Standing::Open {
                            state: State::Running,
                            progress: held.map_or(0.0, |held| held.progress),
                            because: Because::On(worker),
                        }
                    }
                    Some(WorkState::GivenUp) => {
                        let cause = self.histories.get(key).and_then(|history| history.given_up.as_deref());
                        open(State::Failed, Because::Said(cause.unwrap_or_default()))
                    }
                    _ => open(State::Ready, Because::NoFreeWorker),
                },
            });
        }
        standings
    }

    fn why_no_worker(&self, run: &Run, needs: &Needs) -> String {
        let reachable = self.workers.values().filter(|worker| worker.link == Link::Up).collect_vec();
        let Some(precision) = run.precision(self.precision).filter(|_| !reachable.is_empty()) else {
            return "no worker is connected".into();
        };
        if reachable.iter().any(|worker| worker.fits(needs, precision)) {
            return "waits for a free worker".into();
        }
        let offers =
            reachable.iter().map(|it| format!("{} with {:.1} GB", it.offer.device, it.offer.memory_bytes as f64 / 1e9));
        let needs = needs.describe(reachable.iter().any(|worker| worker.offer.is_gpu), precision);
        format!("needs {needs}; the workers offer {}", offers.unique().join(", "))
    }

    fn worker_status(&self, name: &str, worker: &Worker) -> WorkerStatus {
        let key = worker.held.as_ref().map(|held| held.key);
        let user = key.flatten().and_then(|key| self.work.get(&key)?.users.first());
        let state = match (worker.link, key) {
            (Link::Down, _) => "disconnected",
            (Link::Silent, _) => "silent",
            (Link::Up, None) => "idle",
            (Link::Up, Some(None)) => "stopping",
            (Link::Up, Some(Some(_))) => "busy",
        };
        let job =
            user.and_then(|(run, node)| Some(self.runs.get(run)?.plan.nodes[*node].job.clone())).unwrap_or_default();
        WorkerStatus { name: name.into(), offer: Some((*worker.offer).clone()), state: state.into(), job }
    }
}
