//! Writes a lab in today's format, from generated text, and beside it what its views hold.
//!
//! `cargo run --release --example write_lab tests/labs/3`

use prefixlab_core::artifacts::Artifacts;
use prefixlab_models::tiny::{self, Tiny};
use prefixlab_tests::Project;
use serde_json::{Map, Value};
use std::{fs, path::PathBuf};

/// Something for every view.
const TABLES: &str = "
    [prefixes.standard]
    lr = 0.1
    max_steps = 120
    eval_every = 60
    [prefixes.adversarial]
    lr = 0.1
    max_steps = 20
    eval_every = 10
    pgd_steps = 1
    radius = 0.1
    only = { attack = 'textbugger', defence = 'none' }
    [attacks.textbugger]
    threat = ['static', 'adaptive']
    [attacks.rewrite]
    only = { defence = 'none' }
    [attacks.uat]
    epochs = 1
    rows = 4
    only = { defence = 'none' }
    [defences.robust]
    method = 'robust-prefix'
    grid = [0.05]
    steps = 2
    controls = true
    [defences.verify]
";

fn main() -> anyhow::Result<()> {
    let target = PathBuf::from(std::env::args().nth(1).expect("name the lab's new folder"));
    let project = Project::default();
    Tiny { layers: 2, width: 16, inner: 32, positions: 64, ..Tiny::default() }.write(&project.path("model"))?;
    for (file, count, seed) in [("train.jsonl", 48, 1), ("dev.jsonl", 8, 2), ("test.jsonl", 6, 3)] {
        project.write_rows(file, &tiny::reviews(count, seed));
    }
    // Two revisions, in the precision that every machine has.
    for tables in [TABLES.replace("[defences.verify]", ""), TABLES.into()] {
        project.sweep(&tables);
        project.edit("s.toml", "seed = 1", "precision = 'f32'");
        project.run();
    }

    fs::create_dir(&target)?;
    fs::create_dir(target.join("artifacts"))?;
    fs::copy(project.path("lab/results.db"), target.join("results.db"))?;
    for artifact in Artifacts::at(project.path("lab/artifacts")).list()? {
        // This follows the links to the model, so that the lab stands alone.
        let name = format!("artifacts/{artifact}");
        fs::write(target.join(&name), fs::read(project.path("lab").join(name))?)?;
    }
    let views = "SELECT v.name, group_concat('\"' || c.name || '\"') FROM sqlite_schema v, pragma_table_info(v.name) c
        WHERE v.type = 'view' AND v.name NOT GLOB '_*' AND 'all_' || v.name NOT IN (SELECT name FROM sqlite_schema) GROUP BY 1";
    let views: Vec<(String, String)> = serde_json::from_value(project.query(views))?;
    let contents = views.into_iter().map(|(view, columns)| {
        let sql = format!("SELECT {columns} FROM {view} ORDER BY {columns}");
        let rows = project.query(&sql);
        assert_ne!(rows[0], Value::Null, "{view} is empty; add what fills it to the sweep");
        (sql, rows)
    });
    let mut json =
        flate2::write::GzEncoder::new(fs::File::create(target.with_extension("json.gz"))?, Default::default());
    serde_json::to_writer(&mut json, &Map::from_iter(contents))?;
    Ok(json.try_finish()?)
}
