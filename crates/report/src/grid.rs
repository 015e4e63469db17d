//! The paper's table: a row for each prefix and defence, a column for each attacker, and the mean over seeds.

use crate::cell::Cell;
use crate::doubt::Doubt;
use crate::grouped;
use crate::score::{Conditions, Metric, Score, per_cent};
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, UNDEFENDED};

/// One attack under one threat.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Column {
    pub name: String,
    threat: String,
}

pub struct Row {
    /// Any of its cells, for what they have in common.
    pub first: Cell,
    /// One for each of the grid's columns.
    pub scores: Vec<Score>,
}

/// One model on one task.
pub struct Grid {
    pub sweep: String,
    pub revision: u32,
    pub model: String,
    pub task: String,
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

impl Column {
    pub fn of(cell: &Cell) -> Column {
        Column { name: cell.column(), threat: cell.threat.clone() }
    }
}

impl Row {
    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.scores.iter().flat_map(|score| &score.cells)
    }

    fn step_size(&self) -> String {
        let sizes = self.cells().filter_map(|cell| cell.lr).sorted_by(f64::total_cmp).dedup();
        let sizes = sizes.map(|lr| if lr == 0.0 { "off".into() } else { lr.to_string() }).join(", ");
        let is_chosen = !sizes.is_empty() && self.first.is_chosen == 1;
        sizes + if is_chosen { ", chosen on dev" } else { "" }
    }
}

impl Grid {
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Grid>> {
        let cells = Cell::with_roles(&selection.with_clean(), &["test", "worst", "certificate"]).await?;
        let settings = grouped(cells, |it| (it.sweep.clone(), it.model.clone(), it.task.clone()));
        Ok(settings.into_iter().map(Grid::of).collect())
    }

    fn of(cells: Vec<Cell>) -> Grid {
        let Cell { sweep, revision, model, task, .. } = cells[0].clone();
        let order = cells.iter().map(Cell::row).unique().collect_vec();
        let by_column = grouped(cells, Cell::column).into_iter().flat_map(by_threat).collect_vec();
        let columns = by_column.iter().map(|cells| Column::of(&cells[0])).collect();
        let mut by_column = by_column.into_iter().map(|it| it.into_iter().into_group_map_by(Cell::row)).collect_vec();
        let rows = order.iter().filter_map(|row| {
            let cells = by_column.iter_mut().map(|column| column.remove(row).unwrap_or_default());
            let scores = cells.map(|cells| Score { cells, metric: Metric::Accuracy }).collect_vec();
            Some(Row { first: scores.iter().find_map(|score| score.cells.first())?.clone(), scores })
        });
        Grid { sweep, revision, model, task, rows: rows.collect(), columns }
    }

    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.rows.iter().flat_map(Row::cells)
    }

    pub fn conditions(&self, column: usize) -> Conditions {
        Conditions::of(self.rows.iter().flat_map(|row| &row.scores[column].cells))
    }

    pub fn name(&self) -> String {
        format!("{}, {}, {}", self.sweep, self.model, self.task)
    }

    /// The accuracy of always answering the commonest label.
    pub fn majority(&self) -> Option<f64> {
        self.cells().filter(|cell| cell.attack == CLEAN).find_map(|cell| cell.majority)
    }

    pub fn sheet(&self, metric: Metric) -> Sheet {
        let columns = self.columns.iter().map(|column| column.name.as_str());
        let mut sheet = Sheet::new(["prefix", "defence", "variant", "step size"].into_iter().chain(columns));
        for row @ Row { first, scores } in &self.rows {
            let keys = [first.prefix.clone(), first.defence.clone(), first.row_picks.to_string(), row.step_size()];
            let scores = scores.iter().map(|score| entry(&score.cells, metric));
            sheet.rows.push(keys.map(Entry::from).into_iter().chain(scores).collect());
        }
        let title =
            format!("{} in %: {}", if metric == Metric::Accuracy { "Accuracy" } else { "Macro-F1" }, self.name());
        Sheet { title, notes: self.notes(metric), ..sheet.without_empty_columns() }
    }

    fn notes(&self, metric: Metric) -> Vec<String> {
        let list = |name: fn(&Cell) -> Option<String>| {
            Some(self.cells().filter_map(name).unique().join(", ")).filter(|list| !list.is_empty())
        };
        let has_seeds = !self.cells().map(|cell| cell.seed).all_equal();
        let seeds = if has_seeds { "Mean ± standard deviation over the seeds" } else { "Seed" };
        let intervals = if metric == Metric::Accuracy { " The ranges are 95% intervals." } else { "" };
        let cells = || self.cells().filter(|cell| cell.is_test()).unique_by(|cell| cell.id);
        let (missing, all) = (cells().filter(|cell| cell.accuracy.is_none()).count(), cells().count());
        let notes = [
            list(|it| Some(it.seed.to_string())).map(|list| format!("{seeds} {list}.{intervals}")),
            list(|it| (it.shares_start == 1).then(|| it.prefix.clone())).filter(|_| has_seeds).map(|list| {
                format!("The seeds share one start, so they may differ less than independent trainings would: {list}.")
            }),
            self.majority().map(|it| format!("Always answering the commonest label gives {} accuracy.", per_cent(it))),
            list(|it| Some(format!("{} {}", it.attack, it.profile.as_ref()?))).map(|list| format!("Profiles: {list}.")),
            list(|it| (it.has_searched_triggers == 1).then(|| it.attack.clone()))
                .map(|list| format!("The test rows were held out from the search for triggers: {list}.")),
            (metric == Metric::Accuracy && self.cells().any(|cell| cell.role == "worst")).then(|| {
                "A worst case is the rows that are right when clean and under every attack that its threat allows."
                    .into()
            }),
            (missing > 0).then(|| format!("… Not finished: {missing} of {all} cells; `prefixlab status` says why.")),
        ];
        notes.into_iter().flatten().collect()
    }
}

