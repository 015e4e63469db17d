//! No number is shown without its threat, its budget and any reason to distrust it.

use super::QUICK;
use itertools::{Itertools, iproduct};
use prefixlab_models::tiny;
use prefixlab_tests::Project;
use serde_json::{Value, json};
use sqlx::{ConnectOptions, Connection};

const FOR_PEOPLE: [&str; 3] = ["table", "markdown", "latex"];

/// `idle` is an attack that has a candidate for only one row in five.
fn run(tables: &str) -> Project {
    let project = Project::default();
    let rows = tiny::reviews(150, 3).into_iter().enumerate().map(|(place, (text, _))| {
        let candidates = Vec::from_iter((place % 5 == 0).then(|| format!("the {text}")));
        json!({ "id": place + 1, "text": text, "candidates": candidates })
    });
    project.write("rewrites.jsonl", rows.format("\n").to_string());
    let idle = "[attacks.idle]\nmethod = 'rewrite'\npath = 'rewrites.jsonl'\nfilters = false\nthreat = 'static'";
    project.sweep(&format!("{QUICK}{tables}\n{idle}"));
    project.run();
    project
}

/// Puts into the lab what only another prefixlab, or a long search, would have written.
fn alter(project: &Project, sql: &'static str) {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(project.path("lab/results.db"));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut database = options.connect().await.unwrap();
        assert!(sqlx::query(sql).execute(&mut database).await.unwrap().rows_affected() > 0, "{sql}");
        database.close().await.unwrap();
    });
}

fn objects(project: &Project, options: &str) -> Vec<Value> {
    serde_json::from_str(&project.expect(0, &format!("results {options} --format json")).out).unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in\n{text}"));
}

fn figures(project: &Project, kind: &str) -> Vec<String> {
    let names = std::fs::read_dir(project.path("out")).unwrap().map(|file| file.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap()).filter(|name| name.starts_with(kind)).collect_vec();
    assert!(!names.is_empty(), "there is no figure of {kind}");
    // A note may run over several lines.
    let words = |svg: String| svg.lines().filter(|line| !line.starts_with('<')).join(" ");
    names.iter().map(|name| words(project.read(&format!("out/{name}")))).collect()
}

