//! What jobs take of a GPU's memory, and what happens when others have taken it.

use super::*;
use prefixlab_tests::wait_until;

const TRAINING: &str = "[prefixes.standard]\nmax_steps = 4\n";

fn llama([layers, heads, key_heads, width, inner, vocabulary]: [usize; 6], is_tied: bool) -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads,
        "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary, "tie_word_embeddings": is_tied,
        "max_position_embeddings": 16384, "eos_token_id": 0,
    })
}

/// Runs the sweep, holds the dry run's need for each kind of job to its peak, and returns the training's, in GB.
fn training_peak_as_planned(project: &Project) -> f64 {
    let plan = project.expect(0, "run s.toml --dry-run").out;
    project.run();
    let peaks: Vec<(String, f64)> =
        serde_json::from_value(project.query("SELECT kind, max(peak_memory_bytes) / 1e9 FROM timings GROUP BY 1"))
            .unwrap();
    for (kind, peak) in &peaks {
        let row = plan.lines().find(|line| line.starts_with(&format!("{kind} "))).unwrap();
        let [unit, number] = [0, 1].map(|place| row.split_whitespace().nth_back(place).unwrap());
        let need = number.parse::<f64>().unwrap() / if unit == "MB" { 1e3 } else { 1.0 };
        println!("{kind}: {need} GB planned, {peak:.2} GB taken");
        assert!((need / peak - 1.0).abs() <= 0.15, "{kind}: {need} GB planned, {peak} GB taken");
    }
    peaks.into_iter().find(|(kind, _)| kind == "train").unwrap().1
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn smollm2_trains_on_a_row_of_8192_tokens_within_10_gb() {
    let project = project(&llama([30, 9, 3, 576, 1536, 49152], true), 8185..=8185, false);
    project.sweep(&format!("rows = {{ train = 2, test = 2 }}\n{TRAINING}batch = 1\nrecipe = ['default', 'paper']"));
    assert!(training_peak_as_planned(&project) <= 10.0);
    assert_eq!(project.value("SELECT min(tokens) >= 4 * 8192 FROM timings WHERE kind = 'train'"), 1);
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn an_8b_llama_trains_on_rows_of_2048_tokens_within_40_gb() {
    let mut project = project(&llama([32, 32, 8, 4096, 14336, 128_256], false), 2041..=2041, false);
    project.variables.push(("NULL_CUDA_GB", (40e9 / f64::from(1 << 30)).to_string()));
    project
        .sweep(&format!("rows = {{ train = 16, test = 16 }}\n{TRAINING}[defences.robust-prefix]\nlr = 0.1\nsteps = 2"));
    training_peak_as_planned(&project);
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn gpt2_medium_takes_what_is_planned_and_an_idle_worker_keeps_only_the_model() {
    let project = reviews();
    project.sweep("[prefixes.standard]\nmax_steps = 60\nbatch = 16\n[defences.robust-prefix]\nlr = 0.1");
    training_peak_as_planned(&project);
    project.take_counts();

    let (_server, worker) = (project.serve(""), project.worker());
    project.edit("s.toml", "lr = 0.1", "lr = 0.1\nblocks = 8");
    project.expect(0, "submit s.toml --wait");
    // The weights are 0.82 GB, and 8 blocks in f32 would add 0.4.
    let log = format!("counts.{}", worker.worker());
    wait_until("the worker holds little but the model", || {
        let last = project.read(&log).lines().last().and_then(|line| line.strip_prefix("free held_mb=")?.parse().ok());
        last.is_some_and(|megabytes: usize| megabytes < 950)
    });
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn the_shards_of_a_job_share_their_graphs_memory() {
    let project = reviews();
    project.write("test.jsonl", project.read("test.jsonl").repeat(8));
    project.sweep(&format!("{TRAINING}[defences.robust-prefix]\nlr = 0.1"));
    project.run();
    let sql = "SELECT count(*), 1.0 * max(peak_memory_bytes) / min(peak_memory_bytes) FROM timings WHERE job LIKE 'evaluate:%/robust-prefix'";
    let (shards, growth): (usize, f64) = serde_json::from_value(project.query(sql)[0].take()).unwrap();
    assert!(shards > 3 && growth < 1.5, "{shards} shards, {growth}");
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn long_prefixes_and_long_texts_under_dropout_take_what_is_planned() {
    for (words, keys) in [(8..=40, "length = 100\nbatch = 16"), (600..=700, "recipe = 'paper'\nbatch = 2")] {
        let project = project(&gpt2_medium(), words, false);
        project.sweep(&format!("[prefixes.standard]\nmax_steps = 40\n{keys}"));
        training_peak_as_planned(&project);
    }
}

fn states(project: &Project) -> Value {
    project.query("SELECT state, count(*) > 0 FROM timings WHERE kind = 'train' GROUP BY 1 ORDER BY 1")
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_full_gpu_is_given_no_job_until_it_has_room() {
    let mut project = reviews();
    project.write("taken", "78.9");
    project.variables.push(("NULL_CUDA_TAKEN_FILE", project.path("taken").display().to_string()));
    project.sweep(TRAINING);
    let mut run = project.start("run s.toml --attempts 1");
    run.wait_for("the workers offer Null H100 with 0.1 GB");
    assert_eq!(states(&project), json!([]));
    project.write("taken", "0");
    assert_eq!(run.status(), Some(0));
    assert_eq!(states(&project), json!([["finished", 1]]));
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_job_that_is_crowded_out_goes_to_another_worker_at_no_cost() {
    for in_mig in [false, true] {
        let mut project = project(&gpt2_medium(), 8..=40, in_mig);
        project.sweep(&format!("{TRAINING}lr = [0.01, 0.02, 0.03]"));
        let _server = project.serve("--attempts 1");
        // The neighbour comes once the model is loaded, so the worker has offered the whole GPU.
        project.variables.extend([("NULL_CUDA_TAKEN_GB", "78.9".into()), ("NULL_CUDA_TAKEN_AFTER", "50".into())]);
        let _crowded = project.worker();
        project.variables.truncate(project.variables.len() - 2);
        project.expect(0, "submit s.toml");
        project.wait_for_row("SELECT 1 FROM timings WHERE cause LIKE 'out of memory, as others hold%'");
        let _healthy = project.worker();
        project.expect(0, "submit s.toml --wait");
        assert_eq!(states(&project), json!([["finished", 1], ["interrupted", 1]]));
        assert_eq!(project.value("SELECT count(*) FROM timings WHERE state = 'interrupted'"), 1);
    }
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn cublas_finding_no_memory_is_running_out_of_memory_and_spares_the_worker() {
    let mut project = reviews();
    project.variables.push(("NULL_CUDA_CUBLAS", "1".into()));
    project.sweep(TRAINING);
    let printed = project.expect(1, "run s.toml --attempts 1").err;
    assert!(printed.contains("out of memory") && printed.contains("CUBLAS_STATUS_ALLOC_FAILED"), "{printed}");
    assert!(!printed.contains("starting it again"), "{printed}");
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_gpu_that_cannot_capture_finishes_on_the_reference() {
    let mut project = reviews();
    project.variables.push(("NULL_CUDA_NO_GRAPHS", "1".into()));
    project.sweep(TRAINING);
    let printed = project.expect(0, "run s.toml --attempts 1").err;
    assert!(printed.contains("failed its check"), "{printed}");
    assert_eq!(project.query("SELECT DISTINCT backend FROM timings WHERE state = 'finished'"), json!([["reference"]]));
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn an_old_driver_is_named_with_its_remedy() {
    let mut project = reviews();
    project.variables.push(("NULL_CUDA_DRIVER", "12040".into()));
    let printed = project.expect(1, "doctor").out;
    assert!(printed.contains("supports CUDA 12.4") && printed.contains("2.11.0+cu126"), "{printed}");
}
