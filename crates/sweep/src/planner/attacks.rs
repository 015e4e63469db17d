//! The undefended cells of one prefix: its clean rows, and each attack on them.

use super::attack_inputs::Inputs;
use super::cost;
use super::graph::{Graph, InputsByShard, Job, Shard};
use super::rows::Rows;
use super::setting::{Setting, Victim, job_name, role_name};
use crate::job;
use crate::job::{Attack, Spec};
use crate::methods::{Profile, Threat};
use crate::sweep::attack::{AttackKeys, Method};
use crate::sweep::{Only, Table, Variant};
use anyhow::{Context, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{CLEAN, Cell, Input, Role, UNDEFENDED, json};
use prefixlab_core::values::Count;
use std::{collections::HashMap, rc::Rc};

/// Rows that a prefix has classified with no defence, which a defence can take up.
#[derive(Clone)]
pub struct Undefended<'a> {
    pub job: Job,
    pub cell: Cell,
    pub count: usize,
    /// What narrows the attack's table.
    pub only: Option<&'a Only>,
    /// The content of the attack, if it is fixed and was not made for this prefix.
    pub fixed_attack: Option<Digest>,
    /// The same rows when clean, if they are a sample.
    pub sample: Option<Box<Undefended<'a>>>,
    /// What made them, unless they are clean.
    pub attack: Option<Rc<PlannedAttack<'a>>>,
    /// For a `rewrite` attack, those of each shard.
    pub candidates: Vec<Input>,
}

impl Undefended<'_> {
    /// The same for one attack's dev rows and its test rows.
    pub fn key(&self) -> String {
        format!("{} {}", self.cell.attack, self.cell.description.variant)
    }

    /// Tells the clean samples of a prefix apart in the names of jobs.
    pub fn sample_name(&self) -> String {
        if self.cell.role == Role::Sample { self.count.to_string() } else { String::new() }
    }
}

pub struct Attacks<'a> {
    setting: &'a Setting<'a>,
    victim: &'a Victim<'a>,
    planned: Vec<Rc<PlannedAttack<'a>>>,
    /// The clean rows of each role and size of sample.
    cleans: HashMap<(Role, Option<usize>), Undefended<'a>>,
    /// The clean rows come first, here and in `dev`.
    pub test: Vec<Undefended<'a>>,
    dev: Option<Vec<Undefended<'a>>>,
}

pub struct PlannedAttack<'a> {
    table: &'a Table<AttackKeys>,
    variant: &'a Variant<AttackKeys>,
    pub attack: Attack,
    /// What every shard reads, such as triggers or word vectors.
    pub inputs: Vec<(String, Input)>,
}

impl PlannedAttack<'_> {
    /// The one that the sweep asks for.
    pub fn threat(&self) -> Option<Threat> {
        self.variant.keys.threat
    }
}

