//! From files to plans, with a model that is only a set of facts.

use anyhow::Result;
use prefixlab_core::digest::Digest;
use prefixlab_core::hub::Hub;
use prefixlab_core::memory::Shape;
use prefixlab_core::plan::{Plan, Role};
use prefixlab_core::rows::Example;
use prefixlab_core::task::{Answer, PromptFormat};
use prefixlab_core::tuning::{Centre, Tuning};
use prefixlab_core::values::Count;
use prefixlab_data as data;
use prefixlab_data::labels::Classes;
use prefixlab_models::{ImportedPrefix, ModelFacts, ModelFiles};
use prefixlab_sweep::planner;
use prefixlab_sweep::planner::Timing;
use prefixlab_sweep::sweep::Sweep;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use std::{fs, path::Path};

const HEAD: &str = r#"model = "m"
seed = [1, 2]
[tasks.t]
train = "rows.jsonl"
dev = "rows.jsonl"
test = "rows.jsonl"
template = "{text} ?"
labels = ["no", "yes"]
"#;

struct Model(ModelFacts);

impl ModelFiles for Model {
    fn facts(&self) -> &ModelFacts {
        &self.0
    }

    fn check_task(&self, _: &PromptFormat, _: usize) -> Result<()> {
        Ok(())
    }

    fn reads_whole_labels(&self, _: &PromptFormat) -> Result<bool> {
        Ok(false)
    }

    fn count_tokens(&self, _: &PromptFormat, examples: &[&Example]) -> Result<Vec<usize>> {
        Ok(examples.iter().map(|example| example.text.split(' ').count()).collect())
    }

    fn import_prefix(&self, path: &Path, _: Option<Answer>) -> Result<ImportedPrefix> {
        Ok(ImportedPrefix {
            path: path.with_file_name("rows.jsonl"),
            bytes: path.file_name().unwrap().as_encoded_bytes().into(),
            length: 10,
            answer: Answer::Marker,
        })
    }
}

impl Hub for Model {
    fn list(&self, _: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn fetch(&self, _: &str, file: &str) -> Result<std::path::PathBuf> {
        anyhow::bail!("there is no {file}")
    }
}

fn lines(count: usize, word: &str) -> String {
    let label = |row: usize| ["no", "yes"][row % 2];
    (0..count).map(|row| json!({ "text": format!("{word} {row}"), "label": label(row) }).to_string() + "\n").collect()
}

fn plan_text(text: &str) -> Result<Plan> {
    let folder = tempfile::tempdir()?;
    for (file, count) in [("rows", 300), ("t-1", 300), ("t-2", 300), ("short", 299)] {
        fs::write(folder.path().join(format!("{file}.jsonl")), lines(count, file))?;
    }
    let digest = Digest::of(b"");
    let model = Model(ModelFacts {
        name: "m".into(),
        config: digest,
        tokenizer: digest,
        weights: vec![digest],
        shape: Shape {
            layers: 4,
            width: 8,
            inner: 32,
            query_width: 8,
            key_width: 8,
            vocabulary: 100,
            ..Shape::default()
        },
    });
    let sweep = Sweep::parse(&folder.path().join("s.toml"), text)?;
    let plan = planner::plan(&sweep, &Timing::default(), &model, || Ok(vec![&model]))?.plan;
    plan.check().expect("the planner makes only whole plans");
    Ok(plan)
}

fn plan(tables: &str) -> Plan {
    plan_text(&format!("{HEAD}{tables}")).unwrap()
}

#[test]
fn a_query_costs_less_behind_a_long_start_and_a_defence_more_on_disguised_text() {
    let cost = |template: &str, job: &str| {
        let tables = "[prefixes.standard]\n[attacks.pwws]\nthreat = 'static'\n[attacks.viper]\nthreat = 'static'\n[defences.robust-prefix]\nlr = 0.1";
        let plan = plan_text(&format!("{}{tables}", HEAD.replace("{text} ?", template))).unwrap();
        plan.nodes.iter().filter(|node| node.job.ends_with(job)).map(|node| node.cost).sum::<f64>()
    };
    let long = "word ".repeat(50);
    assert!(cost(&format!("{long}{{text}}"), "/pwws") < 0.5 * cost(&format!("{{text}}{long}"), "/pwws"));
    assert!(cost("{text}", "/viper/robust-prefix") > 2.0 * cost("{text}", "/pwws/robust-prefix"));
}

fn test_cells(plan: &Plan) -> Vec<String> {
    let cells = plan.cells.iter().filter(|cell| cell.role == Role::Test);
    cells
        .map(|it| {
            format!("{} {} {} {} {}", it.origin.seed, it.origin.prefix, it.attack, it.defence, it.description.variant)
                .trim()
                .into()
        })
        .collect()
}

fn read(bytes: &[u8]) -> Result<Vec<Example>> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let sweep = Sweep::parse(Path::new("s.toml"), &format!("{HEAD}format = 'jsonl'\n[prefixes.standard]"))?;
    let keys = &sweep.tasks[0].variants[0].keys;
    let mut examples = Vec::new();
    data::for_each_example(&[file.path().into()], keys, &mut Classes::new(&keys.labels), |example| {
        examples.push(example);
        Ok(())
    })?;
    Ok(examples)
}

