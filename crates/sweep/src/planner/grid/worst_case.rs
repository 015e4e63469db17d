//! For a row of the grid that has met several attacks: the test rows that are right under all of them.

use super::{Grid, defences::GridRow};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{Cell, Role, Threat, UNDEFENDED};
use prefixlab_methods::jobs::worst_case::WorstCase;
use prefixlab_methods::planning::job_name;
use serde_json::json;

impl Grid<'_> {
    /// One over the static attacks, and one over all, since an attacker who knows the defence can run those too.
    pub(super) fn worst_cases(&mut self, (clean, cells): GridRow) -> Result<()> {
        for (threat, mark) in [(Threat::Static, "static"), (Threat::Adaptive, "adaptive")] {
            let covered =
                cells.iter().filter(|(_, it)| threat == Threat::Adaptive || it.cell.threat == threat).collect_vec();
            let is_new = threat == Threat::Static || covered.iter().any(|(_, it)| it.cell.threat != Threat::Static);
            if is_new && !covered.iter().map(|(column, _)| column.asked.identity()).all_equal() {
                let rows = [&clean].into_iter().chain(covered.iter().map(|(_, it)| it)).map(|it| it.rows()).collect();
                let job = WorstCase { labels: self.setting.data.task.labels.clone(), cells: rows };
                let Cell { origin, defence, description, .. } = &clean.cell;
                let name = job_name(
                    "worst",
                    origin,
                    &[if defence == UNDEFENDED { "" } else { defence }, mark],
                    &description.variant,
                );
                let job = self.graph.add(name, self.setting, vec![(job, 0.0)])?;
                let jobs = covered.iter().map(|(_, it)| &it.job.name).collect_vec();
                let description = description.with_part("worst", "", &json!({ "jobs": jobs }));
                let cell =
                    Cell { role: Role::Worst, attack: "worst case".into(), threat, description, ..clean.cell.clone() };
                self.add_cell(cell, job, clean.count, None);
            }
        }
        Ok(())
    }
}
