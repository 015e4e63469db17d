use prefixlab_models::tiny;
use prefixlab_tests::{Project, signal, wait_until};
use serde_json::{Value, json};

/// Flips every row. While the file named by `GO` is missing, the shard with row 1 waits.
const WAITING_PROGRAM: &str = "
import json, os, time
rows = json.loads(input())['rows']
while rows[0]['row'] <= 128 and not os.path.exists(os.environ['GO']):
    time.sleep(0.02)
for row in rows:
    print(json.dumps({'row': row['row'], 'result': 'awful awful' if row['label'] else 'great great'}))
";

#[test]
fn an_attack_killed_partway_keeps_its_finished_shards_and_ends_with_each_row_once() {
    let mut project = Project::default();
    project.variables.push(("GO", project.path("go").display().to_string()));
    project.write("wait.py", WAITING_PROGRAM);
    project.write_rows("test.jsonl", &tiny::reviews(400, 3));
    project.sweep("[prefixes.standard]\nlr = 0.1\nmax_steps = 100\n[attacks.command]\ncommand = 'python3 wait.py'");
    let mut run = project.start("run s.toml --threads 1 --device cpu --device cpu");
    project
        .wait_for_row("SELECT count(*) FROM timings WHERE kind = 'attack' AND state = 'finished' HAVING count(*) = 3");
    assert_eq!(project.query("SELECT attack FROM results"), json!([["clean"]]));
    signal(run.id(), libc::SIGKILL);
    run.status();

    project.write("go", "");
    project.expect(0, "run s.toml --threads 1 --lease 1");
    let attempts = project.query("SELECT shard, count(*) FROM timings WHERE kind = 'attack' GROUP BY 1");
    assert_eq!(attempts, json!([[0, 2], [1, 1], [2, 1], [3, 1]]));
    assert_eq!(
        project.query("SELECT count(*), count(DISTINCT row) FROM predictions WHERE attack = 'command'"),
        json!([[400, 400]])
    );
}

#[test]
fn one_row_with_a_host_of_candidates_shows_progress_until_its_budget_ends_it() {
    let project = Project::default();
    project.write_rows("test.jsonl", &[0, 1].map(|label| ("story ".repeat(40), label)));
    // With no chance of a change, only the budget can end it.
    project.sweep("[prefixes.standard]\nmax_steps = 1\n[attacks.viper]\nprobability = 0\ngenerations = 1000000000\nmax_queries = 999999999");
    let (_server, _worker) = (project.serve(""), project.worker());
    project.expect(0, "submit s.toml");
    let mut shares = Vec::new();
    wait_until("its progress has been seen to rise twice", || {
        let jobs: Vec<Value> = serde_json::from_str(&project.expect(0, "status --format json").out).unwrap();
        shares.extend(
            jobs.iter()
                .filter(|job| job["job"].to_string().contains("attack:"))
                .map(|job| job["progress"].as_f64().unwrap()),
        );
        shares.windows(2).filter(|pair| 0.0 < pair[0] && pair[0] < pair[1]).count() >= 2
    });
    project.edit("s.toml", "999999999", "3000");
    project.expect(0, "submit s.toml --wait");
    let ended = project.query("SELECT status, queries, remark FROM predictions WHERE attack = 'viper' ORDER BY 1");
    assert_eq!(ended, json!([["failed", 3000, "out-of-queries"], ["skipped", 1, null]]));
}
