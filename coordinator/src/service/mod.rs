//! The gRPC calls. Everything from the wire is checked here, so the dispatcher can trust its commands.

mod transfer;
mod work;

use crate::dispatcher::{Command, Handle};
use crate::store::{self, Store, Table};
use prefixlab_core::digest::Digest;
use prefixlab_core::lab::Lab;
use prefixlab_core::plan::json;
use prefixlab_proto::coordinator_server::Coordinator;
use prefixlab_proto::*;
use std::sync::Arc;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

#[derive(Clone)]
pub struct Service {
    pub lab: Lab,
    pub handle: Handle,
    pub copying: Arc<tokio::sync::Mutex<()>>,
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Coordinator for Service {
    type DownloadStream = BoxStream<Chunk>;
    type QueryStream = BoxStream<Chunk>;
    type WorkStream = BoxStream<ToWorker>;

    async fn missing(&self, request: Request<Digests>) -> Answer<Digests> {
        let asked = request.into_inner().digests.iter().map(|text| digest(text)).collect::<Result<Vec<_>, _>>()?;
        let artifacts = self.lab.artifacts();
        let missing = asked.into_iter().filter(|&digest| !artifacts.contains(digest)).map(String::from);
        Ok(Response::new(Digests { digests: missing.collect() }))
    }

    async fn upload(&self, request: Request<Streaming<Chunk>>) -> Answer<Empty> {
        self.receive(request.into_inner()).await.map(|()| Response::new(Empty {}))
    }

    async fn download(&self, request: Request<Artifact>) -> Answer<BoxStream<Chunk>> {
        self.send(digest(&request.get_ref().digest)?).await.map(Response::new)
    }

    async fn submit(&self, request: Request<Submission>) -> Answer<Revision> {
        let Submission { protocol, plan, source, priority } = request.into_inner();
        check_protocol(protocol)?;
        self.admit(digest(&plan)?, source, priority).await
    }

    async fn status(&self, request: Request<SweepName>) -> Answer<LabStatus> {
        self.handle.ask(|reply| Command::Status { sweep: request.into_inner().sweep, reply }).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<Cancellation>) -> Answer<Revision> {
        let Cancellation { sweep, job } = request.into_inner();
        let job = Some(job).filter(|job| !job.is_empty());
        self.handle.ask(|reply| Command::Cancel { sweep, job, reply }).await.map(revision)
    }

    async fn retry(&self, request: Request<SweepName>) -> Answer<Revision> {
        let latest = self.handle.ask(|reply| Command::Latest { sweep: request.into_inner().sweep, reply }).await?;
        self.admit(latest.plan, latest.source, latest.priority).await
    }

    async fn query(&self, request: Request<Sql>) -> Answer<BoxStream<Chunk>> {
        let bytes = json(&self.table(request.into_inner()).await?);
        let chunks: Vec<_> =
            bytes.chunks(CHUNK_BYTES).map(|data| Ok(Chunk { data: data.into(), ..Chunk::default() })).collect();
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks))))
    }

    async fn collect_garbage(&self, request: Request<GcOptions>) -> Answer<Collected> {
        let (options, artifacts) = (request.into_inner(), self.lab.artifacts());
        let needed = self.table(crate::gc::needed(options)).await?;
        blocking(move || crate::gc::remove(&artifacts, &needed, options, true)).await.map(Response::new)
    }

    async fn work(&self, request: Request<Streaming<FromWorker>>) -> Answer<BoxStream<ToWorker>> {
        self.serve_worker(request.into_inner()).await.map(Response::new)
    }
}

impl Service {
    async fn admit(&self, digest: Digest, source: String, priority: i32) -> Answer<Revision> {
        let artifacts = self.lab.artifacts();
        let plan = blocking(move || {
            let plan = store::read_plan(&artifacts, digest)?;
            let missing = plan.artifacts().into_iter().find(|&input| !artifacts.contains(input));
            missing.map_or(Ok(plan), |input| {
                Err(anyhow::anyhow!("it reads the artifact {input}, which the lab lacks; submit the sweep file again"))
            })
        });
        let plan = plan
            .await
            .map_err(|error| Status::invalid_argument(format!("the plan is refused: {}", error.message())))?;
        self.handle
            .ask(|reply| Command::Submit { plan: Arc::new(plan), digest, source, priority, reply })
            .await
            .map(revision)
    }

    async fn table(&self, sql: Sql) -> Result<Table, Status> {
        let mut copy = None;
        if self.lab.is_on_network() {
            if let Some(table) = self.handle.ask(|reply| Command::Query { sql: sql.clone(), reply }).await? {
                return Ok(table);
            }
            let folder = copy.insert(tempfile::tempdir()?);
            let to = Lab { folder: folder.path().into() }.database();
            let _one_at_a_time = self.copying.lock().await;
            while !self.handle.ask(|reply| Command::Copy { to: to.clone(), reply }).await? {}
        }
        let lab = copy.as_ref().map_or(self.lab.clone(), |folder| Lab { folder: folder.path().into() });
        let table = async { Store::open_to_read(&lab).await?.query(&sql, Some(store::REMOTE_QUERY_LIMIT)).await };
        table.await.map_err(|error| Status::invalid_argument(format!("{error:#}")))
    }
}

fn revision(revision: store::Revision) -> Response<Revision> {
    Response::new(Revision { sweep: revision.sweep, number: revision.number })
}

fn digest(text: &str) -> Result<Digest, Status> {
    text.parse().map_err(|error| Status::invalid_argument(format!("{error}")))
}

fn check_protocol(protocol: u32) -> Result<(), Status> {
    let message = || {
        format!(
            "the coordinator speaks protocol {PROTOCOL} and the caller {protocol}; install the same prefixlab on both"
        )
    };
    if protocol == PROTOCOL { Ok(()) } else { Err(Status::failed_precondition(message())) }
}

/// Runs disk work off the threads that carry heartbeats.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Result<T, Status> {
    let result = tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))?;
    result.map_err(|error| match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded) => {
            Status::resource_exhausted(format!("{error:#}"))
        }
        // The disk may recover, and the caller has work to lose.
        Some(kind) if kind != std::io::ErrorKind::NotFound => Status::unavailable(format!("{error:#}")),
        _ => Status::data_loss(format!("{error:#}")),
    })
}
