use super::*;
use prefixlab_models::tiny::Tiny;
use prefixlab_tests::gpu::stand_in;
use serde_json::json;

#[test]
fn memory_levels_off_over_twenty_jobs_that_finish_or_are_cancelled() {
    let project = Project::default();
    let _processes = (project.serve(""), project.worker());
    let table = "[prefixes.adversarial]\nrecipe = 'paper'\npgd_steps = 2\neval_every = 10";
    for round in 1..=10 {
        project.sweep(&format!("{table}\nlr = {round}e-5\nmax_steps = 100000000"));
        project.expect(0, "submit s.toml");
        project.wait_for_row("SELECT 1 FROM logs WHERE text LIKE '%step 10:%'");
        project.expect(0, "cancel s");
        project.edit("s.toml", "100000000", "10");
        project.expect(0, "submit s.toml --wait");
    }
    let peaks = project.query("SELECT peak_memory_bytes FROM all_costs");
    let peak = |round: usize| peaks[round][0].as_f64().unwrap();
    assert!(peak(9) < 1.03 * peak(4) && peak(9) < 1.15 * peak(0), "{peaks}");
}

#[test]
fn running_out_of_memory_names_the_setting_to_lower_and_the_next_job_runs() {
    let project = Project::default();
    // A token's activations take 260 kB in each block.
    Tiny { inner: 65536, width: 16, ..Tiny::default() }.write(&project.path("model")).unwrap();
    let tables = "rows = { train = 40, dev = 2 }\n[prefixes.standard]\nmax_steps = 1\n";
    project.sweep(&format!("{tables}batch = 1"));
    let in_f32 = || project.edit("s.toml", "seed = 1", "precision = 'f32'");
    in_f32();
    let (_server, worker) = (project.serve("--attempts 1"), project.worker());
    project.write_rows("test.jsonl", &prefixlab_models::tiny::reviews(2, 3));
    project.expect(0, "submit s.toml --wait");

    let id = worker.worker();
    let used = 1024 * procfs::process::Process::new(id as i32).unwrap().status().unwrap().vmdata.unwrap();
    let limit = libc::rlimit { rlim_cur: used + (400 << 20), rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointers are to a live local and null.
    assert_eq!(unsafe { libc::prlimit(id as i32, libc::RLIMIT_DATA, &limit, std::ptr::null_mut()) }, 0);
    project.write_rows("test.jsonl", &prefixlab_models::tiny::reviews(160, 3));
    project.sweep(&format!("{tables}batch = 40\n[defences.robust-prefix]\nlr = 0.1\nsteps = 1\nbatch = [160, 2]"));
    in_f32();
    let printed = project.expect(1, "submit s.toml --wait").err;
    assert!(printed.contains("out of memory; lower `pack_tokens`"), "{printed}");
    project.edit("s.toml", "precision", "pack_tokens = 128\nprecision");
    let printed = project.expect(1, "submit s.toml --wait").err;
    assert!(printed.contains("lower the defence's `batch`"), "{printed}");
    assert_eq!(
        project.query("SELECT variant, settings ->> '$.prefix.batch' FROM results"),
        json!([["", 40], ["robust-prefix.batch=2", 40]])
    );
    assert_eq!(worker.worker(), id);
}

#[test]
fn only_visible_gpus_are_used_and_a_missing_one_is_an_error() {
    let project = Project::default();
    project.sweep("[prefixes.standard]\nmax_steps = 5");
    // Only the driver, so that no worker can start on these GPUs.
    std::fs::copy(stand_in("computing/libcuda.so.1"), project.path("libcuda.so.1")).unwrap();
    let with = |visible: &str, options: &str| {
        let mut command = project.command(&format!("run s.toml {options}"));
        Project::output(command.env("LD_LIBRARY_PATH", project.path("")).env("CUDA_VISIBLE_DEVICES", visible))
    };
    assert!(with("1,3", "--dry-run").out.contains("on 2 x Stand-in GPU 1"));
    assert!(with("1,3", "--dry-run --device cuda:1").out.contains("on 1 x Stand-in GPU 3"));
    assert!(with("", "--dry-run").out.contains("(CPU x"));
    let refusals = [
        ("1,3", "--device cuda:2", "2 GPUs are visible"),
        ("", "--device cuda", "0 GPUs are visible"),
        ("7", "", "no GPU is visible"),
        ("0", "", "cannot work"),
    ];
    for (visible, options, expected) in refusals {
        let printed = with(visible, options);
        assert!(printed.status == Some(2) && printed.err.contains(expected), "{}", printed.err);
    }
    assert_eq!(project.query("SELECT * FROM timings"), json!([]));
}