#[test]
fn lists_are_axes_and_only_narrows() {
    let plan = plan(
        "[prefixes.standard]\nlr = [0.1, 0.2]\nonly = { seed = 2 }\n[attacks.textbugger]\n\
         [defences.r]\nmethod = 'robust-prefix'\nlr = 0.05\nbatch = [1, 8]\nonly = { attack = 'clean' }",
    );
    let expected = ["0.1", "0.2"].map(|lr| {
        ["clean none", "textbugger none", "clean r", "clean r"]
            .iter()
            .zip(["", "", " r.batch=1", " r.batch=8"])
            .map(|(cell, batch)| format!("2 standard {cell} standard.lr={lr}{batch}"))
            .collect::<Vec<_>>()
    });
    assert_eq!(test_cells(&plan), expected.concat());
}

#[test]
fn recipes_fill_in_the_defaults_and_each_can_be_overridden() {
    let plan = plan("[prefixes.standard]\n[prefixes.adversarial]\nrecipe = 'paper'\nball = 'sentence'\nmax_steps = 7");
    let settings = |training: usize, keys: &[&str]| {
        json!(keys.iter().map(|key| &plan.trainings[training].description.settings["prefix"][key]).collect::<Vec<_>>())
    };
    let keys = ["parameters", "loss", "lr", "batch", "epochs", "dropout", "keep", "clip"];
    assert_eq!(settings(0, &keys), json!(["direct", "labels", 0.01, 16, 5, false, "best", 1.0]));
    assert_eq!(settings(2, &keys), json!(["network", "vocabulary", 5e-5, 4, null, true, "last", 0.0]));
    assert_eq!(settings(2, &["pgd_steps", "pgd_step_size", "radius", "ball"]), json!([10, 1.25, 5.0, "sentence"]));
    assert_eq!(plan.trainings.iter().map(|training| training.baseline).collect::<Vec<_>>(), [0, 1, 0, 1].map(Some));
}

#[test]
fn only_a_file_that_several_prefixes_share_is_transferred() {
    let transferred = |prefix: &str, attack: &str| {
        let plan = plan(&format!("[prefixes.file]\npath = '{prefix}'\n[attacks.file]\npath = '{attack}'"));
        plan.cells.iter().filter(|cell| cell.transferred).count()
    };
    assert_eq!(transferred("{prefix}-{seed}", "t-1.jsonl"), 2);
    assert_eq!(transferred("{prefix}-{seed}", "{task}-{seed}.jsonl"), 0);
    assert_eq!(transferred("one", "t-1.jsonl"), 0);
}

#[test]
fn triggers_and_step_sizes_never_see_the_test_rows() {
    let tables = "[prefixes.standard]\n[attacks.uat]\n[defences.robust-prefix]";
    let other = plan_text(&format!("{}{tables}", HEAD.replace("test = \"rows", "test = \"t-1"))).unwrap();
    let plan = plan(tables);
    let mut depends_on_test = Vec::new();
    for (node, other) in plan.nodes.iter().zip(&other.nodes) {
        depends_on_test.push(node.inputs != other.inputs || node.dependencies().any(|before| depends_on_test[before]));
        let is_test_cell = plan.cells.iter().any(|cell| cell.job == node.job && cell.role != Role::Dev)
            || node.kind == "explain"
            || node.job.ends_with("/static");
        assert_eq!(depends_on_test.last(), Some(&is_test_cell), "{}", node.job);
    }
}

