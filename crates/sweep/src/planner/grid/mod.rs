//! The cells of one prefix: a column for each attack, and a row for each defence.

mod columns;
mod defences;
mod worst_case;

use super::prefixes::PlannedPrefix;
use crate::sweep::{Only, Sweep};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{CLEAN, Cell, Role, UNDEFENDED};
use prefixlab_core::spec::Input;
use prefixlab_methods::defences::Stack;
use prefixlab_methods::job::{ScoredShards, scored};
use prefixlab_methods::jobs::evaluate::Evaluate;
use prefixlab_methods::planning::graph::{Added, Graph};
use prefixlab_methods::planning::{Site, job_name, rows::Rows, setting::Setting};
use prefixlab_methods::scorer::tuner::Shard;
use serde_json::Value;
use std::collections::HashMap;

/// A cell whose attack the user has given: the attack's content, the prefix that it is put to, and the cell's place.
pub type GivenAttack = (Digest, Input, usize);

pub fn plan(
    graph: &mut Graph,
    sweep: &Sweep,
    setting: &Setting,
    prefix: &PlannedPrefix,
    given: &mut Vec<GivenAttack>,
) -> Result<()> {
    let mut grid = Grid { graph, sweep, setting, prefix, given, cleans: HashMap::new() };
    let (clean, columns) = (grid.clean(&Rows::of(setting.data, Role::Test, None)?)?, grid.columns(Role::Test)?);
    let mut rows = vec![(clean.clone(), columns.iter().map(|column| (column, column.undefended.clone())).collect())];
    let mut dev = None;
    for table in sweep.defences.iter().filter(|table| prefix.admits(&table.only, CLEAN, &table.name)) {
        for variant in table.variants.iter().filter(|it| !(it.keys.retrains() && prefix.snapshot.is_some())) {
            let row = grid.defend(table, variant, &clean, &columns, &mut dev);
            rows.extend(row.with_context(|| table.place.clone())?);
        }
    }
    rows.into_iter().try_for_each(|row| grid.worst_cases(row))
}

/// An attack that is given, and put to several prefixes, was not made for each.
pub fn mark_transferred(cells: &mut [Cell], given: Vec<GivenAttack>) {
    let shared = given.into_iter().into_group_map_by(|it| it.0).into_values();
    for (.., cell) in shared.filter(|uses| !uses.iter().map(|it| &it.1).all_equal()).flatten() {
        cells[cell].transferred = true;
        cells[cell].description.settings["attack"]["transferred"] = true.into();
    }
}

struct Grid<'a> {
    graph: &'a mut Graph,
    sweep: &'a Sweep,
    setting: &'a Setting<'a>,
    prefix: &'a PlannedPrefix<'a>,
    given: &'a mut Vec<GivenAttack>,
    /// The undefended clean rows of each role and size of sample.
    cleans: HashMap<(Role, Option<usize>), Planned>,
}

/// A cell, and the job that gives its `count` rows.
#[derive(Clone)]
struct Planned {
    cell: Cell,
    job: Added,
    count: usize,
}

impl Planned {
    fn rows(&self) -> ScoredShards {
        self.job.outputs(scored())
    }
}

impl Grid<'_> {
    fn undefended(&self) -> Stack {
        self.setting.victim(self.prefix.prefix.clone()).into()
    }

    fn site<'s>(&'s mut self, name: &str, label: &'s str) -> Site<'s> {
        let (victim, PlannedPrefix { origin, length, description, .. }) = (self.undefended().victim, self.prefix);
        let (name, variant) = (name.into(), &description.variant);
        Site { graph: self.graph, setting: self.setting, origin, victim, prefix_length: *length, name, label, variant }
    }

    fn clean(&mut self, rows: &Rows) -> Result<Planned> {
        if let Some(clean) = self.cleans.get(&(rows.role, rows.sample)) {
            return Ok(clean.clone());
        }
        let stack = self.undefended();
        let cost = stack.cost(self.setting.facts(), rows.split);
        let shards = rows.shards.iter().map(|shard| {
            let rows = vec![self.graph.upload(&shard.iter().map(|&example| example.clone().into()).collect())];
            let job = Evaluate { stack: stack.clone(), rows, has_verdicts: false, shard: Shard::WHOLE, mixed: None };
            (job, cost * shard.len() as f64)
        });
        let (shards, role) =
            (shards.collect(), if rows.sample.is_some() && rows.role == Role::Test { Role::Sample } else { rows.role });
        let (cell, size) =
            (Cell { role, ..self.prefix.cell() }, rows.sample.map_or(String::new(), |_| rows.count().to_string()));
        let job = self.graph.add(name("evaluate", &cell, &[&size]), self.setting, shards)?;
        let clean = self.add_cell(Cell { reference: job.name.clone(), ..cell }, job, rows.count(), None);
        self.cleans.insert((rows.role, rows.sample), clean.clone());
        Ok(clean)
    }

    /// `given` is the content of its attack, if the user supplies that.
    fn add_cell(&mut self, cell: Cell, job: Added, count: usize, given: Option<Digest>) -> Planned {
        let (cell, place) = (Cell { job: job.name.clone(), ..cell }, self.graph.plan.cells.len());
        self.given
            .extend(given.filter(|_| cell.role == Role::Test).map(|it| (it, self.prefix.prefix.input.clone(), place)));
        self.graph.plan.cells.push(cell.clone());
        Planned { cell, job, count }
    }
}

/// Of a cell's job, or with `marks` of another beside it.
fn name(kind: &str, cell: &Cell, marks: &[&str]) -> String {
    let defence = if cell.defence == UNDEFENDED { "" } else { &cell.defence };
    job_name(
        kind,
        &cell.origin,
        &[&[&cell.attack[..], defence, cell.role.suffix()], marks].concat(),
        &cell.description.variant,
    )
}

/// A method's settings for the views, without what is not set.
fn shown(mut settings: Value) -> Value {
    match &mut settings {
        Value::Object(map) => {
            *map =
                std::mem::take(map).into_iter().filter(|it| !it.1.is_null()).map(|(key, it)| (key, shown(it))).collect()
        }
        Value::Array(items) => *items = std::mem::take(items).into_iter().map(shown).collect(),
        _ => {}
    }
    settings
}

impl PlannedPrefix<'_> {
    /// Whether a table, narrowed by `only`, has a cell of this prefix under that attack and defence.
    fn admits(&self, only: &Only, attack: &str, defence: &str) -> bool {
        only.admits(&self.origin) && self.only.iter().chain([&only]).all(|only| only.admits_pair(attack, defence))
    }

    /// Of the clean test rows with no defence, for the other cells to start from.
    fn cell(&self) -> Cell {
        Cell {
            origin: self.origin.clone(),
            attack: CLEAN.into(),
            defence: UNDEFENDED.into(),
            description: self.description.clone(),
            selection: self.selection,
            trainings: self.trainings.clone(),
            snapshot: self.snapshot,
            ..Cell::default()
        }
    }
}
