//! The whole product with `--device cuda:0`, on a GPU that is made of the CPU.

use itertools::Itertools;
use prefixlab_models::tiny::{self, Tiny};
use prefixlab_tests::{Project, gpu::stand_in, signal};
use serde_json::{Value, json};

/// Every kind of job, with packs of every form.
const EVERY_KIND: &str = "
    rows = { train = 160, dev = 8, test = 16 }
    [prefixes.standard]
    lr = [0.02, 0.05]
    batch = 24
    max_steps = 8
    eval_every = 4
    together = true
    select = 'best'
    [prefixes.adversarial]
    recipe = 'paper'
    lr = 0.001
    batch = [4, 128]
    max_steps = 3
    pgd_steps = 2
    radius = 0.1
    only = { attack = 'clean', defence = 'none' }
    [attacks.textbugger]
    max_queries = 40
    [attacks.rewrite]
    only = { defence = 'none' }
    [attacks.uat]
    epochs = 1
    rows = 4
    beam = 1
    [attacks.adaptive]
    method = 'pwws'
    threat = ['adaptive', 'query']
    test_rows = 4
    max_queries = 6
    only = { defence = ['none', 'robust'] }
    [defences.robust]
    method = 'robust-prefix'
    lr = 0.02
    steps = 4
    batch = [1, 8]
    [defences.controlled]
    method = 'robust-prefix'
    grid = [0.02]
    batch = 8
    steps = 3
    controls = true
    [defences.fixed-robust-prefix]
    lr = 0.02
    rows = 8
";

fn project(architecture: &'static str, precision: &str, tables: &str) -> Project {
    let project = Project::default().with_computing_gpu();
    Tiny { architecture, head_width: 16, ..Tiny::default() }.write(&project.path("model")).unwrap();
    project.sweep(tables);
    project.edit("s.toml", "seed = 1", &format!("precision = '{precision}'"));
    project
}

/// Texts and counts must be equal, and other numbers close.
#[track_caller]
fn assert_agree(found: &Value, expected: &Value, tolerance: f64) {
    let agree = |(found, expected): (&Value, &Value)| match (found.as_f64(), expected.as_f64()) {
        (Some(a), Some(b)) if found.is_f64() && expected.is_f64() => (a - b).abs() <= tolerance,
        _ => found == expected,
    };
    let cells = |row: &Value| row.as_array().unwrap().clone();
    assert_eq!(cells(found).len(), cells(expected).len());
    let rows = cells(found).into_iter().zip(cells(expected));
    let differing = rows.filter(|(found, expected)| !cells(found).iter().zip_eq(&cells(expected)).all(agree));
    let differing = differing.map(|(found, expected)| format!("{found}, not {expected}")).join("\n");
    assert!(differing.is_empty(), "{differing}");
}

fn predictions(project: &Project, device: &str) -> Value {
    let printed = project.expect(0, &format!("predict texts --prefix standard --defence controlled --device {device}"));
    assert!(!printed.err.contains("warning"), "{}", printed.err);
    let rows = printed.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    rows.map(|row| json!([row["label"], row["confidence"].as_f64().unwrap()])).collect()
}

#[test]
fn the_stand_in_catches_the_mistakes_that_it_is_there_for() {
    let printed = Project::output(&mut Project::default().program(stand_in("selftest")));
    assert_eq!(printed.status, Some(0), "{}{}", printed.out, printed.err);
}

#[test]
fn every_kind_of_job_and_predict_give_the_cpus_results() {
    let queries = [
        "SELECT job, row, predicted, confidence, text, trigger_text, status, queries FROM predictions ORDER BY job, row",
        "SELECT job, variant, step, train_loss, dev_loss FROM curves ORDER BY 1, 2, 3",
        "SELECT job, control, setting, accuracy FROM controls ORDER BY 1, 2, 3",
    ];
    for architecture in ["gpt2", "qwen3"] {
        let [on_the_cpu, on_the_gpu] = ["cpu", "cuda:0"].map(|device| {
            let project = project(architecture, "f32", EVERY_KIND);
            project.expect(0, &format!("run s.toml --threads 1 --device {device}"));
            project
        });
        queries.iter().for_each(|sql| assert_agree(&on_the_gpu.query(sql), &on_the_cpu.query(sql), 1e-3));
        assert_eq!(
            on_the_gpu.value("SELECT group_concat(kind, ' ') FROM (SELECT DISTINCT kind FROM timings ORDER BY 1)"),
            "attack choose collect evaluate explain prepare rewrite select time train"
        );
        let backends = "SELECT DISTINCT backend, device LIKE 'Stand-in GPU _' FROM timings WHERE tokens > 0";
        assert_eq!(
            [on_the_cpu.query(backends), on_the_gpu.query(backends)],
            [json!([["cpu", 0]]), json!([["cuda", 1]])]
        );

        let texts: Vec<_> = tiny::reviews(20, 9).into_iter().map(|(text, _)| text).collect();
        on_the_gpu.write("texts", texts.join("\n"));
        assert_agree(&predictions(&on_the_gpu, "cuda:0"), &predictions(&on_the_gpu, "cpu"), 1e-3);
    }
}

