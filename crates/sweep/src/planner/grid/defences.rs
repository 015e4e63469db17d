//! One defence's row of the grid: the jobs that set it up, the choice of its step size, and its cells.

use super::columns::Column;
use super::{Grid, Planned, name, shown};
use crate::planner::prefixes;
use crate::sweep::{Table, Variant, defence::DefenceKeys};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, Cell, Description, Role, Threat};
use prefixlab_core::tuning::Control;
use prefixlab_methods::defences::step_size::{Choose, ChooseStep, Step, StepSize, Trial, chosen};
use prefixlab_methods::defences::{Acts, Setup, Stack};
use prefixlab_methods::job::scored;
use prefixlab_methods::jobs::evaluate::Evaluate;
use prefixlab_methods::planning::{graph::Added, rows::Rows};
use prefixlab_methods::scorer::tuner::Shard;
use serde_json::json;
use std::collections::HashMap;

/// Every shard of a stack with batches sorts all the rows to find its own, so shards are few and large.
const SHARD_ROWS: usize = 256;
const MAX_SHARDS: usize = 32;

/// The clean cell of a row of the grid, and its cell in each column.
pub type GridRow<'c> = (Planned, Vec<(&'c Column<'c>, Planned)>);

/// A defence at one step size.
#[derive(Clone)]
struct Defender<'a> {
    name: &'a str,
    variant: &'a Variant<DefenceKeys>,
    setup: Setup,
    /// The step size where it is given, and otherwise the node that chooses it.
    lr: Option<f64>,
    step_choice: Option<usize>,
    /// Sets its jobs' names apart, where a defence has several step sizes.
    mark: String,
    /// Its cells of clean rows, by the undefended job.
    cleans: HashMap<String, Planned>,
}

