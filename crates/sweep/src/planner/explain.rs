//! Jobs that look inside the model, on the rows of a cell that is already planned.

use crate::job;
use crate::job::{Spec, numbered};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use prefixlab_core::behaviour::Subject;
use prefixlab_core::plan::{CLEAN, Cell, Input, Node, Plan, Role, UNDEFENDED};

/// For the report: some successes of each attack on each prefix of the cells from `first` on, at its first seed and
/// variant and under its first robust prefix.
pub fn add_examples(plan: &mut Plan, first: usize, count: usize) -> Result<()> {
    let cells = plan.cells[first..].iter().filter(|cell| count > 0 && cell.role == Role::Test && cell.attack != CLEAN);
    let cells = cells
        .filter(|cell| cell.snapshot.is_none() && can_explain(cell))
        .sorted_by_key(|cell| cell.defence == UNDEFENDED);
    let cells = cells.unique_by(|cell| (&cell.origin.prefix, &cell.attack));
    let nodes: Vec<_> = cells.map(|cell| node(plan, cell, Subject::Examples(count))).try_collect()?;
    plan.nodes.extend(nodes);
    Ok(())
}

/// The maps are of an undefended prefix, and of the robust prefix alone on texts made without it.
pub fn can_explain(cell: &Cell) -> bool {
    cell.defence == UNDEFENDED
        || (cell.description.settings["defence"]["method"] == "robust-prefix"
            && ["none", "static"].contains(&cell.threat.as_str()))
}

pub fn node(plan: &Plan, cell: &Cell, subject: Subject) -> Result<Node> {
    let shards = plan.nodes.iter().positions(|node| node.job == cell.job).collect_vec();
    let first = &plan.nodes[*shards.first().context("the cell has no job")?];
    let mut inputs = first.inputs.clone();
    let spec =
        serde_json::from_str(&first.spec).context("the sweep is from an earlier prefixlab; run it again first")?;
    let (task, guard) = match spec {
        Spec::Defend { task, guard, .. } => (task, guard),
        Spec::Attack { task, .. } | Spec::Evaluate { task } => {
            inputs.retain(|name, _| job::is_of_model(name) || name == job::PREFIX);
            let scored = shards.iter().map(|&node| Input::Output { node, name: job::SCORED.into() });
            inputs.extend(scored.enumerate().map(|(shard, input)| (numbered(job::SCORED, &[shard]), input)));
            (task, Default::default())
        }
        _ => bail!("{} has no rows to explain", cell.job),
    };
    let (tuning, spec) = (guard.tuning(), Spec::Explain { task, guard, subject });
    Ok(Node {
        job: format!("explain:{}", cell.job.split_once(':').map_or(&*cell.job, |(_, rest)| rest)),
        shard: 0,
        kind: spec.kind().into(),
        version: spec.version(),
        spec: serde_json::to_string(&spec)?,
        inputs,
        needs: prefixlab_core::plan::Needs { commands: false, ..first.needs.clone() },
        // About one batch of a defence's shard; next to nothing without one.
        cost: if tuning.is_some() { first.cost / 8.0 } else { 0.0 },
        options: Vec::new(),
    })
}
