//! Files as people have them, from `tests/cases`, through `init`, `run` and `predict`.

use super::QUICK;
use itertools::Itertools;
use prefixlab_tests::Project;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};
use std::{fs::File, path::Path};

fn with_cases() -> Project {
    let (project, cases) = (Project::default(), Path::new(env!("CARGO_MANIFEST_DIR")).join("cases"));
    for file in walkdir::WalkDir::new(&cases).into_iter().flatten().filter(|it| it.path().is_file()) {
        project.write(file.path().strip_prefix(&cases).unwrap().to_str().unwrap(), std::fs::read(file.path()).unwrap());
    }
    project
}

fn init(project: &Project, status: i32, data: &str) -> String {
    let _ = std::fs::remove_file(project.path("sweep.toml"));
    let printed = project.expect(status, &format!("init --model model --data {data}"));
    assert_eq!(project.path("sweep.toml").exists(), status == 0);
    printed.out + &printed.err + &std::fs::read_to_string(project.path("sweep.toml")).unwrap_or_default()
}

/// The sum of the counts in lines such as `train: 12 rows of a.csv`.
pub fn rows_shown(printed: &str) -> usize {
    let counts =
        printed.lines().filter_map(|line| line.split_once(": ")?.1.split_once(" rows of ")?.0.parse::<usize>().ok());
    counts.sum()
}

#[test]
fn init_finds_the_task_in_each_layout() {
    let project = with_cases();
    let sorted =
        (0..9000).map(|row| format!("{},Order {row} was fine.\n", if row < 8500 { "positive" } else { "negative" }));
    project.write("sorted.csv", sorted.collect::<String>());
    for (file, seed) in [("train-00000-of-00002", 1), ("train-00001-of-00002", 2), ("test-00000-of-00001", 3)] {
        project.write_rows(&format!("shards/{file}.jsonl"), &prefixlab_models::tiny::reviews(30, seed));
    }
    for class in ["bad", "good"] {
        project.write(
            &format!("tables/{class}.csv"),
            format!("text\n{}", (0..15).map(|row| format!("\"{class}, {row}\"\n")).join("")),
        );
    }
    for (data, rows, expected) in [
        ("tables", Some(30), "labels = [\"bad\", \"good\"]"),
        (
            "mrpc-pairs/train.tsv",
            None,
            "columns = { label = \"Quality\", context = \"#1 String\", text = \"#2 String\" }",
        ),
        ("file-per-class/files", Some(40), "labels = [\"negative\", \"positive\"]"),
        ("file-per-class/folders", Some(20), "format = \"classes\""),
        ("multiline-csv/tweets.csv", Some(21), "separator = \",\""),
        ("two-line-csv", Some(10), "header = true"),
        ("tab-and-break/data.tsv", Some(10), "format = \"tsv\""),
        ("fasttext-csv/intents.csv", Some(12), "format = \"lines\""),
        ("sorted.csv", Some(9000), "header = false"),
        ("shards", Some(90), "train = \"shards/train-*.jsonl\""),
    ] {
        let printed = init(&project, 0, data);
        assert!(
            printed.contains(expected) && rows.is_none_or(|rows| rows == rows_shown(&printed)),
            "{data}: {printed}"
        );
    }
}