#[test]
fn every_format_gives_the_threat_the_budget_and_the_doubts() {
    let project = run("
        [prefixes.untrained]
        method = 'standard'
        lr = 1e-9
        max_steps = 1
        only = { defence = ['none', 'robust'] }
        [attacks.textbugger]
        threat = 'static'
        max_queries = 13
        [defences.robust]
        method = 'robust-prefix'
        lr = 0.02
        steps = 1
        controls = true
        [defences.stepped]
        method = 'robust-prefix'
        lr = [0.01, 0.03]
        steps = 1
    ");
    let spent =
        "SELECT count(*) FROM predictions WHERE remark = 'out-of-queries' AND (prefix, defence) = ('standard', 'none')";
    let spent = format!("{} out of queries", project.value(spent));
    let all = ["static", &spent, "nothing to try", "useless"];

    let views = ["--grid", "--grid --metric macro-f1", "--long", "--per-class", "--attacks", "--controls"];
    for view in views.into_iter().chain(["--compare robust none", "--compare standard untrained"]) {
        let printed = |format| project.expect(0, &format!("results {view} --format {format}")).out;
        for format in FOR_PEOPLE {
            let text = printed(format);
            assert_has(&text, &all);
            assert!(text.contains("13 queries") || text.contains("budget") && text.contains(" 13 "), "{text}");
            assert!(text.lines().all(|line| !line.starts_with('%')), "LaTeX does not print a comment: {text}");
        }
        let (csv, rows) = (printed("csv"), objects(&project, view));
        assert_has(&csv, &[&all[..], &[",13,"]].concat());
        assert_eq!(csv.lines().next().unwrap(), rows[0].as_object().unwrap().keys().join(","));
        for (row, attack) in iproduct!(&rows, ["textbugger", "idle"]) {
            let start = if view.starts_with("--grid") { format!("{attack}_") } else { String::new() };
            if row["attack"] == attack || !start.is_empty() {
                let budget = if attack == "idle" { json!("unlimited") } else { json!(13) };
                assert_eq!([&row[start.clone() + "threat"], &row[start + "budget"]], [&json!("static"), &budget]);
            }
        }
        // An attack that had nothing to try has no number, whatever the view calls it.
        for row in rows.iter().filter(|row| row["prefix"] != "untrained") {
            let is_idle = |name: &&&str| **name == "idle" || row["attack"] == "idle";
            let numbers = ["idle", "accuracy", "ci_low", "recall", "success_rate", "a_accuracy", "difference"];
            assert!(numbers.iter().filter(is_idle).all(|name| row[name].is_null()), "{view}: {row}");
        }
    }

    project.expect(0, "report --out out");
    let server = project.serve("");
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    for page in [project.read("out/index.html"), client.get(server.page()).send().unwrap().text().unwrap()] {
        let grid = page.split("<table>").find(|table| table.contains("step size</th>")).unwrap();
        assert_has(grid.split("</table>").next().unwrap(), &[&all[..], &["13 queries", "150 rows"]].concat());
    }
    for kind in ["accuracy", "cost", "step-size", "attention", "importance"] {
        let doubts: &[_] = match kind {
            "accuracy" => &["nothing to try", "useless"],
            "cost" => &["untrained is useless, and is not drawn"],
            "step-size" => &["it has no point: nothing to try"],
            _ => &[],
        };
        let own = figures(&project, kind).into_iter().filter(|words| words.contains("textbugger")).collect_vec();
        assert!(!own.is_empty(), "{kind}");
        own.iter().for_each(|svg| {
            assert_has(svg, &[&["static", "13 queries", "150 rows", "out of queries"], doubts].concat())
        });
    }
}

#[test]
fn a_column_has_one_attacker_and_a_comparison_refuses_two() {
    let project = run("
        [attacks.textbugger]
        threat = ['static', 'query']
        test_rows = 20
        max_queries = 40
        [defences.spellcheck]
        [defences.encodings]
    ");
    let heading = || project.expect(0, "results --format markdown").out.lines().nth(2).unwrap().to_string();
    let both = "| textbugger (static; 40 queries; 20 rows) | textbugger (query; 40 queries; 20 rows) |";
    assert_has(&heading(), &[both]);
    let threats = |options| objects(&project, options).iter().map(|row| row["threat"].clone()).collect::<Value>();
    assert_eq!(threats("--compare spellcheck encodings --attack textbugger"), json!(["static", "query"]));

    for (from, to, terms) in [("= 40", "= 41", "41 queries"), ("= 41", "= 40", ""), ("= 20", "= 16", "16 rows")] {
        project.edit("s.toml", from, to);
        if !terms.is_empty() {
            project.run();
            assert_has(&project.expect(2, "results --compare s@1 s").err, &["the same attacker", terms]);
        }
    }

    // An earlier prefixlab could give each defence a threat of its own.
    project.edit("s.toml", "['static', 'query']\n        test_rows = 16", "'query'\ntest_rows = 20");
    project.run();
    alter(&project, "UPDATE cells SET threat = 'static' WHERE attack = 'textbugger' AND defence <> 'encodings'");
    assert_has(&heading(), &[both]);
    let grid = objects(&project, "--grid");
    let filled = |threat| grid.iter().map(|row| row[format!("textbugger threat={threat}")].is_f64()).collect_vec();
    assert_eq!([filled("static"), filled("query")], [[true, true, false], [true, false, true]]);
    assert_has(&project.expect(2, "results --compare spellcheck encodings").err, &["(static; ", "(query; "]);
    assert_eq!(threats("--compare none encodings --attack textbugger"), json!(["query"]));
}

#[test]
fn a_worst_case_has_the_budgets_and_doubts_of_the_attacks_that_it_covers() {
    let project = run("
        [attacks.textbugger]
        threat = 'static'
        max_queries = 13
        [attacks.uat]
        threat = 'static'
        epochs = 1
        rows = 4
    ");
    alter(&project, "UPDATE cells SET remarks = json_object('unconverged', rows) WHERE attack = 'uat'");
    let worst = |options: &str| {
        let row = objects(&project, &format!("--grid {options}")).remove(0);
        (row["worst case"].is_f64(), row["worst case_budget"].clone(), row["worst case_doubts"].clone())
    };
    let spent = project.value("SELECT out_of_queries FROM results WHERE attack = 'textbugger'");
    assert_eq!(worst(""), (true, json!(13), json!(format!("{spent} out of queries; unconverged; fewer attacks"))));
    let uat = objects(&project, "--attack uat").remove(0);
    assert_eq!([&uat["budget"], &uat["doubts"]], [&Value::Null, &json!("unconverged")]);
    assert_has(
        &project.expect(0, "results").out,
        &[" § ", "§ unconverged: ", "held out from the search for triggers: uat"],
    );

    alter(
        &project,
        "UPDATE cells SET settings = json_set(settings, '$.worst.jobs',
            json((SELECT json_group_array(job) FROM cells WHERE attack = 'idle'))) WHERE role = 'worst'",
    );
    assert_eq!(worst(""), (false, Value::Null, json!("nothing to try")));
}

#[test]
fn the_first_sweep_sets_no_budget() {
    let project = Project::default();
    project.expect(0, "init --model model --data train.jsonl");
    let sweep = project.read("sweep.toml");
    assert!(sweep.contains("\n[attacks.textbugger]") && !sweep.contains("\nmax_queries"), "{sweep}");
}

#[test]
fn a_bundle_without_text_leaves_out_what_a_defence_made_of_it() {
    let project = run("");
    alter(&project, "UPDATE verdicts SET defended_text = 'defended'");
    for (options, kept) in [("whole", 300), ("quiet --no-text", 0)] {
        project.expect(0, &format!("export s --bundle {options}"));
        let mut query = project.command(&format!("query --format csv --dir {}", &options[..5]));
        let printed = Project::output(query.arg("SELECT count(defended_text) AS kept FROM predictions"));
        assert_eq!(printed.out, format!("kept\n{kept}\n"));
    }
}

#[test]
fn seeds_that_cannot_differ_show_no_spread() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nlr = 1e-9\nmax_steps = 1");
    project.edit("s.toml", "seed = 1", "seed = [1, 2]");
    let grid = project.run().out;
    assert_has(&grid, &["seeds agree", "The seeds share one start"]);
    assert!(!grid.contains("± 0.0"), "{grid}");
}