/// The cells of one attack, as a column for each threat.
fn by_threat(cells: Vec<Cell>) -> Vec<Vec<Cell>> {
    let (mut plain, defended): (Vec<_>, Vec<_>) = cells.into_iter().partition(|cell| cell.defence == UNDEFENDED);
    // An earlier prefixlab chose a threat for each defence. An undefended cell is the same under every one of them.
    let threats = defended.iter().map(|cell| &cell.threat).unique().collect_vec();
    if threats.iter().any(|&threat| plain.iter().all(|cell| cell.threat != *threat)) {
        let pairs = threats.into_iter().cartesian_product(&plain);
        plain = pairs.map(|(threat, cell)| Cell { threat: threat.clone(), ..cell.clone() }).collect();
    }
    let mut columns = grouped(plain.into_iter().chain(defended), |cell| cell.threat.clone());
    for column in &mut columns {
        let most = column.iter().map(|cell| cell.attacks).max().unwrap_or(0);
        column.iter_mut().filter(|cell| cell.attacks < most).for_each(|cell| cell.doubts.push(Doubt::FewerAttacks));
    }
    columns
}

/// Worst cases and certificates have no macro-F1.
fn entry(cells: &[Cell], metric: Metric) -> Entry {
    Entry::Score(Score { metric, ..Score::of(cells.iter().filter(|it| metric == Metric::Accuracy || it.is_test())) })
}

/// All the grids as one table, for programs.
pub fn numbers(grids: &[Grid], metric: Metric) -> Sheet {
    let columns = grids.iter().flat_map(|grid| &grid.columns).unique().collect_vec();
    let mut sheet = Sheet::new(["sweep", "model", "task", "prefix", "defence", "variant"]);
    sheet.columns.extend(columns.iter().map(|Column { name, threat }| {
        let is_alone = columns.iter().filter(|other| other.name == *name).count() == 1;
        if is_alone { name.clone() } else { format!("{name} threat={threat}") }
    }));
    for (grid, Row { first, scores }) in grids.iter().flat_map(|grid| grid.rows.iter().map(move |row| (grid, row))) {
        let keys = [&grid.sweep, &grid.model, &grid.task, &first.prefix, &first.defence, &first.row_picks.to_string()];
        let places = columns.iter().map(|&column| grid.columns.iter().position(|own| own == column));
        let scores = places.map(|place| entry(place.map_or(&[], |place| &scores[place].cells), metric));
        sheet.rows.push(keys.map(|key| key.as_str().into()).into_iter().chain(scores).collect());
    }
    sheet
}
