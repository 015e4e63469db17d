//! Keeps a connection to the coordinator, for as long as the process lives.

use crate::events::{Event, Events};
use crate::link::die;
use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use prefixlab_core::log::LastWarning;
use prefixlab_proto::{Access, Client, describe, is_refusal, supervision::Exit, to_worker::Message};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

/// Jitter adds up to as much again, so that a fleet does not come back all at once.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

pub async fn keep_connected(file: PathBuf, clients: watch::Sender<Option<Client>>, events: Events) {
    let (mut pauses, mut last) = (PAUSES.build(), LastWarning::default());
    loop {
        // At most a quarter of a lease, so that a restarted coordinator is found before it gives the job away.
        let joined =
            |lease: Duration| (pauses, last) = (PAUSES.with_max_delay(lease / 8).build(), LastWarning::default());
        let ended = connect_and_listen(&file, &clients, &events, joined).await;
        let _ = events.send(Event::Closed);
        if let Err(error) = ended {
            if is_refusal(&error) {
                die(Exit::Refused, &format!("the coordinator of {} refused it: {}", file.display(), describe(&error)));
            }
            last.warn(&format!("waiting for the coordinator: {}", describe(&error)));
        }
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}

/// The access file is read each time, since a coordinator may have moved. `joined` is told the lease.
async fn connect_and_listen(
    file: &Path,
    clients: &watch::Sender<Option<Client>>,
    events: &Events,
    mut joined: impl FnMut(Duration),
) -> Result<()> {
    let access = Access::read(file)?;
    let client = Client::connect(&access).await?;
    let (line, outgoing) = mpsc::unbounded_channel();
    let _ = events.send(Event::Dialled { line, lease: access.lease() });
    let mut orders = client.rpc().work(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    clients.send_replace(Some(client));
    while let Some(order) = orders.message().await.with_context(|| format!("the link to {} broke", access.address))? {
        let Some(order) = order.message else { continue };
        if let Message::Welcome(_) = order {
            tracing::info!("joined the coordinator at {}", access.address);
            joined(access.lease());
        }
        let _ = events.send(Event::Order(order));
    }
    Ok(())
}
