//! Each attack on the undefended prefix, and how it then meets a defence. A column has one threat, all the way down.

use super::{Grid, Planned, name, shown};
use crate::sweep::{Table, Variant, attack::AttackKeys};
use anyhow::{Context, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Cell, Role, Threat, UNDEFENDED, json};
use prefixlab_methods::attacks::{Access, AnyAttack, Request};
use prefixlab_methods::defences::Stack;
use prefixlab_methods::job::{ScoredShards, scored};
use prefixlab_methods::jobs::attack::AttackRows;
use prefixlab_methods::planning::{graph::Added, rows::Rows};
use prefixlab_methods::scorer::tuner::Shard;
use serde_json::json;

/// Where each query tunes a whole batch, a shard takes so many rows.
const EXACT_SHARD_ROWS: usize = 8;
/// What the rounds of an adaptive search on batches take, in static searches and in tunings of a row.
const ROUNDS_COST: (f64, f64) = (2.5, 5.0);

pub struct Column<'a> {
    pub asked: Asked<'a>,
    /// As it is put to the undefended prefix, and the job that does so.
    attack: AnyAttack,
    pub static_texts: Added,
    pub clean: Planned,
    pub undefended: Planned,
    /// The content of the attack, if the user supplies it.
    pub given: Option<Digest>,
}

/// One variant of an attack's table, on its rows.
pub struct Asked<'a> {
    pub table: &'a Table<AttackKeys>,
    pub keys: &'a AttackKeys,
    /// The values that it takes from lists, apart from its threat.
    label: String,
    pub rows: Rows<'a>,
}

impl Asked<'_> {
    /// The same under every threat, and on dev and test rows.
    pub fn identity(&self) -> (&str, &str) {
        (&self.table.name, &self.label)
    }
}

impl Column<'_> {
    /// How many times as long as the clean prompt its prompts are.
    pub fn growth(&self) -> f64 {
        self.attack.effort(&self.asked.rows.split.lengths).growth
    }
}

