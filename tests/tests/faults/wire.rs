use super::*;
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_proto::coordinator_client::CoordinatorClient;
use prefixlab_proto::*;
use prefixlab_tests::stand_in::{self, StandIn, hello};
use serde_json::json;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use tokio::io::AsyncReadExt;
use tonic::{Code, Request, service::interceptor::InterceptedService};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request::MessageRequest};

/// The outcome of every call of every service, with this `authorization` header.
async fn every_call(access: &Access, header: Option<String>) -> Vec<Option<Code>> {
    let channel = InterceptedService::new(access.channel().await.unwrap(), move |mut request: Request<()>| {
        header.iter().for_each(|header| drop(request.metadata_mut().insert("authorization", header.parse().unwrap())));
        Ok(request)
    });
    let mut rpc = CoordinatorClient::new(channel.clone());
    let listing = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let service = HealthCheckRequest { service: "prefixlab.Coordinator".into() };
    let errors = [
        HealthClient::new(channel.clone()).check(service.clone()).await.err(),
        HealthClient::new(channel.clone()).watch(service).await.err(),
        ServerReflectionClient::new(channel).server_reflection_info(tokio_stream::once(listing)).await.err(),
        rpc.missing(Digests::default()).await.err(),
        rpc.status(SweepName::default()).await.err(),
        rpc.query(Sql { text: "SELECT 1".into(), parameters: Vec::new() }).await.err(),
        rpc.collect_garbage(GcOptions::default()).await.err(),
        rpc.upload(tokio_stream::empty()).await.err(),
        rpc.download(Artifact { digest: "../results.db".into() }).await.err(),
        rpc.work(tokio_stream::empty()).await.err(),
        rpc.submit(Submission { protocol: PROTOCOL, ..Submission::default() }).await.err(),
        rpc.cancel(Cancellation::default()).await.err(),
        rpc.retry(SweepName::default()).await.err(),
    ];
    errors.into_iter().map(|error| error.map(|status| status.code())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_wants_the_token_and_the_certificate() {
    let (project, _server, _client) = serving("").await;
    let access = project.access();
    let allowed = [vec![None; 7], vec![Some(Code::InvalidArgument); 4], vec![Some(Code::NotFound); 2]].concat();
    assert_eq!(every_call(&access, Some(format!("Bearer {}", access.token))).await, allowed);
    for header in [None, Some("Bearer wrong".into()), Some(format!("Bearer {}", &access.token[..63]))] {
        assert_eq!(every_call(&access, header).await, [Some(Code::Unauthenticated); 13]);
    }

    let (other, _other_server, _) = serving("").await;
    let cases = [
        (Access { certificate: other.access().certificate, ..access.clone() }, "certificate"),
        (Access { token: other.access().token, ..access.clone() }, "the token is wrong"),
    ];
    for (wrong, reason) in cases {
        wrong.write(&project.path("wrong.toml")).unwrap();
        assert!(project.expect(2, "status --access wrong.toml").err.contains(reason));
        assert!(project.expect(2, "worker --access wrong.toml").err.contains(reason));
    }
}

#[test]
fn no_secret_shows_in_a_process_list_or_a_log() {
    let (project, server, worker) = training(ENDLESS, "");
    project.write("broken.toml", project.read("lab/access.toml").replace("token = \"", "token = "));
    let processes = [server.id(), worker.id(), worker.worker()];
    let listed = processes
        .iter()
        .flat_map(|id| ["cmdline", "environ"].map(|file| fs::read(format!("/proc/{id}/{file}")).unwrap()));
    let printed = [
        server.log(),
        worker.log(),
        project.expect(0, "logs").out,
        project.expect(2, "status --access broken.toml").err,
    ];
    assert!(
        listed
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            .chain(printed)
            .all(|text| !text.contains(&project.access().token))
    );
    for secret in ["lab/access.toml", "lab/server.key"] {
        assert_eq!(project.path(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_artifact_streams_and_a_large_request_is_refused() {
    let (project, server, client) = serving("").await;
    let content = || tokio::io::repeat(7).take(256 << 20);
    tokio::io::copy(&mut content(), &mut tokio::fs::File::create(project.path("large")).await.unwrap()).await.unwrap();
    let (digest, cache) = (Digest::of_file(&project.path("large")).unwrap(), Artifacts::at(project.path("cache")));
    client.upload(digest, content(), None).await.unwrap();
    client.download(digest, &cache).await.unwrap();
    assert_eq!(cache.verified_path(digest).unwrap().metadata().unwrap().len(), 256 << 20);
    assert!(server.peak_memory_bytes() < 100 << 20, "{}", server.peak_memory_bytes());

    let refusal = client.rpc().query(Sql { text: " ".repeat(5_000_000), parameters: Vec::new() }).await.unwrap_err();
    assert!(refusal.message().contains("found 5000005 bytes, the limit is: 4194304"), "{refusal}");
    stand_in::status(&client).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn another_protocol_is_refused_for_good_with_both_versions() {
    let (project, _server, _client) = serving("").await;
    let refusal = StandIn::join(&project.access(), Hello { protocol: 99, ..hello("w") }).await.err().unwrap();
    assert!(
        describe(&refusal).contains(&format!("speaks protocol {PROTOCOL} and the caller 99")) && is_refusal(&refusal)
    );
    StandIn::join(&project.access(), hello("w")).await.unwrap();
}

#[test]
fn a_jumping_wall_clock_changes_no_lease_and_no_duration() {
    let mut project = Project::default();
    project.variables.push(("LD_PRELOAD", project.library("jumping_clock.c", "clock.so").display().to_string()));
    project.sweep(TRAINING);
    let started = std::time::Instant::now();
    let _processes = (project.serve("--lease 2"), project.worker());
    project.expect(0, "submit s.toml --wait");
    assert_eq!(training_attempts(&project), json!(["finished"]));
    let hours = project.value("SELECT 24 * (julianday(max(at)) - julianday(min(at))) FROM logs");
    assert!(hours.as_f64().unwrap() > 9.0, "the clock did jump");
    let range = project.query(
        "SELECT min(s), max(s) FROM (SELECT seconds AS s FROM curves UNION SELECT queued_seconds FROM timings
         UNION SELECT load_seconds FROM timings UNION SELECT compute_seconds FROM timings)",
    );
    assert!(range[0][0].as_f64().unwrap() >= 0.0 && range[0][1].as_f64().unwrap() < started.elapsed().as_secs_f64());
}

#[test]
fn workers_wait_for_a_coordinator_and_clients_do_not() {
    let project = Project::default();
    let worker = project.start("worker --threads 1 --access lab/access.toml");
    worker.wait_for("waiting for the coordinator: cannot read lab/access.toml");
    let server = project.serve("");
    worker.wait_for("joined the coordinator");

    let address = project.access().address;
    assert!(
        project
            .expect(2, &format!("serve --dir other --listen {address}"))
            .err
            .contains(&format!("cannot listen on {address}"))
    );
    drop(server);
    let unreachable = format!("cannot reach the coordinator at {address}");
    worker.wait_for(&unreachable);
    assert!(project.expect(2, "status --access lab/access.toml").err.contains(&unreachable));
    assert!(project.expect(2, "submit s.toml").err.contains("no coordinator is running"));
}
