//! Lab folders that travel: bundles, and those that earlier versions wrote.

use super::EVERYTHING;
use prefixlab_core::digest::Digest;
use prefixlab_tests::{Project, binary};
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};

fn all_bytes(folder: &Path) -> String {
    let files = walkdir::WalkDir::new(folder)
        .into_iter()
        .map(Result::unwrap)
        .inspect(|entry| assert!(!entry.path_is_symlink()));
    files
        .filter(|entry| entry.file_type().is_file())
        .map(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned())
        .collect()
}

#[test]
fn a_bundle_holds_one_sweep_and_no_secret_and_opens_anywhere() {
    let project = Project::default();
    project.edit("test.jsonl", "\"text\":\"", "\"text\":\"zanzibar ");
    project.sweep("[prefixes.other-sweeps-prefix]\nmethod = 'standard'\nmax_steps = 1");
    project.edit("s.toml", "seed = 1", "name = 'other'");
    project.run();
    project.sweep(&format!("{EVERYTHING}[attacks.rewrite]"));
    project.run();
    let _server = project.serve("");
    assert!(project.expect(2, "export --bundle b").err.contains("name one of the lab's sweeps: other@1, s@1"));
    project.expect(0, "export s --bundle b");
    project.expect(0, "export s --bundle quiet --no-text");
    assert!(project.expect(2, "export s --bundle b").err.contains("is not empty"));
    let (whole, quiet) = (all_bytes(&project.path("b")), all_bytes(&project.path("quiet")));
    assert!(whole.contains("zanzibar") && !quiet.contains("zanzibar") && !quiet.contains("dreadful movie"));
    for secret in [&project.access().token, "other-sweeps-prefix", "wte.weight"] {
        assert!(!whole.contains(secret), "{secret}");
    }

    // On the colleague's machine there is the one program, and neither the worker nor the first lab.
    let colleague = Project::default();
    fs::copy(binary("prefixlab"), colleague.path("prefixlab")).unwrap();
    for name in ["b", "quiet"] {
        let folder = colleague.path(format!("{name} 100%? #é"));
        fs::rename(project.path(name), &folder).unwrap();
        for command in [
            "results s",
            "cost s",
            "results s --attacks",
            "results s --per-class",
            "results s --compare robust none",
            "report s",
        ] {
            let printed =
                Project::output(colleague.program("./prefixlab").args(command.split(' ')).arg("--dir").arg(&folder));
            assert_eq!(
                (printed.status, printed.out),
                (Some(0), project.expect(0, command).out),
                "{command}: {}",
                printed.err
            );
        }
        let prefix = project.value("SELECT prefix_file FROM costs WHERE prefix = 'standard'");
        assert_eq!(
            fs::read(folder.join(prefix.as_str().unwrap())).unwrap(),
            fs::read(folder.join("prefixes/model-toy-seed-1-standard.safetensors")).unwrap()
        );
        let script = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute('SELECT count(*), sum(correct) FROM results').fetchone())";
        let printed = Project::output(colleague.program("python3").args(["-c", script]).arg(folder.join("tables.db")));
        assert_eq!(
            printed.out.trim(),
            project.value("SELECT count(*) || ' ' || sum(correct) FROM results WHERE sweep = 's'")
        );
    }
}

fn labs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("labs")
}

/// A copy of `labs/N`, which the prefixlab of that format wrote, once it is seen to hold all that that one read from it.
fn opened(format: usize) -> Project {
    let (project, lab) = (Project::default(), labs().join(format.to_string()));
    assert!(project.program("cp").arg("-r").arg(&lab).arg("lab").status().unwrap().success());
    let expected = flate2::read::GzDecoder::new(fs::File::open(lab.with_extension("json.gz")).unwrap());
    let expected: serde_json::Map<_, _> = serde_json::from_reader(std::io::BufReader::new(expected)).unwrap();
    for (sql, rows) in &expected {
        assert_eq!(project.query(sql), *rows, "{sql}");
    }
    project
}

fn formats() -> impl Iterator<Item = usize> {
    (1..).take_while(|format| labs().join(format!("{format}")).exists())
}

