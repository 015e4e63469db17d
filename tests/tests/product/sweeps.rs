use super::{EVERYTHING, QUICK};
use prefixlab_models::tiny;
use prefixlab_tests::{Project, is_alive, signal};
use serde_json::{Value, json};

#[test]
fn one_command_runs_every_kind_of_job_into_the_views() {
    let project = Project::default();
    project.sweep(EVERYTHING);
    let printed = project.run();
    for heading in ["Accuracy in %: s, model, toy", "Triggers", "Training cost", "1.00x", "chosen on dev"] {
        assert!(printed.out.contains(heading), "{}", printed.out);
    }
    assert!(!printed.err.contains('\u{1b}') && !printed.err.contains('\r'));
    assert_eq!(
        project.query("SELECT DISTINCT kind FROM timings ORDER BY 1"),
        json!([["attack"], ["choose"], ["collect"], ["evaluate"], ["explain"], ["train"]])
    );
    assert_eq!(project.query("SELECT count(*), min(rows), max(rows) FROM results"), json!([[2 * 3 * 3, 150, 150]]));

    let accuracy = |attack: &str| {
        project
            .value(&format!(
                "SELECT accuracy FROM results WHERE (prefix, attack, defence) = ('standard', '{attack}', 'none')"
            ))
            .as_f64()
            .unwrap()
    };
    assert!(accuracy("clean") > 0.8 && accuracy("textbugger") < 0.3 && accuracy("uat") < 0.5);

    let none = |sql: &str| assert_eq!(project.query(sql), json!([]), "{sql}");
    none(
        "SELECT job FROM results JOIN predictions USING (sweep, job) GROUP BY job HAVING count(DISTINCT row) <> rows OR count(*) <> rows OR sum(predicted = label) <> correct",
    );
    none(
        "SELECT job FROM results WHERE NOT (ci_low <= accuracy AND accuracy <= ci_high AND seconds >= 0) OR threat <> iif(attack = 'clean', 'none', 'static') OR transferred",
    );
    none(
        "SELECT a.job FROM results a JOIN results c USING (prefix, defence) WHERE c.attack = 'clean' AND a.clean_accuracy <> c.accuracy",
    );
    none(
        "SELECT job FROM results UNION SELECT job FROM costs UNION SELECT job FROM curves EXCEPT SELECT job FROM timings",
    );
    // A row that was wrong when clean is skipped and stays wrong; a success is wrong, and a failure keeps its text.
    none("SELECT a.row FROM predictions a JOIN predictions c USING (prefix, defence, row) WHERE (a.attack, c.attack, defence) = ('textbugger', 'clean', 'none')
          AND ((a.status = 'skipped') <> (c.predicted <> c.label) OR (a.status = 'failed') <> (a.predicted = a.label) OR (a.status = 'success') <> (a.text <> a.clean_text))");
    assert_eq!(
        project.query("SELECT DISTINCT settings ->> '$.defence.batch' FROM results WHERE defence = 'robust'"),
        json!([[32]])
    );
    assert_eq!(project.value("SELECT count(*) FROM triggers WHERE random_accuracy IS NOT NULL AND rows = 75"), 4);

    let costs = project.query("SELECT seconds_per_epoch, ratio_to_standard, steps, trainable_parameters FROM costs");
    let number = |value: &Value| value.as_f64().unwrap();
    assert!((number(&costs[1][0]) / number(&costs[0][0]) - number(&costs[1][1])).abs() < 1e-9);
    assert_eq!(json!([costs[0][2], costs[1][2], costs[0][3]]), json!([200, 100, 10 * 3 * 2 * 48]));
    none("SELECT job FROM costs JOIN timings USING (sweep, job) WHERE seconds >= compute_seconds");

    // The choice, worked out again from the stored curve and each dev row's loss, whose variance gives the noise.
    let expected = project.query(
        "WITH curve AS (SELECT prefix, lr, max(iif(attack = 'clean', accuracy, NULL)) AS clean, avg(iif(attack = 'clean', NULL, accuracy)) AS attacked FROM step_sizes GROUP BY 1, 2),
         dev AS (SELECT prefix, lr, row, predicted = label AS right FROM step_sizes JOIN _verdicts USING (job) WHERE attack = 'clean'),
         losses AS (SELECT prefix, a.lr, avg(b.right - a.right) AS loss, avg(b.right <> a.right) AS square, count(*) AS n FROM dev a JOIN dev b USING (prefix, row) WHERE b.lr = 0 GROUP BY 1, 2)
         SELECT prefix, (SELECT lr FROM curve c JOIN losses USING (prefix, lr) WHERE c.prefix = off.prefix AND loss <= 0.02
             AND (square - loss * loss) / (n - 1) <= (0.02 - loss) * (0.02 - loss) ORDER BY attacked DESC, lr LIMIT 1) FROM curve off WHERE lr = 0 ORDER BY 1",
    );
    assert_eq!(
        project.query(
            "SELECT DISTINCT prefix, settings ->> '$.defence.lr' FROM results WHERE defence = 'chosen' ORDER BY 1"
        ),
        expected
    );
    assert_eq!(project.value("SELECT count(*) FROM step_sizes"), 2 * 3 * 3);

    let rows: Value = serde_json::from_str(&project.expect(0, "results --format json").out).unwrap();
    assert_eq!((rows.as_array().unwrap().len(), &rows[0]["accuracy"]), (18, &json!(accuracy("clean"))));
    assert_eq!(project.expect(0, "cost --format csv").out.lines().count(), 3);
}

#[test]
fn the_numbers_depend_on_the_seed_and_not_on_the_fleet() {
    let findings = |seed: u32, options: &str| {
        let project = Project::default();
        project.sweep(&format!("{QUICK}dropout = true\n[attacks.textbugger]\n[defences.robust-prefix]\nlr = 0.05"));
        project.edit("s.toml", "seed = 1", &format!("seed = {seed}"));
        project.expect(0, &format!("run s.toml --threads 1 {options}"));
        project.findings()
    };
    let first = findings(1, "");
    assert_eq!(findings(1, "--device cpu --device cpu"), first);
    let other = findings(2, "");
    assert_ne!(other[1][0][4], first[1][0][4]);
    assert_eq!(other[0].as_array().unwrap().len(), first[0].as_array().unwrap().len());
}

#[test]
fn a_saved_prefix_and_saved_texts_give_the_same_predictions_in_another_process() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}answer = 'last-token'\n[attacks.textbugger]"));
    let weights = std::fs::read(project.path("model/model.safetensors")).unwrap();
    project.run();
    let predictions = "SELECT attack, row, predicted, round(confidence, 1), text FROM predictions WHERE attack = 'clean' ORDER BY 1, 2";
    let (before, attacked) =
        (project.query(predictions), project.value("SELECT correct FROM results WHERE attack = 'textbugger'"));
    let texts = project.query("SELECT text, label FROM predictions WHERE attack = 'textbugger' ORDER BY row");
    let texts: Vec<_> = texts
        .as_array()
        .unwrap()
        .iter()
        .map(|row| (row[0].as_str().unwrap().into(), usize::from(row[1] == "positive")))
        .collect();
    project.write_rows("toy-mine-1.jsonl", &texts);
    std::fs::copy(
        project.path("lab").join(project.value("SELECT prefix_file FROM costs").as_str().unwrap()),
        project.path("mine.safetensors"),
    )
    .unwrap();
    std::fs::remove_dir_all(project.path("lab")).unwrap();

    project.sweep("[prefixes.mine]\nmethod = 'file'\npath = '{prefix}.safetensors'\n[attacks.file]\npath = '{task}-{prefix}-{seed}.jsonl'");
    project.edit("s.toml", r#"["negative", "positive"]"#, r#"["positive", "negative"]"#);
    project.run();
    assert_eq!(project.query(predictions), before);
    // Attacks stop just past the boundary, where rounding in other packs can move a few rows back.
    let replayed = project.value("SELECT correct FROM results WHERE attack = 'file'");
    assert!(replayed.as_i64().unwrap().abs_diff(attacked.as_i64().unwrap()) <= 3);
    assert_eq!(std::fs::read(project.path("model/model.safetensors")).unwrap(), weights);
}

