//! Drives the scheduler through random events, with a ledger in place of the database, and checks it after each.

use super::runs::NodeState;
use super::*;
use itertools::Itertools;
use prefixlab_core::plan::{Needs, Node, Plan};
use prefixlab_core::random::{Stream, stream};
use prefixlab_core::spec::Input;
use prefixlab_proto::{Assignment, Offer};
use proptest::prelude::{ProptestConfig, proptest};
use rand::{RngExt, seq::IteratorRandom};
use std::collections::HashSet;

const LIMITS: Limits = Limits { lease: Duration::from_secs(10), attempts: 3, checkpoint_every: Duration::from_secs(1) };
const WORKERS: usize = 5;

/// What a database would hold, built from the effects alone.
#[derive(Default)]
struct Ledger {
    precision: Option<Precision>,
    results: HashMap<Digest, Arc<Named>>,
    histories: HashMap<Digest, History>,
    running: BTreeMap<AttemptId, (Digest, String)>,
    last_attempt: AttemptId,
    runs: BTreeMap<String, Admission>,
}

#[derive(Default)]
struct Process {
    connected: bool,
    holding: Option<Assignment>,
}

struct World {
    scheduler: Scheduler,
    ledger: Ledger,
    processes: [Process; WORKERS],
    random: Stream,
    now: Duration,
    revisions: RunId,
    endings: HashSet<&'static str>,
}

fn name(worker: usize) -> String {
    format!("w{worker}")
}

fn arrival(worker: usize, holding: Option<AttemptId>, crash: bool) -> Arrival {
    let offer = Offer {
        device: ["small", "large"][worker % 2].into(),
        memory_bytes: 1 + worker as u64 % 2,
        ..Offer::default()
    };
    Arrival {
        offer: Arc::new(offer),
        precision: Precision::F32,
        cached_models: HashSet::new(),
        holding,
        crash: crash.then(|| "died".into()),
    }
}

/// A job is a pure function of its spec and inputs.
fn output_of(spec: &str, inputs: &Named) -> Named {
    Named::from([("out".into(), Digest::of(format!("{spec}{inputs:?}").as_bytes()))])
}

fn node(index: usize, spec: String, after: &[usize], cost: f64) -> Node {
    let inputs =
        after.iter().enumerate().map(|(place, &node)| (place.to_string(), Input::Output { node, name: "out".into() }));
    Node { job: format!("job{index}"), spec, inputs: inputs.collect(), cost, ..Node::default() }
}

impl World {
    fn new(seed: u64) -> World {
        let (scheduler, random) = (Scheduler::resume(LIMITS, Past::default()).0, stream(seed, "simulation", &[]));
        World {
            scheduler,
            ledger: Ledger::default(),
            processes: Default::default(),
            random,
            now: Duration::ZERO,
            revisions: 0,
            endings: HashSet::new(),
        }
    }

    fn feed(&mut self, event: Event) {
        let effects = self.scheduler.on(event, self.now);
        self.apply(effects);
    }

