//! Every example sweep and every command in the docs, in a checkout whose models and data are tiny stand-ins.

use super::EVERYTHING;
use itertools::Itertools;
use prefixlab_models::tiny::{self, Tiny};
use prefixlab_tests::{Project, binary};
use serde_json::json;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// What the docs leave to the reader, and what stands for it here.
const PLACEHOLDERS: [(&str, &str); 5] = [
    ("NAME@", "sweep@"),
    ("SWEEP", "sweep"),
    ("DIR", "folder"),
    ("\"…\"", "'SELECT 1'"),
    ("0.0.0.0:7420", "127.0.0.1:0"),
];
/// Other machines are folders here, a batch job runs at once, and what builds or downloads is only looked up.
const STAND_INS: [(&str, &str); 8] = [
    ("scp", r#"mkdir -p "${2%:}" && cp "$1" "${2%:}""#),
    ("ssh", r#"cd "$1" && shift && exec "$@""#),
    ("sbatch", r#"while [ $# -gt 0 ]; do [ "$1" = --wrap ] && exec sh -c "$2"; shift; done; echo 1"#),
    ("squeue", ""),
    ("scancel", ""),
    ("make", r#"grep -q "^$1:" "$CHECKOUT/Makefile""#),
    ("pip", r#"[ "$*" = "install ." ] && [ -f "$CHECKOUT/pyproject.toml" ]"#),
    ("cargo", r#"[ "$1" = run ] && grep -q "name = \"$4\"" "$CHECKOUT/tests/Cargo.toml""#),
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).sorted().collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    let paths = [files_in("", "md"), files_in("docs", "md")].concat();
    paths.into_iter().map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn checkout() -> Project {
    let mut project = Project::default();
    for path in files_in("examples", "toml") {
        project.write(&format!("examples/{}", path.file_name().unwrap().display()), fs::read(&path).unwrap());
    }
    // A folder of a model's name comes before the hub. The paper's triggers need GPT-2's count of tokens.
    let small = Tiny { width: 8, inner: 8, layers: 2, positions: 512, ..Tiny::default() };
    Tiny { least_vocabulary: 50_257, ..small }.write(&project.path("examples/openai-community/gpt2-medium")).unwrap();
    for name in ["examples/distilbert/distilgpt2", "examples/HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"] {
        Tiny::default().write(&project.path(name)).unwrap();
    }
    for (split, seed) in [("train", 1), ("dev", 2), ("test", 3), ("test-textbugger", 3)] {
        for folder in ["demo", "sst2"] {
            project
                .write_rows(&format!("{folder}/{split}.jsonl"), &tiny::reviews(if seed == 1 { 40 } else { 8 }, seed));
        }
        for (dataset, classes) in [("SetFit--sst2", 2), ("fancyzhx--ag_news", 4), ("stanfordnlp--snli", 3)] {
            let rows = tiny::reviews(60, seed).into_iter().enumerate().map(|(row, (text, _))| {
                json!({ "text": text, "premise": text, "hypothesis": "a movie", "label": row % classes }).to_string()
            });
            let (cached, commit) = (format!("hub/hub/datasets--{dataset}"), "0".repeat(40));
            project.write(&format!("{cached}/refs/main"), &commit);
            if split != "test-textbugger" {
                project.write(&format!("{cached}/snapshots/{commit}/{split}.jsonl"), rows.collect_vec().join("\n"));
            }
        }
    }
    let prefix = prefixlab_models::tensor_file::Array { shape: vec![10, 32], values: vec![0.1; 320] };
    let prefix = prefixlab_models::tensor_file::write(&[("prompt_embeddings".into(), prefix)].into(), &()).unwrap();
    project.write("sst2/released.safetensors", prefix);

    for (name, script) in STAND_INS {
        project.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}"));
        fs::set_permissions(project.path(format!("bin/{name}")), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let path = [project.path("bin"), binary("prefixlab").with_file_name("")];
    let path = env::join_paths(path.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();
    project.variables = vec![
        ("PATH", path.into_string().unwrap()),
        ("PREFIXLAB_DIR", "prefixlab-out".into()),
        ("CHECKOUT", root().display().to_string()),
    ];
    project
}

#[test]
fn every_example_sweep_is_planned() {
    let project = checkout();
    for path in files_in("examples", "toml") {
        let plan = project
            .expect(0, &format!("run examples/{} --dry-run --all-jobs", path.file_name().unwrap().display()))
            .out;
        assert!(plan.contains("evaluate:") && plan.contains(" 0 reused"), "{plan}");
    }
    let plan = project.expect(0, "run examples/paper.toml --dry-run --all-jobs").out;
    let trainings = plan.lines().filter(|line| line.starts_with("train:")).count();
    assert_eq!(trainings, 3 * 3 * 3, "tasks, prefixes and seeds");
}

/// The lines of a page's shell blocks and its inline commands, in order.
fn commands(page: &str) -> Vec<String> {
    let parts = page.split("```").enumerate().flat_map(|(place, part)| match part.strip_prefix("sh\n") {
        Some(block) => block.lines().filter_map(|line| line.split(" # ").next()).collect_vec(),
        None if place % 2 == 1 => Vec::new(),
        None => part.split('`').skip(1).step_by(2).filter(|code| code.starts_with("prefixlab ")).collect(),
    });
    let filled =
        |line: &str| PLACEHOLDERS.iter().fold(line.trim().into(), |line: String, (from, to)| line.replace(from, to));
    parts.map(filled).collect()
}

fn follow(page: &Path, commands: &[String]) {
    let project = checkout();
    let rows = tiny::reviews(120, 4).into_iter().map(|(text, label)| format!("{text},{}\n", tiny::LABELS[label]));
    project.write("reviews.csv", format!("text,label\n{}", rows.collect::<String>()));
    project.write("new.csv", "text\na lovely story\n");
    project.write("docs/sweep.schema.json", "");
    if !commands.iter().any(|command| command.contains("prefixlab init") || command.contains(" examples/")) {
        project.sweep(
            &format!("{EVERYTHING}[attacks.pwws]\n[attacks.rewrite]").replace("max_steps = 100", "max_steps = 2"),
        );
        fs::rename(project.path("s.toml"), project.path("sweep.toml")).unwrap();
        project.expect(0, "run sweep.toml --threads 1");
    }
    let mut lasting = Vec::new();
    for command in commands {
        let mut shell = project.program("sh");
        let program = command.split(' ').find(|word| word.starts_with("bench/") || word.ends_with(".py"));
        if let Some(script) = program {
            assert!(root().join(script).is_file(), "{}: {command}", page.display());
        } else if command.contains("prefixlab serve") {
            // A second way to serve the lab replaces the first.
            lasting.clear();
            lasting.push(project.spawn(shell.args(["-c", &format!("exec {command}")])));
            lasting[0].wait_for("listening on");
        } else if command.contains("prefixlab worker") || command.contains("prefixlab slurm") {
            lasting.push(project.spawn(shell.args(["-c", &format!("exec {command}")])));
            let started = if command.contains("slurm") { "Slurm" } else { "joined the coordinator" };
            lasting[lasting.len() - 1].wait_for(started);
        } else {
            if command.contains("prefixlab run") {
                lasting.clear();
            }
            if command.ends_with(" folder") && !command.contains("--dir") {
                let _ = fs::remove_dir_all(project.path("folder"));
            }
            let printed = Project::output(shell.args(["-c", command]));
            assert_eq!(printed.status, Some(0), "{}: {command}\n{}{}", page.display(), printed.out, printed.err);
        }
    }
}

#[test]
fn every_command_that_a_page_shows_works() {
    let all = pages().into_iter().map(|(path, text)| (path, commands(&text))).filter(|(_, all)| !all.is_empty());
    let count: usize = all.map(|(page, commands)| (follow(&page, &commands), commands.len()).1).sum();
    assert!(count > 40, "only {count} commands were found");
}

#[test]
fn every_option_that_a_page_names_exists() {
    let project = Project::default();
    let help = |command: &str| project.expect(0, &format!("{command} --help")).out;
    let commands = help("").split("Commands:\n").nth(1).unwrap().to_string();
    let commands = commands.lines().map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let helps = commands.map(|name| (name, help(name))).collect_vec();
    for (page, text) in pages().into_iter().filter(|(page, _)| !page.ends_with("speed.md")) {
        for code in text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2)) {
            let is_meant = |name: &str| code.starts_with("--") || code.split(' ').next() == Some(name);
            let meant = helps.iter().filter(|(name, _)| is_meant(name)).collect_vec();
            for option in code.split([' ', '[', ']']).filter(|word| word.starts_with("--") && !meant.is_empty()) {
                let is_listed = |help: &str| help.split([' ', '\n']).contains(option);
                assert!(meant.iter().any(|(_, help)| is_listed(help)), "{}: {code}", page.display());
            }
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for (page, text) in pages() {
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|it| !it.starts_with("http"))
        {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{}: {link}", page.display());
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == place);
            assert!(place.is_empty() || has_heading(fs::read_to_string(target).unwrap()), "{}: {link}", page.display());
        }
    }
}