impl<'a> Attacks<'a> {
    pub fn plan(graph: &mut Graph, setting: &'a Setting<'a>, victim: &'a Victim<'a>) -> Result<Attacks<'a>> {
        let mut attacks =
            Attacks { setting, victim, planned: Vec::new(), cleans: HashMap::new(), test: Vec::new(), dev: None };
        for table in &setting.sweep.attacks {
            for variant in
                table.variants.iter().filter(|_| victim.admits(setting, &table.only, &table.name, UNDEFENDED))
            {
                let inputs = Inputs { setting, victim, name: &table.name, variant };
                let (attack, inputs) = inputs.for_all_rows(graph).with_context(|| table.place.clone())?;
                attacks.planned.push(Rc::new(PlannedAttack { table, variant, attack, inputs }));
            }
        }
        attacks.test = attacks.on_rows(graph, Role::Test)?;
        Ok(attacks)
    }

    /// The same on the dev rows, planned when a defence first asks.
    pub fn dev(&mut self, graph: &mut Graph) -> Result<&[Undefended<'a>]> {
        if self.dev.is_none() {
            self.dev = Some(self.on_rows(graph, Role::Dev)?);
        }
        Ok(self.dev.as_deref().unwrap_or_default())
    }

    /// The clean test rows, or a sample of them.
    pub fn clean_sample(&mut self, graph: &mut Graph, size: Option<Count>) -> Result<Undefended<'a>> {
        self.clean_once(graph, &Rows::of(self.setting.data, Role::Test, size)?)
    }

    /// The triggers of a search against a defence's own prefix, if the attack is one that searches for them.
    pub fn triggers_for(
        &self,
        graph: &mut Graph,
        planned: &PlannedAttack,
        prefix: &Input,
        defence: &str,
    ) -> Result<Option<Vec<(String, Input)>>> {
        let Method::SearchedTriggers(search) = &planned.variant.keys.method else { return Ok(None) };
        let inputs =
            Inputs { setting: self.setting, victim: self.victim, name: &planned.table.name, variant: planned.variant };
        inputs.search_triggers(graph, search, prefix, defence).map(Some)
    }

    /// An attack's rows again, under other triggers.
    pub fn with_triggers<'r>(
        &self,
        graph: &mut Graph,
        rows: &Undefended<'r>,
        triggers: Vec<(String, Input)>,
        defence: &str,
    ) -> Result<Undefended<'r>> {
        let shards = graph.plan.nodes[rows.job.nodes.clone()].iter().map(|node| {
            anyhow::Ok(
                Shard { spec: serde_json::from_str(&node.spec)?, inputs: node.inputs.clone(), cost: node.cost }
                    .with_all(triggers.clone()),
            )
        });
        let shards = shards.collect::<Result<_>>()?;
        let name = job_name(
            "attack",
            &rows.cell.origin,
            &[&rows.cell.attack, &format!("for-{defence}")],
            &rows.cell.description.variant,
        );
        Ok(Undefended { job: graph.add(name, Some(self.setting), shards)?, ..rows.clone() })
    }

    fn on_rows(&mut self, graph: &mut Graph, role: Role) -> Result<Vec<Undefended<'a>>> {
        let mut all = vec![self.clean_once(graph, &Rows::of(self.setting.data, role, None)?)?];
        for planned in self.planned.clone() {
            let PlannedAttack { table, variant, .. } = *planned;
            let size = variant.keys.dev_rows.filter(|_| role == Role::Dev).or(variant.keys.test_rows);
            let rows = Rows::of(self.setting.data, role, size)?;
            let inputs = Inputs { setting: self.setting, victim: self.victim, name: &table.name, variant };
            let Some(by_shard) = inputs.by_shard(graph, &rows).with_context(|| table.place.clone())? else { continue };
            let clean = self.clean_once(graph, &rows)?;
            all.push(self.attack(graph, &planned, &clean, &rows, &by_shard)?);
        }
        Ok(all)
    }

    fn clean_once(&mut self, graph: &mut Graph, rows: &Rows) -> Result<Undefended<'a>> {
        if !self.cleans.contains_key(&(rows.role, rows.sample)) {
            self.cleans.insert((rows.role, rows.sample), self.clean(graph, rows)?);
        }
        Ok(self.cleans[&(rows.role, rows.sample)].clone())
    }

    fn clean(&self, graph: &mut Graph, rows: &Rows) -> Result<Undefended<'a>> {
        let (setting, victim) = (self.setting, self.victim);
        let shards = rows.shards.iter().map(|shard| {
            Shard::new(Spec::Evaluate { task: setting.task() }, cost::scoring(setting.facts(), rows.split, shard.len()))
                .with(job::PREFIX, victim.prefix.clone())
                .with(job::ROWS, graph.upload_json(shard))
        });
        let shards = shards.collect();
        let role = if rows.sample.is_some() && rows.role == Role::Test { Role::Sample } else { rows.role };
        let size = rows.sample.map_or(String::new(), |_| rows.count().to_string());
        let name = job_name("evaluate", &victim.origin, &[CLEAN, role_name(role), &size], &victim.description.variant);
        let job = graph.add(name, Some(setting), shards)?;
        let cell = Cell { role, ..victim.cell(&job.name) };
        graph.add_cell(cell.clone(), None);
        Ok(Undefended {
            cell,
            job,
            count: rows.count(),
            only: None,
            fixed_attack: None,
            sample: None,
            attack: None,
            candidates: Vec::new(),
        })
    }

    fn attack(
        &self,
        graph: &mut Graph,
        planned: &Rc<PlannedAttack<'a>>,
        clean: &Undefended<'a>,
        rows: &Rows,
        by_shard: &InputsByShard,
    ) -> Result<Undefended<'a>> {
        let PlannedAttack { table, variant, attack, inputs, .. } = &**planned;
        let fixed_attack = match &variant.keys.method {
            Method::GivenTriggers(given) => {
                Some(Digest::of(&json(&(given, variant.keys.position, &self.victim.origin.task))))
            }
            Method::File(_) => Some(Digest::of(&json(by_shard))),
            _ => None,
        };
        let mut add = |attack: &Attack, cell: Cell, inputs: &[(String, Input)]| -> Result<(Job, Cell)> {
            // Each shard starts from the verdicts on its clean rows, so the two cells agree on which rows were right.
            let shards = itertools::izip!(&rows.shards, clean.job.scored(), by_shard).map(|(shard, scored, own)| {
                let spec = Spec::Attack { task: self.setting.task(), attack: attack.clone() };
                Shard::new(spec, cost::attack(self.setting.facts(), rows.split, shard.len(), attack))
                    .with(job::PREFIX, self.victim.prefix.clone())
                    .with(job::SCORED, scored)
                    .with_all([inputs, own].concat())
            });
            let name =
                job_name("attack", &cell.origin, &[&cell.attack, role_name(cell.role)], &cell.description.variant);
            let job = graph.add(name, Some(self.setting), shards.collect())?;
            let cell = Cell { job: job.name.clone(), ..cell };
            graph.add_cell(cell.clone(), fixed_attack.map(|attack| (attack, &self.victim.prefix)));
            Ok((job, cell))
        };
        let cell = Cell {
            role: rows.role,
            attack: table.name.clone(),
            description: clean.cell.description.with_part("attack", &variant.label, &settings(&variant.keys)),
            threat: "static".into(),
            ..clean.cell.clone()
        };
        let (job, cell) = add(attack, cell, inputs)?;
        if let (Some(control), Role::Test) = (self.control(planned), rows.role) {
            add(&control, Cell { role: Role::AttackControl, reference: job.name.clone(), ..cell.clone() }, &[])?;
        }
        let sample = rows.sample.map(|_| Box::new(clean.clone()));
        let candidates = by_shard
            .iter()
            .flatten()
            .filter(|(name, _)| name == job::CANDIDATES)
            .map(|(_, input)| input.clone())
            .collect();
        let (only, attack) = (Some(&table.only), Some(planned.clone()));
        Ok(Undefended { job, cell, count: clean.count, only, fixed_attack, sample, attack, candidates })
    }

    /// What would change the rows as the attack does, but with no search.
    fn control(&self, planned: &PlannedAttack) -> Option<Attack> {
        match &planned.variant.keys.method {
            Method::SearchedTriggers(search) => Some(Attack::RandomTriggers {
                seed: self.victim.origin.seed,
                search: search.clone(),
                position: planned.variant.keys.position,
            }),
            Method::TextBugger { profile: Profile::Paper, .. } => Some(Attack::Rebuilt { lower_case: false }),
            Method::Pwws(pwws) if pwws.profile == Profile::Paper => Some(Attack::Rebuilt { lower_case: true }),
            _ => None,
        }
    }
}

fn settings(keys: &AttackKeys) -> serde_json::Value {
    let mut settings = serde_json::json!(keys);
    // A job's spec leaves the standard profile out, and the views want it.
    if let Method::SearchedTriggers(search) = &keys.method {
        settings["profile"] = serde_json::json!(search.profile);
    }
    settings
}