#[test]
fn trainings_together_share_jobs_and_are_timed_once_for_each_kind_of_step() {
    let plan = plan("[prefixes.standard]\nlr = [0.1, 0.2]\ndropout = [false, true]\ntogether = true");
    let count = |kind: &str| plan.nodes.iter().filter(|node| node.kind == kind).count();
    assert_eq!((count("train"), count("time"), plan.trainings.len()), (2, 1, 8));
    assert!(plan.trainings.iter().map(|training| training.timers[0].1).eq([0, 0, 1, 1, 0, 0, 1, 1]));
}

#[test]
fn mistakes_are_refused_with_their_line_and_a_remedy() {
    let stack_of_many = format!(
        "[prefixes.standard]\n[defences.simplify]\nrare = {:?}\n[defences.all]\nstack = {:?}",
        Vec::from_iter(1..1000),
        ["simplify"; 3]
    );
    let cases = [
        ("[prefixes.standard]\nepocs = 1", "line 10: unknown key `epocs`; did you mean `epochs`?"),
        ("[prefixes.adversarial]\npgd_step = 1", "did you mean `pgd_steps`?"),
        ("[prefixes.standard]\nweight_decay = 1", "unknown key `weight_decay`. The keys here are"),
        ("[prefixes.standard]\n[attacks.textfooler]", "`textfooler` is not a method; set `method` to one of"),
        ("[prefixes.standard]\nonyl = 1", "did you mean `only`?"),
        ("[prefixes.mine]\nmehtod = 'file'", "line 10: unknown key `mehtod`; did you mean `method`?"),
        ("[prefixes.standart]", "line 9: `standart` is not a method; write `method = \"standard\"`"),
        ("[prefixes.standard]\n[defenses.x]", "line 10: unknown key `defenses`; did you mean `defences`?"),
        ("[prefixes.standard]\nlr = [0.1, -1]", "line 10: expected a number above 0, found -1"),
        ("[prefixes.standard]\nlr = []", "line 10: an empty list"),
        ("[prefixes.standard]\nlr = [0.1, 0.1]", "holds 0.1 twice"),
        ("[prefixes.standard]\nrecipe = 'papr'", "write \"default\" or \"paper\""),
        ("[prefixes.file]", "line 9: the key `path` is missing"),
        ("[prefixes.standard]\nonly = { task = 'u' }", "`only` names the task `u`, but the sweep has t"),
        ("[prefixes.standard]\n[attacks.uat]\ntriggers = { no = [1] }", "no trigger for \"yes\""),
        ("[prefixes.standard]\n[attacks.uat]\ntriggers = { no = [1], yes = [100] }", "token ids below 100"),
        ("[prefixes.standard]\n[attacks.file]\npath = 'short.jsonl'", "has 299 rows"),
        ("[prefixes.standard]\n[defences.robust-prefix]\nblocks = 5", "`blocks` can be at most 4"),
        ("[prefixes.standard]\n[defences.robust-prefix]\nlr = 0.1\ngrid = [0.1]", "`lr` fixes the step size"),
        ("[prefixes.standard]\n[attacks.typos]\nmax_queries = 5", "line 11: `typos` makes no search"),
        ("[prefixes.standard]\n[attacks.uat]\nfound = 1", "line 11: unknown key `found`"),
        ("[prefixes.standard]\n[attacks.rebuilt]", "`rebuilt` is not a method"),
        (&stack_of_many, "the lists of its members make more than 10000 variants"),
        ("", "the sweep has no prefix"),
    ];
    for (tables, expected) in cases {
        let error = format!("{:#}", plan_text(&format!("{HEAD}{tables}")).unwrap_err());
        assert!(error.contains(expected) && error.contains("s.toml"), "{tables}: {error}");
    }
}