impl<'a> Grid<'a> {
    /// `dev` holds the columns on the dev rows, once a defence has asked for them. A certificate alone has no row.
    pub(super) fn defend<'c>(
        &mut self,
        table: &Table<DefenceKeys>,
        variant: &Variant<DefenceKeys>,
        clean: &Planned,
        columns: &'c [Column<'c>],
        dev: &mut Option<Vec<Column<'a>>>,
    ) -> Result<Option<GridRow<'c>>> {
        let meets = |column: &&Column| {
            let attack = &column.asked.table;
            [&attack.only, &table.only].iter().all(|only| only.admits_pair(&attack.name, &table.name))
        };
        let (prepared, mut per_attack) = (self.prepare_defence(&table.name, variant)?, Vec::new());
        let mut common = match variant.keys.step_size() {
            None => self.fit(&prepared, None, None, String::new())?,
            Some(StepSize::Given { lr }) => self.fit(&prepared, Some(*lr), None, String::new())?,
            Some(StepSize::Chosen { choose, grid, max_clean_drop }) => {
                let dev = match dev {
                    Some(dev) => dev,
                    None => dev.insert(self.columns(Role::Dev)?),
                };
                let dev = dev.iter().filter(meets).collect_vec();
                let job = ChooseStep { trials: self.trials(&prepared, grid, &dev)?, max_clean_drop: *max_clean_drop };
                let choice = if *choose == Choose::One {
                    self.choose(&prepared, "", job)?
                } else {
                    let by = |pick: &dyn Fn(&Trial) -> _| ChooseStep {
                        trials: job.trials.iter().map(|it| Trial { attacked: vec![pick(it)], ..it.clone() }).collect(),
                        ..job
                    };
                    for (place, column) in dev.iter().enumerate() {
                        let choice =
                            self.choose(&prepared, &column.asked.table.name, by(&|it| it.attacked[place].clone()))?;
                        let mark = format!("for-{}", column.asked.table.name);
                        per_attack.push((column.asked.identity(), self.fit(&prepared, None, Some(choice), mark)?));
                    }
                    self.choose(&prepared, CLEAN, by(&|it| it.clean.clone()))?
                };
                self.fit(&prepared, None, Some(choice), String::new())?
            }
        };

        let (certificate, mut row) = (variant.keys.parts.last().and_then(|part| part.certificate()), None);
        if variant.keys.parts.len() > usize::from(certificate.is_some()) {
            let (defended, mut cells) = (self.clean_under(&mut common, clean)?, Vec::new());
            self.controls(&common, &defended, clean, None)?;
            for column in columns.iter().filter(meets) {
                let own = per_attack.iter_mut().find(|(attack, _)| *attack == column.asked.identity());
                cells.push((column, self.attack_under(own.map_or(&mut common, |(_, own)| own), column)?));
            }
            row = Some((defended, cells));
        }
        if let Some(certificate) = certificate {
            let mut clean = self.clean(&Rows::of(self.setting.data, Role::Test, certificate.test_rows())?)?;
            if row.is_some() {
                clean = self.clean_under(&mut common, &clean)?;
            }
            let mut site = self.site(&table.name, &variant.label);
            let (job, attack, settings) =
                certificate.plan(&mut site, &common.setup.stack, clean.rows(), clean.count)?;
            let description = clean.cell.description.with_part("certificate", "", &settings);
            let cell = Cell { role: Role::Certificate, attack, description, threat: Threat::All, ..clean.cell };
            self.add_cell(cell, job, clean.count, None);
        }
        Ok(row)
    }

    /// All that comes before a step size.
    fn prepare_defence<'d>(&mut self, name: &'d str, variant: &'d Variant<DefenceKeys>) -> Result<Defender<'d>> {
        let (prefix, stack) = (self.prefix, self.undefended());
        let mut setup = Setup { stack, train: None, recodes: false, collection: None, jobs: Vec::new() };
        let mut site = self.site(name, &variant.label);
        for mut part in variant.keys.parts.iter().cloned() {
            part.prepare(&mut site, &mut setup)?;
            setup.stack.defences.push(part);
        }
        if variant.keys.retrains() {
            prefixes::train_again(&mut site, prefix, &mut setup)?;
        }
        Ok(Defender { name, variant, setup, lr: None, step_choice: None, mark: String::new(), cleans: HashMap::new() })
    }

    fn fit<'d>(
        &mut self,
        prepared: &Defender<'d>,
        lr: Option<f64>,
        choice: Option<Added>,
        mark: String,
    ) -> Result<Defender<'d>> {
        let step =
            choice.as_ref().map_or(Step::Given(lr.unwrap_or(0.0)), |choice| Step::Chosen(choice.output(chosen())));
        let (mut setup, mut site) = (prepared.setup.clone(), self.site(prepared.name, &prepared.variant.label));
        let mut parts = setup.stack.defences.clone();
        parts.iter_mut().try_for_each(|part| part.fit(&mut site, &mut setup, &step))?;
        setup.stack.defences = parts.into_iter().filter(|part| !matches!(part.acts(), Acts::Beforehand)).collect();
        Ok(Defender { setup, lr, step_choice: choice.map(|choice| choice.nodes.start), mark, ..prepared.clone() })
    }

    fn trials(&mut self, prepared: &Defender, grid: &[f64], dev: &[&Column]) -> Result<Vec<Trial>> {
        let undefended = self.clean(&Rows::of(self.setting.data, Role::Dev, None)?)?;
        let trial = |&lr: &f64| {
            let mut defender = self.fit(prepared, Some(lr), None, Step::Given(lr).mark())?;
            let clean = self.clean_under(&mut defender, &undefended)?;
            let attacked = dev.iter().map(|column| {
                let cell = Cell { reference: clean.job.name.clone(), ..defender.cell(&column.undefended.cell) };
                let job = self.replay(
                    name("evaluate", &cell, &[&defender.mark]),
                    &defender,
                    &column.clean,
                    Some(column),
                    None,
                )?;
                anyhow::Ok(self.add_cell(cell, job, column.clean.count, None).rows())
            });
            Ok(Trial { lr, clean: clean.rows(), attacked: attacked.try_collect()? })
        };
        grid.iter().map(trial).collect()
    }

    fn choose(&mut self, defender: &Defender, attack: &str, job: ChooseStep) -> Result<Added> {
        let option =
            |trial: &Trial| Description { variant: String::new(), settings: json!({ "defence": { "lr": trial.lr } }) };
        let options = job.trials.iter().map(option).collect();
        let name = self.site(defender.name, &defender.variant.label).job_name("choose", attack);
        let added = self.graph.add(name, self.setting, vec![(job, 0.0)])?;
        self.graph.plan.nodes[added.nodes.start].options = options;
        Ok(added)
    }

    fn clean_under(&mut self, defender: &mut Defender, undefended: &Planned) -> Result<Planned> {
        if let Some(clean) = defender.cleans.get(&undefended.job.name) {
            return Ok(clean.clone());
        }
        let (mut cell, count) = (defender.cell(&undefended.cell), undefended.count);
        let size = if cell.role == Role::Sample { count.to_string() } else { String::new() };
        // Under one attack's step size, the clean rows are only that attack's reference.
        if cell.role == Role::Test && !defender.mark.is_empty() {
            cell.role = Role::Sample;
        }
        let job = self.replay(name("evaluate", &cell, &[&size, &defender.mark]), defender, undefended, None, None)?;
        let clean = self.add_cell(Cell { reference: job.name.clone(), ..cell }, job, count, None);
        defender.cleans.insert(undefended.job.name.clone(), clean.clone());
        Ok(clean)
    }

    fn attack_under(&mut self, defender: &mut Defender, column: &Column) -> Result<Planned> {
        let clean = self.clean_under(defender, &column.clean)?;
        let cell = Cell { reference: clean.job.name.clone(), ..defender.cell(&column.undefended.cell) };
        let adapts = cell.threat != Threat::Static;
        let marks = [&defender.mark[..], if adapts { "static" } else { "" }];
        let mut job = self.replay(name("evaluate", &cell, &marks), defender, &column.clean, Some(column), None)?;
        if adapts {
            job = self.adapt(
                &cell,
                &defender.mark,
                column,
                &defender.setup.stack,
                [clean.rows(), job.outputs(scored())],
            )?;
        }
        let attacked = self.add_cell(cell, job, clean.count, column.given);
        self.controls(defender, &attacked, &column.clean, Some(column))?;
        Ok(attacked)
    }

    /// The cell `defended` again, under each of its defence's controls.
    fn controls(
        &mut self,
        defender: &Defender,
        defended: &Planned,
        clean: &Planned,
        column: Option<&Column>,
    ) -> Result<()> {
        let parts = defender.setup.stack.defences.iter().enumerate();
        for (place, (control, part)) in
            parts.flat_map(|(place, part)| part.controls().into_iter().map(move |it| (place, it)))
        {
            let mixed = if let Control::Mixed(per_cent) = control { Some(per_cent) } else { None };
            if !matches!(defended.cell.threat, Threat::None | Threat::Static) {
                let (attack, defence) = (&defended.cell.attack, defender.name);
                let warning = format!(
                    r#"the controls of `{defence}` replay static texts, so pass over `{attack}` unless its `threat` lists "static""#
                );
                let has_static =
                    column.iter().flat_map(|it| &it.asked.table.variants).any(|it| it.keys.threat == Threat::Static);
                self.graph.warnings.extend((!has_static).then_some(warning));
            } else if mixed.is_none() || column.is_some() {
                let (mut changed, settings) = (defender.clone(), json!(control));
                changed.setup.stack.defences[place] = part;
                let description = defended.cell.description.with_part("control", "", &settings);
                let cell = Cell {
                    role: Role::DefenceControl,
                    description,
                    reference: defended.job.name.clone(),
                    ..defended.cell.clone()
                };
                let mark = format!("{}={}", settings["name"].as_str().unwrap_or_default(), settings["value"]);
                let job = self.replay(name("evaluate", &cell, &[&mark]), &changed, clean, column, mixed)?;
                self.add_cell(cell, job, clean.count, None);
            }
        }
        Ok(())
    }

    /// The defence on a column's static texts, or else on the undefended `clean` rows.
    fn replay(
        &mut self,
        name: String,
        defender: &Defender,
        clean: &Planned,
        column: Option<&Column>,
        mixed: Option<u64>,
    ) -> Result<Added> {
        let (stack, rows): (&Stack, _) =
            (&defender.setup.stack, column.map_or(&clean.job, |it| &it.static_texts).outputs(scored()));
        // Most layers take an attack's accents off again.
        let growth = column.filter(|_| !stack.has_layers()).map_or(1.0, Column::growth);
        let is_off = defender.lr == Some(0.0) && stack.tuning().is_some() && !stack.has_layers();
        let for_each_row =
            if is_off { 0.0 } else { stack.cost(self.setting.facts(), self.setting.data.split(clean.cell.role)?) };
        let has_verdicts = stack.victim.prefix == self.prefix.prefix;
        let job = |rows, shard| Evaluate {
            stack: stack.clone(),
            rows,
            has_verdicts,
            shard,
            mixed: mixed.map(|it| (it, clean.rows())),
        };
        let shards = match stack.tuning() {
            Some((tuning, _)) => {
                let count = clean.count.div_ceil(SHARD_ROWS).min(MAX_SHARDS).min(tuning.batches(clean.count).len());
                Shard::all(count).map(|shard| job(rows.clone(), shard)).collect_vec()
            }
            None => rows.into_iter().map(|own| job(vec![own], Shard::WHOLE)).collect(),
        };
        let cost = growth * for_each_row * clean.count as f64 / shards.len() as f64;
        self.graph.add(name, self.setting, shards.into_iter().map(|job| (job, cost)).collect())
    }
}

impl Defender<'_> {
    fn cell(&self, undefended: &Cell) -> Cell {
        let mut settings = shown(self.variant.keys.settings());
        self.lr.iter().for_each(|&lr| settings["lr"] = lr.into());
        Cell {
            defence: self.name.into(),
            description: undefended.description.with_part("defence", &self.variant.label, &settings),
            step_choice: self.step_choice,
            collection: self.setup.collection.clone(),
            setup: self.setup.jobs.clone(),
            undefended: Some(undefended.job.clone()),
            ..undefended.clone()
        }
    }
}