    fn apply(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Store(change) => self.record(change),
                Effect::Delete(_) => {}
                Effect::Send { worker, order } => {
                    let process = &mut self.processes[worker[1..].parse::<usize>().unwrap()];
                    match order {
                        Order::Assign(assignment) => {
                            assert!(
                                self.ledger.running.contains_key(&assignment.attempt),
                                "it is stored before it is sent"
                            );
                            assert!(process.connected && process.holding.replace(assignment).is_none());
                        }
                        Order::Release(attempt) => drop(process.holding.take_if(|held| held.attempt == attempt)),
                        Order::Abort(attempt) => assert!(!self.ledger.running.contains_key(&attempt)),
                    }
                }
            }
        }
        self.check();
    }

    fn record(&mut self, change: Change) {
        let ledger = &mut self.ledger;
        match change {
            Change::Settled(precision) => assert!(ledger.precision.replace(precision).is_none()),
            Change::Started(start) => {
                assert!(start.attempt > std::mem::replace(&mut ledger.last_attempt, start.attempt));
                assert!(!ledger.results.contains_key(&start.key), "a result is never computed again");
                assert!(ledger.running.values().all(|(key, worker)| *key != start.key && *worker != start.worker));
                let needs = &self.scheduler.runs[&start.run].plan.nodes[start.node].needs;
                assert!(needs.memory_bytes <= start.offer.memory_bytes);
                let history = ledger.histories.entry(start.key).or_default();
                history.attempts += 1;
                assert!(history.attempts == start.number && history.given_up.is_none());
                ledger.running.insert(start.attempt, (start.key, start.worker));
            }
            Change::Ended { attempt, ending, .. } => {
                assert!(ledger.running.remove(&attempt).is_some(), "an attempt ends once");
                self.endings.insert(ending.name());
            }
            Change::Finished { key, outputs, .. } => assert!(ledger.results.insert(key, outputs).is_none()),
            Change::Checkpointed { attempt, key, checkpoint } => {
                assert_eq!(ledger.running[&attempt].0, key);
                ledger.histories.entry(key).or_default().checkpoint = Some(checkpoint);
            }
            Change::GivenUp { key, cause } => ledger.histories.entry(key).or_default().given_up = cause,
            Change::Cancelled { run, nodes } => {
                ledger.runs.values_mut().filter(|it| it.id == run).for_each(|it| it.cancelled.extend(&nodes));
            }
            Change::Keyed { .. } | Change::Done { .. } => {}
        }
    }

    fn check(&self) {
        let Scheduler { runs, work, workers, histories, .. } = &self.scheduler;
        let held = workers
            .iter()
            .filter_map(|(name, it)| Some((it.held.as_ref()?.attempt, (it.held.as_ref()?.key?, name.clone()))));
        assert_eq!(held.collect::<BTreeMap<_, _>>(), self.ledger.running);
        for (key, work) in work {
            assert!(
                !work.users.is_empty()
                    && work.users.iter().all(|(run, node)| runs[run].states[*node] == NodeState::Keyed(*key))
            );
            let runner =
                self.ledger.running.values().find(|(running, _)| running == key).map(|(_, worker)| worker.clone());
            assert_eq!(
                matches!(work.state, WorkState::Running { .. }).then_some(work.state.clone()),
                runner.map(|worker| WorkState::Running { worker })
            );
            assert!(
                work.state == WorkState::GivenUp
                    || histories.get(key).is_none_or(|history| history.failures < LIMITS.attempts)
            );
        }
        for run in runs.values() {
            let is_ready = |state: &NodeState| matches!(state, NodeState::Keyed(key) if matches!(work[key].state, WorkState::Ready { .. }));
            assert!(
                run.ready.values().flatten().map(|(_, node)| *node).sorted().eq(run.states.iter().positions(is_ready))
            );
            let is_wasted =
                |needs: &Needs| workers.values().any(|worker| worker.is_free() && worker.fits(needs, Precision::F32));
            assert!(!run.ready.keys().any(is_wasted), "no worker idles beside a job that it could run");
            for (index, (node, state)) in run.plan.nodes.iter().zip(&run.states).enumerate() {
                if let NodeState::Done { outputs, .. } = state {
                    assert_eq!(
                        **outputs,
                        output_of(&node.spec, &run.inputs(index).expect("its inputs were done first"))
                    );
                }
            }
        }
    }

    fn submit(&mut self, sweep: &str, nodes: Vec<Node>, priority: i32) {
        self.revisions += 1;
        let plan = Arc::new(Plan { sweep: sweep.into(), nodes, ..Plan::default() });
        self.admit(Admission { id: self.revisions, number: 1, plan, priority, cancelled: HashSet::new() });
    }

    fn admit(&mut self, admission: Admission) {
        self.ledger.runs.insert(admission.plan.sweep.clone(), admission.clone());
        self.feed(Event::Submitted(admission));
    }

    fn join(&mut self, worker: usize, crash: bool) {
        let process = &mut self.processes[worker];
        process.holding.take_if(|_| crash);
        process.connected = true;
        let arrival = arrival(worker, process.holding.as_ref().map(|held| held.attempt), crash);
        self.feed(Event::Joined { worker: name(worker), arrival });
    }

    fn end(&mut self, worker: usize, failure: Option<bool>) {
        let Some(held) = self.processes[worker].holding.clone() else { return };
        let outputs = Arc::new(output_of(&held.spec, &prefixlab_proto::named_from_wire(&held.inputs).unwrap()));
        let failed = |worth_retrying| Outcome::Failed { cause: "broken".into(), worth_retrying };
        let outcome = failure.map_or(Outcome::Finished { outputs, report: Arc::default() }, failed);
        let event = Event::Ended { worker: name(worker), attempt: held.attempt, outcome, measures: Default::default() };
        // The first reply may have been lost.
        (0..self.random.random_range(1..3)).for_each(|_| self.feed(event.clone()));
    }

    fn restart(&mut self) {
        let Ledger { precision, results, histories, running, last_attempt, runs } = &self.ledger;
        let past = Past {
            precision: *precision,
            results: results.clone(),
            histories: histories.clone(),
            last_attempt: *last_attempt,
            running: running.iter().map(|(attempt, (key, worker))| (*attempt, *key, worker.clone())).collect(),
            runs: runs.values().cloned().collect(),
        };
        let running = running.clone();
        let effects;
        (self.scheduler, effects) = Scheduler::resume(LIMITS, past);
        self.now = Duration::ZERO;
        self.processes.iter_mut().for_each(|process| process.connected = false);
        self.apply(effects);
        assert_eq!(self.ledger.running, running, "a restart keeps the running jobs");
    }

    fn random_plan(&mut self) -> Vec<Node> {
        let era = self.revisions / 4;
        let random = &mut self.random;
        let nodes = (0..random.random_range(1..14)).map(|index| {
            let count = random.random_range(0..3);
            let (after, spec) = ((0..index).sample(random, count), format!("{era} {}", random.random_range(0..6)));
            let model = Some(Digest::of(&[random.random_range(0..2)]));
            let needs = Needs { model, memory_bytes: random.random_range(1..3), ..Needs::default() };
            Node { needs, ..node(index, spec, &after, random.random()) }
        });
        nodes.collect()
    }

    fn random_event(&mut self) {
        let worker = self.random.random_range(0..WORKERS);
        let (attempt, connected) =
            (self.processes[worker].holding.as_ref().map(|held| held.attempt), self.processes[worker].connected);
        let some_run = self.ledger.runs.values().choose(&mut self.random).cloned();
        match (self.random.random_range(0..100), some_run, connected) {
            (0..5, ..) => {
                let (nodes, sweep, priority) =
                    (self.random_plan(), self.random.random_range(0..3), self.random.random_range(0..2));
                self.submit(&format!("sweep{sweep}"), nodes, priority);
            }
            (5..7, Some(run), _) => self.admit(Admission { cancelled: HashSet::new(), ..run }),
            (7..9, Some(run), _) => {
                let job = self.random.random_bool(0.7).then(|| format!("job{}", self.random.random_range(0..6)));
                self.feed(Event::Cancelled { run: run.id, job });
            }
            (9, ..) => self.restart(),
            (10..30, ..) => {
                self.now += Duration::from_millis(self.random.random_range(0..6000));
                self.feed(Event::Tick);
            }
            (30..34, ..) => self.join(worker, true),
            (_, _, false) => self.join(worker, false),
            (34..38, ..) => {
                self.processes[worker].connected = false;
                self.processes[worker].holding.take_if(|_| self.random.random_bool(0.3));
                self.feed(Event::Disconnected { worker: name(worker) });
            }
            (38..40, ..) => {
                self.processes[worker] = Process::default();
                self.feed(Event::Left { worker: name(worker) });
            }
            (40..45, ..) => {
                let checkpoint = Digest::of(&self.random.random::<[u8; 8]>());
                self.feed(Event::Checkpointed { worker: name(worker), attempt: attempt.unwrap_or(0), checkpoint });
            }
            (roll @ 45..53, ..) => self.end(worker, Some(roll > 45)),
            (53..75, ..) => self.end(worker, None),
            (75..78, ..) => self.crowd_out(worker),
            (roll, ..) => {
                // Other processes come and go on its GPU.
                let memory_bytes = (roll < 88).then(|| self.random.random_range(0..3));
                self.feed(Event::Heard { worker: name(worker), attempt, progress: 0.5, memory_bytes });
            }
        }
    }

    fn crowd_out(&mut self, worker: usize) {
        let Some(attempt) = self.processes[worker].holding.as_ref().map(|held| held.attempt) else { return };
        let failures = |world: &World| world.scheduler.histories.values().map(|history| history.failures).sum::<u32>();
        let (before, outcome) = (failures(self), Outcome::CrowdedOut { cause: "out of memory".into() });
        self.feed(Event::Ended { worker: name(worker), attempt, outcome, measures: None });
        assert_eq!(failures(self), before, "a crowded GPU costs no job an attempt");
    }

    /// With every sweep retried and every worker well, all of the work gets done.
    fn settle(&mut self) {
        (0..WORKERS).for_each(|worker| self.join(worker, false));
        self.ledger
            .runs
            .clone()
            .into_values()
            .for_each(|run| self.admit(Admission { cancelled: HashSet::new(), ..run }));
        while let Some(worker) = self.processes.iter().position(|process| process.holding.is_some()) {
            self.end(worker, None);
        }
        assert!(self.scheduler.status("").sweeps.iter().all(|sweep| sweep.ended && sweep.done == sweep.total));
    }

    /// The specs that one worker is given, in order.
    fn order_on_one_worker(&mut self) -> String {
        self.join(1, false);
        let next = || {
            let spec = self.processes[1].holding.as_ref()?.spec.clone();
            self.end(1, None);
            Some(spec)
        };
        std::iter::from_fn(next).join(" ")
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default()
    })]

    /// 120,000 events in all.
    #[test]
    fn the_invariants_hold_after_every_event(seed: u64) {
        let mut world = World::new(seed);
        (0..2000).for_each(|_| world.random_event());
        assert_eq!(world.endings.len(), 5, "every way to end was met: {:?}", world.endings);
        world.settle();
    }
}