#[test]
fn only_the_best_variant_is_attacked_and_shared_times_are_measured_apart() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nlr = [1e-6, 0.1]\nmax_steps = 100\nselect = 'best'\ntogether = true\n[attacks.uat]\ntriggers = { negative = [70], positive = [80, 90] }");
    project.edit("s.toml", "seed = 1", "seed = [1, 2]");
    let printed = project.run();
    assert!(printed.err.contains("(seed 1, lr 0.000001) ended at chance"), "{}", printed.err);
    let cells = project.query("SELECT seed, attack, variant, settings ->> '$.prefix.lr', transferred FROM results");
    let expected = [1, 2].map(|seed| {
        [("clean", 0), ("uat", 1)]
            .map(|(attack, transferred)| json!([seed, attack, "standard.lr=0.1", 0.1, transferred]))
    });
    assert_eq!(cells, json!(expected.concat()));
    assert_eq!(
        project.query("SELECT kind, count(*) FROM timings WHERE kind IN ('train', 'time') GROUP BY 1"),
        json!([["time", 1], ["train", 1]])
    );
    assert_eq!(
        project
            .query("SELECT count(*), min(timing), min(ratio_to_standard), (SELECT min(shared) FROM curves) FROM costs"),
        json!([[4, "timed", 1.0, 1]])
    );
}

