//! Whole jobs, on a mock.

use super::mock::{MockWorker, TOKENIZER, examples};
use super::*;
use crate::defences::step_size::{ChooseStep, Trial};
use crate::defences::{AnyDefence, Stack};
use crate::job::{Job, ScoredShards};
use crate::jobs::{AnyJob, attack::AttackRows, select::Select, train::Train, worst_case::WorstCase};
use crate::keys::Source;
use crate::list::Method;
use crate::model::ModelInput;
use crate::planning::graph;
use itertools::Itertools;
use prefixlab_core::rows::Position;
use prefixlab_core::spec;
use serde_json::{Value, json};

const WORDS: [&str; 6] = ["superb", "lovely", "great", "story", "music", "acting"];

/// Each intact word of the list counts for the gold class, so an attack must spoil all of them but one.
fn by_words(text: &str) -> f32 {
    0.4 * WORDS.iter().filter(|word| text.contains(*word)).count() as f32 - 0.6
}

fn right(rows: &[Scored]) -> usize {
    rows.iter().filter(|row| row.is_correct()).count()
}

fn robust(worker: &MockWorker, batch: usize) -> Stack {
    let fitted = json!([worker.put::<()>(&0), { "given": 0.1 }]);
    let settings = json!({ "method": "robust-prefix", "steps": 1, "batch": batch, "centre": "batch", "blocks": 1, "share": 0.9, "fitted": fitted });
    worker.stack(json!([settings]))
}

fn read<T: serde::Serialize>(methods: &[Method<T>], name: &str, text: &str) -> Value {
    let mut keys = Source { path: "s.toml".as_ref(), text }.root().unwrap();
    json!((Method::find(methods, name, &mut keys).unwrap().read)(keys).unwrap())
}

#[test]
fn the_example_attack_is_read_from_its_keys_and_runs_as_a_job() {
    let (worker, attack) = (MockWorker::new(by_words), read(AnyAttack::METHODS, "drop-words", "most_words = 2"));
    let rows = worker.rows(&["a superb story with music", "superb lovely great story music"]);
    let found = worker.result(&worker.attack(&worker.stack(json!([])), &attack, &rows, &Vec::new()));
    assert_eq!(
        found.iter().map(|row| (tokens(row.text()).len(), row.is_correct())).collect_vec(),
        [(3, false), (5, true)]
    );
}

#[test]
fn the_example_defence_changes_what_the_model_reads_and_that_is_recorded() {
    let worker = MockWorker::new(by_words);
    let rows = worker.rows(&["Superb STORY", "superb story"]);
    let seen = |defences| {
        let rows = worker.read_rows(&worker.evaluate(&worker.stack(defences), &rows));
        rows.into_iter().map(|row| (row.is_correct(), row.defended_text)).collect_vec()
    };
    assert_eq!(seen(json!([])), [(false, None), (true, None)]);
    assert_eq!(
        seen(json!([read(AnyDefence::METHODS, "lowercase", "")])),
        [(true, Some("superb story".into())), (true, None)]
    );
}

#[test]
fn the_recommended_defence_mends_what_is_broken_and_leaves_correct_text_as_it_is() {
    let worker = MockWorker::new(|text| text.len() as f32 / 100.0);
    let training = "the film was better than most . its look is good , now it is hot and many book the superb story";
    let counts = worker.put::<()>(&crate::text::vocabulary::count_words([training; 8].into_iter(), Vec::new()));
    let mut settings = read(AnyDefence::METHODS, "recommended", "");
    settings["parts"].as_array_mut().unwrap().iter_mut().for_each(|part| part["counts"] = json!(counts));
    let verdicts =
        |defences, texts: &[&str]| worker.read_rows(&worker.evaluate(&worker.stack(defences), &worker.rows(texts)));
    let correct = [
        "The film was not great.",
        "It wasn't good, and it isn’t now.",
        "I was never happy with it.",
        "Mary was the host, with Priya.",
        "I won't book it.",
        "The service was broken.",
        "nobody would look at www.flim.com",
    ];
    assert_eq!(verdicts(json!([settings]), &correct), verdicts(json!([]), &correct));
    assert_eq!(
        verdicts(json!([settings]), &["the sùperb sto ry was btter"])[0].defended_text.as_deref(),
        Some("the superb story was better")
    );
}