#[test]
fn the_longest_remaining_path_goes_first() {
    let mut world = World::new(0);
    world.submit(
        "s",
        vec![node(0, "big".into(), &[], 5.0), node(1, "head".into(), &[], 1.0), node(2, "tail".into(), &[1], 4.5)],
        0,
    );
    assert_eq!(world.order_on_one_worker(), "head big tail");
}

#[test]
fn sweeps_go_by_priority_and_then_in_turn() {
    let mut world = World::new(0);
    for (sweep, priority) in [("a", 0), ("b", 0), ("urgent", 1)] {
        world.submit(sweep, (0..2).map(|index| node(index, format!("{sweep}{index}"), &[], 1.0)).collect(), priority);
    }
    assert_eq!(world.order_on_one_worker(), "urgent0 urgent1 a0 b0 a1 b1");
}

#[test]
fn a_worker_keeps_to_the_model_that_it_has_loaded() {
    let mut world = World::new(0);
    let on_model = |index: usize| {
        let needs = Needs { model: Some(Digest::of(&[index as u8 % 2])), ..Needs::default() };
        Node { needs, ..node(index, index.to_string(), &[], 10.0 - index as f64) }
    };
    world.submit("s", (0..4).map(on_model).collect(), 0);
    assert_eq!(world.order_on_one_worker(), "0 2 1 3");
}

#[test]
fn a_lease_ends_after_silence_and_not_after_a_stall_of_the_coordinator() {
    let mut world = World::new(0);
    world.submit("s", vec![node(0, "a".into(), &[], 1.0)], 0);
    world.join(0, false);
    let mut is_running_after = |seconds| {
        world.now += Duration::from_secs(seconds);
        world.feed(Event::Tick);
        !world.ledger.running.is_empty()
    };
    assert_eq!([4, 3600, 4, 2, 1].map(&mut is_running_after), [true, true, true, true, false]);
}
