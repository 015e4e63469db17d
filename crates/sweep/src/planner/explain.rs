//! Jobs that look inside the model, on the rows of a cell that is already planned.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use prefixlab_core::behaviour::Subject;
use prefixlab_core::plan::{CLEAN, Cell, Node, Plan, Role, Threat, UNDEFENDED};
use prefixlab_core::spec::{self, Input};
use prefixlab_methods::defences::Stack;
use prefixlab_methods::job::scored;
use prefixlab_methods::jobs::{AnyJob, explain::Explain};
use prefixlab_methods::planning::graph;

/// For the report: some successes of each attack on each prefix of the cells from `first` on, at its first seed and
/// variant and under its first robust prefix.
pub fn add_examples(plan: &mut Plan, first: usize, count: usize) -> Result<()> {
    let cells = plan.cells[first..].iter().filter(|cell| count > 0 && cell.role == Role::Test && cell.attack != CLEAN);
    let by_attack = cells
        .filter(|cell| cell.snapshot.is_none())
        .map(|cell| ((&cell.origin.prefix, &cell.attack), cell))
        .collect_vec();
    let examples = by_attack.iter().map(|(attack, _)| attack).unique().filter_map(|attack| {
        let own = by_attack
            .iter()
            .filter(|it| it.0 == *attack)
            .map(|it| it.1)
            .sorted_by_key(|cell| cell.defence == UNDEFENDED);
        own.into_iter().find(|cell| can_explain(plan, cell))
    });
    let nodes: Vec<_> = examples.map(|cell| node(plan, cell, Subject::Examples(count))).try_collect()?;
    plan.nodes.extend(nodes);
    Ok(())
}

/// What classifies a cell's rows, with the node that puts it to the clean ones. `input` gives what an input stands for.
pub fn stack_of<'p>(plan: &'p Plan, cell: &Cell, input: impl Fn(&Input) -> Option<Input>) -> Result<(Stack, &'p Node)> {
    let node = plan.nodes.iter().find(|node| node.job == cell.reference).context("the plan lacks the cell's job")?;
    match serde_json::from_value(spec::join(&node.spec, |name| input(node.inputs.get(name)?))?)? {
        AnyJob::Evaluate(job) => Ok((job.stack, node)),
        _ => bail!("{} classifies no rows", node.job),
    }
}

/// The maps are of an undefended prefix, and of one that is tuned on whole batches of the cell's texts.
pub fn can_explain(plan: &Plan, cell: &Cell) -> bool {
    let is_tuned_alone =
        || stack_of(plan, cell, |it| Some(it.clone())).is_ok_and(|(it, _)| it.tuning().is_some() && !it.has_layers());
    cell.defence == UNDEFENDED || (cell.collection.is_some() && cell.threat != Threat::Query && is_tuned_alone())
}

pub fn node(plan: &Plan, cell: &Cell, subject: Subject) -> Result<Node> {
    let (stack, clean) = stack_of(plan, cell, |input| Some(input.clone()))?;
    let shards = plan.nodes.iter().positions(|node| node.job == cell.job);
    let rows = shards.map(|node| Input::Output { node, name: scored().name }.into()).collect();
    // About one batch of a defence's shard; next to nothing without one.
    let cost = if stack.tuning().is_some() { clean.cost / 8.0 } else { 0.0 };
    let job = format!("explain:{}", cell.job.split_once(':').map_or(&*cell.job, |(_, rest)| rest));
    Ok(Node { job, needs: clean.needs.clone(), cost, ..graph::node(&Explain { stack, rows, subject })? })
}