#[test]
fn init_names_what_it_cannot_tell_and_takes_the_answer_as_a_flag() {
    let project = with_cases();
    let rows = |row: fn(usize) -> String| (0..40).map(|number| row(number) + "\n").collect::<String>();
    project.write("scores.csv", format!("text,label\n{}", rows(|row| format!("text {row},{}.5", row % 4))));
    project.write("two.csv", format!("text,shop,stars\n{}", rows(|row| format!("text {row},{},{}", row % 3, row % 5))));
    project.write("prose.txt", rows(|row| format!("{} film number {row}", ["The", "This"][row % 2])));
    project.write("prices.csv", format!("text,target\n{}", rows(|row| format!("text {row},{}", 7 * row))));
    project.write("dates.csv", format!("date,label\n{}", rows(|row| format!("2024-01-{row},{}", row % 2))));
    project.write(
        "tags.csv",
        format!("text,labels\n{}", rows(|row| format!("text {row},{}", ["a", "b", "c", "a b", "b c", "a c"][row % 6]))),
    );
    for (data, cause) in [
        ("prices.csv", "regression"),
        ("dates.csv", "no column of texts"),
        ("tags.csv", "multi-label"),
        ("multi-label/train.tsv", "multi-label"),
        ("multi-label/lists.jsonl", "multi-label"),
        ("scores.csv", "regression"),
        ("file-per-class/files/negative.txt", "do not look like labels"),
        ("prose.txt", "do not look like labels"),
        ("two.csv", "`shop`, `stars` could hold the labels"),
    ] {
        let printed = init(&project, 2, data);
        assert!(printed.contains(cause), "{data}: {printed}");
    }
    assert!(init(&project, 0, "two.csv --column label=stars").contains("label = \"stars\""));
    assert!(init(&project, 0, "prose.txt --format lines").contains("labels = [\"The\", \"This\"]"));
}

#[test]
fn a_dry_run_shows_classes_and_a_prompt_and_names_a_class_with_no_training_row() {
    let project = with_cases();
    for (sweep, remedy) in [("sweep", "add some"), ("sampled", "raise `rows.train`")] {
        let printed = project.expect(0, &format!("run missing-class/{sweep}.toml --dry-run"));
        assert!(printed.err.contains("has the class `neutral`") && printed.err.contains(remedy), "{}", printed.err);
        assert!(printed.out.contains("neutral 0") && printed.out.contains("a prompt: "), "{}", printed.out);
    }
    assert!(project.expect(0, "run advglue-json/sweep.toml --dry-run").out.contains("test: 4 rows of dev.json"));

    project
        .sweep(&format!("{QUICK}[attacks.typos]\nrate = {:?}", (1..40).map(|it| f64::from(it) / 40.0).collect_vec()));
    let lines = |more| project.expect(0, &format!("run s.toml --dry-run {more}")).out.lines().count();
    assert!(lines("") < 30 && lines("--all-jobs") > 50);
    project.sweep(&format!("{QUICK}[attacks.mine]\nmethod = 'command'\ncommand = 'python3 atack.py'"));
    assert!(project.expect(2, "run s.toml --dry-run").err.contains("there is no script"));
}

#[test]
fn textattacks_log_and_the_attacked_texts_of_a_sample_load_as_file_attacks() {
    let project = with_cases();
    for sweep in ["sweep", "renamed"] {
        project.expect(0, &format!("run textattack-csv/{sweep}.toml --threads 1"));
        let sql = format!("SELECT text FROM predictions WHERE sweep = '{sweep}' AND attack = 'logged' AND row = 1");
        assert_eq!(project.value(&sql), "The film was broing.");
    }

    let sampled = format!("rows = {{ test = 20 }}\n{QUICK}[attacks.typos]\nrate = 1\n");
    project.sweep(&sampled);
    project.run();
    let of = |attack| {
        format!("SELECT row, text, label FROM predictions WHERE sweep = 's' AND attack = '{attack}' ORDER BY row")
    };
    let saved = Project::output(project.command("query --format csv").arg(of("typos"))).out;
    project.write("saved.csv", saved);
    project.sweep(&format!("{sampled}[attacks.file]\npath = 'saved.csv'"));
    project.run();
    assert_eq!(
        (project.query(&of("file")), project.query(&of("file")).as_array().unwrap().len()),
        (project.query(&of("typos")), 20)
    );
}

