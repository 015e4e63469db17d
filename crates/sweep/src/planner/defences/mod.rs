//! The defended cells of one prefix.

mod certificate;
mod controls;
mod threats;

use super::attacks::{Attacks, Undefended};
use super::cost;
use super::graph::{Graph, Job, Shard};
use super::pipeline::{Pipeline, PipelinePlanner, Step};
use super::setting::{Setting, Victim, job_name, role_name};
use crate::guard::Back;
use crate::job;
use crate::job::{Spec, numbered};
use crate::methods::{StepSearch, Threat};
use crate::sweep::Table;
use crate::sweep::defence::{Choose, Defence, Part, StepSize};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, Cell, Description, Role};
use serde_json::json;
use std::collections::HashMap;

/// Every shard of a robust prefix sorts all the rows to find its batches, so shards are few and large.
const SHARD_ROWS: usize = 256;
const MAX_SHARDS: usize = 32;

pub fn plan<'a>(graph: &mut Graph, setting: &'a Setting, victim: &'a Victim, attacks: &mut Attacks<'a>) -> Result<()> {
    for table in &setting.sweep.defences {
        for variant in table.variants.iter().filter(|_| victim.admits(setting, &table.only, CLEAN, &table.name)) {
            if !(variant.keys.retrains() && victim.snapshot.is_some()) {
                let defender =
                    Defender { planner: PipelinePlanner { setting, victim, name: &table.name, variant }, table };
                defender.plan(graph, attacks).with_context(|| table.place.clone())?;
            }
        }
    }
    Ok(())
}

struct Defender<'a> {
    planner: PipelinePlanner<'a>,
    table: &'a Table<Defence>,
}

/// A defence at one step size.
struct AtStepSize<'a> {
    pipeline: Pipeline,
    step: Step<'a>,
    /// Its jobs on clean rows, by the undefended ones.
    clean: HashMap<String, Job>,
    /// Sets its jobs' names apart, where a defence has several step sizes.
    mark: String,
}

impl<'a> Defender<'a> {
    fn plan(&self, graph: &mut Graph, attacks: &mut Attacks<'a>) -> Result<()> {
        let (keys, pipeline) = (&self.planner.variant.keys, self.planner.pipeline(graph)?);
        let test = self.admitted(&attacks.test);
        let (mut choices, mut given) = (Vec::new(), 0.0);
        match keys.robust().map(|robust| &robust.step_size) {
            Some(StepSize::Given { lr }) => given = *lr,
            Some(StepSize::Chosen { choose, search }) => {
                let dev = self.admitted(attacks.dev(graph)?);
                choices = self.choose(graph, &pipeline, *choose, search, &dev)?;
            }
            None => {}
        }
        let step = choices.first().map_or(Step::Given(given), |(_, choice)| Step::ChosenBy(choice));
        let mut common = self.with_step_size(graph, &pipeline, step, String::new())?;

        // Verification alone defends nothing, so it has no cells but its certificate.
        for rows in test.iter().filter(|_| !matches!(keys.parts[..], [Part::Verify(_)])) {
            match choices.iter().skip(1).find(|(attack, _)| *attack == rows.key()) {
                Some((_, choice)) => {
                    let mut own = self.with_step_size(
                        graph,
                        &pipeline,
                        Step::ChosenBy(choice),
                        format!("for-{}", rows.cell.attack),
                    )?;
                    self.cells(graph, attacks, &test[0], rows, &mut own)?
                }
                None => self.cells(graph, attacks, &test[0], rows, &mut common)?,
            }
        }
        match keys.parts.iter().find_map(|part| if let Part::Verify(keys) = part { Some(keys) } else { None }) {
            Some(verify) => self.certify(graph, attacks, verify, &mut common),
            None => Ok(()),
        }
    }

    /// The clean rows, which come first, and every attack that the tables admit.
    fn admitted(&self, all: &[Undefended<'a>]) -> Vec<Undefended<'a>> {
        let admits = |rows: &&Undefended| {
            rows.only
                .into_iter()
                .chain([&self.table.only])
                .all(|only| only.admits_pair(&rows.cell.attack, &self.table.name))
        };
        all.iter().filter(admits).cloned().collect()
    }

    fn with_step_size<'s>(
        &self,
        graph: &mut Graph,
        pipeline: &Pipeline,
        step: Step<'s>,
        mark: String,
    ) -> Result<AtStepSize<'s>> {
        Ok(AtStepSize { pipeline: self.planner.at_step(graph, pipeline, step)?, step, clean: HashMap::new(), mark })
    }