#[test]
fn a_job_survives_the_plan_and_its_models_are_found_in_it() {
    let worker = MockWorker::new(by_words);
    let job = worker.attack(&robust(&worker, 8), &json!({ "method": "pwws" }), &worker.rows(&["a"]), &Vec::new());
    let node = graph::node(&job).unwrap();
    let joined = spec::join(&node.spec, |name| node.inputs.get(name).cloned()).unwrap();
    assert_eq!(json!(serde_json::from_value::<AnyJob>(joined.clone()).unwrap()), json!(AnyJob::from(job.clone())));
    assert!(spec::join(&node.spec, |_| None).unwrap_err().to_string().contains("lacks its input"));

    let other = ModelInput { config: worker.put(&1), ..job.stack.victim.model.clone() };
    let models = ModelInput::all_in(&json!([joined, { "masked": other }, other]));
    assert!(models.len() == 2 && models.contains(&other) && models.contains(&job.stack.victim.model));
}

#[test]
fn no_program_starts_on_a_worker_that_has_not_agreed() {
    let (worker, program) =
        (MockWorker::new(by_words), json!({ "command": ["true"], "files": [], "hashes": [], "timeout": 1 }));
    let attack = json!({ "method": "command", "command": "true", "program": program });
    let job = worker.attack(&worker.stack(json!([])), &attack, &worker.rows(&["superb story"]), &Vec::new());
    assert!(
        job.outline().reaches_outside && worker.run::<()>(&job).unwrap_err().to_string().contains("--allow-commands")
    );
}

#[test]
fn the_adaptive_attack_takes_back_what_tuning_wins_against_static_texts() {
    // The more of a batch is misspelt, the further tuning moves it back, so the boundary recedes from the attack.
    let offset = |batch: &[String]| 0.3 + 0.02 * batch.iter().map(|text| 1.8 - by_words(text)).sum::<f32>();
    let worker = MockWorker { offset, ..MockWorker::new(|text| by_words(text) - 0.8) };
    let (texts, attack) = (
        WORDS.iter().permutations(6).take(16).map(|it| it.into_iter().join(" ")).collect_vec(),
        json!({ "method": "textbugger" }),
    );
    let (stack, rows) = (robust(&worker, 8), worker.rows(&texts.iter().map(String::as_str).collect_vec()));
    let replayed = worker.replayed(&stack, &attack, &rows);
    assert_eq!(right(&worker.read_rows(&replayed)), 16);

    let job = worker.attack(&stack, &attack, &rows, &replayed);
    let found = worker.result(&job);
    assert_eq!((right(&found), right(&worker.result(&AttackRows { is_exact: true, ..job.clone() }))), (0, 0));
    // The verdicts are those of the real defence on each batch.
    for batch in found.iter().cloned().into_group_map_by(|row| row.batch.unwrap()).into_values() {
        assert_eq!(
            worker
                .read_rows(&worker.evaluate(&stack, &vec![worker.put(&batch)]))
                .iter()
                .map(|row| &row.probabilities)
                .collect_vec(),
            batch.iter().map(|row| &row.probabilities).collect_vec()
        );
    }
    let starved = worker.result(&AttackRows { max_queries: Some(5), ..job });
    assert!(
        starved
            .iter()
            .map(outcome)
            .all(|it| (it.status, it.queries, it.remark) == (Status::Failed, 5, Some(Remark::OutOfQueries)))
    );
}

