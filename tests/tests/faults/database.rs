use super::*;
use prefixlab_core::digest::Digest;
use prefixlab_proto::from_worker::Message;
use prefixlab_proto::{Access, describe};
use prefixlab_tests::stand_in::{self, StandIn, hello, independent};
use prefixlab_tests::{binary, skip, wait_until};
use serde_json::json;
use sqlx::{ConnectOptions, Connection, Executor, SqliteConnection, sqlite::SqliteConnectOptions};
use std::{fs, path::Path, path::PathBuf, time::Duration};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

async fn open(project: &Project) -> SqliteConnection {
    let options = SqliteConnectOptions::new().filename(project.path("lab/results.db")).create_if_missing(true);
    options.busy_timeout(Duration::from_secs(1)).connect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn thirty_two_workers_join_and_report_at_once() {
    let (project, server, client) = serving("").await;
    stand_in::submit(&client, "s", independent(32)).await.unwrap();
    let (mut workers, together) = (JoinSet::new(), std::sync::Arc::new(tokio::sync::Barrier::new(32)));
    for index in 0..32 {
        let (access, together) = (project.access(), together.clone());
        workers.spawn(async move {
            let mut worker = StandIn::join(&access, hello(&format!("w{index}"))).await.unwrap();
            let attempt = worker.assignment().await.unwrap().attempt;
            together.wait().await;
            worker.finish(attempt);
            worker.released(attempt).await.unwrap();
        });
    }
    workers.join_all().await;
    assert_eq!(
        project.query("SELECT state, count(DISTINCT worker) FROM timings GROUP BY 1"),
        json!([["finished", 32]])
    );
    assert!(!server.log().contains("locked"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_read_delays_nothing_and_a_write_lock_loses_nothing() {
    let (project, _server, client) = serving("--lease 1").await;
    let (mut reader, mut writer) = (open(&project).await, open(&project).await);
    reader.execute("BEGIN; SELECT count(*) FROM attempts").await.unwrap();
    stand_in::submit(&client, "s", independent(3)).await.unwrap();
    let [mut first, mut second] = [
        StandIn::join(&project.access(), hello("a")).await.unwrap(),
        StandIn::join(&project.access(), hello("b")).await.unwrap(),
    ];
    let attempts = [first.assignment().await.unwrap().attempt, second.assignment().await.unwrap().attempt];

    writer.execute("BEGIN IMMEDIATE").await.unwrap();
    first.finish(attempts[0]);
    assert!(tokio::time::timeout(Duration::from_secs(3), first.released(attempts[0])).await.is_err());
    writer.execute("COMMIT").await.unwrap();
    first.released(attempts[0]).await.unwrap();
    second.finish(attempts[1]);
    tokio::spawn(first.work(Duration::ZERO));
    stand_in::ended(&client).await.unwrap();
    assert_eq!(project.query("SELECT state, count(*) FROM timings GROUP BY 1"), json!([["finished", 3]]));
}

#[test]
fn a_second_coordinator_is_refused_until_the_first_is_gone() {
    let project = Project::default();
    project.sweep(TRAINING);
    let first = project.serve("");
    for command in ["serve", "run s.toml"] {
        assert!(
            project
                .expect(2, command)
                .err
                .contains(&format!("lab/results.db is in use by another coordinator (process {}", first.id()))
        );
    }
    drop(first);
    project.serve("");
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_network_file_system_the_coordinator_holds_the_database_alone() {
    let mut project = Project::default();
    project.variables.push(("PREFIXLAB_NETWORK_FS", "1".into()));
    project.sweep(&format!("[prefixes.quick]\nmethod = 'standard'\nmax_steps = 5\n{ENDLESS}"));
    let run = project.start("run s.toml --threads 1 --device cpu --device cpu");
    run.wait_for("shards");
    project.wait_for_row("SELECT 1 FROM results");
    assert!(project.expect(0, "results").out.contains("quick"));
    assert!(project.try_query("DELETE FROM cells").unwrap_err().contains("may only read"));

    // A query of minutes runs on a copy, while the training's log goes on being stored.
    let counting = |to: u64| {
        format!(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {to}) SELECT count(*) FROM n, results"
        )
    };
    assert_eq!(project.value(&counting(3_000_000)), 3_000_000);
    let mut slow = project.spawn(project.command("query").arg(counting(1 << 40)));
    for _ in 0..3 {
        project
            .wait_for_row(&format!("SELECT 1 FROM logs WHERE line > {}", project.value("SELECT max(line) FROM logs")));
    }
    assert!(!slow.has_ended());

    let direct = open(&project).await.execute("SELECT count(*) FROM work").await;
    assert!(direct.unwrap_err().to_string().contains("locked") && !project.path("lab/results.db-wal").exists());
    let open_files = fs::read_dir(format!("/proc/{}/fd", run.worker()))
        .unwrap()
        .filter_map(|entry| entry.ok()?.path().read_link().ok());
    assert!(open_files.into_iter().all(|file| !file.to_string_lossy().contains("results.db")));
    drop(run);
    assert_eq!(project.value("SELECT count(*) FROM results"), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_schema_is_migrated_whole_or_not_at_all() {
    let project = Project::default();
    fs::create_dir(project.path("lab")).unwrap();
    let mut database = open(&project).await;
    let migrations =
        sqlx::migrate::Migrator::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../migrations")).await.unwrap();
    migrations.run_to(1, &mut database).await.unwrap();
    database
        .execute("INSERT INTO revisions VALUES (1, 'old', 1, '', '', 0, ''); CREATE TABLE logs (in_the_way)")
        .await
        .unwrap();

    assert!(project.expect(2, "results").err.contains("it is unchanged"));
    let views: i64 = sqlx::query_scalar("SELECT count(*) FROM sqlite_schema WHERE type = 'view'")
        .fetch_one(&mut database)
        .await
        .unwrap();
    assert_eq!(views, 0);
    database.execute("DROP TABLE logs").await.unwrap();
    assert_eq!(project.query("SELECT sweep FROM sweeps"), json!([["old"]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_newer_or_damaged_database_is_refused_and_left_untouched() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 5");
    project.run();
    let path = project.path("lab/results.db");
    let whole = fs::read(&path).unwrap();
    let mut database = open(&project).await;
    database.execute("INSERT INTO _sqlx_migrations VALUES (999, '', '', 1, x'', 0)").await.unwrap();
    database.close().await.unwrap();
    let newer = fs::read(&path).unwrap();

    for (bytes, reason) in [
        (&newer[..], "schema version 999"),
        (&whole[..whole.len() / 2], "malformed"),
        (&[b'x'; 5000][..], "not a database"),
    ] {
        fs::write(&path, bytes).unwrap();
        for command in ["serve", "results", "run s.toml"] {
            let refusal = project.expect(2, command).err;
            assert!(refusal.contains(reason) && refusal.contains("lab/results.db"), "{refusal}");
            assert!(fs::read(&path).unwrap() == bytes);
        }
    }
}

/// A coordinator whose lab is a small tmpfs in a mount namespace of its own, and the way into that folder.
fn serve_on_small_disk(project: &Project) -> Option<(Process, PathBuf)> {
    fs::create_dir(project.path("lab")).unwrap();
    let mounted = |then: &str| {
        let mut command = project.program("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            &format!("mount -t tmpfs -o size=8m none lab && {then}"),
        ]);
        command.arg(binary("prefixlab"));
        command
    };
    if !mounted("true").output().is_ok_and(|output| output.status.success()) {
        skip("the full-disk tests need `unshare --map-root-user --mount`");
        return None;
    }
    let server = project.spawn(&mut mounted("exec \"$0\" serve --lease 2"));
    server.wait_for("listening on");
    let lab = PathBuf::from(format!("/proc/{}/cwd/lab", server.id()));
    Some((server, lab))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_delays_results_and_loses_none() {
    let project = Project::default();
    let Some((server, lab)) = serve_on_small_disk(&project) else { return };
    let access = Access::read(&lab.join("access.toml")).unwrap();
    let client = Client::connect(&access).await.unwrap();
    stand_in::submit(&client, "s", independent(5)).await.unwrap();
    let mut worker = StandIn::join(&access, hello("w")).await.unwrap();
    let attempt = worker.assignment().await.unwrap().attempt;

    assert!(fs::write(lab.join("ballast"), vec![0; 9 << 20]).is_err());
    worker.send(Message::Report(prefixlab_core::plan::json(&prefixlab_core::records::Records {
        choice: Some(7),
        ..Default::default()
    })));
    worker.finish(attempt);
    server.wait_for("cannot write to lab/results.db: database or disk is full");
    assert!(describe(&stand_in::status(&client).await.unwrap_err()).contains("disk is full"));
    assert!(tokio::time::timeout(Duration::from_secs(2), worker.released(attempt)).await.is_err());

    fs::remove_file(lab.join("ballast")).unwrap();
    worker.released(attempt).await.unwrap();
    tokio::spawn(worker.work(Duration::ZERO));
    assert_eq!(stand_in::ended(&client).await.unwrap().done, 5);
    access.write(&project.path("access.toml")).unwrap();
    let query = |sql: &str| Project::output(project.command("query --access access.toml --format csv").arg(sql)).out;
    assert_eq!(query("SELECT count(*) AS n, max(choice) AS c FROM attempts JOIN work ON work.id = work"), "n,c\n5,7\n");
    assert_eq!(query("PRAGMA integrity_check"), "integrity_check\nok\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_artifact_that_fills_the_disk_leaves_nothing_behind() {
    let project = Project::default();
    let Some((_server, lab)) = serve_on_small_disk(&project) else { return };
    let client = Client::connect(&Access::read(&lab.join("access.toml")).unwrap()).await.unwrap();
    let refusal = describe(&stand_in::upload(&client, &vec![1; 9 << 20]).await.unwrap_err());
    assert!(refusal.contains("cannot write in lab/artifacts: No space left"), "{refusal}");
    assert_eq!(
        ["artifacts", "artifacts/partial"].map(|folder| fs::read_dir(lab.join(folder)).unwrap().count()),
        [1, 0]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_killed_halfway_through_an_artifact_leaves_no_file_under_its_name() {
    let (project, server, client) = serving("").await;
    let (digest, (mut source, content)) = (Digest::of(&[1; 4 << 20]), tokio::io::duplex(1 << 20));
    let upload = tokio::spawn(async move { client.upload(digest, content, None).await });
    source.write_all(&vec![1; 2 << 20]).await.unwrap();
    let partial = || fs::read_dir(project.path("lab/artifacts/partial")).unwrap().count();
    wait_until("the upload has begun", || partial() == 1);
    drop((server, source));
    assert!(upload.await.unwrap().is_err() && partial() == 1);

    let _server = project.serve("");
    let client = Client::connect(&project.access()).await.unwrap();
    assert!(partial() == 0 && client.missing(&[digest]).await.unwrap() == [digest]);
    assert!(
        describe(&client.upload(digest, &[1; 1000][..], None).await.unwrap_err()).contains("does not match its name")
    );
}
