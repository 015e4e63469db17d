//! The numbers in `results` and `cost`, held to sums over the predictions and timings.

use super::EVERYTHING;
use prefixlab_models::tiny;
use prefixlab_tests::Project;
use serde_json::{Value, json};

fn objects(project: &Project, command: &str) -> Vec<Value> {
    serde_json::from_str(&project.expect(0, &format!("{command} --format json")).out).unwrap()
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() < 1e-9, "{found} is not {expected}");
}

fn number(project: &Project, sql: &str) -> f64 {
    project.value(sql).as_f64().unwrap()
}

#[test]
fn the_grid_averages_seeds_and_shows_what_skewed_data_hides() {
    let project = Project::default();
    let rows = tiny::reviews(160, 3).into_iter().enumerate().filter(|(index, _)| index % 2 == 0 || index % 8 == 1);
    project.write_rows("test.jsonl", &rows.map(|(_, row)| row).collect::<Vec<_>>());
    project.sweep("[prefixes.standard]\nmax_steps = [60, 80]\nlr = 0.1\n[attacks.typos]\nrate = [0.3, 1]\n[defences.robust-prefix]\nlr = [0.05]");
    project.edit("s.toml", "seed = 1", "seed = [1, 2, 3]");
    let table = project.run().out;
    assert!(
        table.contains("over the seeds 1, 2, 3")
            && table.contains("commonest label gives 80.0")
            && table.contains(" ± "),
        "{table}"
    );

    let grid = objects(&project, "results --grid");
    let rows: Vec<_> = grid.iter().map(|row| row["variant"].as_str().unwrap()).collect();
    assert_eq!(
        rows[..3],
        ["standard.max_steps=60", "standard.max_steps=60 robust-prefix.lr=0.05", "standard.max_steps=80"]
    );
    let cell = "FROM predictions WHERE variant = 'standard.max_steps=60 typos.rate=1'";
    let by_seed =
        |measure: &str| [1, 2, 3].map(|seed| number(&project, &format!("SELECT {measure} {cell} AND seed = {seed}")));
    let accuracies = by_seed("avg(predicted = label)");
    let mean = accuracies.iter().sum::<f64>() / 3.0;
    assert_near(&grid[0]["typos rate=1"], mean);
    assert_near(
        &grid[0]["typos rate=1_sd"],
        (accuracies.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / 2.0).sqrt(),
    );
    let f1 = |class| {
        format!(
            "2.0 * sum(label = '{class}' AND predicted = label) / (sum(label = '{class}') + sum(predicted = '{class}'))"
        )
    };
    let macro_f1 = by_seed(&format!("({} + {}) / 2", f1("negative"), f1("positive"))).iter().sum::<f64>() / 3.0;
    assert_near(&objects(&project, "results --grid --metric macro-f1")[0]["typos rate=1"], macro_f1);

    let classes = objects(&project, "results --per-class --seed 2 --attack typos --defence none");
    let of_cell = |row: &&Value| row["variant"] == "standard.max_steps=60 typos.rate=1" && row["label"] == "positive";
    let positive = classes.iter().find(of_cell).unwrap();
    assert_eq!((classes.len(), &positive["rows"]), (8, &json!(20)));
    assert_near(&positive["recall"], by_seed("avg(predicted = label) FILTER (WHERE label = 'positive')")[1]);
    assert!(project.expect(0, "results --attack typos").out.contains("clean"), "the clean column always stays");
}

#[test]
fn prefixes_defences_and_revisions_are_compared_row_by_row() {
    let project = Project::default();
    project.sweep(&EVERYTHING.replace("batch = 32", "batch = 10"));
    project.run();
    let only = |a: &str, b: &str| {
        let sql = format!(
            "SELECT sum(a.predicted = a.label AND b.predicted <> b.label) FROM predictions a JOIN predictions b USING (row, attack)
             WHERE attack = 'textbugger' AND (a.prefix, a.defence) = ({a}) AND (b.prefix, b.defence) = ({b})"
        );
        number(&project, &sql)
    };
    let (standard, adversarial, robust) = ("'standard', 'none'", "'adversarial', 'none'", "'standard', 'robust'");
    let [found] = &objects(&project, "results --compare adversarial standard --attack textbugger --defence none")[..]
    else {
        panic!()
    };
    let (b, c) = (only(adversarial, standard), only(standard, adversarial));
    assert_near(&found["difference"], (b - c) / 150.0);
    assert_near(&found["ci_high"], (b - c + 1.959964 * (b + c - (b - c).powi(2) / 150.0).sqrt()) / 150.0);
    assert!(b + c > 0.0 && found["p"].is_f64() && found["batches"].is_null());

    let [found] = &objects(&project, "results --compare robust none --attack textbugger --prefix standard")[..] else {
        panic!()
    };
    assert_near(&found["difference"], (only(robust, standard) - only(standard, robust)) / 150.0);
    assert_eq!((&found["batches"], &found["p"]), (&json!(15), &Value::Null));

    project.edit("s.toml", "lr = 0.05", "lr = 0.07");
    project.edit("test.jsonl", "\"text\":\"", "\"text\":\"the ");
    project.run();
    let printed = project.expect(0, "results --compare s@1 s@2").out;
    assert!(
        printed.contains("Changed: robust.lr: 0.05 → 0.07") && printed.contains("the content of test.jsonl"),
        "{printed}"
    );
    assert!(
        objects(&project, "results --compare s@1 s@2").iter().all(|row| row["rows"] == 149),
        "the edited row has no pair"
    );
    assert!(
        project
            .expect(2, "results --compare robust standard")
            .err
            .contains("give two prefixes (standard, adversarial), two defences")
    );
}

