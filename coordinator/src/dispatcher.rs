//! The one task that owns the scheduler and the database's writer.
//!
//! It takes all the commands that are waiting, commits their effects in one transaction, and only then lets anyone
//! hear of them. Under load, one sync to disk thus serves many results.

use crate::scheduler::{Admission, AttemptId, Effect, Event, Limits, Order, Scheduler};
use crate::store::{self, Revision, Store, Table, Write};
use anyhow::Result;
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_core::lab::{Lab, ServerMode};
use prefixlab_core::plan::Plan;
use prefixlab_proto::{LabStatus, Sql, ToWorker, to_worker::Message};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

const COMMANDS_PER_COMMIT: usize = 4096;
const TICKS_PER_LEASE: u32 = 20;
const COMMIT_RETRY: Duration = Duration::from_millis(500);

pub type Reply<T> = oneshot::Sender<Result<T, Status>>;
/// The way to a worker. Dropping it ends the connection.
pub type Line = mpsc::UnboundedSender<Result<ToWorker, Status>>;

pub enum Command {
    /// Something that a worker's connection gave. It is ignored if a newer connection has taken the worker's name.
    Worker {
        name: String,
        line: Line,
        event: Event,
    },
    Log(prefixlab_proto::LogLine),
    Submit {
        plan: Arc<Plan>,
        digest: Digest,
        source: String,
        priority: i32,
        reply: Reply<Revision>,
    },
    Cancel {
        sweep: String,
        job: Option<String>,
        reply: Reply<Revision>,
    },
    Latest {
        sweep: String,
        reply: Reply<Revision>,
    },
    Status {
        sweep: String,
        reply: Reply<LabStatus>,
    },
    IsCurrent {
        attempt: AttemptId,
        reply: Reply<bool>,
    },
    /// For a lab on a network file system, where no other connection may open the database. The answer is `None` if
    /// the query is too slow to hold up the lab for.
    Query {
        sql: Sql,
        reply: Reply<Option<Table>>,
    },
    /// Copies a little more of that database to a local file, for a slow query. The answer is whether it is whole.
    Copy {
        to: std::path::PathBuf,
        reply: Reply<bool>,
    },
    Tick,
    Stop,
}

#[derive(Clone)]
pub struct Handle {
    /// Commands are timed as they arrive, so that a slow commit costs no worker its lease.
    commands: mpsc::UnboundedSender<(Instant, Command)>,
    /// Why nothing can be committed, while that is so.
    trouble: Arc<Mutex<Option<String>>>,
}

impl Handle {
    pub fn tell(&self, command: Command) {
        let _ = self.commands.send((Instant::now(), command));
    }

    pub async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Status> {
        let (reply, mut answer) = oneshot::channel();
        self.tell(command(reply));
        loop {
            match tokio::time::timeout(2 * COMMIT_RETRY, &mut answer).await {
                Ok(answer) => {
                    return answer.unwrap_or_else(|_| Err(Status::unavailable("the coordinator is stopping")));
                }
                Err(_) => self.trouble().map_or(Ok(()), |trouble| Err(Status::unavailable(trouble)))?,
            }
        }
    }

    pub fn stop(&self) {
        self.tell(Command::Stop);
    }

    fn trouble(&self) -> Option<String> {
        self.trouble.lock().ok()?.clone()
    }
}

pub struct Dispatcher {
    scheduler: Scheduler,
    store: Store,
    artifacts: Artifacts,
    /// Each sweep's latest.
    revisions: HashMap<String, Revision>,
    lines: HashMap<String, Line>,
    started: Instant,
    trouble: Arc<Mutex<Option<String>>>,
    writes: Vec<Write>,
    /// What may happen only once `writes` are on disk.
    afterwards: Vec<Box<dyn FnOnce() + Send>>,
}

