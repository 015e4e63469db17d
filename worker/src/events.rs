//! What the dialler and the runner tell the link.

use prefixlab_proto::{FromWorker, from_worker::Message, to_worker::Message as Order};
use std::time::Duration;
use tokio::sync::mpsc::UnboundedSender;

pub type Events = UnboundedSender<Event>;

pub enum Event {
    Dialled {
        line: UnboundedSender<FromWorker>,
        lease: Duration,
    },
    Order(Order),
    Closed,
    /// For the coordinator, if it is there to hear.
    Send(Message),
    /// The memory that a job can have now.
    Offer(u64),
    /// The runner is through with its attempt. These messages end it; with none, it is handed back.
    Stopped(Vec<Message>),
    /// The runner has failed through no fault of the job's, for this reason.
    Unfit(String),
}
