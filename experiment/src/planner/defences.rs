//! The defended cells of one prefix.

use super::attacks::{Attacks, Undefended};
use super::cost;
use super::graph::{Graph, Job, Shard};
use super::setting::{Setting, Victim, job_name, method_settings, role_name};
use crate::job::{self, Spec};
use crate::methods::{Collection, StepSearch};
use crate::plan::{Cell, Labels, Role};
use crate::sweep::defence::{Defence, StepSize};
use crate::sweep::{CLEAN, Table, Variant};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::collections::HashMap;

/// Every shard sorts all the rows to find its batches, so shards are few and large.
const SHARD_ROWS: usize = 256;
const MAX_SHARDS: usize = 32;

struct Defender<'a> {
    setting: &'a Setting<'a>,
    victim: &'a Victim<'a>,
    table: &'a Table<Defence>,
    variant: &'a Variant<Defence>,
    manifold: Job,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Fixed(f64),
    ChosenBy(&'a Job),
}

pub fn plan(graph: &mut Graph, setting: &Setting, victim: &Victim, attacks: &mut Attacks) -> Result<()> {
    let mut manifolds = Vec::new();
    for table in &setting.sweep.defences {
        let admitted = [victim.only, &setting.data.table.only].iter().all(|only| only.admits_pair(CLEAN, &table.name));
        for variant in table.variants.iter().filter(|_| admitted && table.only.admits(&victim.origin)) {
            let defended = manifold(graph, setting, victim, variant.keys.collection, &mut manifolds)
                .and_then(|manifold| Defender { setting, victim, table, variant, manifold }.plan(graph, attacks));
            defended.with_context(|| table.place.clone())?;
        }
    }
    Ok(())
}

fn manifold(
    graph: &mut Graph,
    setting: &Setting,
    victim: &Victim,
    collection: Collection,
    planned: &mut Vec<(Collection, Job)>,
) -> Result<Job> {
    if let Some((_, manifold)) = planned.iter().find(|(other, _)| *other == collection) {
        return Ok(manifold.clone());
    }
    let (model, train) = (setting.facts(), setting.data.train()?);
    ensure!(
        collection.blocks.0 <= model.layers,
        "`blocks` can be at most {}, the depth of {}",
        model.layers,
        model.name
    );
    let shard =
        Shard::new(Spec::Collect { task: setting.task(), collection }, cost::collection(model, train, &collection))
            .with(job::PREFIX, victim.prefix.clone())
            .with(job::TRAIN, train.whole.clone());
    let job = graph.add(job_name("collect", &victim.origin, &[], &victim.labels.variant), Some(model), vec![shard])?;
    planned.push((collection, job.clone()));
    Ok(job)
}

