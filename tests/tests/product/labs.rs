//! Lab folders that travel: bundles, and those that earlier versions wrote.

use super::EVERYTHING;
use prefixlab_tests::{Project, binary};
use serde_json::json;
use std::{fs, path::Path};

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

/// `labs/N` was written by the released prefixlab whose format was N, and `labs/N.json` is what that one read from it.
#[test]
fn every_released_format_opens_whole() {
    let labs = Path::new(env!("CARGO_MANIFEST_DIR")).join("labs");
    for format in ["1"] {
        let project = Project::default();
        assert!(project.program("cp").arg("-r").arg(labs.join(format)).arg("lab").status().unwrap().success());
        let expected: serde_json::Map<_, _> =
            serde_json::from_slice(&fs::read(labs.join(format!("{format}.json"))).unwrap()).unwrap();
        for (sql, rows) in &expected {
            assert_eq!(project.query(sql), *rows, "{sql}");
        }
        let recounted =
            "SELECT count(*), sum(abs(macro_f1 - (SELECT avg(f1) FROM classes c WHERE c.job = r.job)) < 1e-9
            AND correct = (SELECT sum(correct) FROM classes c WHERE c.job = r.job)) FROM results r";
        assert_eq!(project.query(recounted), json!([[12, 12]]));
        for command in
            ["results", "results --compare robust none", "results --examples", "cost", "report", "export --bundle b"]
        {
            project.expect(0, command);
        }
        let status = project.expect(0, "status").out;
        assert!(status.contains("22 of 22 shards done"), "{status}");
    }
}
