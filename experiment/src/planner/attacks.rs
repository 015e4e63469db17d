//! The undefended cells of one prefix: its clean rows, and each attack on them.

use super::cost;
use super::graph::{Graph, Job, Shard};
use super::setting::{SHARD_ROWS, Setting, Split, Victim, job_name, method_settings, role_name};
use crate::data;
use crate::digest::Digest;
use crate::job::{self, Attack, Spec, numbered};
use crate::methods::{Profile, TriggerSearch};
use crate::plan::{Cell, Input, Role, json};
use crate::sweep::attack::{AttackKeys, GivenTriggers};
use crate::sweep::{CLEAN, Only, Table, UNDEFENDED, Variant};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::path::Path;

/// Rows that a prefix has classified with no defence, which a defence can take up.
#[derive(Clone)]
pub struct Undefended<'a> {
    pub job: Job,
    pub cell: Cell,
    /// What narrows the attack's table.
    pub only: Option<&'a Only>,
    /// The content of the attack, if it is fixed and was not made for this prefix.
    pub replay: Option<Digest>,
}

pub struct Attacks<'a> {
    setting: &'a Setting<'a>,
    victim: &'a Victim<'a>,
    planned: Vec<PlannedAttack<'a>>,
    /// The clean rows come first, here and in `dev`.
    pub test: Vec<Undefended<'a>>,
    dev: Option<Vec<Undefended<'a>>>,
}

struct PlannedAttack<'a> {
    table: &'a Table<AttackKeys>,
    variant: &'a Variant<AttackKeys>,
    /// What every shard reads: triggers, or word vectors.
    inputs: Vec<(String, Input)>,
}

impl<'a> Attacks<'a> {
    pub fn plan(graph: &mut Graph, setting: &'a Setting<'a>, victim: &'a Victim<'a>) -> Result<Attacks<'a>> {
        let mut attacks = Attacks { setting, victim, planned: Vec::new(), test: Vec::new(), dev: None };
        for table in &setting.sweep.attacks {
            let admitted =
                [victim.only, &setting.data.table.only].iter().all(|only| only.admits_pair(&table.name, UNDEFENDED));
            for variant in table.variants.iter().filter(|_| admitted && table.only.admits(&victim.origin)) {
                let inputs = attacks.common_inputs(graph, &table.name, variant).with_context(|| table.place.clone())?;
                attacks.planned.push(PlannedAttack { table, variant, inputs });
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

    fn on_rows(&self, graph: &mut Graph, role: Role) -> Result<Vec<Undefended<'a>>> {
        let (setting, victim) = (self.setting, self.victim);
        let split = setting.data.split(role)?;
        let shards = split.examples.chunks(SHARD_ROWS).map(|rows| {
            Shard::new(Spec::Evaluate { task: setting.task() }, cost::scoring(setting.facts(), split, rows.len()))
                .with(job::PREFIX, victim.prefix.clone())
                .with(job::ROWS, graph.upload_json(&rows))
        });
        let shards = shards.collect();
        let name = job_name("evaluate", &victim.origin, &[CLEAN, role_name(role)], &victim.labels.variant);
        let job = graph.add(name, Some(setting.facts()), shards)?;
        let clean = Undefended { cell: Cell { role, ..victim.cell(&job.name) }, job, only: None, replay: None };
        graph.add_cell(clean.cell.clone(), None);

        let mut all = vec![clean.clone()];
        for attack in &self.planned {
            all.extend(self.attack(graph, attack, &clean, split).with_context(|| attack.table.place.clone())?);
        }
        Ok(all)
    }

    fn attack(
        &self,
        graph: &mut Graph,
        planned: &PlannedAttack<'a>,
        clean: &Undefended,
        split: &Split,
    ) -> Result<Option<Undefended<'a>>> {
        let (seed, role) = (self.victim.origin.seed, clean.cell.role);
        let (mut texts, mut replay) = (None, None);
        let (attack, settings) = match &planned.variant.keys {
            AttackKeys::TextBugger(keys) => {
                let source = json!({ "substitutes": if keys.vectors.is_some() { "vectors" } else { "WordNet 3.0" } });
                let attack = Attack::TextBugger { seed, max_queries: keys.max_queries.map(|count| count.0) };
                (attack, method_settings("textbugger", [json!(keys), source]))
            }
            AttackKeys::SearchedTriggers(search) => {
                (Attack::Triggers, method_settings("uat", [json!({ "profile": Profile::Standard }), json!(search)]))
            }
            AttackKeys::GivenTriggers(given) => {
                replay = Some(Digest::of(&json(&(given, &self.victim.origin.task))));
                (Attack::Triggers, method_settings("uat", [json!(given)]))
            }
            AttackKeys::File(keys) => {
                let Some(path) = (if role == Role::Dev { keys.dev_path.as_ref() } else { Some(&keys.path) }) else {
                    return Ok(None);
                };
                texts = Some(self.read_texts(&self.setting.locate(path, &self.victim.origin), split)?);
                replay = Some(Digest::of(&json(&texts)));
                (Attack::Texts, method_settings("file", [json!(keys)]))
            }
        };
        let cell = Cell {
            attack: planned.table.name.clone(),
            labels: clean.cell.labels.and("attack", &planned.variant.label, &settings),
            threat: "static".into(),
            ..clean.cell.clone()
        };
        let mut add = |attack: Attack, cell: Cell, inputs: &[(String, Input)]| -> Result<(Job, Cell)> {
            let shards = self.shards(graph, &attack, clean, split, texts.as_deref());
            let shards = shards.into_iter().map(|shard| shard.with_all(inputs.to_vec())).collect();
            let name = job_name("attack", &cell.origin, &[&cell.attack, role_name(cell.role)], &cell.labels.variant);
            let job = graph.add(name, Some(self.setting.facts()), shards)?;
            let cell = Cell { job: job.name.clone(), ..cell };
            graph.add_cell(cell.clone(), replay.map(|attack| (attack, &self.victim.prefix)));
            Ok((job, cell))
        };
        let (job, cell) = add(attack, cell, &planned.inputs)?;
        if let (AttackKeys::SearchedTriggers(search), Role::Test) = (&planned.variant.keys, role) {
            let control = Cell { role: Role::Control, reference: job.name.clone(), ..cell.clone() };
            add(Attack::RandomTriggers { seed, search: search.clone() }, control, &[])?;
        }
        Ok(Some(Undefended { job, cell, only: Some(&planned.table.only), replay }))
    }

