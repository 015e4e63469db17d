//! Using a trained prefix, and the commands around the set-up.

use super::QUICK;
use prefixlab_tests::Project;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

const DEFENDED: &str = "[defences.robust]\nmethod = 'robust-prefix'\nlr = 0.2\nbatch = 16";

#[test]
fn predict_gives_a_file_the_predictions_of_its_cells() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}{DEFENDED}"));
    project.edit("s.toml", "seed = 1", "precision = 'f32'\nseed = [1, 2]");
    project.run();
    assert!(project.expect(2, "predict test.jsonl").err.contains("choose one with\n  --seed 1\n  --seed 2"));
    for defence in ["none", "robust"] {
        let printed = project
            .expect(0, &format!("predict test.jsonl --seed 2 --defence {defence} --threads 1 --format json"))
            .out;
        let found: Vec<Value> = serde_json::from_str(&printed).unwrap();
        let expected = project.query(&format!(
            "SELECT predicted, confidence FROM predictions WHERE seed = 2 AND defence = '{defence}' ORDER BY row"
        ));
        assert_eq!(found.len(), 150);
        for (found, expected) in found.iter().zip(expected.as_array().unwrap()) {
            let difference =
                found["probabilities"][expected[0].as_str().unwrap()].as_f64().unwrap() - expected[1].as_f64().unwrap();
            assert!(found["label"] == expected[0] && difference.abs() < 1e-3, "{found} {expected}");
        }
    }
    project.write("new.csv", "id,Review\n1,=1+1\n2,\"two\nlines\"\n");
    assert!(project.expect(2, "predict new.csv --seed 1").err.contains("no column `text`"));
    assert!(project.expect(2, "predict new.csv --seed 1 --column txet=review").err.contains("fields are: text"));
    project.write("new/test.jsonl", "{\"text\": \"a lovely movie\"}\n");
    assert_eq!(project.expect(0, "predict new/test.jsonl --seed 1").out.lines().count(), 1);
    project.write("latin.csv", b"text\ncaf\xe9\n");
    assert!(project.expect(2, "predict latin.csv --seed 1").err.contains("as in --encoding windows-1252"));
    let csv = project.expect(0, "predict new.csv --seed 1 --column text=review --format csv").out;
    assert!(
        csv.starts_with("row,label,confidence,text,p(negative),p(positive)\n1,")
            && csv.contains(",'=1+1,")
            && csv.contains("\n2,"),
        "{csv}"
    );

    project.expect(0, "export --out all");
    let facts: Value = serde_json::from_str(&project.read("all/model-toy-seed-2-standard/prefixlab.json")).unwrap();
    assert_eq!((&facts["defences"][0]["lr"], &facts["answer"]), (&json!(0.2), &json!("marker")));
    assert!(project.path("all/model-toy-seed-2-standard/manifold.safetensors").is_file());
}

#[test]
fn predict_answers_while_its_input_is_still_open() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}{DEFENDED}"));
    project.run();
    // A defence needs a batch, and two rows more.
    for (defence, sent, answered) in [("none", 1, 1), ("robust", 18, 16)] {
        let mut command = project.command(&format!("predict --threads 1 --defence {defence}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut input, mut output) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
        input.write_all("great lovely movie\n".repeat(sent).as_bytes()).unwrap();
        assert_eq!(
            output
                .by_ref()
                .take(answered)
                .filter(|line| line.as_ref().unwrap().contains(r#""text":"great lovely movie""#))
                .count(),
            answered
        );
        input.write_all(b"awful\ncaf\xe9\n").unwrap();
        drop(input);
        assert_eq!(output.count(), sent - answered + 1, "the rows before a bad line are all answered");
        let ended = child.wait_with_output().unwrap();
        assert!(
            ended.status.code() == Some(2)
                && String::from_utf8_lossy(&ended.stderr).contains(&format!("line {}", sent + 2))
        );
    }
}

#[test]
fn predict_runs_another_labs_program_only_if_allowed() {
    let project = Project::default();
    project.write("strip_repeats.py", include_str!("../../../examples/strip_repeats.py"));
    project.sweep(&format!("{QUICK}[defences.command]\ncommand = 'python3 strip_repeats.py'"));
    project.run();
    let _server = project.serve("");
    let remote = "predict test.jsonl --defence command --threads 1 --access lab/access.toml";
    assert!(project.expect(2, remote).err.contains("pass --allow-commands"));
    assert_eq!(project.expect(0, &format!("{remote} --allow-commands")).out.lines().count(), 150);
}

#[test]
fn doctor_names_what_is_wrong_and_how_to_mend_it() {
    let mut project = Project::default();
    assert!(project.expect(0, "doctor").out.contains("libtorch 2.11"));
    project.write("libs/libtorch_cpu.so", "not a library");
    project.variables = vec![("LD_LIBRARY_PATH", "libs".into()), ("CUDA_VISIBLE_DEVICES", "7".into())];
    let printed = project.expect(1, "doctor --dir test.jsonl/lab").out;
    for expected in ["pip install torch==2.11.0", "check `nvidia-smi`", "choose another folder with --dir"] {
        assert!(printed.lines().any(|line| line.starts_with("FAILED") && line.contains(expected)), "{printed}");
    }
}

#[test]
fn every_help_has_an_example_and_the_schema_and_completions_are_current() {
    let project = Project::default();
    let help = project.expect(0, "--help").out;
    let commands = help.split("Commands:\n").nth(1).unwrap().lines().map_while(|line| line.split_whitespace().next());
    let completions = project.expect(0, "completions bash").out;
    for command in commands.filter(|command| *command != "help") {
        let own = project.expect(0, &format!("{command} --help")).out;
        assert!(
            own.split("Example").nth(1).is_some_and(|example| example.contains(&format!("prefixlab {command}"))),
            "{own}"
        );
        assert!(completions.contains(command));
    }
    assert!(help.contains("Example"));
    assert_eq!(
        project.expect(0, "schema").out,
        include_str!("../../../docs/sweep.schema.json"),
        "run `prefixlab schema` into that file"
    );
}
