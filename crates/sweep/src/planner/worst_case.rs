//! For each row of the grid that has met several attacks: the test rows that are right under all of them.

use super::graph::{Graph, Shard};
use super::setting::job_name;
use crate::job;
use crate::job::{Spec, numbered};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, Cell, Input, Role, UNDEFENDED};

/// `first` is the first of one prefix's cells, and `first_node` of its nodes.
pub fn plan(graph: &mut Graph, labels: &[String], (first, first_node): (usize, usize)) -> Result<()> {
    let cells = graph.plan.cells[first..].iter().filter(|cell| cell.role == Role::Test).cloned().collect_vec();
    // Each defence and variant starts with its clean rows.
    for row in cells.chunk_by(|_, next| next.attack != CLEAN).filter(|row| row.len() > 2) {
        let nodes = |cell: &Cell| {
            (first_node..graph.plan.nodes.len()).filter(|&node| graph.plan.nodes[node].job == cell.job).collect_vec()
        };
        let inputs = row.iter().enumerate().flat_map(|(place, cell)| {
            let named = move |(shard, node)| {
                (numbered(job::SCORED, &[place, shard]), Input::Output { node, name: job::SCORED.into() })
            };
            nodes(cell).into_iter().enumerate().map(named)
        });
        let shard = Shard::new(Spec::Worst { labels: labels.into(), cells: row.len() }, 0.0).with_all(inputs);
        let Cell { origin, defence, description, .. } = &row[0];
        let defence = if defence == UNDEFENDED { "" } else { defence };
        let job = graph.add(job_name("worst", origin, &[defence], &description.variant), None, vec![shard])?;
        let threat = row[1..].iter().map(|cell| &cell.threat).unique().join(", ");
        graph.add_cell(
            Cell { job: job.name, role: Role::Worst, attack: "worst case".into(), threat, ..row[0].clone() },
            None,
        );
    }
    Ok(())
}
