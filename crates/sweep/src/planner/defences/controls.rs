//! The robust prefix again, with one part at a time made senseless.

use super::{AtStepSize, Defender};
use crate::guard::{Back, Control};
use crate::job;
use crate::job::numbered;
use crate::planner::attacks::Undefended;
use crate::planner::graph::{Graph, Job};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, Cell, Role};
use prefixlab_core::tuning::CONTROL_SEEDS;
use serde_json::json;
use std::collections::HashMap;

impl Defender<'_> {
    pub(super) fn controls(
        &self,
        graph: &mut Graph,
        rows: &Undefended,
        clean: &Undefended,
        defended: &Job,
        stepped: &AtStepSize,
    ) -> Result<()> {
        let seeded = itertools::iproduct!(
            [Control::RandomOffset, Control::RandomSubspace, Control::Shuffled],
            1..=CONTROL_SEEDS
        );
        let mixed = [25, 50, 75].map(Control::Mixed).into_iter().filter(|_| rows.cell.attack != CLEAN);
        for control in seeded.map(|(control, seed)| control(seed)).chain(mixed).chain([1, 2, 4, 8].map(Control::Size)) {
            let mut pipeline = stepped.pipeline.clone();
            if let Back::Tuned { tuning, control: own, .. } = &mut pipeline.guard.back {
                match control {
                    Control::Size(size) => tuning.batch.0 = size,
                    _ => *own = Some(control),
                }
            }
            let of_clean = clean.job.scored().enumerate().filter(|_| matches!(control, Control::Mixed(_)));
            let of_clean = of_clean.map(|(shard, input)| (numbered(job::CLEAN, &[shard]), input)).collect_vec();
            let shards =
                self.replay(rows, &pipeline)?.into_iter().map(|shard| shard.with_all(of_clean.clone())).collect();
            let cell = self.cell(&rows.cell, stepped);
            let cell = Cell {
                role: Role::DefenceControl,
                description: cell.description.with_part("control", "", &control),
                ..cell
            };
            let mark = format!("{}={}", json!(control)["name"].as_str().unwrap_or(""), json!(control)["value"]);
            self.add(
                graph,
                cell,
                &AtStepSize { mark, pipeline, clean: HashMap::new(), ..*stepped },
                Some(defended),
                rows,
                shards,
            )?;
        }
        Ok(())
    }
}
