use super::{QUICK, with_example_program};
use prefixlab_tests::{Project, is_alive, signal, wait_until};
use serde_json::json;

fn command(name: &str, script: &str, more: &str) -> String {
    format!("[attacks.{name}]\nmethod = 'command'\ncommand = ['sh', '-c', '''{script}''']\ntest_rows = 8\n{more}\n")
}

#[test]
fn a_program_that_misbehaves_fails_its_own_job_with_its_words_in_the_log() {
    let cases = [
        (
            "crash",
            "echo went wrong >&2; exit 3",
            "ended with exit status: 3; its standard error, which is in the log, ends: went wrong",
        ),
        ("killed", "echo went wrong >&2; kill -9 $$", "ended with signal: 9"),
        ("hang", "echo went wrong >&2; sleep 1000", "made no progress for 1 s"),
        (
            "spin",
            r#"echo went wrong >&2; while read line; do echo "{\"queries\": []}"; done"#,
            "made no progress for 1 s",
        ),
        ("idle", "echo went wrong >&2", "rows have no result: the program ended with exit status: 0"),
        ("orphan", "echo went wrong >&2; sleep 1000 & exit 4", "ended with exit status: 4"),
        (
            "nonsense",
            "echo went wrong >&2; echo hello; sleep 1000",
            "the program printed \"hello\\n\"; each line must be",
        ),
        ("binary", r"echo went wrong >&2; printf '\377\n'", "not UTF-8"),
        ("endless", "echo went wrong >&2; cat /dev/zero", "past the limit of 64 MiB"),
        ("stranger", r#"echo went wrong >&2; echo "{\"row\": 9999, \"result\": null}""#, "names row 9999"),
        ("chatty", "seq 100000 >&2; echo went wrong >&2; exit 1", "ends: went wrong"),
    ];
    let project = with_example_program();
    let tables: String =
        cases.iter().map(|(name, script, _)| command(name, &format!("{script} "), "timeout = 1")).collect();
    project.sweep(&format!(
        "{QUICK}{tables}[attacks.absent]\nmethod = 'command'\ncommand = 'no-such-program'\n[attacks.typos]"
    ));
    project.expect(1, "run s.toml --threads 1");
    for (name, _, expected) in cases {
        let cause = project.query(&format!("SELECT cause FROM timings WHERE job LIKE '%/{name}'"));
        assert!(
            cause.as_array().unwrap().len() == 1 && cause[0][0].as_str().unwrap().contains(expected),
            "{name}: {cause}"
        );
        let log = project.expect(0, &format!("logs s /{name}")).out;
        assert!(log.contains("stderr: went wrong") && log.lines().count() < 210, "{log}");
    }
    assert!(project.expect(0, "logs s absent").out.contains("cannot start `no-such-program`"));
    assert_eq!(project.query("SELECT attack FROM results"), json!([["clean"], ["typos"]]));
}

#[test]
fn a_claimed_success_is_checked_and_the_budget_holds() {
    let project = with_example_program();
    let liar = "import json\nfor row in json.loads(input())['rows']:\n    print(json.dumps({'row': row['row'], 'result': row['text'] + ' '}))";
    project.write("liar.py", liar);
    let table =
        |name: &str, more| format!("[attacks.{name}]\nmethod = 'command'\ncommand = 'python3 {name}.py'\n{more}\n");
    project.sweep(&[QUICK, &table("liar", ""), &table("drop_words", "max_queries = 4")].concat());
    project.run();
    let found =
        project.query("SELECT attack, successes > 0, max_queries, out_of_queries > 0 FROM attack_measures ORDER BY 1");
    assert_eq!(found, json!([["drop_words", 1, 4, 1], ["liar", 0, 2, 0]]));
    assert_eq!(project.value("SELECT count(*) FROM predictions WHERE status = 'success' AND predicted = label"), 0);
}

#[test]
fn the_program_travels_with_the_job_runs_only_where_allowed_and_is_part_of_the_key() {
    let project = with_example_program();
    project.write("tools/start.sh", "#!/bin/sh\nexec python3 lib/inner.py\n");
    assert!(project.program("chmod").args(["+x", "tools/start.sh"]).status().unwrap().success());
    project.write("lib/inner.py", project.read("drop_words.py"));
    project.sweep(&format!(
        "{QUICK}[attacks.mine]\nmethod = 'command'\ncommand = 'tools/start.sh'\nfiles = ['lib']\ntest_rows = 8"
    ));
    let _server = project.serve("");
    let _wary = project.worker();
    project.expect(0, "submit s.toml");
    wait_until("the attack waits", || {
        project.expect(0, "status").out.contains("on a worker started with --allow-commands")
    });
    assert_eq!(project.value("SELECT count(*) FROM timings WHERE kind = 'attack'"), 0);

    // Its only copy is now in the lab.
    let inner = project.read("lib/inner.py");
    std::fs::remove_file(project.path("lib/inner.py")).unwrap();
    let _willing = project.start("worker --threads 1 --allow-commands");
    project.wait_for_row("SELECT 1 FROM results WHERE attack = 'mine'");
    for (comment, attempts) in [("", 1), ("# edited", 2)] {
        project.write("lib/inner.py", format!("{inner}{comment}"));
        project.expect(0, "submit s.toml --wait");
        assert_eq!(project.value("SELECT count(*) FROM all_timings WHERE kind = 'attack' AND NOT reused"), attempts);
    }
}

#[test]
fn nothing_that_a_program_started_outlives_a_cancel_or_a_killed_worker() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}{}", command("slow", "sleep 1000 & echo $$ $! >&2; wait", "")));
    let (_server, worker) = (project.serve(""), project.start("worker --threads 1 --allow-commands"));
    let started = |attempt| -> Vec<u32> {
        let sql = format!("SELECT substr(text, 9) FROM logs WHERE text LIKE 'stderr:%' AND attempt = {attempt}");
        project.wait_for_row(&sql);
        project.value(&sql).as_str().unwrap().split(' ').map(|id| id.parse().unwrap()).collect()
    };
    project.expect(0, "submit s.toml");
    let first = started(1);
    assert!(first.iter().all(|&id| is_alive(id)));
    project.expect(0, "cancel s");
    wait_until("both have ended", || !first.iter().any(|&id| is_alive(id)));

    project.expect(0, "retry s");
    let second = started(2);
    signal(worker.worker(), libc::SIGKILL);
    wait_until("both have ended", || !second.iter().any(|&id| is_alive(id)));
}