#[test]
fn a_training_that_is_stopped_and_resumed_ends_where_an_unbroken_one_does() {
    let tables = "[prefixes.standard]\nmax_steps = 300\neval_every = 20\ndropout = true\n";
    let [unbroken, resumed] = [(); 2].map(|()| project("gpt2", "bf16", tables));
    unbroken.run();
    let mut run = resumed.start("run s.toml --threads 1");
    resumed.wait_for_row("SELECT 1 FROM logs WHERE text LIKE '%step 20:%'");
    signal(run.id(), libc::SIGINT);
    assert_eq!(run.status(), Some(130));
    resumed.run();
    assert_eq!(resumed.value("SELECT count(*) FROM logs WHERE text LIKE 'resumed%'"), 1);
    assert_eq!(resumed.findings(), unbroken.findings());
}

#[test]
fn a_wrong_kernel_is_caught_by_the_worker_and_by_doctor_and_the_reference_takes_over() {
    let in_bf16 = ["flash-mask", "flash-scale", "flash-gradient", "no-flash", "efficient-bias", "efficient-gradient"];
    let faults = in_bf16.into_iter().chain(["efficient-mask", "segment-sum", "stale-graph"]);
    let tables = "[prefixes.standard]\nmax_steps = 4\nbatch = 40";
    let mut on_the_reference = project("gpt2", "bf16", tables);
    assert!(on_the_reference.expect(0, "doctor").out.contains("the back end `cuda` is within"));
    on_the_reference.variables.push(("PREFIXLAB_GPU_BACKEND", "reference".into()));
    on_the_reference.run();

    for fault in faults {
        let mut project = project("gpt2", "bf16", tables);
        project.variables.push(("STAND_IN_FAULT", fault.into()));
        assert!(project.run().err.contains("fast back end failed its check"), "{fault}");
        assert_eq!(
            project.query("SELECT DISTINCT backend, device FROM timings"),
            json!([["reference", "Stand-in GPU 0 (reference)"]])
        );
        assert_eq!(project.findings(), on_the_reference.findings(), "{fault}");
        assert!(project.expect(1, "doctor").out.contains("fast back end failed its check"), "{fault}");
    }
}

#[test]
fn less_memory_never_changes_a_result_and_pack_tokens_makes_another_job() {
    let tables = "[prefixes.standard]\nmax_steps = 2\nbatch = 200";
    let [roomy, mut tight] = [(); 2].map(|()| project("gpt2", "f32", tables));
    for project in [&roomy, &tight] {
        // The training's one pack then keeps 0.5 GB.
        Tiny { inner: 16384, width: 16, ..Tiny::default() }.write(&project.path("model")).unwrap();
    }
    roomy.run();
    tight.variables.push(("STAND_IN_MB", "800".into()));
    let refusal = tight.expect(2, "run s.toml").err;
    assert!(refusal.contains("with 0.7 GB; change") && refusal.contains("`pack_tokens`"), "{refusal}");

    tight.edit("s.toml", "precision", "pack_tokens = 128\nprecision");
    tight.run();
    let [key, losses] = ["SELECT key FROM timings WHERE kind = 'train'", "SELECT train_loss, dev_loss FROM curves"];
    assert_ne!(tight.value(key), roomy.value(key));
    assert_agree(&tight.query(losses), &roomy.query(losses), 1e-4);
}

#[test]
fn a_gpu_that_cannot_be_used_is_an_error_with_its_cause_and_remedy() {
    for (variable, value, expected) in [
        ("STAND_IN_INIT_ERROR", "803", "(CUDA error 803); check `nvidia-smi`"),
        (
            "STAND_IN_FAULT",
            "no-kernel-image",
            "needs compute capability 7.5 (Turing) or later; for an older GPU, install",
        ),
        ("PREFIXLAB_GPU_BACKEND", "fast", "must be one of cuda, cuda-eager, reference"),
    ] {
        let mut project = project("gpt2", "f32", "[prefixes.standard]\nmax_steps = 1");
        project.variables.push((variable, value.into()));
        let (run, doctor) = (project.expect(2, "run s.toml").err, project.expect(1, "doctor").out);
        assert!(run.contains(expected) && doctor.contains(expected), "{run}\n{doctor}");
        assert!(!doctor.contains("frame #") && !doctor.contains("pip install torch"), "{doctor}");
        project.expect(0, "run s.toml --device cpu --threads 1");
    }
}

#[test]
fn an_install_of_cuda_that_fails_leaves_the_libtorch_that_was_there() {
    let project = Project::default();
    project.write("Makefile", include_str!("../../../Makefile"));
    project.write(".tools/libtorch/small", "");
    let printed = Project::output(project.program("make").args(["build", "TORCH=full", "PYTHON=false"]));
    assert!(printed.status != Some(0) && printed.err.contains("Nothing was changed"), "{}", printed.err);
    assert!(project.path(".tools/libtorch/small").exists());
}
