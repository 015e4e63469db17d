use super::QUICK;
use prefixlab_models::tiny::Tiny;
use prefixlab_tests::{Project, binary};
use serde_json::{Value, json};
use std::{fs, os::unix::fs::PermissionsExt};

/// Runs the sweep, and returns the jobs that this computed, without the part of their names that they share.
fn computed(project: &Project) -> Vec<String> {
    let before =
        project.try_query("SELECT coalesce(max(id), 0) FROM attempts").map_or(json!(0), |rows| rows[0][0].clone());
    project.run();
    let jobs = project.query(&format!(
        "SELECT DISTINCT n.job FROM attempts JOIN nodes n USING (revision, node) WHERE id > {before} ORDER BY 1"
    ));
    jobs.as_array()
        .unwrap()
        .iter()
        .map(|job| job[0].as_str().unwrap().replace("model/toy/seed=1/standard", ""))
        .collect()
}

#[test]
fn a_dry_run_counts_the_time_of_equal_jobs_once() {
    let project = Project::default();
    project
        .sweep("[prefixes.standard]\nmax_steps = 1000000\n[prefixes.again]\nmethod = 'standard'\nmax_steps = 1000000");
    let plan = project.expect(0, "run s.toml --dry-run").out;
    let is_free = plan.lines().filter(|line| line.starts_with("train:")).map(|line| line.ends_with(" 0.0 s"));
    assert_eq!(is_free.collect::<Vec<_>>(), [false, true], "{plan}");
}

#[test]
fn a_first_estimate_follows_the_speed_that_a_worker_finds_and_a_plan_needs_no_worker() {
    let project = Project::default();
    project.sweep(QUICK);
    fs::copy(binary("prefixlab"), project.path("prefixlab")).unwrap();
    let plan = || Project::output(project.program("./prefixlab").args(["run", "s.toml", "--dry-run"]));
    let alone = plan();
    assert!(alone.status == Some(0) && alone.out.contains("3 to run.\nThe time is not known"), "{}", alone.out);

    let seconds_at = |speed: f64| {
        project.write("prefixlab-worker", format!("#!/bin/sh\necho {speed}"));
        fs::set_permissions(project.path("prefixlab-worker"), PermissionsExt::from_mode(0o755)).unwrap();
        let printed = plan().out;
        printed
            .split_once("About ")
            .and_then(|(_, rest)| rest.split_once(" s on")?.0.parse::<f64>().ok())
            .expect(&printed)
    };
    assert!((seconds_at(1e8) / seconds_at(4e8) - 4.0).abs() < 0.3);
    assert!(project.expect(0, "run s.toml --dry-run").out.contains("by a short test of its speed"));
}

#[test]
fn only_what_has_changed_runs_again() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}[defences.r]\nmethod = 'robust-prefix'\nlr = 0.05\n"));
    assert!(
        project.expect(0, "run s.toml --dry-run").out.contains("0 reused, 5 to run") && !project.path("lab").exists()
    );
    let all = ["collect:", "evaluate:/clean", "evaluate:/clean/r", "train:"];
    assert_eq!(computed(&project), all);
    let first = project.query("SELECT * FROM results");

    project.edit("s.toml", "lr = 0.1", "# The default, spelt out.\nbatch = 16\nlr = 0.1");
    assert!(computed(&project).is_empty());
    assert_eq!(project.query("SELECT * FROM results"), first);

    project.edit("s.toml", "[defences.r]", "[attacks.textbugger]\nthreat = 'static'\n[defences.r]");
    assert!(project.expect(0, "run s.toml --dry-run").out.contains("5 reused, 4 to run"));
    assert_eq!(computed(&project), ["attack:/textbugger", "evaluate:/textbugger/r", "explain:/textbugger/r"]);
    assert_eq!(
        project.query("SELECT revision, latest, count(*) FROM all_results GROUP BY 1"),
        json!([[1, 0, 2], [2, 1, 4]])
    );
    assert_eq!(project.expect(0, "results s@1 --format csv").out.lines().count(), 3);

    project.edit("s.toml", "[attacks.textbugger]\nthreat = 'static'\n", "");
    project.edit("s.toml", "lr = 0.05", "lr = 0.06");
    assert_eq!(computed(&project), ["evaluate:/clean/r"]);

    let modified = project.path("test.jsonl").metadata().unwrap().modified().unwrap();
    project.edit("test.jsonl", "awful", "great");
    fs::File::options().write(true).open(project.path("test.jsonl")).unwrap().set_modified(modified).unwrap();
    assert_eq!(computed(&project), ["evaluate:/clean", "evaluate:/clean/r"]);

    project.edit("s.toml", "seed = 1", "name = 'other'\nseed = 1");
    assert!(computed(&project).is_empty());
    project.edit("s.toml", "seed = 1", "seed = [1, 2]");
    assert!(computed(&project).iter().map(|job| job.contains("seed=2")).eq([true; 4]));
    project.edit("s.toml", "seed = [1, 2]", "seed = 1");
    Tiny { seed: 2, ..Tiny::default() }.write(&project.path("model")).unwrap();
    assert_eq!(computed(&project), all);
}

#[test]
fn a_lost_or_damaged_artifact_is_caught_and_made_again() {
    let project = Project::default();
    project.sweep(QUICK);
    project.run();
    let (findings, name) = (project.findings(), project.value("SELECT prefix_file FROM costs"));
    let prefix = project.path("lab").join(name.as_str().unwrap());

    fs::remove_file(&prefix).unwrap();
    assert_eq!(computed(&project), ["train:"]);
    assert_eq!(project.findings(), findings);

    let mut bytes = fs::read(&prefix).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&prefix, bytes).unwrap();
    project.sweep(&format!("{QUICK}[attacks.textbugger]"));
    assert!(project.expect(1, "run s.toml --threads 1").err.contains(name.as_str().unwrap()));
    assert_eq!(project.value("SELECT count(*) FROM results WHERE attack = 'textbugger'"), 0);
    assert_eq!(computed(&project), ["attack:/textbugger", "explain:/textbugger", "train:"]);
}

#[test]
fn gc_frees_only_what_nothing_needs() {
    let project = Project::default();
    project.sweep(QUICK);
    project.run();
    project.expect(0, "explain --row 1 --threads 1");
    project.edit("s.toml", "lr = 0.1", "lr = 0.2");
    project.run();
    let stray = format!("lab/artifacts/{}", "0".repeat(64));
    project.write(&stray, "stray");
    let files = project.query("SELECT prefix_file FROM all_costs ORDER BY revision");
    let exists = |file: &Value| project.path("lab").join(file[0].as_str().unwrap()).exists();

    assert!(project.expect(0, "gc --dry-run").out.starts_with("would delete 1 ") && project.path(&stray).exists());
    project.expect(0, "gc");
    assert!(!project.path(&stray).exists() && exists(&files[0]));
    project.expect(0, "gc --earlier-revisions");
    assert!(!exists(&files[0]) && exists(&files[1]) && project.path("model/model.safetensors").exists());
    assert_eq!(project.value("SELECT count(*) FROM all_results"), 2);
    assert_eq!(project.expect(0, "status").err, "");
    assert!(computed(&project).is_empty());
}