#[test]
fn a_run_names_the_file_that_changed_and_predict_loses_no_row() {
    let project = with_cases();
    project.sweep(QUICK);
    project.run();
    project.write("test.jsonl", project.read("test.jsonl").split_once('\n').unwrap().1);
    let said = project.run().err;
    assert!(said.contains("test.jsonl has changed since s@1") && !said.contains("train.jsonl has"), "{said}");

    let refusal = project.expect(2, "predict predict/open-quote.csv --threads 1").err;
    assert!(refusal.contains("line 3") && refusal.contains("not closed"), "{refusal}");
    let piped = File::open(project.path("predict/piped.csv")).unwrap();
    let answers = Project::output(project.command("predict --threads 1 --format json").stdin(piped)).out;
    assert_eq!(texts_in(&answers), json!(["a great film", "an awful film"]));
    let line = format!(
        "{} predict --threads 1 --format json <(cat predict/piped.csv)",
        prefixlab_tests::binary("prefixlab").display()
    );
    assert_eq!(Project::output(project.program("bash").args(["-c", &line])).out, answers);
}

fn texts_in(answers: &str) -> Value {
    serde_json::from_str::<Vec<Value>>(answers).unwrap().iter().map(|answer| answer["text"].clone()).collect()
}

#[test]
fn any_table_that_a_standard_writer_makes_comes_whole_through_run_and_predict() {
    let project = Project::default();
    project.sweep(QUICK);
    project.edit("s.toml", "test.jsonl", "table.csv");
    let cell = || "([,;|\t\"\n\r ]|\r\n|[a-c]|é|negative|text){0,12}";
    let rows = prop::collection::vec((cell(), cell(), prop::sample::select(&["negative", "positive"][..])), 1..12);
    let styles = prop::sample::select(vec![csv::QuoteStyle::Necessary, csv::QuoteStyle::Always]);
    let config = ProptestConfig {
        cases: 24,
        max_shrink_iters: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let tables = (rows, prop::sample::select(&b",;\t|"[..]), styles);
    TestRunner::new(config)
        .run(&tables, |(rows, separator, style)| {
            let mut writer = csv::WriterBuilder::new().delimiter(separator).quote_style(style).from_writer(Vec::new());
            writer.write_record(["note", "text", "label"])?;
            rows.iter().try_for_each(|row| writer.serialize(row))?;
            project.write("table.csv", writer.into_inner()?);
            project.run();
            let stored = project.query("SELECT text, label FROM predictions ORDER BY row");
            prop_assert_eq!(stored, json!(rows.iter().map(|row| (&row.1, row.2)).collect_vec()));
            let answers = project.expect(0, "predict table.csv --threads 1 --format json").out;
            prop_assert_eq!(texts_in(&answers), json!(rows.iter().map(|row| &row.1).collect_vec()));
            Ok(())
        })
        .unwrap();
}

#[test]
fn memory_follows_the_rows_that_are_kept_and_limits_are_checked_by_multiplying() {
    use std::io::Write;
    let project = Project::default();
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    (0..100).for_each(|row| {
        writeln!(packer, "{}", json!({ "text": format!("{row} {}", "a ".repeat(50_000)), "label": row % 2 })).unwrap()
    });
    project.write("train.jsonl.gz", packer.finish().unwrap().repeat(30));
    project.sweep(&format!("rows = {{ train = 8 }}\n{QUICK}"));
    project.edit("s.toml", "train.jsonl", "train.jsonl.gz");
    // The file unpacks to 300 MB.
    let capped = || {
        let line = format!(
            "ulimit -d 200000; exec {} run s.toml --fetch-only",
            prefixlab_tests::binary("prefixlab").display()
        );
        Project::output(
            project.program("sh").args(["-c", &line]).env("TOKIO_WORKER_THREADS", "2").env("RAYON_NUM_THREADS", "2"),
        )
    };
    let printed = capped();
    assert_eq!(printed.status, Some(0), "{}", printed.err);

    let hundred = (1..=100).collect_vec();
    project.sweep(&format!("[prefixes.standard]\nmax_steps = {hundred:?}"));
    project.edit("s.toml", "seed = 1", &format!("seed = {hundred:?}\ndata_seed = {hundred:?}"));
    assert!(capped().err.contains("more than 1000000 jobs"));
}