    /// Each shard starts from the verdicts on its clean rows, so the two cells agree on which rows were right.
    fn shards(
        &self,
        graph: &mut Graph,
        attack: &Attack,
        clean: &Undefended,
        split: &Split,
        texts: Option<&[String]>,
    ) -> Vec<Shard> {
        let estimate = if matches!(attack, Attack::TextBugger { .. }) { cost::textbugger } else { cost::scoring };
        let shards = split.examples.chunks(SHARD_ROWS).zip(clean.job.scored()).enumerate();
        let shards = shards.map(|(index, (rows, scored))| {
            let spec = Spec::Attack { task: self.setting.task(), attack: attack.clone() };
            let texts = texts.map(|texts| graph.upload_json(&&texts[index * SHARD_ROWS..][..rows.len()]));
            Shard::new(spec, estimate(self.setting.facts(), split, rows.len()))
                .with(job::PREFIX, self.victim.prefix.clone())
                .with(job::SCORED, scored)
                .with_all(texts.map(|texts| (job::TEXTS.into(), texts)))
        });
        shards.collect()
    }

    fn common_inputs(
        &self,
        graph: &mut Graph,
        name: &str,
        variant: &Variant<AttackKeys>,
    ) -> Result<Vec<(String, Input)>> {
        let triggers = match &variant.keys {
            AttackKeys::SearchedTriggers(search) => self.search_triggers(graph, name, &variant.label, search)?,
            AttackKeys::GivenTriggers(given) => self.given_triggers(graph, given)?,
            AttackKeys::TextBugger(keys) => {
                let Some(path) = &keys.vectors else { return Ok(Vec::new()) };
                let vectors = crate::vectors::read(&self.setting.locate(path, &self.victim.origin))?;
                return Ok(vec![(job::VECTORS.into(), graph.upload(vectors))]);
            }
            AttackKeys::File(_) => Vec::new(),
        };
        Ok(triggers.into_iter().enumerate().map(|(class, input)| (numbered(job::TRIGGER, &[class]), input)).collect())
    }

