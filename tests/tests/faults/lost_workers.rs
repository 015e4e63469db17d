use super::*;
use prefixlab_tests::{children, is_alive, proxy::Proxy, signal, wait_until};
use serde_json::json;
use std::{thread::sleep, time::Duration};

#[test]
fn a_killed_worker_leaves_no_process_and_its_training_resumes_elsewhere() {
    let (project, _server, first) = training(TRAINING, "--lease 1 --checkpoint-every 0.1");
    project.wait_for_row("SELECT 1 FROM logs WHERE text LIKE 'saved a checkpoint%'");
    let child = first.worker();
    drop(first);
    wait_until("the worker's own process is gone", || !is_alive(child));
    project
        .wait_for_row("SELECT 1 FROM timings WHERE state = 'lost' AND cause LIKE 'nothing was heard from % for 1 s'");

    let _second = project.worker();
    project.expect(0, "submit s.toml --wait");
    assert_eq!(training_attempts(&project), json!(["lost", "finished"]));
    assert!(project.expect(0, "logs s train:").out.contains("attempt 2: resumed after step"));
    assert_eq!(project.findings(), quiet_findings(TRAINING));
    assert_no_lost_work_is_counted(&project);
    let checkpoints = std::fs::read_dir(project.path("lab/artifacts"))
        .unwrap()
        .flatten()
        .filter_map(|entry| std::fs::read(entry.path()).ok());
    assert!(
        checkpoints.filter(|bytes| bytes.windows(7).any(|word| word == b"state.0")).count() <= 1,
        "outdated checkpoints are deleted"
    );
}

#[test]
fn a_worker_stopped_past_its_lease_is_fenced_off_and_works_again() {
    let (project, _server, first) = training(TRAINING, "--lease 1");
    signal(first.worker(), libc::SIGSTOP);
    let second = project.worker();
    project.expect(0, "submit s.toml --wait");
    let findings = project.findings();
    drop(second);
    signal(first.worker(), libc::SIGCONT);

    project.write("t.toml", project.read("s.toml").replace("3000", "5"));
    project.expect(0, "submit t.toml --wait");
    assert_eq!(
        project.query("SELECT state FROM timings WHERE sweep = 's' AND kind = 'train' ORDER BY attempt"),
        json!([["lost"], ["finished"]])
    );
    assert!(project.findings()[1].as_array().unwrap().contains(&findings[1][0]));
    assert!(!first.log().contains("starting it again"));
}

#[test]
fn a_step_may_outlast_many_leases_and_a_stuck_one_is_ended_by_a_restart() {
    let project = Project::default();
    project.sweep("[prefixes.adversarial]\npgd_steps = 100000000");
    let (_server, worker) = (project.serve("--lease 1"), project.worker());
    project.expect(0, "submit s.toml");
    project.wait_for_row("SELECT 1 FROM logs WHERE text LIKE 'the radius is 0.05%'");
    sleep(Duration::from_secs(4));
    assert_eq!(training_attempts(&project), json!(["running"]));

    let stuck = worker.worker();
    project.expect(0, "cancel s");
    worker.wait_for("starting it again");
    project.sweep("[prefixes.standard]\nmax_steps = 5");
    project.expect(0, "submit s.toml --wait");
    assert!(children(worker.id()).len() == 1 && worker.worker() != stuck);
}

#[test]
fn a_preempted_worker_saves_its_work_and_costs_no_retry() {
    let (project, _server, mut worker) = training(TRAINING, "--attempts 1");
    // Slurm signals every process of a job, and may do so twice.
    let child = worker.worker();
    [worker.id(), child, worker.id()].into_iter().for_each(|id| signal(id, libc::SIGTERM));
    assert_eq!(worker.status(), Some(0));
    assert!(!is_alive(child) && training_attempts(&project) == json!(["interrupted"]));

    let _next = project.worker();
    project.expect(0, "submit s.toml --wait");
    assert_eq!(project.value("SELECT count(*) FROM logs WHERE text LIKE '%training loss%'"), 3000 / 50);
}

#[test]
fn both_ends_notice_a_dead_link_and_the_worker_comes_back() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 5");
    let _server = project.serve("--lease 2");
    let link = Proxy::to(project.access());
    let worker = project.remote_worker(&link.access);
    worker.wait_for("joined the coordinator");

    link.set_cut(true);
    worker.wait_for(&format!("the link to {} broke", link.access.address));
    wait_until("the coordinator has dropped the worker", || {
        project.expect(0, "status").out.contains("No worker is connected")
    });
    link.set_cut(false);
    project.expect(0, "submit s.toml --wait");
    assert_eq!(worker.log().matches("joined the coordinator").count(), 2);
}

