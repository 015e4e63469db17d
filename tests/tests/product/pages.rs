//! The report and the live page, in a browser.

use super::{EVERYTHING, QUICK};
use prefixlab_models::tiny;
use prefixlab_tests::browser::Browser;
use prefixlab_tests::{Project, needs_program, wait_until};

const HOSTILE: &str = "</svg><script>alert(1)</script><img src=x> =1+1 50% & $_ \\ { ^~ é 好 \u{1b}";

/// With hostile text in every row, and in the names of a task and an attack.
fn hostile_project(tables: &str) -> Project {
    let project = Project::default();
    let rows = tiny::reviews(24, 3).into_iter().map(|(text, label)| (format!("=1+1 {text} <script>50% & $_"), label));
    project.write_rows("test.jsonl", &rows.collect::<Vec<_>>());
    let name = serde_json::json!(HOSTILE);
    project.sweep(&format!("{tables}\n[attacks.{name}]\nmethod = 'viper'\n# </pre><script>alert(2)</script>"));
    project.edit("s.toml", "[tasks.toy]", "[tasks.'=<script>&']");
    project
}

#[test]
fn the_report_stands_alone_and_keeps_texts_as_texts() {
    let project = hostile_project(&EVERYTHING.replace("max_steps = 100", "max_steps = 100\nsnapshots = [20]"));
    project.run();
    project.expect(0, "report --out out");
    let files: Vec<_> = std::fs::read_dir(project.path("out")).unwrap().map(|file| file.unwrap().path()).collect();
    for kind in ["accuracy", "curves", "step-size", "cost", "timeline", "attention", "importance"] {
        assert!(
            files.iter().any(|file| file.file_name().unwrap().to_str().unwrap().starts_with(kind)),
            "no {kind} in {files:?}"
        );
    }
    project.write("mine/index.html", "my own page");
    assert!(project.expect(2, "report --out mine").err.contains("would be lost"));
    project.expect(0, "report --out out");

    let Some(browser) = Browser::open(&project) else { return };
    for svg in files.iter().filter(|file| file.extension().unwrap() == "svg") {
        browser.go(&format!("file://{}", svg.display()));
        assert_eq!((browser.count("svg"), browser.count("script, img, parsererror")), (1, 0), "{}", svg.display());
    }
    project.write("elsewhere/index.html", project.read("out/index.html"));
    browser.go(&format!("file://{}", project.path("elsewhere/index.html").display()));
    browser.assert_sound();
    assert_eq!(browser.count("figure svg") as usize, files.len() - 1);
    let hash = project.value("SELECT hash FROM provenance WHERE name = 'test.jsonl'");
    let text = browser.text();
    for expected in ["</pre><script>alert(2)", "<script>50% & $_", hash.as_str().unwrap(), "libtorch 2.11", "(CPU x1)"]
    {
        assert!(text.contains(expected), "the report lacks {expected}");
    }
}

#[test]
fn every_table_compiles_in_latex_and_no_cell_is_a_formula() {
    let project = hostile_project(QUICK);
    project.edit("s.toml", "seed = 1", "seed = [1, 2]");
    project.run();
    let commands =
        ["results", "results --long", "results --per-class", "results --attacks", "results --examples", "cost"];
    for command in commands.iter().chain(&["results --grid"]) {
        let csv = project.expect(0, &format!("{command} --format csv")).out;
        let mut rows = csv::ReaderBuilder::new().has_headers(false).from_reader(csv.as_bytes());
        assert!(
            csv.contains("'=<script>&")
                && rows.records().all(|row| row.unwrap().iter().all(|cell| !cell.starts_with('=')))
        );
        let markdown = project.expect(0, &format!("{command} --format markdown")).out;
        assert!(!markdown.replace("\\<", "").contains('<'), "{markdown}");
    }
    let Some(pdflatex) = needs_program("pdflatex") else { return };
    let tables =
        commands.map(|command| project.expect(0, &format!("{command} --format latex")).out).join("\n\\newpage\n");
    project.write("t.tex", format!("\\documentclass{{article}}\n\\begin{{document}}\n{tables}\n\\end{{document}}"));
    let printed =
        Project::output(project.program(pdflatex).args(["-halt-on-error", "-interaction=nonstopmode", "t.tex"]));
    assert_eq!(printed.status, Some(0), "{}", printed.out);
}

#[test]
fn the_page_needs_its_token_which_cannot_drive_the_lab() {
    let project = Project::default();
    let server = project.serve("");
    let (address, mut access) = (server.page(), project.access());
    let (root, key) = address.split_once("/?token=").unwrap();
    assert!(root.starts_with("http://127.0.0.1:") && !server.log().contains(&access.token));
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    for path in ["/", "/examples", "/report"] {
        let status = |token: &str| client.get(format!("{root}{path}{token}")).send().unwrap().status().as_u16();
        assert_eq!(["", "?token=", "?token=wrong", &format!("?token={key}")].map(status), [401, 401, 401, 200]);
    }
    assert_eq!(client.get(root).bearer_auth(&access.token).send().unwrap().status(), 200);
    access.token = key.into();
    access.write(&project.path("page.toml")).unwrap();
    assert!(project.expect(2, "status --access page.toml").err.contains("the token is wrong"));
}

#[test]
fn the_page_follows_a_lab_from_empty_through_training_and_a_failure_to_its_examples() {
    let project = hostile_project("[prefixes.standard]\nlr = 0.1\nmax_steps = 100000000\neval_every = 50");
    let Some(browser) = Browser::open(&project) else { return };
    let server = project.serve("");
    browser.go(&server.page());
    assert!(browser.text().contains("No sweep yet") && browser.text().contains("None is connected"));
    browser.assert_sound();

    let _worker = project.start("worker --threads 1 --allow-commands");
    project.expect(0, "submit s.toml");
    wait_until("a curve is drawn", || browser.count("#training svg") == 1);
    for expected in [" left", "busy", "Not finished: 2 of 2 cells"] {
        browser.wait_for(expected);
    }
    browser.assert_sound();

    let broken = "max_steps = 100\n[attacks.command]\ncommand = ['sh', '-c', 'echo \"<b>first</b>\" >&2; echo last >&2; exit 1']\ntest_rows = 8\n#";
    project.edit("s.toml", "max_steps = 100000000\n", broken);
    project.expect(1, "submit s.toml --wait");
    browser.wait_for("stderr: <b>first</b>");
    browser.wait_for("Not finished: 1 of 3 cells");
    browser.assert_sound();

    browser.click("#results td:nth-last-child(2) a");
    browser.wait_for("Wrong under attack");
    let successes = project.value("SELECT successes FROM attack_measures");
    assert_eq!(browser.value("document.querySelector('tbody').rows.length"), successes);
    assert!(browser.count("mark") > 0 && browser.text().contains("<script>50% & $_"));
    browser.assert_sound();

    browser.click("main a");
    browser.wait_for("Workers");
    drop(server);
    browser.wait_for("The coordinator does not answer");
}