#[test]
fn the_textattack_example_keeps_a_success_in_the_batch_that_crosses_the_budget() {
    // It stands in for the library: it asks about one batch of texts, of which the first has the other label.
    let library = "
from types import SimpleNamespace as Space
def build(model):
    def attack(text, label):
        texts = [' '.join([['great', 'awful'][label]] * 6)] + [text + ' the' * count for count in range(1, 9)]
        scores = [answer[label] for answer in model(texts)]
        assert recipe.goal_function.query_budget == 3
        return Space(perturbed_text=lambda: texts[scores.index(min(scores))])
    recipe = Space(attack=attack, goal_function=Space(), clear_cache=lambda: None)
    return recipe
attack_recipes, shared = Space(Recipe=Space(build=build)), Space(utils=Space(set_seed=lambda seed: None))
";
    let project = Project::default();
    project.write("textattack.py", library);
    project.write("recipe.py", include_str!("../../../examples/textattack_recipe.py"));
    let keys = "method = 'command'\ncommand = 'python3 recipe.py Recipe'\nfiles = 'textattack.py'\nmax_queries = 3";
    project.sweep(&format!("{QUICK}[attacks.theirs]\ntest_rows = 8\n{keys}"));
    project.run();
    assert_eq!(project.query("SELECT successes > 0, failures, max_queries FROM attack_measures"), json!([[1, 0, 3]]));
}