impl<'a> Grid<'a> {
    /// Step sizes are chosen on static texts, so on dev rows an attack has one column whatever its threats.
    pub(super) fn columns(&mut self, role: Role) -> Result<Vec<Column<'a>>> {
        let mut columns: Vec<Column> = Vec::new();
        for table in self.sweep.attacks.iter().filter(|table| self.prefix.admits(&table.only, &table.name, UNDEFENDED))
        {
            for Variant { label: whole, keys } in &table.variants {
                let threat = format!("{}.threat={}", table.name, json!(keys.threat).as_str().unwrap_or_default());
                let label = itertools::join(whole.replacen(&threat, "", 1).split_whitespace(), " ");
                let rows =
                    Rows::of(self.setting.data, role, keys.dev_rows.filter(|_| role == Role::Dev).or(keys.test_rows))?;
                let (shown, threat) =
                    if role == Role::Dev { (label.clone(), Threat::Static) } else { (whole.clone(), keys.threat) };
                let asked = Asked { table, keys, label, rows };
                if role == Role::Test || columns.iter().all(|other| other.asked.identity() != asked.identity()) {
                    columns.extend(self.column(asked, &shown, threat).with_context(|| table.place.clone())?);
                }
            }
        }
        Ok(columns)
    }

    fn column(&mut self, asked: Asked<'a>, label: &str, threat: Threat) -> Result<Option<Column<'a>>> {
        let stack = self.undefended();
        let Some(attack) = self.prepare(&asked, &stack, false, "")? else { return Ok(None) };
        let (clean, mut settings) = (self.clean(&asked.rows)?, shown(json!(asked.keys)));
        settings["threat"] = json!(threat);
        let description = clean.cell.description.with_part("attack", label, &settings);
        let cell =
            Cell { role: asked.rows.role, attack: asked.table.name.clone(), description, threat, ..clean.cell.clone() };

        // Most attacks have nothing to adapt to without a defence.
        let refits = threat != Threat::Static && attack.access() == Access::Universal;
        let adapted =
            if refits { self.prepare(&asked, &stack, true, "")? } else { None }.filter(|it| json!(it) != json!(attack));
        let mut run = |cell: &Cell, mark, attack, replayed| {
            self.attack(name("attack", cell, &[mark]), &asked, attack, &stack, clean.rows(), replayed)
        };
        let static_texts = run(&cell, if adapted.is_some() { "static" } else { "" }, &attack, Vec::new())?;
        let job = adapted.as_ref().map(|adapted| run(&cell, "", adapted, static_texts.outputs(scored())));
        let job = job.transpose()?.unwrap_or_else(|| static_texts.clone());
        let control = adapted.as_ref().unwrap_or(&attack).control().filter(|_| cell.role == Role::Test);
        let control_cell = Cell { role: Role::AttackControl, reference: job.name.clone(), ..cell.clone() };
        let control = control.as_ref().map(|control| run(&control_cell, "", control, Vec::new())).transpose()?;

        let given = attack.is_given().then(|| Digest::of(&json(&(&attack, &cell.origin.task))));
        let undefended = self.add_cell(cell, job, clean.count, given);
        control.into_iter().for_each(|job| drop(self.add_cell(control_cell.clone(), job, clean.count, None)));
        Ok(Some(Column { asked, attack, static_texts, clean, undefended, given }))
    }

    /// The attack that knows `stack`, given the stack's verdicts on the clean rows and on the static texts.
    pub(super) fn adapt(
        &mut self,
        cell: &Cell,
        mark: &str,
        column: &Column,
        stack: &Stack,
        [clean, replayed]: [ScoredShards; 2],
    ) -> Result<Added> {
        let refits = column.attack.access() == Access::Universal;
        let attack = if refits { self.prepare(&column.asked, stack, true, &cell.defence)? } else { None };
        self.attack(
            name("attack", cell, &[mark]),
            &column.asked,
            attack.as_ref().unwrap_or(&column.attack),
            stack,
            clean,
            replayed,
        )
    }

    fn prepare(&mut self, asked: &Asked, stack: &Stack, adapts: bool, defence: &str) -> Result<Option<AnyAttack>> {
        let (mut attack, mut site) = (asked.keys.method.clone(), self.site(&asked.table.name, &asked.label));
        site.victim = stack.victim.clone();
        let request = Request { rows: &asked.rows, dev_rows: asked.keys.dev_rows.map(|rows| rows.0), adapts, defence };
        Ok(attack.prepare(&mut site, &request)?.then_some(attack))
    }

    /// Each shard starts from the verdicts on its clean rows, so the two cells agree on which rows were right.
    fn attack(
        &mut self,
        name: String,
        asked: &Asked,
        attack: &AnyAttack,
        stack: &Stack,
        clean: ScoredShards,
        replayed: ScoredShards,
    ) -> Result<Added> {
        let (Asked { keys, rows, .. }, model, searches) =
            (asked, self.setting.facts(), attack.access() == Access::Scores);
        let (lengths, tuning) = (&rows.split.lengths, stack.tuning().map(|(tuning, _)| tuning));
        let is_exact = searches && keys.threat == Threat::Query && tuning.is_some();
        let effort = attack.effort(lengths);
        let passes = if searches { effort.passes(lengths, keys.max_queries) } else { effort.queries };
        let for_each_row = match tuning {
            Some(tuning) if is_exact => passes * tuning.batch.0 as f64 * stack.cost(model, rows.split),
            Some(_) if searches => {
                ROUNDS_COST.0 * passes * self.undefended().cost(model, rows.split)
                    + ROUNDS_COST.1 * stack.cost(model, rows.split)
            }
            _ => passes * stack.cost(model, rows.split),
        };
        let seed = if attack.is_seeded() { self.prefix.origin.seed } else { 0 };
        let (stack, attack, max_queries) = (stack.clone(), attack.clone(), keys.max_queries);
        let whole = AttackRows { stack, attack, max_queries, seed, clean, replayed, is_exact, shard: Shard::WHOLE };
        let shards = if tuning.is_some() {
            let count = if is_exact { rows.count().div_ceil(EXACT_SHARD_ROWS) } else { whole.clean.len() };
            let cost = for_each_row * rows.count() as f64 / count as f64;
            Shard::all(count).map(|shard| (AttackRows { shard, ..whole.clone() }, cost)).collect()
        } else {
            // With no batches, a shard needs only its own rows.
            let own = |(shard, examples): (usize, &Vec<_>)| {
                let [clean, replayed] =
                    [&whole.clean, &whole.replayed].map(|all| all.get(shard).cloned().into_iter().collect());
                let mut job =
                    AttackRows { clean, replayed, stack: whole.stack.clone(), attack: whole.attack.clone(), ..whole };
                job.attack.narrow(shard);
                (job, for_each_row * examples.len() as f64)
            };
            rows.shards.iter().enumerate().map(own).collect()
        };
        self.graph.add(name, self.setting, shards)
    }
}
