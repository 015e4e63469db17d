use super::{EVERY_ATTACK, QUICK, with_example_program};
use prefixlab_models::tiny;
use prefixlab_tests::Project;
use serde_json::{Value, json};

#[test]
fn pairs_of_four_classes_go_through_every_attack_alike_on_one_worker_and_two() {
    let findings = |devices| {
        let project = with_example_program();
        let labels = ["awful", "boring", "great", "lovely"];
        for (file, count, seed) in [("train.jsonl", 100, 1), ("dev.jsonl", 20, 2), ("test.jsonl", 140, 3)] {
            let rows = tiny::reviews(count, seed).into_iter().zip(labels.iter().cycle());
            let rows = rows.map(|((text, _), label)| json!({ "premise": "the Story", "hypothesis": format!("{label} {text}"), "label": label }));
            project.write(file, rows.map(|row| format!("{row}\n")).collect::<String>());
        }
        project.sweep(&format!("{QUICK}{EVERY_ATTACK}"));
        project.edit("s.toml", "{text}", "{premise} or {hypothesis}");
        project.edit("s.toml", r#"["negative", "positive"]"#, &format!("{labels:?}"));
        project.expect(0, &format!("run s.toml --threads 1 {devices}"));
        assert_eq!(project.value("SELECT count(*) FROM results WHERE rows = 140"), 13);
        assert_eq!(project.value("SELECT count(*) FROM predictions WHERE instr(text, 'the Story')"), 0);
        assert_eq!(
            project
                .value("SELECT count(*) FROM attack_measures WHERE successes = 0 AND attack NOT IN ('uat', 'rewrite')"),
            0
        );
        project.findings()
    };
    assert_eq!(findings("--device cpu"), findings("--device cpu --device cpu"));
}

#[test]
fn odd_texts_go_through_every_attack_and_stay_in_the_count() {
    let project = with_example_program();
    let odd = ["", "   ", "?!", "superb", "zzyzx", "e\u{301}tude 🙂 好 аwful great", "İ a\u{0}b \"lovely\"\n"];
    let mut rows: Vec<_> = odd.iter().flat_map(|text| [0, 1].map(|label| (text.to_string(), label))).collect();
    // With the prefix, the question and the marker, these come to one under, exactly and one over the model's 128.
    rows.extend([110, 111, 112].map(|words| (vec!["awful"; words].join(" "), 0)));
    project.write_rows("test.jsonl", &rows);
    project.sweep(&format!(
        "{QUICK}{}",
        EVERY_ATTACK.replace("[attacks.textbugger]", "max_queries = 200\n[attacks.textbugger]")
    ));
    let printed = project.run();
    assert!(printed.err.contains("4 of the rows of test.jsonl have a blank text, first row 1"), "{}", printed.err);
    assert_eq!(project.query("SELECT DISTINCT rows FROM results"), json!([[17]]));
    assert_eq!(project.query("SELECT row FROM predictions WHERE cut AND attack = 'clean'"), json!([[17]]));
    assert_eq!(
        project.query("SELECT DISTINCT row FROM predictions WHERE cut AND attack = 'uat' ORDER BY 1"),
        json!([[15], [16], [17]])
    );
    let stored = project.query("SELECT DISTINCT row, clean_text FROM predictions ORDER BY row");
    assert_eq!(stored, rows.iter().zip(1..).map(|((text, _), row)| json!([row, text])).collect::<Value>());
    let bare = "SELECT DISTINCT text = clean_text, remark FROM predictions WHERE row <= 6 AND status = 'failed' AND attack IN ('viper', 'rewrite')";
    assert_eq!(project.query(bare), json!([[1, "no-candidates"]]));

    project.write("test.jsonl", "\n\n");
    assert!(project.expect(2, "run s.toml").err.contains("test.jsonl has no rows"));
}

#[test]
fn the_measures_follow_from_the_predictions() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}[attacks.textbugger]\nmax_queries = 12\n[attacks.typos]\nrate = 1"));
    assert!(project.run().out.contains("out of queries"));
    let rows = project.query("SELECT status, queries, json_array_length(edits), clean_text, text, remark FROM predictions WHERE attack = 'textbugger'");
    let with = |status: &'static str| rows.as_array().unwrap().iter().filter(move |row| row[0] == status);
    let mut queries: Vec<f64> = with("success").chain(with("failed")).map(|row| row[1].as_f64().unwrap()).collect();
    queries.sort_by(f64::total_cmp);
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let text = |value: &Value| value.as_str().unwrap().to_string();
    let expected = [
        with("success").count() as f64 / queries.len() as f64,
        mean(queries.clone()),
        (queries[(queries.len() - 1) / 2] + queries[queries.len() / 2]) / 2.0,
        12.0,
        mean(with("success").map(|row| row[2].as_f64().unwrap() / text(&row[3]).split(' ').count() as f64).collect()),
        mean(with("success").map(|row| strsim::levenshtein(&text(&row[3]), &text(&row[4])) as f64).collect()),
        with("failed").filter(|row| row[5] == "out-of-queries").count() as f64,
    ];
    let found = project.query(
        "SELECT success_rate, mean_queries, median_queries, max_queries, words_changed, edit_distance, out_of_queries
         FROM attack_measures WHERE attack = 'textbugger'",
    );
    for (found, expected) in found[0].as_array().unwrap().iter().zip(expected) {
        assert!(expected > 0.0 && (found.as_f64().unwrap() - expected).abs() < 1e-9, "{found} is not {expected}");
    }
    let identity = "SELECT abs(accuracy - clean_accuracy * (1 - success_rate)) < 1e-9 FROM results JOIN attack_measures USING (job) WHERE job LIKE '%textbugger'";
    assert_eq!(project.value(identity), 1);

    let shown = project.expect(0, "results --examples --attack typos --limit 2").out;
    assert_eq!(
        (shown.matches("  attacked ").count(), shown.contains("[["), shown.contains("textbugger")),
        (2, true, false),
        "{shown}"
    );
    assert!(
        project.expect(2, "results --examples --attack typo").err.contains("there is no attack `typo`; give one of")
    );
}

