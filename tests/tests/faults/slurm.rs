//! `prefixlab slurm` against shell scripts in place of Slurm's commands. `tests/slurm.sh` uses a real cluster.

use super::*;
use prefixlab_tests::{signal, wait_until};
use serde_json::json;
use std::os::unix::fs::PermissionsExt;

/// Each job is a process, and a file in `queue/` for as long as that lives.
const SBATCH: &str = r#"
[ "$1" = --version ] && exit 0
[ -e refuse ] && { echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
id=$(($(ls scripts | wc -l) + 1))
cat > scripts/$id
echo "$@" > options
touch queue/$id
(SLURM_JOB_ID=$id sh scripts/$id & echo $! > queue/$id; wait; rm queue/$id) > /dev/null 2>&1 &
echo "$id;cluster"
"#;
const SQUEUE: &str = r#"echo "999 PENDING"; for id in $(ls queue); do echo "$id RUNNING"; done"#;
const SCANCEL: &str =
    r#"echo "$@" >> cancelled; for id in "$@"; do [ -s queue/$id ] && kill $(cat queue/$id); done; exit 0"#;

#[test]
fn workers_are_submitted_replaced_let_go_and_cancelled() {
    let mut project = Project::default();
    for (name, script) in [("bin/sbatch", SBATCH), ("bin/squeue", SQUEUE), ("bin/scancel", SCANCEL)] {
        project.write(name, format!("#!/bin/sh\n{script}"));
        std::fs::set_permissions(project.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    ["scripts", "queue"].iter().for_each(|folder| std::fs::create_dir(project.path(folder)).unwrap());
    project.variables.push(("PATH", format!("{}:{}", project.path("bin").display(), std::env::var("PATH").unwrap())));
    let count = |folder: &str| std::fs::read_dir(project.path(folder)).unwrap().count();
    project.sweep(ENDLESS);
    project.write("refuse", "");
    let _server = project.serve("");
    let mut pool = project.start("slurm --max-workers 3 --poll 0.1 --idle-exit 3 -- --gres=gpu:1");
    project.expect(0, "submit s.toml");

    pool.wait_for("QOSMaxSubmitJobPerUserLimit; submitting nothing for 400.0ms");
    std::fs::remove_file(project.path("refuse")).unwrap();
    project.wait_for_row("SELECT 1 FROM logs");
    assert_eq!(count("scripts"), 1, "one ready job needs one worker");
    assert!(
        project.read("options").ends_with("--gres=gpu:1\n")
            && !project.read("scripts/1").contains(&project.access().token)
    );

    signal(project.read("queue/1").trim().parse().unwrap(), libc::SIGUSR1);
    project.wait_for_row("SELECT 1 FROM logs WHERE attempt = 2 AND text LIKE 'resumed%'");
    assert_eq!(training_attempts(&project), json!(["interrupted", "running"]));

    project.expect(0, "cancel s");
    pool.wait_for("Slurm job 2 has ended");
    project.expect(0, "retry s");
    project.wait_for_row("SELECT 1 FROM timings WHERE attempt = 3");
    signal(pool.id(), libc::SIGINT);
    assert_eq!((pool.status(), project.read("cancelled")), (Some(0), "3\n".into()));
    wait_until("the queue is empty", || count("queue") == 0);
}