    fn search_triggers(
        &self,
        graph: &mut Graph,
        name: &str,
        variant: &str,
        search: &TriggerSearch,
    ) -> Result<Vec<Input>> {
        let (setting, victim, data) = (self.setting, self.victim, self.setting.data);
        setting.model.check_task(&data.task, victim.length + search.length)?;
        let variant = victim.labels.and("attack", variant, &()).variant;
        let searches = data.task.labels.iter().enumerate().map(|(class, label)| {
            let of_class = |split: &Split| {
                let rows: Vec<_> = split.examples.iter().filter(|example| example.label == class).cloned().collect();
                ensure!(
                    !rows.is_empty(),
                    "{} gives no `{label}` row to find a trigger on; add some",
                    split.path.display()
                );
                Ok(rows)
            };
            let (train, dev) =
                (data::sample(&of_class(data.train()?)?, search.rows, data.data_seed), of_class(data.dev()?)?);
            let spec = Spec::Search { task: setting.task(), seed: victim.origin.seed, search: search.clone() };
            let shard =
                Shard::new(spec, cost::trigger_search(setting.facts(), data.train()?, search, train.len(), dev.len()))
                    .with(job::PREFIX, victim.prefix.clone())
                    .with(job::TRAIN, graph.upload_json(&train))
                    .with(job::DEV, graph.upload_json(&dev));
            let name = job_name("search", &victim.origin, &[name, label], &variant);
            Ok(graph.add(name, Some(setting.facts()), vec![shard])?.output(job::TRIGGER))
        });
        searches.collect()
    }

    fn given_triggers(&self, graph: &mut Graph, given: &GivenTriggers) -> Result<Vec<Input>> {
        let (task, model) = (&self.setting.data.task, self.setting.facts());
        let remedy = format!("give one for each of {:?}, or narrow the attack with `only`", task.labels);
        for (label, ids) in &given.triggers {
            ensure!(task.labels.contains(label), "`triggers` names the unknown label {label:?}; {remedy}");
            let in_vocabulary = !ids.is_empty() && ids.iter().all(|&id| (id as usize) < model.vocabulary);
            ensure!(
                in_vocabulary,
                "the trigger for {label:?} must list token ids below {}, as {} has",
                model.vocabulary,
                model.name
            );
            self.setting.model.check_task(task, self.victim.length + ids.len())?;
        }
        let trigger = |label| given.triggers.get(label).with_context(|| format!("no trigger for {label:?}; {remedy}"));
        task.labels.iter().map(|label| Ok(graph.upload_json(trigger(label)?))).collect()
    }

    /// The attacked text of each of the split's rows, from a file that follows the clean one row by row.
    fn read_texts(&self, path: &Path, split: &Split) -> Result<Vec<String>> {
        let attacked = data::read(path, &self.setting.data.task)?;
        let (file, clean_file) = (path.display(), split.path.display());
        let remedy = "it must hold every clean row, in the same order, changed or not";
        ensure!(
            attacked.len() == split.rows_in_file,
            "{file} has {} rows, but {clean_file} has {}; {remedy}",
            attacked.len(),
            split.rows_in_file
        );
        let texts = split.examples.iter().map(|clean| {
            let row = &attacked[clean.row as usize - 1];
            let same_context = row.others.iter().zip(&clean.others).all(|(a, b)| a.trim() == b.trim());
            ensure!(
                row.label == clean.label,
                "{file}, row {}: the label differs from that in {clean_file}; {remedy}",
                row.row
            );
            let field = &self.setting.data.task.template.fields()[0];
            ensure!(same_context, "{file}, row {}: only `{field}` may differ from {clean_file}", row.row);
            Ok(row.text.clone())
        });
        texts.collect()
    }
}
