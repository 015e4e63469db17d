//! How an attack meets a defence: replayed, transferred, or querying through it.

use super::{AtStepSize, Defender};
use crate::job;
use crate::job::{Attack, Spec, numbered};
use crate::methods::Threat;
use crate::planner::attacks::{Attacks, Undefended};
use crate::planner::cost;
use crate::planner::graph::{Graph, Job, Shard};
use anyhow::{Context, Result};
use prefixlab_core::plan::Role;

/// Under `query`, each query tunes a whole batch.
const QUERIED_SHARD_ROWS: usize = 8;

impl Defender<'_> {
    /// A search queries through a defence with no batch state unless it is told not to, and through a robust prefix only
    /// if it is told to. Triggers are searched again for a defence's own prefix.
    pub(super) fn attack(
        &self,
        graph: &mut Graph,
        attacks: &Attacks,
        rows: &Undefended,
        clean: &Job,
        stepped: &AtStepSize,
    ) -> Result<(Threat, Vec<Shard>)> {
        let (pipeline, setting) = (&stepped.pipeline, self.planner.setting);
        let (planned, tuning) = (rows.attack.as_ref().context("an attack's rows name it")?, pipeline.guard.tuning());
        let threat = match (&planned.attack, planned.threat()) {
            (_, Some(Threat::Static)) => Threat::Static,
            (Attack::Search { .. }, threat) if tuning.is_some() => threat.unwrap_or(Threat::Static),
            (Attack::Search { .. }, _) => Threat::Query,
            _ if pipeline.has_plain_prefix => Threat::Static,
            _ => match attacks.triggers_for(graph, planned, &pipeline.prefix, self.planner.name)? {
                Some(triggers) => {
                    return Ok((
                        Threat::Transfer,
                        self.replay(&attacks.with_triggers(graph, rows, triggers, self.planner.name)?, pipeline)?,
                    ));
                }
                None => Threat::Static,
            },
        };
        let (Attack::Search { search, max_queries }, Threat::Query | Threat::Transfer) = (&planned.attack, threat)
        else {
            return Ok((threat, self.replay(rows, pipeline)?));
        };
        let split = setting.data.split(Role::Test)?;
        let attack = cost::attack(setting.facts(), split, rows.count, &planned.attack);
        let (shards, cost) = match (tuning, threat) {
            (Some(tuning), Threat::Query) => {
                (rows.count.div_ceil(QUERIED_SHARD_ROWS), attack * tuning.batch.0 as f64 * self.overhead(pipeline)?)
            }
            (Some(_), _) => (clean.nodes.len(), job::TRANSFER_ROUNDS as f64 * attack),
            (None, _) => (clean.nodes.len(), attack * self.overhead(pipeline)?),
        };
        let shard = |shard: usize| {
            let (own, of) = if tuning.is_some() { (shard, shards) } else { (0, 1) };
            let (guard, search) = (pipeline.guard.clone(), search.clone());
            let spec = Spec::Adapt {
                task: setting.task(),
                guard,
                search,
                max_queries: *max_queries,
                threat,
                shard: own,
                shards: of,
            };
            // With no batch state, a shard needs only its own rows.
            let taken =
                |all: Vec<_>| if tuning.is_some() { all } else { all.into_iter().skip(shard).take(1).collect() };
            let named = |name, all: Vec<_>| {
                taken(all).into_iter().enumerate().map(move |(place, input)| (numbered(name, &[place]), input))
            };
            self.shard(spec, cost / shards as f64, pipeline)
                .with_all(named(job::CLEAN, clean.scored().collect()))
                .with_all(named(job::SCORED, rows.job.scored().filter(|_| threat == Threat::Transfer).collect()))
                .with_all(named(job::CANDIDATES, rows.candidates.clone()))
                .with_all(planned.inputs.clone())
        };
        Ok((threat, (0..shards).map(shard).collect()))
    }
}