#[test]
fn an_adaptive_trigger_meets_the_defence_as_text_and_leaves_the_place_that_it_guards() {
    let worker = MockWorker::new(|text| if text.contains("awful") { -2.0 } else { 2.0 });
    let found = worker.put::<()>(&json!({ "ids": TOKENIZER.encode(" awful").unwrap(), "was_improving": true }));
    let attack = |position: Option<Position>| json!({ "method": "uat", "found": [found, found], "position": position });
    let (stack, rows) = (
        worker.stack(json!([{ "method": "crop", "drop": [2], "rare": 0 }])),
        worker.rows(&["the movie was really quite superb"]),
    );
    let replayed = worker.replayed(&stack, &attack(Some(Position::Start)), &rows);
    assert_eq!(right(&worker.read_rows(&replayed)), 1);

    let row = worker.result(&worker.attack(&stack, &attack(None), &rows, &replayed)).remove(0);
    assert_eq!((row.is_correct(), outcome(&row).position), (false, Position::Middle));
    assert_eq!(row.defended_text.as_deref(), Some("the movie was awful really quite superb"));
    let held = worker.result(&worker.attack(&stack, &attack(Some(Position::Start)), &rows, &replayed)).remove(0);
    assert_eq!((held.is_correct(), outcome(&held).remark), (true, Some(Remark::Unconverged)));
}

/// Rows of which those at `wrong` are misclassified.
fn verdicts(worker: &MockWorker, count: usize, wrong: std::ops::Range<usize>) -> ScoredShards {
    let row = |(place, example): (usize, Example)| Scored {
        probabilities: vec![f32::from(!wrong.contains(&place)), 0.5],
        ..example.into()
    };
    vec![worker.put(&examples(&vec![""; count]).into_iter().enumerate().map(row).collect_vec())]
}

/// Each trial is the clean rows that are wrong, and how many attacked ones are. The step sizes are 0, 1, 2 and so on.
fn choose(rows: usize, max_clean_drop: f64, trials: &[(std::ops::Range<usize>, Option<usize>)]) -> (usize, String) {
    let worker = MockWorker::new(by_words);
    let trials = trials.iter().zip(0..).map(|((wrong, fooled), lr)| Trial {
        lr: lr.into(),
        clean: verdicts(&worker, rows, wrong.clone()),
        attacked: fooled.iter().map(|&fooled| verdicts(&worker, rows, 0..fooled)).collect(),
    });
    let records = worker.run::<()>(&ChooseStep { trials: trials.collect(), max_clean_drop }).unwrap().1;
    (records.choice.unwrap(), records.notes.iter().map(|note| &note.text).join(" "))
}

#[test]
fn robustness_is_bought_only_within_the_clean_budget() {
    let curve = [(0..44, Some(930)), (0..74, Some(520)), (0..122, Some(350)), (0..396, Some(430))];
    assert_eq!([0.02, 0.04, 1.0].map(|limit| choose(1000, limit, &curve).0), [0, 1, 2]);
    assert_eq!(choose(1000, 0.02, &[(0..9, Some(900)), (0..9, Some(700)), (0..9, Some(700))]), (1, String::new()));
    assert_eq!(choose(1000, 0.02, &[(0..0, None), (0..100, None), (0..10, None), (0..200, None)]).0, 2);
}

#[test]
fn a_clean_loss_within_the_noise_of_the_limit_is_passed_over_and_the_user_is_told() {
    // Eight rows lost and six gained of 128: a loss of 1.6 points, with a standard error of 2.9.
    let (choice, warning) = choose(128, 0.02, &[(0..6, Some(120)), (0..6, Some(100)), (6..14, Some(60))]);
    assert!(choice == 1 && warning.contains("step size 2") && warning.contains("1.6 ± 2.9"), "{warning}");
    let (choice, warning) = choose(48, 0.02, &[(0..0, Some(40)), (0..1, Some(10))]);
    assert!(choice == 0 && warning.contains("with 48 dev rows, one lost row is 2.1 points"), "{warning}");
}