    /// The choice for all inputs. Or that for the clean rows, and then one for each attack, by its key.
    fn choose(
        &self,
        graph: &mut Graph,
        pipeline: &Pipeline,
        choose: Choose,
        search: &StepSearch,
        dev: &[Undefended],
    ) -> Result<Vec<(String, Job)>> {
        let mut trials = Vec::new();
        for lr in &search.grid {
            let stepped = self.with_step_size(graph, pipeline, Step::Given(lr.0), format!("lr={}", lr.0))?;
            let mut jobs: Vec<Job> = Vec::new();
            for rows in dev {
                let cell = self.cell(&rows.cell, &stepped);
                jobs.push(self.add(
                    graph,
                    cell,
                    &stepped,
                    jobs.first(),
                    rows,
                    self.replay(rows, &stepped.pipeline)?,
                )?);
            }
            trials.push(jobs);
        }
        let groups = match choose {
            Choose::One => vec![(0..dev.len()).collect_vec()],
            Choose::PerAttack => (0..dev.len()).map(|attack| vec![0, attack]).collect(),
        };
        let add = |group: Vec<usize>| {
            let inputs = itertools::iproduct!(trials.iter().enumerate(), group.iter().enumerate());
            let inputs = inputs.flat_map(|((step, jobs), (place, &attack))| jobs[attack].scored_as(vec![step, place]));
            let shard =
                Shard::new(Spec::Choose { search: search.clone(), attacks: group.len() - 1 }, 0.0).with_all(inputs);
            let rows = &dev[group[group.len() - 1]];
            let job = graph.add(
                self.planner.job_name("choose", if choose == Choose::One { "" } else { &rows.cell.attack }),
                None,
                vec![shard],
            )?;
            let options = search
                .grid
                .iter()
                .map(|lr| Description { variant: String::new(), settings: json!({ "defence": { "lr": lr } }) });
            graph.plan.nodes[job.nodes.start].options = options.collect();
            Ok((rows.key(), job))
        };
        groups.into_iter().map(add).collect()
    }

    /// One attack's cell, at the level that it asks for, and its controls.
    fn cells(
        &self,
        graph: &mut Graph,
        attacks: &Attacks,
        all_clean: &Undefended,
        rows: &Undefended,
        stepped: &mut AtStepSize,
    ) -> Result<()> {
        let undefended_clean = rows.sample.as_deref().unwrap_or(all_clean);
        let clean = self.clean(graph, undefended_clean, stepped)?;
        let mut job = clean.clone();
        if rows.cell.attack != CLEAN {
            let (threat, shards) = self.attack(graph, attacks, rows, &clean, stepped)?;
            let cell = Cell { threat: threat.name().into(), ..self.cell(&rows.cell, stepped) };
            job = self.add(graph, cell, stepped, Some(&clean), rows, shards)?;
            if threat != Threat::Static {
                return Ok(());
            }
        }
        match self.planner.variant.keys.robust().filter(|robust| robust.controls) {
            Some(_) => self.controls(graph, rows, undefended_clean, &job, stepped),
            None => Ok(()),
        }
    }

    fn clean(&self, graph: &mut Graph, rows: &Undefended, stepped: &mut AtStepSize) -> Result<Job> {
        if let Some(job) = stepped.clean.get(&rows.job.name) {
            return Ok(job.clone());
        }
        // Under another attack's step size, the clean rows are only that attack's reference.
        let role = if stepped.mark.is_empty() { rows.cell.role } else { Role::Sample };
        let job = self.add(
            graph,
            Cell { role, ..self.cell(&rows.cell, stepped) },
            stepped,
            None,
            rows,
            self.replay(rows, &stepped.pipeline)?,
        )?;
        stepped.clean.insert(rows.job.name.clone(), job.clone());
        Ok(job)
    }