#[test]
fn a_file_as_windows_saves_it_reads_like_a_clean_one() {
    let clean = lines(4, "é");
    let saved = format!("\u{feff}{}  ", clean.replace('\n', "\r\n\r\n"));
    assert_eq!(read(saved.as_bytes()).unwrap(), read(clean.as_bytes()).unwrap());
    assert_eq!(
        plan_text(&format!("\u{feff}{}[prefixes.standard]", HEAD.replace('\n', "\r\n"))).unwrap(),
        plan("[prefixes.standard]")
    );
}

#[test]
fn a_bad_row_is_refused_with_its_line() {
    let long = format!("{{\"text\": \"{}\"}}", "a".repeat((1 << 20) + 1));
    let cases: [(&[u8], &str); 6] = [
        (br#"{"text": "a", "label": "maybe"}"#, "unknown label \"maybe\""),
        (br#"{"sentence": "a", "label": "no"}"#, "no column `text`; the file has `sentence`, `label`"),
        (br#"{"text": ["a"], "label": "no"}"#, "the field `text` is not text"),
        (b"text,label", "not a JSON object"),
        (b"{\"text\": \"caf\xe9\"}", "UTF-8"),
        (long.as_bytes(), "limit of 1 MiB"),
    ];
    for (line, expected) in cases {
        let error = format!("{:#}", read(&[lines(2, "a").as_bytes(), line].concat()).unwrap_err());
        assert!(error.contains("line 3") && error.contains(expected), "{error}");
    }
    assert!(read(b"\n").unwrap_err().to_string().contains("has no rows"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_the_reader(text in ".*") {
        prop_assert_eq!(&read(json!({ "text": text, "label": "yes" }).to_string().as_bytes()).unwrap()[0].text, &text);
    }

    #[test]
    fn a_damaged_data_file_is_refused_or_keeps_its_rows(place: prop::sample::Index, byte: u8) {
        let mut bytes = lines(3, "word").into_bytes();
        *place.get_mut(&mut bytes) = byte;
        prop_assert!(read(&bytes).map_or_else(|error| error.to_string().contains("line"), |rows| rows.last().is_some_and(|last| last.row >= 2)));
    }

    #[test]
    fn a_damaged_sweep_is_refused_by_name_or_plans_whole(place: prop::sample::Index, piece in "[\\[\\]{}=,.\"0-9a-zé\n-]{0,3}") {
        let mut text = format!("{HEAD}rows = {{ test = [5, 9] }}\n[prefixes.adversarial]\nlr = [0.1, 2]\nselect = \"best\"\n[attacks.uat]\nban = [\"a\"]\n");
        let at = place.index(text.len());
        text.replace_range(at..=at, &piece);
        if let Err(error) = plan_text(&text) {
            let error = format!("{error:#}");
            prop_assert!(error.contains("s.toml"), "{}", error);
        }
    }

    #[test]
    fn samples_keep_the_balance_and_nest(labels in prop::collection::vec(0usize..3, 1..200), size in 1usize..220, seed: u64) {
        let all: Vec<_> = labels.iter().zip(1..).map(|(&label, row)| Example { row, label, text: String::new(), others: Vec::new() }).collect();
        let (sample, larger) = (prefixlab_core::sample::sample(&all, size, seed), prefixlab_core::sample::sample(&all, size + 7, seed));
        prop_assert!(sample.len() == size.min(all.len()) && sample.is_sorted_by(|a, b| a.row < b.row));
        prop_assert!(sample.iter().all(|example| larger.contains(example)));
        for class in 0..3 {
            let count = |rows: &[Example]| rows.iter().filter(|example| example.label == class).count() as f64;
            prop_assert!((count(&sample) - count(&all) * sample.len() as f64 / all.len() as f64).abs() <= 1.0);
        }
    }

    #[test]
    fn batches_cover_every_row_and_leave_none_alone(rows in 2usize..300, batch in 1usize..70) {
        let batches = Tuning { steps: Count(1), batch: Count(batch), centre: Centre::Batch }.batches(rows);
        prop_assert!(batches.iter().cloned().flatten().eq(0..rows));
        let sizes = if batch == 1 { 1..=1 } else { 2..=batch + 1 };
        prop_assert!(batches.iter().all(|rows| sizes.contains(&rows.len())));
    }
}
