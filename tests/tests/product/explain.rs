use super::QUICK;
use prefixlab_tests::Project;
use serde_json::{Value, json};

const TABLES: &str =
    "[attacks.textbugger]\n[attacks.uat]\nepochs = 1\nrows = 8\n[defences.robust-prefix]\nlr = 0.2\nbatch = 16";

fn panels(project: &Project) -> Vec<Value> {
    serde_json::from_str::<Value>(&project.read("explain/maps.json")).unwrap()["maps"]["panels"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn a_rows_three_panels_carry_the_predictions_of_its_cells() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}{TABLES}"));
    project.edit("s.toml", "seed = 1", "precision = 'f32'");
    project.run();
    project.expect(0, "explain --attack uat --row 7 --threads 1");
    let cells = project.query(
        "SELECT predicted, confidence FROM predictions WHERE row = 7
         AND (attack = 'uat' OR (attack = 'clean' AND defence = 'none')) ORDER BY attack, defence",
    );
    let (panels, words) = (
        panels(&project),
        project.value("SELECT clean_text FROM predictions WHERE row = 7").as_str().unwrap().split(' ').count(),
    );
    assert_eq!(panels.len(), 3);
    for (panel, cell) in panels.iter().zip(cells.as_array().unwrap()) {
        assert!(
            panel["predicted"] == cell[0]
                && (panel["confidence"].as_f64().unwrap() - cell[1].as_f64().unwrap()).abs() < 1e-3,
            "{panel} {cell}"
        );
        let trigger = panel["trigger"].as_array().unwrap().len();
        for (name, rows, offset) in [("attention", words, 0), ("importance", words + 1, trigger)] {
            let matrix: Vec<Vec<f64>> = serde_json::from_value(panel[name].clone()).unwrap();
            assert_eq!((matrix.len(), matrix[0].len()), (rows, words + offset));
            for (index, row) in matrix.iter().enumerate() {
                assert!(
                    (row.iter().sum::<f64>() - 1.0).abs() < 1e-5
                        && row.iter().skip(offset + index + 1).all(|&it| it == 0.0)
                );
            }
        }
    }
    assert!(project.read("explain/importance.svg").contains("[answer]"));
    assert!(project.expect(1, "explain --row 999 --threads 1").err.contains("row 999 is not among"));

    let summary = project.expect(0, "explain --attack uat --summary --rows 48 --threads 1 --format json").out;
    let summary: Vec<Value> = serde_json::from_str(&summary).unwrap();
    assert_eq!(
        (summary.len(), &summary[1]["measure"], &summary[1]["(a) clean"]),
        (4, &json!("trigger share"), &Value::Null)
    );
    assert_eq!(project.query("SELECT DISTINCT sweep FROM results"), json!([["s"]]));
    assert!(!project.expect(0, "status").out.contains("explain"));
}

#[test]
fn a_typed_pair_is_explained_by_a_remote_worker_and_joins_the_report() {
    let project = Project::default();
    project.sweep(&format!("{QUICK}{TABLES}"));
    let (_server, _worker) = (project.serve(""), project.worker());
    project.expect(0, "submit s.toml --wait");
    let mut command = project.command("explain --access lab/access.toml --trigger superb");
    let printed = Project::output(command.args(["--text", "the awful movie", "--attacked", "the <b movie"]));
    assert_eq!(printed.status, Some(0), "{}", printed.err);
    let panels = panels(&project);
    assert_eq!(
        (&panels[0]["tokens"], &panels[2]["trigger"]),
        (&json!([" the", " awful", " movie"]), &json!([" superb"]))
    );
    assert_ne!(panels[1]["attention"], panels[2]["attention"]);
    project.expect(0, "report --access lab/access.toml");
    assert!(project.read("report/index.html").contains("a typed pair"));
}