#[test]
fn times_from_different_devices_are_never_set_against_each_other() {
    let project = Project::default();
    project.sweep(QUICK);
    project.run();
    project.sweep(&format!("{QUICK}[prefixes.adversarial]\nmax_steps = 3"));
    project.expect(0, "run s.toml --threads 2");
    let costs = project.query("SELECT prefix, substr(device, -3, 2), timing, ratio_to_standard IS NULL FROM costs");
    assert_eq!(
        costs,
        json!([["standard", "x1", "observed", 0], ["standard", "x2", "timed", 0], ["adversarial", "x2", "timed", 0]])
    );
}

#[test]
fn odd_texts_go_through_every_job_and_are_stored_as_they_were() {
    let project = Project::default();
    let odd = [
        "",
        "   ",
        "?!",
        "e\u{301}tude 🙂 好 аwful",
        "'); DROP TABLE work; --",
        "a\u{0}b \"lovely\"\n",
        "<|endoftext|>",
    ];
    let mut rows: Vec<_> = odd.iter().map(|text| (text.to_string(), 1)).collect();
    rows.extend([0, 1].map(|label| ("awful story ".repeat(200), label)));
    project.write_rows("test.jsonl", &rows);
    project.write_rows("train.jsonl", &[tiny::reviews(100, 1), rows.clone()].concat());
    project.sweep("[prefixes.adversarial]\nrecipe = 'paper'\nepochs = 1\npgd_steps = 1\n[attacks.textbugger]\n[attacks.uat]\nepochs = 1\nbeam = 1\n[defences.robust-prefix]\nlr = 0.05\nbatch = 1");
    let printed = project.run();
    assert!(
        printed.err.contains("2 of 109 training texts were cut") && printed.err.contains("2 texts were cut"),
        "{}",
        printed.err
    );
    let stored = project.query("SELECT DISTINCT row, clean_text FROM predictions ORDER BY row");
    assert_eq!(stored, rows.iter().zip(1..).map(|((text, _), row)| json!([row, text])).collect::<Value>());
}

#[test]
fn ctrl_c_stops_cleanly_and_the_same_command_carries_on() {
    let tables = "[prefixes.standard]\nmax_steps = 3000\neval_every = 50\ndropout = true";
    let (unbroken, project) = (Project::default(), Project::default());
    project.sweep(tables);
    let mut run = project.start("run s.toml --threads 1");
    project.wait_for_row("SELECT 1 FROM logs WHERE text LIKE '%step 50:%'");
    let (worker, access) = (run.worker(), project.read("lab/run-access.toml"));
    signal(run.id(), libc::SIGINT);
    assert_eq!(run.status(), Some(130));
    assert!(
        !is_alive(worker) && access.contains("address = \"127.0.0.1:") && !project.path("lab/run-access.toml").exists()
    );
    assert!(project.expect(0, "status").out.contains("No coordinator is running"));

    project.run();
    assert_eq!(
        project.query("SELECT state FROM timings WHERE kind = 'train' ORDER BY attempt"),
        json!([["interrupted"], ["finished"]])
    );
    assert_eq!(project.value("SELECT count(*) FROM logs WHERE text LIKE '%step 50:%'"), 1);
    unbroken.sweep(tables);
    unbroken.run();
    assert_eq!(project.findings(), unbroken.findings());
}

#[test]
fn a_watcher_ends_with_the_run_that_it_watches() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 1500");
    project.edit("s.toml", "dev.jsonl", "test.jsonl");
    let run = project.start("run s.toml --threads 1");
    run.wait_for("warning: 150 of the 150 test rows of test.jsonl are dev rows too");
    run.wait_for("shards");
    assert!(project.expect(0, "status --watch").out.contains("3 of 3 shards done"));
}

#[test]
fn a_failed_job_ends_with_status_one_and_the_rest_is_kept() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}[prefixes.wild]\nmethod = 'standard'\nrecipe = 'paper'\nlr = 1e38\nmax_steps = 5"));
    let printed = project.expect(1, "run s.toml --threads 1");
    assert!(
        printed.err.contains("diverged") && printed.err.contains("train:model/toy/seed=1/wild failed"),
        "{}",
        printed.err
    );
    assert_eq!(project.query("SELECT prefix FROM results"), json!([["standard"]]));
    assert_eq!(project.value("SELECT count(*) FROM timings WHERE state = 'failed'"), 1);
}
