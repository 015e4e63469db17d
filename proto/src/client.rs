//! A connection to a coordinator.

use crate::coordinator_client::CoordinatorClient;
use crate::{Access, Artifact, CHUNK_BYTES, Chunk, Digests, SERVER_NAME};
use anyhow::{Context, Result};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::{Interceptor, interceptor::InterceptedService};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Request, Status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DIGESTS_PER_CALL: usize = 10_000;
/// A job that reads many shards has a long list of inputs.
const MAX_REPLY_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

pub type Authorised = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Client(pub Authorised);

impl Access {
    /// An encrypted channel that sends no token.
    pub async fn channel(&self) -> Result<Channel> {
        let tls =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&self.certificate)).domain_name(SERVER_NAME);
        let endpoint = Channel::from_shared(format!("https://{}", self.address))?
            .tls_config(tls.timeout(CONNECT_TIMEOUT))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(self.keep_alive())
            .keep_alive_timeout(self.keep_alive())
            .keep_alive_while_idle(true);
        Ok(endpoint.connect().await?)
    }
}

/// Whether an error says that this client will never be let in, so that trying again is pointless.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<Status>().map(Status::code);
    // rustls's error is reachable only as text, inside an `io::Error`.
    matches!(code, Some(Code::Unauthenticated | Code::FailedPrecondition | Code::InvalidArgument))
        || error.chain().any(|cause| cause.to_string().contains("invalid peer certificate"))
}

/// An error and its causes on one line, with a gRPC status as its message alone.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let status = cause.downcast_ref::<Status>();
        parts.push(status.map_or_else(|| cause.to_string(), |status| status.message().into()));
        if status.is_some() {
            break;
        }
    }
    parts.join(": ")
}

impl Client {
    pub async fn connect(access: &Access) -> Result<Client> {
        let mut token: AsciiMetadataValue =
            format!("Bearer {}", access.token).parse().context("the token is damaged")?;
        token.set_sensitive(true);
        let channel = access.channel().await.map_err(|error| anyhow::anyhow!(error.root_cause().to_string()));
        let channel = channel.with_context(|| format!("cannot reach the coordinator at {}", access.address))?;
        Ok(Client(InterceptedService::new(channel, Bearer(token))))
    }

    pub fn rpc(&self) -> CoordinatorClient<Authorised> {
        CoordinatorClient::new(self.0.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>> {
        let mut missing = Vec::new();
        for digests in digests.chunks(DIGESTS_PER_CALL) {
            let reply =
                self.rpc().missing(Digests { digests: digests.iter().map(Digest::to_string).collect() }).await?;
            for digest in reply.into_inner().digests {
                missing.push(digest.parse()?);
            }
        }
        Ok(missing)
    }

    /// Streams `content`, holding only a few chunks of it at a time.
    pub async fn upload(
        &self,
        digest: Digest,
        mut content: impl AsyncRead + Unpin,
        attempt: Option<u64>,
    ) -> Result<()> {
        let (sender, chunks) = tokio::sync::mpsc::channel(2);
        let send = async move {
            let mut chunk = Chunk { data: Vec::new(), digest: digest.to_string(), attempt };
            loop {
                let length = (&mut content).take(CHUNK_BYTES as u64).read_to_end(&mut chunk.data).await?;
                if sender.send(std::mem::take(&mut chunk)).await.is_err() || length < CHUNK_BYTES {
                    return anyhow::Ok(());
                }
            }
        };
        let receive = async { anyhow::Ok(self.rpc().upload(ReceiverStream::new(chunks)).await?) };
        tokio::try_join!(send, receive).map(drop)
    }

    pub async fn download(&self, digest: Digest, into: &Artifacts) -> Result<()> {
        let mut chunks = self.rpc().download(Artifact { digest: digest.to_string() }).await?.into_inner();
        let mut draft = into.draft()?;
        while let Some(chunk) = chunks.message().await? {
            draft.append(&chunk.data)?;
        }
        tokio::task::spawn_blocking(move || draft.finish(digest)).await?
    }
}