#[test]
fn a_coordinator_killed_at_every_stage_redoes_nothing() {
    let tables = format!("{TRAINING}[attacks.textbugger]\n[defences.robust-prefix]\ngrid = [0.05]");
    let (project, mut server, worker) = training(&tables, "--lease 4");
    let mut waiting = project.start("submit s.toml --wait --access lab/access.toml");
    waiting.wait_for("submitted");
    for stage in ["train:", "collect:", "evaluate:", "attack:", "choose:"] {
        project.wait_for_row(&format!("SELECT 1 FROM timings WHERE job LIKE '{stage}%'"));
        drop(server);
        server = project.serve("--lease 4");
    }
    assert_eq!(waiting.status(), Some(0));
    assert_eq!(training_attempts(&project), json!(["finished"]));
    // An assignment that was stored but never sent may be lost, but no job that had begun.
    assert_eq!(
        project.query(
            "SELECT job FROM timings WHERE state <> 'finished' AND cause IS NOT 'the worker never received the job'"
        ),
        json!([])
    );
    assert_eq!(
        project.query("SELECT job FROM timings WHERE state = 'finished' GROUP BY job, shard HAVING count(*) > 1"),
        json!([])
    );
    assert_eq!(project.findings(), quiet_findings(&tables));
    assert!(!worker.log().contains("starting it again"));
}

#[test]
fn a_worker_with_a_broken_disk_costs_no_job_its_attempts() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 5");
    let _server = project.serve("--attempts 1");
    project.write("away/cache", "a file, where a folder should be");
    project.access().write(&project.path("away/access.toml")).unwrap();
    let broken = project.start("worker --threads 1 --access away/access.toml --cache away/cache");
    project.expect(0, "submit s.toml");
    project
        .wait_for_row("SELECT 1 FROM logs WHERE attempt = 2 AND text LIKE 'handed back: cannot write in away/cache%'");
    broken.wait_for("gave up: cannot write in away/cache");

    let _healthy = project.worker();
    project.expect(0, "submit s.toml --wait");
    assert_eq!(project.value("SELECT count(*) FROM timings WHERE state = 'failed'"), 0);
}

#[test]
fn an_idle_device_stays_while_its_neighbour_works_and_then_both_leave() {
    let project = Project::default();
    project.sweep(ENDLESS);
    let _server = project.serve("");
    project.expect(0, "submit s.toml");
    let mut node = project.start("worker --threads 1 --device cpu --device cpu --idle-exit 3");
    project.wait_for_row("SELECT 1 FROM logs");
    sleep(Duration::from_secs(4));
    assert_eq!(children(node.id()).len(), 2);
    project.expect(0, "cancel s");
    assert_eq!(node.status(), Some(0));
}

#[test]
fn a_job_that_keeps_killing_its_worker_is_given_up() {
    let (project, _server, worker) = training(ENDLESS, "--attempts 2");
    for attempt in 1..=2 {
        project.wait_for_row(&format!("SELECT 1 FROM logs WHERE attempt = {attempt}"));
        signal(worker.worker(), libc::SIGKILL);
    }
    let status = project.expect(0, "status s --watch").out;
    assert!(
        status.contains("the worker was killed by signal 9") && status.contains("the last of 2 attempts"),
        "{status}"
    );
    assert_eq!(training_attempts(&project), json!(["lost", "lost"]));
}

#[test]
fn a_cancelled_job_stops_and_its_dependants_never_start() {
    let (project, server, worker) = training(ENDLESS, "");
    let (child, mut follower) = (worker.worker(), project.start("logs --follow"));
    follower.wait_for("step 50:");
    assert!(project.expect(2, "cancel s nonsense").err.contains("has no job `nonsense`"));
    project.expect(0, "cancel s train:model/toy/seed=1/standard");
    wait_until("the worker is idle", || project.expect(0, "status").out.contains("idle"));
    assert!(follower.status() == Some(0) && follower.log().contains("attempt 1: cancelled"));
    assert_eq!(children(worker.id()), [child]);

    drop(server);
    let _server = project.serve("");
    assert!(project.expect(0, "status").out.contains("train:model/toy/seed=1/standard was cancelled"));
    assert_eq!(project.query("SELECT kind, state FROM timings"), json!([["train", "cancelled"]]));
    project.expect(0, "retry s");
    project.wait_for_row("SELECT 1 FROM timings WHERE attempt = 2");
}
