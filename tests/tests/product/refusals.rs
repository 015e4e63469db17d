use super::QUICK;
use prefixlab_models::tensor_file::{self, Array};
use prefixlab_tests::Project;
use std::io::{Read, Write};

#[track_caller]
fn assert_refused(project: &Project, expected: &str) {
    let printed = project.expect(2, "run s.toml");
    assert!(printed.err.contains(expected), "{}", printed.err);
    assert!(printed.out.is_empty() && !project.path("lab").exists());
}

#[test]
fn bad_input_is_refused_before_any_job_starts() {
    let prefix = Array { shape: vec![10, 100], values: vec![0.0; 1000] };
    let prefix = tensor_file::write(&[("prompt_embeddings".into(), prefix)].into(), &()).unwrap();
    let cases = [
        ("s.toml", "max_steps", "maxsteps", "s.toml, line 11: unknown key `maxsteps`; did you mean `max_steps`?"),
        ("s.toml", "dev.jsonl", "val.jsonl", "cannot open val.jsonl"),
        ("test.jsonl", "\"positive\"", "\"neutral\"", "test.jsonl, line 2: unknown label \"neutral\""),
        (
            "s.toml",
            "[prefixes",
            "[prefixes.file]\npath = 'p.safetensors'\n[prefixes",
            "expected [length, 288] (3 layers x 2 x 48), found [10, 100]",
        ),
        ("s.toml", "'model'", "'./modle'", "there is no model folder at ./modle"),
        ("s.toml", "'model'", "'nobody/nothing'", "HF_HUB_OFFLINE is set"),
        ("s.toml", "lr = 0.1", "length = 120", "leave no room for text"),
        ("s.toml", "seed = 1", "time_on = 'H100'", "needs a device named \"H100\""),
    ];
    for (file, from, to, expected) in cases {
        let project = Project::default();
        project.write("p.safetensors", &prefix);
        project.sweep(QUICK);
        project.edit(file, from, to);
        assert_refused(&project, expected);
    }
}

#[test]
fn a_model_that_the_hub_lacks_or_cannot_give_is_refused() {
    for (reply, expected) in [
        ("HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n", "check the name"),
        ("", "the hub cannot be reached"),
    ] {
        let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut project = Project::default();
        project.variables =
            vec![("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()))];
        std::thread::spawn(move || {
            for mut caller in hub.incoming().flatten() {
                let _ = caller.read(&mut [0; 4096]).and_then(|_| caller.write_all(reply.as_bytes()));
            }
        });
        project.sweep(QUICK);
        project.edit("s.toml", "'model'", "'nobody/nothing'");
        assert_refused(&project, expected);
    }
}

#[test]
fn a_prefix_trained_on_other_weights_is_refused() {
    let project = Project::default();
    project.sweep(QUICK);
    project.run();
    let trained = project.value("SELECT prefix_file FROM costs");
    std::fs::rename(project.path("lab"), project.path("old")).unwrap();
    prefixlab_models::tiny::Tiny { seed: 2, ..Default::default() }.write(&project.path("model")).unwrap();
    project.sweep(&format!("[prefixes.file]\npath = 'old/{}'", trained.as_str().unwrap()));
    assert_refused(&project, "made on other weights: expected");
}

#[test]
fn a_query_can_only_read() {
    let project = Project::default();
    assert!(project.expect(2, "results").err.contains("there is no lab at lab"));
    project.sweep(QUICK);
    project.run();
    let writes = [
        "DELETE FROM cells",
        "SELECT 1; DELETE FROM cells",
        "PRAGMA journal_mode = OFF",
        "VACUUM INTO 'copy.db'",
        "ATTACH 'copy.db' AS copy",
    ];
    for sql in writes {
        assert!(project.try_query(sql).unwrap_err().contains("may only read"), "{sql}");
    }
    assert!(project.value("SELECT count(*) FROM results") == 1 && !project.path("copy.db").exists());
    assert!(project.try_query("SELECT nonsense FROM results").unwrap_err().contains("no such column: nonsense"));
    assert!(project.expect(2, "results other").err.contains("no sweep `other`"));
}