#[test]
fn every_released_format_opens_whole() {
    for format in formats() {
        let project = opened(format);
        let recounted = "
            SELECT min(abs(macro_f1 - (SELECT avg(f1) FROM classes c WHERE c.job = r.job)) < 1e-9
                AND correct = (SELECT sum(correct) FROM classes c WHERE c.job = r.job)) FROM results r";
        assert_eq!(project.value(recounted), 1);
        for command in
            ["results", "results --compare robust none", "results --examples", "cost", "report", "export --bundle b"]
        {
            project.expect(0, command);
        }
        let (status, shards) = (
            project.expect(0, "status").out,
            project.value("SELECT count(*) FROM nodes WHERE revision = (SELECT max(id) FROM revisions)"),
        );
        assert!(status.contains(&format!("{shards} of {shards} shards done")), "{status}");
    }
}

#[test]
fn a_lab_of_format_1_still_predicts_and_exports() {
    let project = opened(1);
    let artifacts = prefixlab_core::artifacts::Artifacts::at(project.path("lab/artifacts"));
    for name in artifacts.list().unwrap() {
        assert_eq!(Digest::of_file(&artifacts.path(name)).unwrap(), name);
    }
    let stored = "SELECT text, predicted FROM predictions WHERE (prefix, attack, defence) = ('standard', 'clean', 'none') ORDER BY row";
    let (texts, labels): (Vec<String>, Vec<String>) =
        serde_json::from_value::<Vec<_>>(project.query(stored)).unwrap().into_iter().unzip();
    project.write("texts", texts.join("\n"));
    let printed = project.expect(0, "predict texts --prefix standard --threads 1").out;
    let predicted =
        printed.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["label"].take());
    assert_eq!(predicted.collect::<serde_json::Value>(), json!(labels));
    assert_eq!(
        project.expect(0, "predict texts --prefix standard --defence robust --threads 1").out.lines().count(),
        texts.len()
    );
    project.expect(0, "export --prefix standard");
    assert!(project.path("adapter/manifold.safetensors").is_file());
}

#[test]
fn the_sweep_of_a_lab_of_format_1_reuses_its_trainings_and_keeps_its_results() {
    let project = opened(1);
    let files: Vec<(String, String)> =
        serde_json::from_value(project.query("SELECT name, hash FROM provenance WHERE kind = 'model' AND latest"))
            .unwrap();
    for (part, file) in
        [("configuration", "config.json"), ("tokenizer", "tokenizer.json"), ("weights", "model.safetensors")]
    {
        let (_, hash) = files.iter().find(|(name, _)| name.ends_with(part)).unwrap();
        fs::copy(project.path(format!("lab/artifacts/{hash}")), project.path(format!("model/{file}"))).unwrap();
    }
    for (file, count, seed) in [("train.jsonl", 48, 1), ("dev.jsonl", 8, 2), ("test.jsonl", 6, 3)] {
        project.write_rows(file, &prefixlab_models::tiny::reviews(count, seed));
    }
    project.write("s.toml", project.value("SELECT source FROM sweeps WHERE latest").as_str().unwrap());
    let computed =
        "SELECT count(*) FROM attempts a JOIN nodes USING (revision, node) WHERE kind IN ('train', 'collect')";
    let (earlier, prefixes) = (
        "SELECT job, correct FROM all_results WHERE revision <= 2 ORDER BY 1",
        "SELECT prefix_file FROM costs ORDER BY 1",
    );
    let before = [computed, earlier, prefixes].map(|sql| project.query(sql));
    project.expect(0, "explain --attack textbugger --row 1 --threads 1");
    project.run();
    assert_eq!([computed, earlier, prefixes].map(|sql| project.query(sql)), before);
    assert_eq!(
        project.query("SELECT DISTINCT revision, threat FROM results WHERE attack = 'textbugger'"),
        json!([[3, "adaptive"]])
    );
}

#[tokio::test]
async fn todays_format_has_its_lab() {
    let newest = labs().join(format!("{}/results.db", formats().last().unwrap()));
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(newest).immutable(true);
    let mut database = sqlx::ConnectOptions::connect(&options).await.unwrap();
    let applied: u32 =
        sqlx::query_scalar("SELECT count(*) FROM _sqlx_migrations").fetch_one(&mut database).await.unwrap();
    let migrations = sqlx::migrate::Migrator::new(labs().join("../../migrations")).await.unwrap().iter().count();
    assert_eq!(applied as usize, migrations, "a new migration makes a new format; CONTRIBUTING.md says what to do");
}
