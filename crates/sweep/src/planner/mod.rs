//! Turns a sweep into a graph of jobs. Everything that can be refused is refused here, before any job starts.
//!
//! ```text
//! train ─┬─ collect ──────────────────┬─ defend (dev, each step size) ─ choose ─┐
//!        ├─ evaluate (dev) ── attack ─┘                                         ├─ defend (test)
//!        └─ evaluate (test) ─ attack ───────────────────────────────────────────┘
//! ```

mod attack_inputs;
mod attacks;
mod cost;
mod defences;
pub mod explain;
mod graph;
mod needs;
mod pipeline;
mod prefixes;
mod rows;
mod setting;
mod timing;
mod worst_case;

pub use timing::Timing;

use crate::job;
use crate::sweep::Sweep;
use anyhow::{Context, Result, ensure};
use graph::Graph;
use itertools::iproduct;
use prefixlab_core::digest::Digest;
use prefixlab_core::hub::Hub;
use prefixlab_core::plan::{Plan, Source};
pub use prefixlab_models::{ImportedPrefix, ModelFacts, ModelFiles};
use setting::{Setting, TaskData};
use std::collections::HashMap;

trait Files {
    fn files(&self) -> impl Iterator<Item = (String, Digest)>;
}
impl Files for ModelFacts {
    /// Under the names by which a job reads them.
    fn files(&self) -> impl Iterator<Item = (String, Digest)> {
        let weights = self.weights.iter().enumerate().map(|(part, &digest)| (job::weights(part), digest));
        [(job::CONFIG.into(), self.config), (job::TOKENIZER.into(), self.tokenizer)].into_iter().chain(weights)
    }
}

pub struct Planned {
    pub plan: Plan,
    /// The artifacts that the plan reads, apart from the models' files.
    pub uploads: HashMap<Digest, Vec<u8>>,
    pub warnings: Vec<String>,
}

/// `open_models` is called once the data has been read, so that a slip there does not wait for a download.
pub fn plan<'m>(
    sweep: &Sweep,
    timing: &Timing,
    hub: &dyn Hub,
    open_models: impl FnOnce() -> Result<Vec<&'m dyn ModelFiles>>,
) -> Result<Planned> {
    let mut graph = Graph::new(sweep);
    let mut tasks = Vec::new();
    for (table, &data_seed) in iproduct!(&sweep.tasks, &sweep.data_seeds) {
        for variant in &table.variants {
            tasks.push(
                TaskData::read(sweep, table, variant, data_seed, hub, &mut graph)
                    .with_context(|| table.place.clone())?,
            );
        }
    }
    for (model, data) in iproduct!(open_models()?, &tasks) {
        let (setting, first_cell) = (Setting::new(sweep, model, data), graph.plan.cells.len());
        for victim in prefixes::plan(&mut graph, &setting, timing)? {
            let first = (graph.plan.cells.len(), graph.plan.nodes.len());
            let mut attacks = attacks::Attacks::plan(&mut graph, &setting, &victim)?;
            defences::plan(&mut graph, &setting, &victim, &mut attacks)?;
            worst_case::plan(&mut graph, &data.task.labels, first)?;
        }
        explain::add_examples(&mut graph.plan, first_cell, sweep.explain)?;
        graph.plan.sources.extend(model.facts().files().map(|(part, hash)| {
            let part = if part == job::CONFIG { "configuration" } else { &part };
            Source { kind: "model".into(), name: format!("{}, {part}", model.facts().name), hash }
        }));
    }
    let planned = graph.finish();
    ensure!(
        !planned.plan.cells.is_empty(),
        "{}: the `only` keys leave nothing to run; widen them",
        sweep.path.display()
    );
    Ok(planned)
}
