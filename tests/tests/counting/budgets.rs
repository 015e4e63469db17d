//! On short texts a GPU waits for the host, so what counts is how often the host calls it and waits for it.

use super::*;
use prefixlab_tests::gpu::Stretch;

/// What a sweep of `tables` asks of the GPU. It must have run on the back end that `graphs` names.
fn stretches(project: &Project, graphs: bool, tables: &str) -> Vec<Stretch> {
    let backend = if graphs { "cuda" } else { "cuda-eager" };
    project.sweep(tables);
    let printed = Project::output(project.command("run s.toml").env("PREFIXLAB_GPU_BACKEND", backend));
    assert_eq!(printed.status, Some(0), "{}", printed.err);
    assert_eq!(project.value("SELECT group_concat(DISTINCT backend) FROM timings"), backend);
    std::fs::remove_dir_all(project.path("lab")).unwrap();
    Stretch::all(&project.take_counts())
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_training_step_and_a_scoring_keep_to_their_launches() {
    const STEPS: usize = 10;
    let project = reviews();
    for (keys, budget) in [("batch = 4", 900), ("batch = 16", 900), ("recipe = 'paper'", 1200)] {
        let table = format!("[prefixes.standard]\n{keys}\nmax_steps = {STEPS}\neval_every = {STEPS}");
        let all = stretches(&project, false, &table);
        // A wait inside the steps would cut them into stretches that fail the lower bound.
        let launches = all.iter().map(Stretch::launches).max().unwrap() / STEPS;
        println!("{keys}: {launches} launches in a step");
        assert!((budget * 3 / 4..=budget).contains(&launches), "{keys}: {launches}");

        let scoring = all.iter().rfind(|stretch| stretch.count("gemms") > 0).unwrap();
        println!("{} launches to score 128 rows", scoring.launches());
        assert!(scoring.launches() <= 350 && scoring.count("gflop16") > 2000, "{scoring:?}");
    }
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_replayed_training_step_takes_a_few_calls_and_no_wait() {
    // The shapes that occur have their graphs well before the last third of the steps.
    const STEPS: usize = 160;
    let project = reviews();
    for table in [
        "[prefixes.standard]",
        "[prefixes.standard]\nrecipe = 'paper'\nbatch = 4",
        "[prefixes.adversarial]\nrecipe = 'paper'\nbatch = 4\npgd_steps = 10",
        "[prefixes.standard]\nrecipe = 'paper'\nbatch = 12\ntogether = true\nlr = [1e-5, 2e-5, 3e-5]",
    ] {
        let all = stretches(&project, true, &format!("{table}\nmax_steps = {}\neval_every = {STEPS}", 3 * STEPS));
        // Each step replays the graph of its one pack and that of its optimiser.
        let replayed = all.iter().filter(|stretch| stretch.count("graphs") >= 2 * STEPS);
        let calls = replayed.map(Stretch::calls).min().unwrap_or_else(|| panic!("{table}: {all:?}")) / STEPS;
        println!("{table:?}: {calls} calls in a step");
        assert!(calls <= 30, "{table}: {calls}");
    }
}

#[test]
#[ignore = "`make check-gpu` runs it"]
fn a_replayed_tuning_step_takes_a_few_calls_and_no_wait() {
    let project = reviews();
    let [(few_calls, few_waits), (more_calls, more_waits)] = [10, 110].map(|steps| {
        let tables = format!("[prefixes.standard]\nmax_steps = 1\n[defences.robust-prefix]\nlr = 0.1\nsteps = {steps}");
        let all = stretches(&project, true, &tables);
        (all.iter().map(Stretch::calls).sum::<usize>(), all.len())
    });
    println!("{} calls in a tuning step", (more_calls - few_calls) / 100);
    assert!((100..=100 * 30).contains(&(more_calls - few_calls)) && more_waits == few_waits);
}
