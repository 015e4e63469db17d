//! A worker's connection, turned into the scheduler's events.

use super::{Service, check_protocol, digest};
use crate::dispatcher::{Command, Line};
use crate::scheduler::{Arrival, Event, Outcome};
use anyhow::{Context, ensure};
use prefixlab_core::records::Records;
use prefixlab_proto::{Ended, FromWorker, Heartbeat, Hello, ToWorker, from_worker::Message, named_from_wire};
use std::sync::Arc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming, codegen::BoxStream};

/// Below SQLite's limit on a value.
const MAX_REPORT_BYTES: usize = 512 << 20;

impl Service {
    pub(super) async fn serve_worker(
        &self,
        mut messages: Streaming<FromWorker>,
    ) -> Result<BoxStream<ToWorker>, Status> {
        let Some(Message::Hello(hello)) = messages.message().await?.and_then(|first| first.message) else {
            return Err(Status::invalid_argument("a worker must start with Hello"));
        };
        let (name, arrival) = (hello.name.clone(), arrival(hello)?);
        let (line, orders) = tokio::sync::mpsc::unbounded_channel();
        let service = self.clone();
        tokio::spawn(async move {
            service.pass_on(&name, &line, Event::Joined { worker: name.clone(), arrival });
            let last = service.listen(&name, &line, messages).await.unwrap_or_else(|status| {
                let _ = line.send(Err(status));
                Event::Disconnected { worker: name.clone() }
            });
            service.pass_on(&name, &line, last);
        });
        Ok(Box::pin(UnboundedReceiverStream::new(orders)))
    }

    /// Returns the event with which the connection ends.
    async fn listen(&self, name: &str, line: &Line, mut messages: Streaming<FromWorker>) -> Result<Event, Status> {
        let mut report = Vec::new();
        while let Some(FromWorker { message }) = messages.message().await? {
            let worker = name.to_string();
            match message {
                Some(Message::Heartbeat(Heartbeat { attempt, progress, memory_bytes })) => {
                    self.pass_on(name, line, Event::Heard { worker, attempt, progress, memory_bytes });
                }
                Some(Message::Log(log)) => self.handle.tell(Command::Log(log)),
                Some(Message::Checkpoint(saved)) => {
                    let checkpoint = digest(&saved.digest)?;
                    if self.lab.artifacts().contains(checkpoint) {
                        self.pass_on(name, line, Event::Checkpointed { worker, attempt: saved.attempt, checkpoint });
                    }
                }
                Some(Message::Report(piece)) if report.len() <= MAX_REPORT_BYTES => report.extend(piece),
                Some(Message::Ended(ended)) => {
                    let outcome = self.outcome(&ended, &std::mem::take(&mut report));
                    let outcome = outcome
                        .unwrap_or_else(|error| Outcome::Failed { cause: format!("{error:#}"), worth_retrying: true });
                    let measures = ended.measures;
                    self.pass_on(name, line, Event::Ended { worker, attempt: ended.attempt, outcome, measures });
                }
                Some(Message::Goodbye(_)) => return Ok(Event::Left { worker }),
                Some(Message::Hello(_) | Message::Report(_)) | None => {}
            }
        }
        Ok(Event::Disconnected { worker: name.into() })
    }

    fn outcome(&self, ended: &Ended, report: &[u8]) -> anyhow::Result<Outcome> {
        match ended.failure.clone() {
            Some(cause) if ended.was_crowded_out => return Ok(Outcome::CrowdedOut { cause }),
            Some(cause) => return Ok(Outcome::Failed { cause, worth_retrying: ended.worth_retrying }),
            None => {}
        }
        let outputs = named_from_wire(&ended.outputs)?;
        for (name, &output) in &outputs {
            ensure!(self.lab.artifacts().contains(output), "the output `{name}` was never uploaded");
        }
        ensure!(report.len() <= MAX_REPORT_BYTES, "the job's report passes the limit of {MAX_REPORT_BYTES} bytes");
        let report = if report.is_empty() {
            Records::default()
        } else {
            serde_json::from_slice(report).context("the report is damaged")?
        };
        Ok(Outcome::Finished { outputs: Arc::new(outputs), report: Arc::new(report) })
    }

    fn pass_on(&self, name: &str, line: &Line, event: Event) {
        self.handle.tell(Command::Worker { name: name.into(), line: line.clone(), event });
    }
}

fn arrival(hello: Hello) -> Result<Arrival, Status> {
    check_protocol(hello.protocol)?;
    let offer = hello.offer.ok_or_else(|| Status::invalid_argument("Hello offers no device"))?;
    Ok(Arrival {
        precision: offer.precision.parse().map_err(|error| Status::invalid_argument(format!("{error}")))?,
        offer: Arc::new(offer),
        cached_models: hello.cached_models.iter().map(|model| digest(model)).collect::<Result<_, _>>()?,
        holding: hello.holding,
        crash: hello.crash,
    })
}
