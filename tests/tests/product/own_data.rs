//! From a user's file or a hub data set to results.

use super::{EVERYTHING, QUICK, reading::rows_shown};
use prefixlab_models::tiny::{self, LABELS, Tiny};
use prefixlab_tests::Project;
use prefixlab_tests::http::Service;
use serde_json::json;

fn table(count: usize, seed: u64, row: impl Fn(usize, &str, usize) -> String) -> String {
    tiny::reviews(count, seed)
        .iter()
        .enumerate()
        .map(|(index, (text, label))| row(index, text, *label) + "\n")
        .collect()
}

#[test]
fn init_shows_what_it_understood_and_writes_a_sweep_that_runs() {
    let project = Project::default();
    let rows =
        table(120, 1, |index, text, label| format!("{index};{};\"{text}; {index}\"", ["Bad_one", "good"][label]));
    project.write("data/My reviews.csv", format!("Export of March\r\n\r\nId;Mood;What they wrote\r\n{rows}"));
    let printed = Project::output(project.command("init --model model --data").arg("data/My reviews.csv"));
    assert!(printed.err.contains("label is `Mood`; text is `What they wrote`; not used: Id"), "{}", printed.err);
    for expected in ["rows of data/My reviews.csv: Bad one ", "characters in a text", "Is this Bad one or good?"] {
        assert!(printed.out.contains(expected), "{}", printed.out);
    }
    assert_eq!(rows_shown(&printed.out), 120);
    assert!(project.expect(0, "run sweep.toml --threads 1").out.contains("Accuracy in %: sweep, model, my-reviews"));
    assert!(project.expect(2, "init").err.contains("sweep.toml exists"));

    project.write(
        "glue/train.tsv",
        format!("sentence\tlabel\n{}", table(40, 1, |_, text, label| format!("{text}\t{label}"))),
    );
    project.write(
        "glue/dev.tsv",
        [
            format!("sentence\tlabel\n{}", table(9, 2, |_, text, label| format!("{text}\t{label}"))).as_bytes(),
            b"caf\xe9\t1",
        ]
        .concat(),
    );
    project.write(
        "glue/test.tsv",
        format!("index\tsentence\n{}", table(9, 3, |index, text, _| format!("{index}\t{text}"))),
    );
    let refusal = project.expect(2, "init glue.toml --data glue").err;
    assert!(
        refusal.contains("dev.tsv, line 11") && refusal.contains("--encoding") && !project.path("glue.toml").exists(),
        "{refusal}"
    );
    assert!(
        project
            .expect(0, "init glue.toml --model model --data glue --encoding latin1")
            .out
            .contains("test: 10 rows of glue/dev.tsv")
    );
    project.expect(0, "run glue.toml --dry-run");
}

