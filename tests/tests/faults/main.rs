//! What goes wrong in a fleet, with real processes. A test signals only processes that it started, and talks only to
//! its own coordinator.

mod attacks;
mod chaos;
mod database;
mod devices;
mod lost_workers;
mod scheduling;
mod slurm;
mod wire;

use prefixlab_proto::Client;
use prefixlab_tests::{Process, Project};
use serde_json::Value;

/// A training of a few seconds.
const TRAINING: &str = "[prefixes.standard]\nmax_steps = 3000\neval_every = 50\ndropout = true\n";
/// One that only a test can end.
const ENDLESS: &str = "[prefixes.standard]\nmax_steps = 100000000\neval_every = 50\n";

async fn serving(options: &str) -> (Project, Process, Client) {
    let project = Project::default();
    let server = project.serve(options);
    let client = Client::connect(&project.access()).await.unwrap();
    (project, server, client)
}

/// A coordinator with a submitted sweep, and a worker that has begun to train.
fn training(tables: &str, options: &str) -> (Project, Process, Process) {
    let project = Project::default();
    project.sweep(tables);
    let server = project.serve(options);
    project.expect(0, "submit s.toml");
    let worker = project.worker();
    project.wait_for_row("SELECT 1 FROM logs WHERE text LIKE '%step 50:%'");
    (project, server, worker)
}

fn training_attempts(project: &Project) -> Value {
    project
        .query("SELECT state FROM timings WHERE kind = 'train' ORDER BY attempt")
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[0].clone())
        .collect()
}

fn quiet_findings(tables: &str) -> Value {
    let project = Project::default();
    project.sweep(tables);
    project.run();
    project.findings()
}

/// Each training's time is that of the checkpoint from which its last attempt started, plus no more than that attempt.
fn assert_no_lost_work_is_counted(project: &Project) {
    let counted = project.query(
        "SELECT c.seconds, t.compute_seconds, (
             SELECT text FROM logs WHERE (job, attempt) = (t.job, t.attempt) AND text LIKE 'resumed%')
         FROM costs c JOIN timings t USING (sweep, job) WHERE t.state = 'finished'",
    );
    for row in counted.as_array().unwrap() {
        let before = row[2].as_str().map_or(0.0, |text| text.split(' ').nth(5).unwrap().parse().unwrap());
        let in_last_attempt = row[0].as_f64().unwrap() - before;
        assert!(0.0 < in_last_attempt + 0.001 && in_last_attempt <= row[1].as_f64().unwrap(), "{row}");
    }
}