impl Dispatcher {
    pub async fn start(
        lab: &Lab,
        mut store: Store,
        mode: ServerMode,
        limits: Limits,
    ) -> Result<(Handle, tokio::task::JoinHandle<()>)> {
        let revisions = store.latest_revisions().await?;
        let resumed = if mode == ServerMode::Serve { &revisions[..] } else { &[] };
        let (scheduler, effects) = Scheduler::resume(limits, store.past(resumed, &lab.artifacts()).await?);
        let (commands, inbox) = mpsc::unbounded_channel();
        let handle = Handle { commands, trouble: Arc::default() };
        let mut dispatcher = Dispatcher {
            scheduler,
            store,
            artifacts: lab.artifacts(),
            revisions: revisions.into_iter().map(|revision| (revision.sweep.clone(), revision)).collect(),
            lines: HashMap::new(),
            started: Instant::now(),
            trouble: handle.trouble.clone(),
            writes: Vec::new(),
            afterwards: Vec::new(),
        };
        dispatcher.queue(effects);

        let clock = handle.clone();
        tokio::spawn(async move {
            while !clock.commands.is_closed() {
                clock.tell(Command::Tick);
                tokio::time::sleep(limits.lease / TICKS_PER_LEASE).await;
            }
        });
        Ok((handle, tokio::spawn(dispatcher.run(inbox))))
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<(Instant, Command)>) {
        let (mut commands, mut stopping) = (Vec::new(), false);
        while !stopping && inbox.recv_many(&mut commands, COMMANDS_PER_COMMIT).await > 0 {
            for (arrived, command) in commands.drain(..) {
                stopping |= matches!(command, Command::Stop);
                self.handle(command, arrived.saturating_duration_since(self.started)).await;
            }
            self.commit().await;
        }
        self.store.close().await;
    }

    async fn handle(&mut self, command: Command, now: Duration) {
        match command {
            Command::Worker { name, line, event } => self.hear(name, line, event, now),
            Command::Log(line) => self.writes.push(Write::Log(line)),
            Command::Submit { plan, digest, source, priority, reply } => {
                let revision = self.submit(plan, digest, source, priority, now);
                self.answer(reply, Ok(revision));
            }
            Command::Cancel { sweep, job, reply } => {
                let revision = self.cancel(&sweep, job, now);
                self.answer(reply, revision);
            }
            Command::Latest { sweep, reply } => self.answer(reply, self.latest(&sweep)),
            Command::Status { sweep, reply } => self.answer(reply, Ok(self.scheduler.status(&sweep))),
            Command::IsCurrent { attempt, reply } => drop(reply.send(Ok(self.scheduler.is_current(attempt)))),
            Command::Query { sql, reply } => {
                let table = match self.store.query(&sql, Some(store::SHARED_QUERY_LIMIT)).await {
                    Err(error) if error.is::<store::TooSlow>() => Ok(None),
                    table => table.map(Some),
                };
                drop(reply.send(table.map_err(|error| Status::invalid_argument(format!("{error:#}")))));
            }
            Command::Copy { to, reply } => {
                drop(
                    reply.send(self.store.copy_some(&to).await.map_err(|error| Status::internal(format!("{error:#}")))),
                );
            }
            Command::Tick => self.feed(Event::Tick, now),
            Command::Stop => {}
        }
    }

    fn hear(&mut self, name: String, line: Line, event: Event, now: Duration) {
        if let Event::Joined { .. } = event {
            let _ = line.send(Ok(ToWorker { message: Some(Message::Welcome(Default::default())) }));
            if let Some(replaced) = self.lines.insert(name, line) {
                let _ = replaced.send(Err(Status::aborted("a newer connection has this worker's name")));
            }
        } else if !self.lines.get(&name).is_some_and(|current| current.same_channel(&line)) {
            return;
        } else if let Event::Left { .. } | Event::Disconnected { .. } = event {
            // The end of the stream tells a leaving worker that its job has been taken back.
            self.lines.remove(&name);
            self.afterwards.push(Box::new(move || drop(line)));
        }
        self.feed(event, now);
    }

