//! The worker's side of the protocol: what it holds, what it still has to say, and when it leaves.

use crate::attempt::Attempt;
use crate::events::{Event, Events};
use prefixlab_proto::from_worker::Message;
use prefixlab_proto::supervision::{BUSY, Exit, IDLE};
use prefixlab_proto::to_worker::Message as Order;
use prefixlab_proto::{Empty, FromWorker, Heartbeat, Hello};
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

/// Heartbeats also carry progress, so they come far more often than a lease needs.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A job that has not stopped this long after it was taken back is stuck, and takes the process with it.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// From the signal to the exit. Slurm's default allows 30 s.
const LEAVE_LIMIT: Duration = Duration::from_secs(25);
/// The part of that which is kept for saying goodbye.
const GOODBYE_TIME: Duration = Duration::from_secs(2);

/// Ends the process, and tells its supervisor why.
pub fn die(how: Exit, why: &str) -> ! {
    tracing::error!("{why}");
    tell_supervisor(why);
    exit(how)
}

fn tell_supervisor(line: &str) {
    let _ = writeln!(std::io::stdout(), "{}", line.replace('\n', " "));
}

/// Runs no destructors, since libtorch may be computing on another thread.
fn exit(exit: Exit) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(exit as i32) }
}

struct Held {
    attempt: Arc<Attempt>,
    /// Once the runner has stopped. It is sent on every new connection until the coordinator releases the attempt.
    ending: Option<Vec<Message>>,
    /// The latest, which is announced again on every new connection too.
    checkpoint: Option<Message>,
    aborted_at: Option<Instant>,
}

pub struct Link {
    hello: Hello,
    attempts: std::sync::mpsc::Sender<Arc<Attempt>>,
    events: Events,
    line: Option<UnboundedSender<FromWorker>>,
    heartbeat: Duration,
    held: Option<Held>,
    is_busy: bool,
    unfit: Option<String>,
    leaving_since: Option<Instant>,
    said_goodbye: bool,
}

impl Link {
    pub fn new(hello: Hello, attempts: std::sync::mpsc::Sender<Arc<Attempt>>, events: Events) -> Link {
        Link {
            hello,
            attempts,
            events,
            line: None,
            heartbeat: HEARTBEAT,
            held: None,
            is_busy: false,
            unfit: None,
            leaving_since: None,
            said_goodbye: false,
        }
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Event>) -> std::io::Result<()> {
        let (mut terminate, mut time_limit) = (signal(SignalKind::terminate())?, signal(SignalKind::user_defined1())?);
        let mut next_beat = tokio::time::Instant::now();
        loop {
            tokio::select! {
                Some(event) = inbox.recv() => self.handle(event),
                _ = terminate.recv() => self.start_leaving(),
                _ = time_limit.recv() => self.start_leaving(),
                () = tokio::time::sleep_until(next_beat) => {
                    next_beat = tokio::time::Instant::now() + self.heartbeat;
                    self.beat();
                }
            }
            self.report_busy();
            self.leave_if_due();
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Dialled { line, lease } => {
                (self.line, self.heartbeat) = (Some(line), HEARTBEAT.min(lease / 8));
                self.send(Message::Hello(Hello { holding: self.held_id(), ..self.hello.clone() }));
                self.held.iter().filter_map(|held| held.checkpoint.clone()).for_each(|saved| self.send(saved));
                self.send_ending();
            }
            Event::Closed if self.said_goodbye => self.leave(),
            Event::Closed => self.line = None,
            Event::Order(order) => self.obey(order),
            Event::Send(message) => {
                if let (Message::Checkpoint(_), Some(held)) = (&message, &mut self.held) {
                    held.checkpoint = Some(message.clone());
                }
                self.send(message);
            }
            Event::Offer(bytes) => {
                self.hello.offer.iter_mut().for_each(|offer| offer.memory_bytes = bytes);
                self.beat();
            }
            Event::Unfit(why) => {
                self.unfit = Some(why);
                self.start_leaving();
                self.handle(Event::Stopped(Vec::new()));
            }
            Event::Stopped(ending) => {
                if let Some(held) = &mut self.held {
                    held.ending = Some(ending);
                }
                self.send_ending();
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let held_id = self.held_id();
        match (order, &mut self.held) {
            (Order::Welcome(_), _) => self.hello.crash = None,
            // One that comes while leaving goes back with the goodbye.
            (Order::Assignment(assignment), None) if self.leaving_since.is_none() => {
                let attempt = Arc::new(Attempt::new(assignment, self.events.clone()));
                self.held = Some(Held { attempt: attempt.clone(), ending: None, checkpoint: None, aborted_at: None });
                self.beat();
                self.report_busy();
                let _ = self.attempts.send(attempt);
            }
            (Order::Abort(aborted), Some(held)) if Some(aborted) == held_id => {
                held.attempt.abort();
                held.aborted_at.get_or_insert_with(Instant::now);
            }
            (Order::Release(released), _) if Some(released) == held_id => self.held = None,
            _ => {}
        }
    }

    fn start_leaving(&mut self) {
        self.leaving_since.get_or_insert_with(Instant::now);
        self.held.iter().for_each(|held| held.attempt.recall());
    }

    fn leave_if_due(&mut self) {
        let running = self.held.as_ref().filter(|held| held.ending.is_none());
        let is_running = running.is_some();
        if running.and_then(|held| held.aborted_at).is_some_and(|at| at.elapsed() > STOP_LIMIT)
            && self.leaving_since.is_none()
        {
            die(Exit::Stuck, &format!("its job did not stop within {STOP_LIMIT:?} of being taken back"));
        }
        let Some(since) = self.leaving_since else { return };
        if since.elapsed() > LEAVE_LIMIT || (self.line.is_none() && self.held.is_none()) {
            self.leave();
        }
        if self.line.is_some() && !self.said_goodbye && (!is_running || since.elapsed() > LEAVE_LIMIT - GOODBYE_TIME) {
            self.send(Message::Goodbye(Empty {}));
            self.said_goodbye = true;
        }
    }

    fn leave(&self) -> ! {
        match &self.unfit {
            Some(why) => die(Exit::Unfit, why),
            None => exit(Exit::Left),
        }
    }

    /// Waiting for a coordinator that has gone counts as idle, so that it does not keep an allocation.
    fn report_busy(&mut self) {
        let is_busy = self.held.as_ref().is_some_and(|held| held.ending.is_none() && !held.attempt.is_stalled());
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            tell_supervisor(if is_busy { BUSY } else { IDLE });
        }
    }

    fn held_id(&self) -> Option<u64> {
        self.held.as_ref().map(|held| held.attempt.id())
    }

    fn beat(&self) {
        let progress = self.held.as_ref().map_or(0.0, |held| held.attempt.progress());
        let memory_bytes = self.hello.offer.as_ref().map(|offer| offer.memory_bytes);
        self.send(Message::Heartbeat(Heartbeat { attempt: self.held_id(), progress, memory_bytes }));
    }

    fn send_ending(&self) {
        let ending = self.held.iter().filter_map(|held| held.ending.as_ref()).flatten();
        ending.for_each(|message| self.send(message.clone()));
    }

    fn send(&self, message: Message) {
        if let Some(line) = &self.line {
            let _ = line.send(message.into());
        }
    }
}