#[test]
fn a_built_in_task_comes_from_the_hub_with_the_token_and_then_from_the_cache() {
    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
    let hub = Service::start(|request| {
        let file = |seed| {
            table(40, seed, |_, text, label| {
                json!({ "text": text, "label": label, "label_text": LABELS[label] }).to_string()
            })
        };
        let names = ["train.jsonl", "dev.jsonl", "test.jsonl"];
        match names.iter().position(|name| request.line.ends_with(name)) {
            _ if !request.headers.contains("authorization: bearer secret") => ("401 Unauthorized".into(), Vec::new()),
            Some(place) => {
                (format!("200 OK\r\nETag: \"etag{place}\"\r\nX-Repo-Commit: {COMMIT}"), file(place as u64).into())
            }
            None if request.line.contains("/api/datasets/SetFit/sst2/tree/main") => (
                "200 OK".into(),
                json!(names.map(|name| json!({ "type": "file", "oid": "0", "size": 1, "path": name })))
                    .to_string()
                    .into(),
            ),
            None => ("404 Not Found".into(), Vec::new()),
        }
    });
    let mut project = Project::default();
    project.expect(0, "init --model model");
    assert!(project.expect(2, "run sweep.toml").err.contains("HF_HUB_OFFLINE is set"));
    project.variables =
        vec![("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.address.clone()), ("HF_TOKEN", "wrong".into())];
    assert!(project.expect(2, "run sweep.toml").err.contains("set HF_TOKEN"));
    project.variables[2].1 = "secret".into();
    project.expect(0, "run sweep.toml --fetch-only");

    project.variables[0].1 = "1".into();
    let asked = hub.heard().len();
    project.expect(0, "run sweep.toml --threads 1");
    assert_eq!((hub.heard().len(), project.value("SELECT max(rows) FROM results")), (asked, json!(40)));
    assert_eq!(project.value("SELECT min(name) FROM provenance WHERE kind = 'data'"), "SetFit/sst2/dev.jsonl");
}

#[test]
fn labels_in_another_order_or_as_numbers_give_the_same_predictions() {
    let project = Project::default();
    project.sweep(QUICK);
    project.run();
    let predictions = || project.query("SELECT row, label, predicted FROM predictions");
    let before = predictions();
    project.expect(0, "export --out adapter");
    project.write("test.jsonl", project.read("test.jsonl").replace("\"positive\"", "0").replace("\"negative\"", "1"));
    project.sweep("[prefixes.file]\npath = 'adapter'");
    project.edit("s.toml", r#"["negative", "positive"]"#, r#"["positive", "negative"]"#);
    project.run();
    assert_eq!(predictions(), before);
}

#[test]
fn labels_that_start_alike_are_learned_and_go_through_every_job() {
    let project = Project::default();
    for file in ["train.jsonl", "dev.jsonl", "test.jsonl"] {
        project.write(
            file,
            project.read(file).replace("\"negative\"", "\"really awful\"").replace("\"positive\"", "\"really great\""),
        );
    }
    project.sweep(&EVERYTHING.replace("max_steps = 200", "max_steps = 600"));
    project.edit("s.toml", r#"["negative", "positive"]"#, r#"["really awful", "really great"]"#);
    project.run();
    let accuracies = project.query("SELECT accuracy FROM results WHERE prefix = 'standard' AND defence = 'none'");
    let accuracy = |row: usize| accuracies[row][0].as_f64().unwrap();
    assert!(accuracy(0) > 0.7 && accuracy(1) < accuracy(0) / 2.0 && accuracy(2) < accuracy(0), "{accuracies}");
}

#[test]
fn max_tokens_caps_what_is_read_and_attacked() {
    let project = Project::default();
    let rows = |tail: &str| {
        tiny::reviews(40, 3)
            .into_iter()
            .map(|(text, label)| (format!("{text}{}{tail}", " the".repeat(7)), label))
            .collect::<Vec<_>>()
    };
    project.sweep(&format!("max_tokens = 8\n{QUICK}[attacks.textbugger]\n[attacks.viper]\n[attacks.typos]\nrate = 1"));
    let outcomes = [" awful dreadful", " superb lovely story and music"].map(|tail| {
        project.write_rows("test.jsonl", &rows(tail));
        assert!(project.run().err.contains("40 texts were cut"));
        project.query("SELECT attack, row, confidence, edits, words_changed FROM predictions ORDER BY 1, 2")
    });
    assert!(outcomes[0] == outcomes[1] && outcomes[0].to_string().contains("from"));
}

#[test]
fn every_kind_of_job_runs_on_llama_and_qwen() {
    for architecture in ["llama", "qwen2", "qwen3"] {
        let project = Project::default();
        Tiny { architecture, ..Tiny::default() }.write(&project.path("model")).unwrap();
        project.sweep(
            &EVERYTHING
                .replace("pgd_steps = 2", "pgd_steps = 1\nrecipe = 'paper'")
                .replace("max_steps = 100", "max_steps = 10"),
        );
        project.run();
        let accuracies = project.query("SELECT accuracy FROM results WHERE prefix = 'standard' AND defence = 'none'");
        let accuracy = |row: usize| accuracies[row][0].as_f64().unwrap();
        assert!(accuracy(0) > 0.75 && accuracy(1) < 0.4 && accuracy(2) < accuracy(0), "{architecture}: {accuracies}");
    }
}