#[test]
fn the_best_variant_is_best_on_average() {
    let worker = MockWorker::new(by_words);
    let variants = [[0.95, 0.5], [0.8, 0.8], [0.7, 0.9]]
        .map(|seeds| seeds.map(|it| (worker.put(&(it, 0)), worker.put(&it))).into());
    let (prefix, records) = worker.run::<()>(&Select { variants: variants.into() }).unwrap();
    assert_eq!((records.choice, prefix), (Some(1), worker.put(&(0.8, 0))));
}

#[test]
fn the_worst_case_counts_a_row_that_any_cell_gets_wrong_among_those_that_all_have() {
    let worker = MockWorker::new(by_words);
    let cells = vec![verdicts(&worker, 6, 0..1), verdicts(&worker, 5, 1..3), verdicts(&worker, 6, 5..6)];
    let predictions =
        worker.run::<()>(&WorstCase { labels: vec!["a".into(), "b".into()], cells }).unwrap().1.predictions;
    assert_eq!(predictions.iter().map(|it| &it.predicted).join(""), "bbbaa");
}

#[test]
fn a_training_is_said_to_be_at_chance_only_when_more_dev_rows_would_not_help() {
    let warning = |dev_rows: usize, dev_accuracy| {
        let worker = MockWorker { dev_accuracy, ..MockWorker::new(by_words) };
        let rows = examples(&vec!["a"; dev_rows])
            .into_iter()
            .map(|it| Example { label: it.row as usize % 2, ..it })
            .collect_vec();
        let training = json!({
            "length": 1, "answer": "marker", "parameters": "direct", "start": "random", "loss": "labels", "lr": 0.1, "epsilon": 0.1,
            "warmup": 0, "clip": 0, "batch": 1, "eval_every": 1, "dropout": false, "keep": "last", "snapshots": [],
        });
        let (victim, members) =
            (worker.stack(json!([])).victim, serde_json::from_value(json!([{ "seed": 1, "training": training }])));
        let job = Train {
            model: victim.model,
            task: victim.task,
            members: members.unwrap(),
            train: worker.put(&rows),
            dev: worker.put(&rows),
        };
        worker.run::<()>(&job).unwrap().1.notes.iter().map(|note| &note.text).join(" ")
    };
    assert!(warning(2, 1.0).contains("give more dev rows") && !warning(2, 1.0).contains("train longer"));
    assert!(warning(100, 0.52).contains("ended at chance"));
    assert_eq!(warning(100, 0.9), "");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn no_adaptive_attack_leaves_more_rows_right_than_the_static_one_or_overspends(
        texts in prop::collection::vec("((superb|movie|great|zebra|Story) ){1,5}", 1..12),
        method in proptest::sample::select(&["textbugger", "viper", "pwws"][..]),
        batch in 0usize..5,
        is_exact: bool,
        budget in 1usize..30,
    ) {
        let hash = |batch: &[String]| 4.0 * (erratic(&batch.concat()) - 0.7);
        let worker = MockWorker { offset: hash, ..MockWorker::new(|text| 8.0 * (erratic(text) - 0.55)) };
        let stack = if batch == 0 { worker.stack(json!([{ "method": "lowercase" }, { "method": "normalise" }])) } else { robust(&worker, batch) };
        let (attack, rows) = (json!({ "method": method }), worker.rows(&texts.iter().map(String::as_str).collect_vec()));
        let max_queries = Some(budget);
        let texts = worker.run(&AttackRows { max_queries, ..worker.attack(&worker.stack(json!([])), &attack, &rows, &Vec::new()) });
        let replayed = worker.evaluate(&stack, &vec![texts.unwrap().0]);
        let found = worker.result(&AttackRows { is_exact, max_queries, ..worker.attack(&stack, &attack, &rows, &replayed) });
        let replayed = worker.read_rows(&replayed);
        prop_assert!(found.len() == replayed.len() && right(&found) <= right(&replayed));
        for row in &found {
            prop_assert_eq!(outcome(row).status == Status::Failed, row.is_correct());
            prop_assert!(outcome(row).queries as usize <= budget);
        }
    }
}