impl Defender<'_> {
    fn plan(&self, graph: &mut Graph, attacks: &mut Attacks) -> Result<()> {
        let choice;
        let step = match &self.variant.keys.step_size {
            StepSize::Given(lr) => Step::Fixed(*lr),
            StepSize::Chosen(search) => {
                let dev = attacks.dev(graph)?;
                choice = self.choose(graph, search, dev)?;
                Step::ChosenBy(&choice)
            }
        };
        self.defend_all(graph, &attacks.test, step).map(drop)
    }

    fn choose(&self, graph: &mut Graph, search: &StepSearch, dev: &[Undefended]) -> Result<Job> {
        let (mut inputs, mut attacks) = (Vec::new(), 0);
        for (step, lr) in search.grid.iter().enumerate() {
            let jobs = self.defend_all(graph, dev, Step::Fixed(lr.0))?;
            attacks = jobs.len() - 1;
            inputs.extend(jobs.iter().enumerate().flat_map(|(attack, job)| job.scored_as(vec![step, attack])));
        }
        let shard = Shard::new(Spec::Choose { search: search.clone(), attacks }, 0.0).with_all(inputs);
        let variant = self.victim.labels.and("defence", &self.variant.label, &()).variant;
        let job =
            graph.add(job_name("choose", &self.victim.origin, &[&self.table.name], &variant), None, vec![shard])?;
        let options = search
            .grid
            .iter()
            .map(|lr| Labels { variant: String::new(), settings: json!({ "defence": { "lr": lr } }) });
        graph.plan.nodes[job.nodes.start].options = options.collect();
        Ok(job)
    }

    /// Defends the clean rows, which come first, and every attack that the tables admit.
    fn defend_all(&self, graph: &mut Graph, undefended: &[Undefended], step: Step) -> Result<Vec<Job>> {
        let admitted = |rows: &&Undefended| {
            rows.only
                .into_iter()
                .chain([&self.table.only])
                .all(|only| only.admits_pair(&rows.cell.attack, &self.table.name))
        };
        let (mut jobs, mut clean) = (Vec::<Job>::new(), HashMap::new());
        for rows in undefended.iter().filter(admitted) {
            if let Some(sample) = rows.sample.as_deref().filter(|sample| sample.cell.role == Role::Sample)
                && !clean.contains_key(&sample.job.name)
            {
                clean.insert(&sample.job.name, self.defend(graph, sample, step, None)?.name);
            }
            let reference = clean.get(&rows.cell.reference).or(jobs.first().map(|job| &job.name));
            jobs.push(self.defend(graph, rows, step, reference.cloned())?);
        }
        Ok(jobs)
    }

    /// `reference` is the job with the same rows, clean and under this defence, unless that is this one.
    fn defend(&self, graph: &mut Graph, rows: &Undefended, step: Step, reference: Option<String>) -> Result<Job> {
        let cell = self.cell(&rows.cell, step);
        let lr = if let (Step::Fixed(lr), Role::Dev) = (step, cell.role) { format!("lr={lr}") } else { String::new() };
        let parts = [&cell.attack, &cell.defence, role_name(cell.role), &rows.sample_name(), &lr];
        let name = job_name("evaluate", &cell.origin, &parts, &cell.labels.variant);
        let job = graph.add(name, Some(self.setting.facts()), self.shards(rows, step)?)?;
        let replay = rows.replay.map(|attack| (attack, &self.victim.prefix));
        let reference = reference.unwrap_or_else(|| job.name.clone());
        graph.add_cell(Cell { job: job.name.clone(), reference, ..cell }, replay);
        Ok(job)
    }

    fn cell(&self, undefended: &Cell, step: Step) -> Cell {
        let Defence { collection, tuning, step_size } = &self.variant.keys;
        let mut parts = vec![json!(tuning), json!(collection)];
        if let StepSize::Chosen(search) = step_size {
            parts.extend([json!({ "choose": "one" }), json!(search)]);
        }
        let mut step_choice = None;
        match step {
            Step::Fixed(lr) => parts.push(json!({ "lr": lr })),
            Step::ChosenBy(job) => step_choice = Some(job.nodes.start),
        }
        let labels = undefended.labels.and("defence", &self.variant.label, &method_settings("robust-prefix", parts));
        Cell {
            defence: self.table.name.clone(),
            labels,
            step_choice,
            collection: Some(self.manifold.name.clone()),
            undefended: Some(undefended.job.clone()),
            ..undefended.clone()
        }
    }

    fn shards(&self, rows: &Undefended, step: Step) -> Result<Vec<Shard>> {
        let Defence { collection, tuning, .. } = &self.variant.keys;
        let split = self.setting.data.split(rows.cell.role)?;
        let count = rows.count;
        let (lr, chosen) = match step {
            Step::Fixed(lr) => (Some(lr), None),
            Step::ChosenBy(job) => (None, Some((job::STEP_SIZE.to_string(), job.output(job::STEP_SIZE)))),
        };
        let shards = count.div_ceil(SHARD_ROWS).min(MAX_SHARDS).min(tuning.batches(count).len());
        let cost = if lr == Some(0.0) {
            0.0
        } else {
            cost::robust_tuning(self.setting.facts(), split, count, collection, tuning)
        };
        let shard = |shard| {
            Shard::new(
                Spec::Defend { task: self.setting.task(), tuning: *tuning, lr, shard, shards },
                cost / shards as f64,
            )
            .with(job::PREFIX, self.victim.prefix.clone())
            .with(job::MANIFOLD, self.manifold.output(job::MANIFOLD))
            .with_all(rows.job.scored_as(Vec::new()))
            .with_all(chosen.clone())
        };
        Ok((0..shards).map(shard).collect())
    }
}
