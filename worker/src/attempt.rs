//! One assignment, as the link and the runner share it.

use crate::events::{Event, Events};
use anyhow::{Result, bail};
use prefixlab_core::{records::Evaluation, training::Member};
use prefixlab_proto::{Assignment, LogLine, from_worker::Message};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub struct Attempt {
    pub assignment: Assignment,
    /// The bits of an `f64`.
    progress: AtomicU64,
    aborted: AtomicBool,
    recalled: AtomicBool,
    stalled: AtomicBool,
    events: Events,
}

impl Attempt {
    pub fn new(assignment: Assignment, events: Events) -> Attempt {
        Attempt {
            assignment,
            progress: AtomicU64::new(0),
            aborted: AtomicBool::new(false),
            recalled: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
            events,
        }
    }

    pub fn id(&self) -> u64 {
        self.assignment.attempt
    }

    /// Its result is no longer wanted.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
    }

    /// The worker is leaving, so the job should save what it can and stop.
    pub fn recall(&self) {
        self.recalled.store(true, Relaxed);
    }

    pub fn is_recalled(&self) -> bool {
        self.recalled.load(Relaxed)
    }

    /// Whether a transfer is waiting for the coordinator.
    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Relaxed)
    }

    pub fn set_stalled(&self, stalled: bool) {
        self.stalled.store(stalled, Relaxed);
    }

    fn is_aborted(&self) -> bool {
        self.aborted.load(Relaxed)
    }

    pub fn progress(&self) -> f64 {
        f64::from_bits(self.progress.load(Relaxed))
    }

    /// Records progress, and fails if the job should stop for either reason.
    pub fn advance(&self, share: f64) -> Result<()> {
        if self.is_recalled() {
            bail!("the worker is leaving");
        }
        self.advance_unless_aborted(share)
    }

    /// The same for a job that looks at [`Self::is_recalled`] itself, where it can save its work.
    pub fn advance_unless_aborted(&self, share: f64) -> Result<()> {
        self.progress.store(share.to_bits(), Relaxed);
        if self.is_aborted() {
            bail!("the coordinator took the job back");
        }
        Ok(())
    }

    /// Fails if the job should stop.
    pub fn go_on(&self) -> Result<()> {
        self.advance(self.progress())
    }

    pub fn log(&self, text: String) {
        self.logger()(text);
    }

    /// A line of the log that also moves the live curves.
    pub fn log_evaluation(&self, index: usize, member: &Member, evaluation: &Evaluation, steps_per_epoch: usize) {
        let Evaluation { step, train_loss, dev_loss, dev_accuracy, seconds } = evaluation;
        let (seed, lr, percent) = (member.seed, member.training.lr, 100.0 * dev_accuracy);
        let text = format!(
            "seed {seed}, lr {lr}, step {step}: training loss {train_loss:.4}, dev loss {dev_loss:.4}, dev accuracy {percent:.1}%, {seconds:.1} s"
        );
        let mut look = serde_json::json!(evaluation);
        (look["member"], look["steps_per_epoch"]) = (index.into(), steps_per_epoch.into());
        self.tell(Event::Send(Message::Log(LogLine { attempt: self.id(), text, look: Some(look.to_string()) })));
    }

    pub fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub fn logger(&self) -> Box<dyn Fn(String) + Send> {
        let (events, attempt) = (self.events.clone(), self.id());
        Box::new(move |text| drop(events.send(Event::Send(Message::Log(LogLine { attempt, text, look: None })))))
    }
}
