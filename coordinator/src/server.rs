//! Starts and stops a coordinator.

use crate::dispatcher::{Dispatcher, Handle};
use crate::identity::Identity;
use crate::scheduler::Limits;
use crate::service::Service;
use crate::store::Store;
use anyhow::{Context, Result};
use prefixlab_core::lab::{Lab, LabLock, ServerMode};
use prefixlab_proto::coordinator_server::CoordinatorServer;
use prefixlab_proto::{Access, DESCRIPTORS};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use subtle::ConstantTimeEq;
use tokio::{net::TcpListener, task::JoinHandle};
use tonic::service::InterceptorLayer;
use tonic::transport::{ServerTlsConfig, server::TcpIncoming};
use tonic::{Request, Status};

const STOP_LIMIT: Duration = Duration::from_secs(10);

pub struct Options {
    pub mode: ServerMode,
    /// `host:port`. The default is loopback.
    pub listen: Option<String>,
    /// The name under which workers reach this machine.
    pub advertise: Option<String>,
    pub limits: Limits,
}

pub struct Server {
    pub access: Access,
    pub access_file: PathBuf,
    pub listening: SocketAddr,
    mode: ServerMode,
    handle: Handle,
    dispatcher: JoinHandle<()>,
    grpc: JoinHandle<Result<(), tonic::transport::Error>>,
    _lock: LabLock,
}

impl Server {
    pub async fn start(lab: &Lab, options: Options) -> Result<Server> {
        let Options { mode, listen, advertise, limits } = options;
        let lock = lab.lock()?;
        let store = Store::open(lab).await?;
        lab.artifacts().remove_leftovers(Duration::ZERO)?;
        let _ = std::fs::remove_file(lab.access_file(ServerMode::Run));

        let access_file = lab.access_file(mode);
        let earlier = Access::read(&access_file).ok();
        let (listener, address) = bind(listen, advertise, earlier.as_ref()).await?;
        let listening = listener.local_addr()?;
        let Identity { certificate, key, token } = Identity::of(lab, mode, earlier.as_ref())?;
        let access = Access { address, lease_seconds: limits.lease.as_secs_f64(), token, certificate };

        let (handle, dispatcher) = Dispatcher::start(lab, store, mode, limits).await?;
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<CoordinatorServer<Service>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let router = tonic::transport::Server::builder()
            .tls_config(ServerTlsConfig::new().identity(tonic::transport::Identity::from_pem(&access.certificate, key)))
            .with_context(|| {
                format!("{} does not match server.key; delete both to make new ones", access_file.display())
            })?
            // Wider than a stream's, so that an upload stuck on a slow disk cannot hold up heartbeats.
            .initial_connection_window_size(16 << 20)
            .http2_keepalive_interval(Some(access.keep_alive()))
            .http2_keepalive_timeout(Some(access.keep_alive()))
            .layer(InterceptorLayer::new(require_token(&access.token)))
            .add_service(CoordinatorServer::new(Service {
                lab: lab.clone(),
                handle: handle.clone(),
                copying: Default::default(),
            }))
            .add_service(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        access.write(&access_file)?;
        let grpc = tokio::spawn(router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));
        Ok(Server { access, access_file, listening, mode, handle, dispatcher, grpc, _lock: lock })
    }

    /// Commits what has arrived, and closes the database.
    pub async fn stop(self) {
        self.grpc.abort();
        self.handle.stop();
        // On a full disk it would try for ever. What it has not committed it has not acknowledged either.
        let _ = tokio::time::timeout(STOP_LIMIT, self.dispatcher).await;
        if self.mode == ServerMode::Run {
            let _ = std::fs::remove_file(&self.access_file);
        }
    }
}

/// The listener, and the address to give to clients.
async fn bind(
    listen: Option<String>,
    advertise: Option<String>,
    earlier: Option<&Access>,
) -> Result<(TcpListener, String)> {
    let listen = listen.unwrap_or_else(|| "127.0.0.1:0".into());
    // Port 0 means any port, and then the same one again, so that workers find a restarted coordinator.
    let earlier_port = earlier.and_then(|access| access.address.rsplit_once(':')).map(|(_, port)| port);
    let listen = match (listen.strip_suffix(":0"), earlier_port) {
        (Some(host), Some(port)) => format!("{host}:{port}"),
        _ => listen,
    };
    let listener = TcpListener::bind(&listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {listen}; give a free HOST:PORT with --listen"))?;
    let bound = listener.local_addr()?;
    let address = match advertise {
        Some(host) => format!("{host}:{}", bound.port()),
        None if bound.ip().is_unspecified() => format!("{}:{}", gethostname::gethostname().display(), bound.port()),
        None => bound.to_string(),
    };
    Ok((listener, address))
}

/// It wraps every service, health and reflection included.
fn require_token(token: &str) -> impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone + use<> {
    let expected = format!("Bearer {token}");
    move |request| match request.metadata().get("authorization") {
        Some(given) if given.as_bytes().ct_eq(expected.as_bytes()).into() => Ok(request),
        _ => Err(Status::unauthenticated("the token is wrong or missing; use the coordinator's current access.toml")),
    }
}