    /// The defence on texts that are already made.
    fn replay(&self, rows: &Undefended, pipeline: &Pipeline) -> Result<Vec<Shard>> {
        let (setting, guard) = (self.planner.setting, &pipeline.guard);
        let split = setting.data.split(rows.cell.role)?;
        // Most front ends take an attack's accents off again.
        let attack = rows.attack.as_ref().filter(|_| guard.fronts.is_empty());
        let growth = attack.map_or(1.0, |planned| split.lengths.growth_under(&planned.attack));
        let cost = growth * cost::scoring(setting.facts(), split, rows.count) * self.overhead(pipeline)?;
        let spec = |shard, shards| Spec::Defend {
            task: setting.task(),
            guard: guard.clone(),
            has_plain_prefix: pipeline.has_plain_prefix,
            shard,
            shards,
        };
        let Some(tuning) = guard.tuning() else {
            let shard = |scored| {
                self.shard(spec(0, 1), cost / rows.job.nodes.len() as f64, pipeline)
                    .with(numbered(job::SCORED, &[0]), scored)
            };
            return Ok(rows.job.scored().map(shard).collect());
        };
        let shards = rows.count.div_ceil(SHARD_ROWS).min(MAX_SHARDS).min(tuning.batches(rows.count).len());
        let shard = |shard| {
            self.shard(spec(shard, shards), cost / shards as f64, pipeline).with_all(rows.job.scored_as(Vec::new()))
        };
        Ok((0..shards).map(shard).collect())
    }

    /// What the defence costs, in plain passes.
    fn overhead(&self, pipeline: &Pipeline) -> Result<f64> {
        let (model, split) = (self.planner.setting.facts(), self.planner.setting.data.split(Role::Test)?);
        Ok(match (&pipeline.guard.back, self.planner.variant.keys.robust()) {
            (Back::Tuned { lr: Some(0.0), .. }, _) => 0.0,
            (Back::Tuned { tuning, .. }, Some(robust)) => {
                cost::robust_tuning(model, split, 1, &robust.collection, tuning) / cost::scoring(model, split, 1)
            }
            (Back::Crops(crops), _) if crops.if_rarer_than.is_none() => crops.drop.len() as f64,
            _ => 1.0,
        })
    }

    fn shard(&self, spec: Spec, cost: f64, pipeline: &Pipeline) -> Shard {
        Shard::new(spec, cost).with(job::PREFIX, pipeline.prefix.clone()).with_all(pipeline.inputs.clone())
    }

    fn cell(&self, undefended: &Cell, stepped: &AtStepSize) -> Cell {
        let (variant, pipeline) = (self.planner.variant, &stepped.pipeline);
        let (mut settings, mut step_choice) = (variant.keys.settings(), None);
        match stepped.step {
            Step::Given(lr) if variant.keys.robust().is_some() => settings["lr"] = lr.into(),
            Step::Given(_) => {}
            Step::ChosenBy(job) => step_choice = Some(job.nodes.start),
        }
        Cell {
            defence: self.table.name.clone(),
            description: undefended.description.with_part("defence", &variant.label, &settings),
            step_choice,
            collection: pipeline.collection.as_ref().map(|job| job.name.clone()),
            setup: pipeline.setup.clone(),
            undefended: Some(undefended.job.clone()),
            ..undefended.clone()
        }
    }

    /// `reference` is the job that the cell is set against, unless that is its own.
    fn add(
        &self,
        graph: &mut Graph,
        cell: Cell,
        stepped: &AtStepSize,
        reference: Option<&Job>,
        rows: &Undefended,
        shards: Vec<Shard>,
    ) -> Result<Job> {
        let (kind, attack) = (
            shards.first().map_or("evaluate", |shard| shard.spec.kind()),
            cell.attack.split(' ').next().filter(|_| cell.role == Role::Certificate),
        );
        let role = if cell.role == Role::Certificate { "" } else { role_name(cell.role) };
        let parts = [attack.unwrap_or(&cell.attack), &cell.defence, role, &rows.sample_name(), &stepped.mark];
        let job = graph.add(
            job_name(kind, &cell.origin, &parts, &cell.description.variant),
            Some(self.planner.setting),
            shards,
        )?;
        let fixed_attack = rows.fixed_attack.map(|attack| (attack, &self.planner.victim.prefix));
        graph.add_cell(
            Cell { job: job.name.clone(), reference: reference.unwrap_or(&job).name.clone(), ..cell },
            fixed_attack,
        );
        Ok(job)
    }
}