#[test]
fn a_larger_sample_reuses_the_smaller_and_has_clean_rows_of_its_own() {
    let project = Project::default();
    project.sweep(
        "[prefixes.standard]\nmax_steps = 20\n[attacks.textbugger]\nthreat = 'static'\ntest_rows = 50\n[defences.robust-prefix]\nlr = 0.3",
    );
    let attacked =
        || project.query("SELECT row, text FROM predictions WHERE attack = 'textbugger' AND defence = 'none'");
    project.run();
    let small = attacked();
    project.edit("s.toml", "= 50", "= 100");
    project.run();
    assert!(small.as_array().unwrap().iter().all(|row| attacked().as_array().unwrap().contains(row)));
    assert_eq!(
        project.query("SELECT shard FROM timings WHERE kind = 'attack' AND NOT reused ORDER BY 1"),
        json!([[3], [4]])
    );
    let classes = "SELECT count(*) FROM predictions WHERE attack = 'textbugger' GROUP BY defence, label";
    assert_eq!(project.query(classes), json!([[50], [50], [50], [50]]));
    assert_eq!(project.query("SELECT rows FROM results WHERE attack = 'clean'"), json!([[150], [150]]));

    // The same rows as a whole test set give the clean accuracies from another road.
    let cleans = project.query("SELECT clean_accuracy FROM results WHERE attack = 'textbugger' ORDER BY defence");
    project.edit("s.toml", "[prefixes", "rows = { test = 100 }\n[prefixes");
    project.edit("s.toml", "test_rows = 100", "");
    project.run();
    assert_eq!(cleans, project.query("SELECT accuracy FROM results WHERE attack = 'clean' ORDER BY defence"));
    assert_ne!(
        cleans,
        project.query("SELECT accuracy FROM all_results WHERE revision = 2 AND attack = 'clean' ORDER BY defence")
    );
}
