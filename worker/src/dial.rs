//! Keeps a connection to the coordinator, for as long as the process lives.

use crate::link::{Event, Events, die};
use anyhow::{Context, Result};
use prefixlab_core::note;
use prefixlab_proto::{Access, Client, describe, is_refusal, keeper::Exit, to_worker::Message};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

const FIRST_PAUSE: Duration = Duration::from_millis(100);

struct Dialler {
    clients: watch::Sender<Option<Client>>,
    events: Events,
    pause: Duration,
    /// A quarter of a lease, so that a restarted coordinator is found before it gives the job away.
    longest_pause: Duration,
    last_complaint: String,
}

pub async fn keep_connected(access_file: PathBuf, clients: watch::Sender<Option<Client>>, events: Events) {
    let mut dialler = Dialler {
        clients,
        events,
        pause: FIRST_PAUSE,
        longest_pause: Duration::from_secs(1),
        last_complaint: String::new(),
    };
    loop {
        let ended = dialler.connect_and_listen(&access_file).await;
        let _ = dialler.events.send(Event::Closed);
        match ended {
            Err(error) if is_refusal(&error) => {
                die(
                    Exit::Refused,
                    &format!("the coordinator of {} refused it: {}", access_file.display(), describe(&error)),
                );
            }
            Err(error) if describe(&error) != dialler.last_complaint => {
                dialler.last_complaint = describe(&error);
                note!("waiting for the coordinator: {}", dialler.last_complaint);
            }
            _ => {}
        }
        // Spread out, so that a fleet does not come back all at once.
        tokio::time::sleep(dialler.pause.mul_f64(rand::random_range(0.5..1.0))).await;
        dialler.pause = dialler.longest_pause.min(2 * dialler.pause);
    }
}

impl Dialler {
    /// The file is read each time, since a coordinator may have moved.
    async fn connect_and_listen(&mut self, access_file: &Path) -> Result<()> {
        let access = Access::read(access_file)?;
        self.longest_pause = access.lease() / 4;
        let client = Client::connect(&access).await?;
        let (line, outgoing) = mpsc::unbounded_channel();
        let _ = self.events.send(Event::Dialled { line, lease: access.lease() });
        let mut orders = client.rpc().work(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        self.clients.send_replace(Some(client));
        while let Some(order) =
            orders.message().await.with_context(|| format!("the link to {} broke", access.address))?
        {
            if let Some(Message::Welcome(_)) = order.message {
                note!("joined the coordinator at {}", access.address);
                (self.pause, self.last_complaint) = (FIRST_PAUSE, String::new());
            }
            if let Some(order) = order.message {
                let _ = self.events.send(Event::Order(order));
            }
        }
        Ok(())
    }
}