#[test]
fn costs_follow_from_the_timings_and_a_snapshot_is_the_prefix_at_its_step() {
    let project = Project::default();
    project.sweep(
        &EVERYTHING
            .replace("max_steps = 200", "max_steps = 100\neval_every = 10\nkeep = 'last'\nsnapshots = [30, 100]"),
    );
    assert!(project.run().out.contains("cheaper from"));
    let confidences = |variant| {
        project.query(&format!(
            "SELECT confidence FROM predictions WHERE job LIKE '%standard/clean{variant}' ORDER BY row"
        ))
    };
    assert_eq!(confidences("[standard.step=100]"), confidences(""));
    assert_ne!(confidences("[standard.step=30]"), confidences(""));
    let (standard, adversarial) = project
        .query("SELECT seconds FROM costs")
        .as_array()
        .map(|it| (it[0][0].as_f64().unwrap(), it[1][0].as_f64().unwrap()))
        .unwrap();
    assert_near(
        &project
            .value("SELECT training_seconds FROM result_costs WHERE variant = 'standard.step=30' AND attack = 'uat'"),
        0.3 * standard,
    );

    let step = number(&project, "SELECT min(step) FROM curves WHERE prefix = 'standard' AND dev_accuracy >= 0.7");
    let found = &objects(&project, "cost --target 70%")[0];
    assert_near(&found["seconds_to_target"], standard * step / 100.0);
    assert_near(&found["epochs_to_target"], step / 13.0);

    let seconds =
        |job: &str| number(&project, &format!("SELECT total(compute_seconds) FROM timings WHERE job GLOB '{job}'"));
    let defences = objects(&project, "cost --defences --prefix standard");
    let [robust, chosen] = ["robust", "chosen"]
        .map(|name| defences.iter().find(|row| row["defence"] == name && row["variant"] == "").unwrap());
    let extra_per_row = (seconds("*/standard/clean/robust") - seconds("*/standard/clean")) / 150.0;
    let total = |rows: f64| standard + seconds("collect:*/standard") + rows * extra_per_row;
    let even = robust["break_even_rows"].as_f64().unwrap();
    assert!(total(even) > adversarial && (even == 0.0 || total(even - 1.0) <= adversarial), "{robust}");
    assert_near(&chosen["choice_seconds"], seconds("*/standard/*/dev") + seconds("*/standard/*/dev/lr=*[0-9]"));

    project.edit("s.toml", "[30, 100]", "[101]");
    assert!(project.expect(2, "run s.toml").err.contains("past the last, which is 100"));
}

#[test]
fn every_query_in_the_docs_gives_rows_and_every_column_is_documented() {
    let project = Project::default();
    let checked = "[defences.checked]\nmethod = 'robust-prefix'\nlr = 0.05\nsteps = 1\ncontrols = true\nonly = { prefix = 'standard', attack = 'rewrite' }";
    project.sweep(&format!("{EVERYTHING}[attacks.rewrite]\n[defences.verify]\ntest_rows = 8\n{checked}"));
    project.run();
    let docs = include_str!("../../../docs/database.md");
    let queries = include_str!("../../../docs/queries.md")
        .split("```sql\n")
        .skip(1)
        .map(|block| block.split("```").next().unwrap());
    assert_eq!(queries.inspect(|sql| assert_ne!(project.query(sql), json!([]), "{sql}")).count(), 10);
    let views = project
        .query("SELECT name FROM sqlite_schema WHERE type = 'view' AND name NOT GLOB '_*' AND name NOT GLOB 'all_*'");
    for view in views.as_array().unwrap().iter().map(|row| row[0].as_str().unwrap()) {
        let rows =
            Project::output(project.command("query --format csv").arg(format!("SELECT * FROM {view} LIMIT 1"))).out;
        assert_eq!(rows.lines().skip(1).count().min(1), 1, "{view} is empty");
        for name in rows.lines().next().unwrap().split(',').chain([view]) {
            assert!(docs.contains(&format!("`{name}`")), "{view}.{name} is not documented");
        }
    }
}

#[test]
fn every_stored_lab_has_todays_views_once_it_is_opened() {
    let views = include_str!("../../../migrations/current/views.sql");
    let labs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/labs")).unwrap().map(|it| it.unwrap().path());
    for lab in labs.filter(|path| path.is_dir()) {
        let project = Project::default();
        assert!(project.program("cp").arg("-r").arg(&lab).arg("lab").status().unwrap().success());
        let found = project.query("SELECT sql || ';' FROM sqlite_schema WHERE type = 'view'");
        let same = found.as_array().unwrap().iter().filter(|row| views.contains(row[0].as_str().unwrap())).count();
        assert_eq!(same, views.matches("CREATE VIEW").count(), "{}: a changed view needs a migration", lab.display());
    }
}