    fn submit(&mut self, plan: Arc<Plan>, digest: Digest, source: String, priority: i32, now: Duration) -> Revision {
        let vanished = self
            .scheduler
            .results()
            .filter(|(_, outputs)| outputs.values().any(|&output| !self.artifacts.contains(output)));
        self.feed(Event::Vanished(vanished.map(|(key, _)| *key).collect()), now);

        let latest = self.revisions.get(&plan.sweep);
        let same = latest.filter(|latest| latest.plan == digest);
        let next_id = self.revisions.values().map(|revision| revision.id).max().unwrap_or(0) + 1;
        let (id, number) =
            same.map_or((next_id, latest.map_or(1, |latest| latest.number + 1)), |same| (same.id, same.number));
        let revision = Revision { id, sweep: plan.sweep.clone(), number, plan: digest, source, priority };
        self.writes
            .push(Write::Revision { revision: revision.clone(), new_plan: same.is_none().then(|| plan.clone()) });
        self.revisions.insert(plan.sweep.clone(), revision.clone());
        self.feed(Event::Submitted(Admission { id, number, plan, priority, cancelled: Default::default() }), now);
        revision
    }

    fn cancel(&mut self, sweep: &str, job: Option<String>, now: Duration) -> Result<Revision, Status> {
        let revision = self.latest(sweep)?;
        if let Some(job) = job.as_ref().filter(|job| !self.scheduler.has_job(revision.id, job)) {
            return Err(Status::not_found(format!("`{sweep}` has no job `{job}`; `prefixlab status` lists them")));
        }
        self.feed(Event::Cancelled { run: revision.id, job }, now);
        Ok(revision)
    }

    fn latest(&self, sweep: &str) -> Result<Revision, Status> {
        let unknown = || Status::not_found(format!("the lab has no sweep `{sweep}`; `prefixlab status` lists them"));
        self.revisions.get(sweep).cloned().ok_or_else(unknown)
    }

    fn answer<T: Send + 'static>(&mut self, reply: Reply<T>, answer: Result<T, Status>) {
        self.afterwards.push(Box::new(move || drop(reply.send(answer))));
    }

    fn feed(&mut self, event: Event, now: Duration) {
        let effects = self.scheduler.on(event, now);
        self.queue(effects);
    }

    fn queue(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Delete(checkpoint) => {
                    let path = self.artifacts.path(checkpoint);
                    self.afterwards.push(Box::new(move || drop(std::fs::remove_file(path))));
                }
                Effect::Store(change) => self.writes.push(Write::Change(change)),
                Effect::Send { worker, order } => {
                    let Some(line) = self.lines.get(&worker).cloned() else { continue };
                    let message = Some(match order {
                        Order::Assign(assignment) => Message::Assignment(assignment),
                        Order::Abort(attempt) => Message::Abort(attempt),
                        Order::Release(attempt) => Message::Release(attempt),
                    });
                    self.afterwards.push(Box::new(move || drop(line.send(Ok(ToWorker { message })))));
                }
            }
        }
    }

    /// A locked database or a full disk delays everything and loses nothing.
    async fn commit(&mut self) {
        while let Err(error) = self.store.commit(&self.writes).await {
            self.report(Some(format!("{error:#}; nothing is lost, and the coordinator keeps trying")));
            tokio::time::sleep(COMMIT_RETRY).await;
        }
        self.report(None);
        self.writes.clear();
        self.afterwards.drain(..).for_each(|action| action());
    }

    fn report(&self, trouble: Option<String>) {
        if let Ok(mut known) = self.trouble.lock()
            && *known != trouble
        {
            match &trouble {
                Some(trouble) => tracing::error!("{trouble}"),
                None => tracing::info!("the database can be written again"),
            }
            *known = trouble;
        }
    }
}
