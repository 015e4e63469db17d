//! Turns a sweep into a graph of jobs. Everything that can be refused is refused here, before any job starts.
//!
//! ```text
//! train ─┬─ collect ──────────────────┬─ defend (dev, each step size) ─ choose ─┐
//!        ├─ evaluate (dev) ── attack ─┘                                         ├─ defend (test) ─ attack (adaptive)
//!        └─ evaluate (test) ─ attack ───────────────────────────────────────────┘
//! ```

pub mod explain;
mod grid;
mod prefixes;
mod timing;

pub use timing::Timing;

use crate::sweep::{Sweep, Variant};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use prefixlab_core::digest::Digest;
use prefixlab_core::hub::Hub;
use prefixlab_core::plan::{Description, Plan, Source};
use prefixlab_data::keys::TaskKeys;
use prefixlab_data::splits::{self, Splits};
use prefixlab_methods::planning::graph::Graph;
use prefixlab_methods::planning::setting::{Lengths, Setting, Split, TaskData};
use prefixlab_models::{ModelFacts, ModelFiles};
use std::collections::HashMap;

pub struct Planned {
    pub plan: Plan,
    /// The artifacts that the plan reads, apart from the models' files.
    pub uploads: HashMap<Digest, Vec<u8>>,
    pub warnings: Vec<String>,
    /// What was read of each task, as lines for a user.
    pub tasks: Vec<String>,
}

/// `open_models` is called once the data has been read, so that a slip there does not wait for a download.
pub fn plan<'m>(
    sweep: &Sweep,
    timing: &Timing,
    hub: &dyn Hub,
    open_models: impl FnOnce() -> Result<Vec<&'m dyn ModelFiles>>,
) -> Result<Planned> {
    let (mut graph, mut tasks, mut given) = (Graph::default(), Vec::new(), Vec::new());
    let mut described = Vec::new();
    (graph.plan.sweep, graph.plan.precision, graph.folder) = (sweep.name.clone(), sweep.precision, sweep.locate(""));
    for (table, &data_seed) in iproduct!(&sweep.tasks, &sweep.data_seeds) {
        for variant in &table.variants {
            let splits = Splits::read(&variant.keys, &graph.folder, data_seed, sweep.needs_dev_rows(), hub);
            let splits = splits.with_context(|| table.place.clone())?;
            if data_seed == sweep.data_seeds[0] {
                described.push(format!("task {} {}", table.name, variant.label).trim().into());
                described.extend(splits.describe(&variant.keys.task()).iter().map(|line| format!("  {line}")));
            }
            tasks.push((&table.only, add_task(&mut graph, sweep, &table.name, variant, data_seed, splits)));
        }
    }
    for (model, (only, data)) in iproduct!(open_models()?, &tasks) {
        let setting = Setting::new(model, data, sweep.pack_tokens, sweep.longest_prefix());
        let first_cell = graph.plan.cells.len();
        for prefix in prefixes::plan(&mut graph, sweep, &setting, only, timing)? {
            grid::plan(&mut graph, sweep, &setting, &prefix, &mut given)?;
        }
        explain::add_examples(&mut graph.plan, first_cell, sweep.explain)?;
        graph.plan.sources.extend(sources(model.facts()));
    }
    let Graph { mut plan, mut uploads, warnings, .. } = graph;
    ensure!(!plan.cells.is_empty(), "{}: the `only` keys leave nothing to run; widen them", sweep.path.display());
    grid::mark_transferred(&mut plan.cells, given);
    plan.sources = plan.sources.into_iter().unique().collect();
    let needed = plan.artifacts();
    uploads.retain(|digest, _| needed.contains(digest));
    Ok(Planned { plan, uploads, warnings: warnings.into_iter().unique().collect(), tasks: described })
}

fn add_task<'a>(
    graph: &mut Graph,
    sweep: &Sweep,
    name: &'a str,
    variant: &'a Variant<TaskKeys>,
    data_seed: u64,
    Splits { train, dev, test, warnings }: Splits,
) -> TaskData<'a> {
    let (keys, task) = (&variant.keys, variant.keys.task());
    graph.warnings.extend(warnings);
    let mut upload = |split: splits::Split| {
        graph.plan.sources.extend(split.files.iter().map(|(name, hash)| Source {
            kind: "data".into(),
            name: name.clone(),
            hash: *hash,
        }));
        let (name, whole, lengths) =
            (split.name().into(), graph.upload(&split.examples), Lengths::of(&task, &split.examples));
        Split { name, rows_in_file: split.rows_in_file, examples: split.examples, whole, lengths }
    };
    let (train, dev, test) = (train.map(&mut upload), dev.map(&mut upload), upload(test));
    let seed_label = if sweep.data_seeds.len() > 1 { format!("data_seed={data_seed}") } else { String::new() };
    let description =
        Description::default().with_part("task", &variant.label, keys).with_part("data_seed", &seed_label, &data_seed);
    TaskData { name, keys, task, data_seed, description, train, dev, test }
}

fn sources(model: &ModelFacts) -> impl Iterator<Item = Source> {
    let weights = model.weights.iter().enumerate();
    let weights =
        weights.map(|(part, &hash)| (if part == 0 { "weights".into() } else { format!("weights.{part}") }, hash));
    let files =
        [("configuration".into(), model.config), ("tokenizer".into(), model.tokenizer)].into_iter().chain(weights);
    files.map(|(part, hash): (String, _)| Source {
        kind: "model".into(),
        name: format!("{}, {part}", model.name),
        hash,
    })
}
