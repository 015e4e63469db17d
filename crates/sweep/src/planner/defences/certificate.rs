//! The column of certified accuracy.

use super::{AtStepSize, Defender};
use crate::guard::{Changes, Guard, Threats};
use crate::job;
use crate::job::{Attack, Search, Spec, numbered};
use crate::methods::Threat;
use crate::planner::attacks::Attacks;
use crate::planner::cost;
use crate::planner::graph::Graph;
use crate::sweep::defence::VerifyKeys;
use anyhow::Result;
use prefixlab_core::plan::{Cell, Role, UNDEFENDED};
use serde_json::json;

impl Defender<'_> {
    pub(super) fn certify(
        &self,
        graph: &mut Graph,
        attacks: &mut Attacks,
        keys: &VerifyKeys,
        stepped: &mut AtStepSize,
    ) -> Result<()> {
        let (setting, rows) = (self.planner.setting, attacks.clean_sample(graph, keys.test_rows)?);
        let is_bare = stepped.pipeline.has_plain_prefix && stepped.pipeline.guard == Guard::default();
        let clean = if is_bare { rows.job.clone() } else { self.clean(graph, &rows, stepped)? };
        let is_encoded = stepped.pipeline.guard.is_encodings_alone();
        let changes = keys.changes.unwrap_or(if is_encoded { Changes::Typos } else { Changes::Synonyms });
        let threats = Threats {
            changes,
            radius: keys.radius.map(|it| it.0).or((!is_encoded || changes != Changes::Typos).then_some(1)),
        };
        let (search, guard) = (Search::Verify(threats), stepped.pipeline.guard.clone());
        let attack = Attack::Search { search: search.clone(), max_queries: None };
        let cost = cost::attack(setting.facts(), setting.data.split(Role::Test)?, rows.count, &attack)
            / if is_encoded { 100.0 } else { 1.0 };
        let spec = Spec::Adapt {
            task: setting.task(),
            guard,
            search,
            max_queries: None,
            threat: Threat::Query,
            shard: 0,
            shards: 1,
        };
        let shard = |scored| {
            self.shard(spec.clone(), cost / clean.nodes.len() as f64, &stepped.pipeline)
                .with(numbered(job::CLEAN, &[0]), scored)
        };
        let words = threats.radius.map_or("any".into(), |radius| radius.to_string());
        let cell = if is_bare {
            Cell { defence: UNDEFENDED.into(), ..rows.cell.clone() }
        } else {
            self.cell(&rows.cell, stepped)
        };
        let sample = keys.test_rows.map_or(String::new(), |rows| format!(" of {}", rows.0));
        let attack = format!(
            "certified ({words} {}){sample}",
            json!(changes).as_str().unwrap_or("").trim_end_matches(|end| end == 's' && words == "1")
        );
        let cell = Cell {
            role: Role::Certificate,
            attack,
            description: cell.description.with_part("certificate", "", &threats),
            threat: "all".into(),
            ..cell
        };
        self.add(graph, cell, stepped, Some(&clean), &rows, clean.scored().map(shard).collect()).map(drop)
    }
}
