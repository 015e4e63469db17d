use super::*;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Needs, Node};
use prefixlab_core::spec::Input;
use prefixlab_proto::from_worker::Message;
use prefixlab_proto::{Ended, Hello, Offer, PROTOCOL, Submission, describe};
use prefixlab_tests::stand_in::{self, StandIn, hello, independent, node};
use serde_json::json;
use std::time::Duration;

#[tokio::test(flavor = "multi_thread")]
async fn eight_idle_workers_take_eight_jobs_side_by_side() {
    let (project, _server, client) = serving("").await;
    let mut workers = Vec::new();
    for index in 0..8 {
        workers.push(StandIn::join(&project.access(), hello(&format!("w{index}"))).await.unwrap());
    }
    stand_in::submit(&client, "s", independent(8)).await.unwrap();
    let mut jobs = std::collections::HashSet::new();
    for worker in &mut workers {
        jobs.insert(worker.assignment().await.unwrap().job);
    }
    assert_eq!((jobs.len(), stand_in::status(&client).await.unwrap().sweeps[0].running), (8, 8));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_submission_or_result_adds_nothing_and_a_new_method_version_reruns() {
    let (project, _server, client) = serving("").await;
    let mut worker = StandIn::join(&project.access(), hello("w")).await.unwrap();
    let first = stand_in::submit(&client, "s", independent(1)).await.unwrap();
    let attempt = worker.assignment().await.unwrap().attempt;
    assert_eq!(stand_in::submit(&client, "s", independent(1)).await.unwrap(), first);
    for _ in 0..2 {
        worker.finish(attempt);
        worker.released(attempt).await.unwrap();
    }
    assert_eq!(project.query("SELECT revision, attempt, state FROM all_timings"), json!([[1, 1, "finished"]]));

    stand_in::submit(&client, "s", vec![Node { version: 2, ..node("job0", &[]) }]).await.unwrap();
    assert_eq!(worker.assignment().await.unwrap().version, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_result_and_its_files_are_turned_down() {
    let (project, _server, client) = serving("").await;
    stand_in::submit(&client, "s", independent(1)).await.unwrap();
    let mut worker = StandIn::join(&project.access(), hello("w")).await.unwrap();
    let stale = worker.assignment().await.unwrap().attempt;
    project.expect(0, "cancel s");
    project.expect(0, "retry s");

    let refusal = client.upload(Digest::of(b"late"), &b"late"[..], Some(stale)).await.unwrap_err();
    assert!(
        describe(&refusal).contains("no longer holds its job")
            && !client.missing(&[Digest::of(b"late")]).await.unwrap().is_empty()
    );
    worker.finish(stale);
    assert!(worker.assignment().await.unwrap().attempt > stale);
    assert_eq!(project.query("SELECT state FROM timings ORDER BY attempt"), json!([["cancelled"], ["running"]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_stop_at_the_limit_and_a_later_retry_runs_only_what_is_missing() {
    let (project, server, client) = serving("").await;
    stand_in::submit(
        &client,
        "s",
        vec![node("bad", &[]), node("child", &[0]), node("grandchild", &[1]), node("good", &[])],
    )
    .await
    .unwrap();
    let mut worker = StandIn::join(&project.access(), hello("w")).await.unwrap();
    for _ in 0..4 {
        let assignment = worker.assignment().await.unwrap();
        let failed = Ended {
            attempt: assignment.attempt,
            failure: Some("no luck".into()),
            worth_retrying: true,
            ..Ended::default()
        };
        if assignment.job == "bad" { worker.send(Message::Ended(failed)) } else { worker.finish(assignment.attempt) }
    }
    let status = stand_in::ended(&client).await.unwrap();
    let details: Vec<_> = status.jobs.iter().map(|job| format!("{}: {}", job.job, job.detail)).collect();
    assert_eq!(details, ["bad: no luck (the last of 3 attempts)", "child: bad failed", "grandchild: bad failed"]);

    drop(server);
    assert!(project.expect(0, "status").out.contains("no luck"));
    let _server = project.serve("");
    tokio::spawn(StandIn::join(&project.access(), hello("w")).await.unwrap().work(Duration::ZERO));
    project.expect(0, "retry s --wait");
    assert_eq!(
        project.query("SELECT job, count(*) FROM timings GROUP BY 1"),
        json!([["bad", 4], ["child", 1], ["good", 1], ["grandchild", 1]])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_fits_no_worker_says_why_and_holds_up_no_other() {
    let (project, _server, client) = serving("").await;
    let needs = Needs { memory_bytes: 40_000_000_000, device: Some("h100".into()), ..Needs::default() };
    stand_in::submit(&client, "s", vec![Node { needs, cost: 9.0, ..node("large", &[]) }, node("small", &[])])
        .await
        .unwrap();
    tokio::spawn(StandIn::join(&project.access(), hello("w")).await.unwrap().work(Duration::ZERO));
    project.wait_for_row("SELECT 1 FROM timings WHERE job = 'small' AND state = 'finished'");
    let status = project.expect(0, "status").out;
    assert!(
        status
            .contains("large: needs a device named \"h100\" with 40.0 GB; the workers offer Stand-in GPU with 8.6 GB"),
        "{status}"
    );

    let offer = Offer {
        device: "NVIDIA H100".into(),
        memory_bytes: 80 << 30,
        threads: 1,
        precision: "f32".into(),
        ..Offer::default()
    };
    tokio::spawn(
        StandIn::join(&project.access(), Hello { offer: Some(offer), ..hello("x") })
            .await
            .unwrap()
            .work(Duration::ZERO),
    );
    stand_in::ended(&client).await.unwrap();
    assert_eq!(
        project.query("SELECT device, precision FROM timings WHERE job = 'large'"),
        json!([["NVIDIA H100", "bf16"]])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plan_that_does_not_hold_together_is_refused_whole() {
    let (project, _server, client) = serving("").await;
    let absent = Node { inputs: [("x".into(), Input::Artifact(Digest::of(b"absent")))].into(), ..node("a", &[]) };
    let cases = [
        (vec![node("fine", &[]), node("a", &[2]), node("b", &[1])], "job 1 (a) needs job 2, which makes a cycle"),
        (vec![node("a", &[7])], "job 0 (a) needs job 7, which does not exist"),
        (vec![absent], "which the lab lacks"),
    ];
    for (nodes, expected) in cases {
        assert!(describe(&stand_in::submit(&client, "s", nodes).await.unwrap_err()).contains(expected), "{expected}");
    }
    let misspelt =
        stand_in::upload(&client, br#"{"sweep": "s", "precison": "f32", "nodes": [], "cells": [], "trainings": []}"#)
            .await
            .unwrap();
    let refusal = client
        .rpc()
        .submit(Submission { protocol: PROTOCOL, plan: misspelt.to_string(), ..Submission::default() })
        .await
        .unwrap_err();
    assert!(refusal.message().contains("unknown field `precison`"), "{refusal}");
    assert_eq!(project.query("SELECT * FROM sweeps"), json!([]));
}

#[test]
fn time_on_times_every_training_on_each_named_kind() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 5\n[prefixes.adversarial]\nmax_steps = 2");
    project.edit("s.toml", "seed = 1", "time_on = ['CPU x1', 'CPU x2']");
    let _processes = (project.serve(""), project.worker(), project.start("worker --threads 2"));
    project.expect(0, "submit s.toml --wait");
    let costs = project.query("SELECT prefix, substr(device, -3, 2), timing FROM costs WHERE ratio_to_standard > 0");
    assert_eq!(
        costs,
        json!([
            ["standard", "x1", "timed"],
            ["standard", "x2", "timed"],
            ["adversarial", "x1", "timed"],
            ["adversarial", "x2", "timed"]
        ])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_of_an_earlier_build_fails_alone_and_one_of_a_later_build_is_handed_back() {
    let (project, _server, client) = serving("").await;
    let spec = json!({ "job": "select", "variants": [] }).to_string();
    let planned_by = |version| vec![Node { version, spec: spec.clone(), ..node("job", &[]) }];
    let worker = project.worker();
    stand_in::submit(&client, "earlier", planned_by(0)).await.unwrap();
    stand_in::ended(&client).await.unwrap();
    let status = project.expect(0, "status earlier").out;
    assert!(status.contains("an earlier prefixlab planned this job; submit the sweep again"), "{status}");

    stand_in::submit(&client, "later", planned_by(99)).await.unwrap();
    worker.wait_for("this worker has another version of the job's method");
    assert!(!project.expect(0, "status later").out.contains("failed"));
}
