//! The paper's table: a row for each prefix and defence, a column for each attack, and the mean over seeds.

use crate::cell::Cell;
use crate::grouped;
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet, USELESS};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_core::stats::{mean, mean_and_spread, wilson};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Metric {
    #[default]
    Accuracy,
    MacroF1,
}

/// The cells of one place in a grid, one for each seed.
#[derive(Default)]
pub struct Seeds(pub Vec<Cell>);

pub struct Score {
    pub mean: f64,
    /// The standard deviation over seeds.
    pub spread: Option<f64>,
    /// Wilson's, for one seed's rows at the mean: more seeds on the same rows do not narrow it.
    pub interval: Option<(f64, f64)>,
    pub seeds: usize,
    pub rows: u64,
}

impl Seeds {
    pub fn score(&self, metric: Metric) -> Option<Score> {
        let done = self
            .0
            .iter()
            .filter(|cell| cell.accuracy.is_some() && (metric == Metric::Accuracy || cell.is_test()))
            .collect_vec();
        let values =
            done.iter().filter_map(|cell| if metric == Metric::Accuracy { cell.accuracy } else { cell.macro_f1 });
        let (rows, (mean, spread)) = (done.first()?.rows?, mean_and_spread(&values.collect_vec()));
        let interval = (metric == Metric::Accuracy).then(|| wilson(mean * rows as f64, rows as f64));
        Some(Score { mean, spread, interval, seeds: done.len(), rows })
    }

    fn entry(&self, metric: Metric, is_useless: bool) -> Entry {
        let Some(cell) = self.0.first().filter(|cell| metric == Metric::Accuracy || cell.is_test()) else {
            return "".into();
        };
        let Some(Score { mean: value, spread, interval, seeds, .. }) = self.score(metric) else { return "…".into() };
        let spread = spread.map_or(String::new(), |spread| format!(" ± {:.1}", 100.0 * spread));
        let clean = self.0.iter().filter_map(|cell| cell.clean_accuracy).collect_vec();
        let details = [
            interval.map(|(low, high)| format!("{:.1}–{:.1}", 100.0 * low, 100.0 * high)),
            (cell.is_sample == 1 && metric == Metric::Accuracy).then(|| format!("clean {:.1}", 100.0 * mean(&clean))),
            (seeds < self.0.len()).then(|| format!("{seeds} of {} seeds", self.0.len())),
        ];
        let marks = [
            (cell.transferred == 1, "†"),
            (cell.is_test() && cell.threat == "query", "q"),
            (cell.is_test() && cell.threat == "transfer", "t"),
            (cell.per_attack == 1, "‡"),
        ];
        let marks: String = marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
        if is_useless {
            return USELESS.into();
        }
        let sweep = format!("{}@{}", cell.sweep, cell.revision);
        let names = ["sweep", "model", "task", "prefix", "defence", "attack", "variant"];
        let keys = names.into_iter().zip([
            &sweep,
            &cell.model,
            &cell.task,
            &cell.prefix,
            &cell.defence,
            &cell.attack,
            &cell.variant,
        ]);
        Entry::Score {
            value: format!(
                "{:.1}{spread}{}",
                100.0 * value,
                if marks.is_empty() { marks } else { format!(" {marks}") }
            ),
            detail: details.into_iter().flatten().join("; "),
            query: serde_urlencoded::to_string(keys.filter(|_| cell.is_test()).collect_vec()).unwrap_or_default(),
        }
    }
}

pub struct Row {
    pub prefix: String,
    pub defence: String,
    pub variant: String,
    /// One for each of the grid's columns.
    pub by_column: Vec<Seeds>,
}

impl Row {
    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.by_column.iter().flat_map(|seeds| &seeds.0)
    }

    pub fn name(&self) -> String {
        let defence = if self.defence == UNDEFENDED { String::new() } else { format!(" + {}", self.defence) };
        format!("{}{defence} {}", self.prefix, self.variant).trim().into()
    }

    fn step_size(&self) -> String {
        let sizes = self.cells().filter_map(|cell| cell.lr).sorted_by(f64::total_cmp).dedup();
        let sizes = sizes.map(|lr| if lr == 0.0 { "off".into() } else { lr.to_string() }).join(", ");
        if !sizes.is_empty() && self.cells().any(|cell| cell.is_chosen == 1) {
            sizes + ", chosen on dev"
        } else {
            sizes
        }
    }
}

/// One model on one task.
pub struct Grid {
    pub sweep: String,
    pub revision: u32,
    pub model: String,
    pub task: String,
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

impl Grid {
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Grid>> {
        let cells = Cell::with_summaries(&selection.with_clean()).await?;
        let settings = grouped(cells, |it| (it.sweep.clone(), it.model.clone(), it.task.clone()));
        Ok(settings.into_iter().map(Grid::of).collect())
    }

    fn of(cells: Vec<Cell>) -> Grid {
        let Cell { sweep, revision, model, task, .. } = cells[0].clone();
        let cells = cells.into_iter().map(|cell| (cell.column(), cell.row_variant(), cell)).collect_vec();
        let columns = cells.iter().map(|(column, ..)| column).unique().cloned().collect_vec();
        let rows = grouped(cells, |(_, variant, cell)| (cell.prefix.clone(), cell.defence.clone(), variant.clone()));
        let rows = rows.into_iter().map(|cells| {
            let (_, variant, Cell { prefix, defence, .. }) = cells[0].clone();
            let mut by_column = cells.into_iter().map(|(column, _, cell)| (column, cell)).into_group_map();
            let own = columns.iter().map(|column| Seeds(by_column.remove(column).unwrap_or_default()));
            Row { prefix, defence, variant, by_column: own.collect() }
        });
        Grid { sweep, revision, model, task, rows: rows.collect(), columns }
    }

    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.rows.iter().flat_map(Row::cells)
    }

    pub fn name(&self) -> String {
        format!("{}, {}, {}", self.sweep, self.model, self.task)
    }

    /// The accuracy of always answering the commonest label.
    pub fn majority(&self) -> Option<f64> {
        self.cells().filter(|cell| cell.attack == CLEAN).find_map(|cell| cell.majority)
    }

    /// A defence that breaks a working classifier would score about as well under any attack as it does clean. A step
    /// size that was chosen for one attack is judged by its own clean accuracy, and a worst case by its parts.
    pub fn is_useless(&self, row: &Row, attacked: &Seeds) -> bool {
        let is_worst_case = |seeds: &Seeds| seeds.0.iter().any(|cell| cell.role == "worst");
        if is_worst_case(attacked) {
            return row.by_column.iter().any(|other| !is_worst_case(other) && self.is_useless(row, other));
        }
        let clean = row.cells().filter(|cell| cell.attack == CLEAN).collect_vec();
        let has_own_step_size = attacked.0.iter().any(|cell| cell.is_test() && cell.per_attack == 1);
        let judged = if has_own_step_size { attacked.0.iter().collect() } else { clean.clone() };
        let is_at_chance = |accuracies: Vec<f64>| {
            let rows = judged.iter().find_map(|cell| cell.rows).filter(|_| !accuracies.is_empty())? as f64;
            Some(wilson(mean(&accuracies) * rows, rows).0 <= self.majority()?)
        };
        attacked.0.iter().any(|cell| cell.attack != CLEAN)
            && is_at_chance(judged.iter().filter_map(|cell| cell.clean_accuracy).collect()) == Some(true)
            && is_at_chance(clean.iter().filter_map(|cell| cell.undefended_accuracy).collect()) == Some(false)
    }

    pub fn is_ever_useless(&self, row: &Row) -> bool {
        row.by_column.iter().any(|attacked| self.is_useless(row, attacked))
    }

    pub fn sheet(&self, metric: Metric) -> Sheet {
        let mut sheet = Sheet::new(
            ["prefix", "defence", "variant", "step size"].into_iter().chain(self.columns.iter().map(String::as_str)),
        );
        for row in &self.rows {
            let keys = [row.prefix.clone(), row.defence.clone(), row.variant.clone(), row.step_size()].map(Entry::from);
            sheet.rows.push(
                keys.into_iter()
                    .chain(row.by_column.iter().map(|seeds| seeds.entry(metric, self.is_useless(row, seeds))))
                    .collect(),
            );
        }
        let title =
            format!("{} in %: {}", if metric == Metric::Accuracy { "Accuracy" } else { "Macro-F1" }, self.name());
        Sheet { title, notes: self.notes(metric), ..sheet.without_empty_columns() }
    }

    fn notes(&self, metric: Metric) -> Vec<String> {
        let sizes = |sample| {
            self.cells().filter(move |cell| cell.is_sample == sample).filter_map(|cell| Some((cell.rows?, cell)))
        };
        let rows = sizes(0).filter(|(_, cell)| cell.is_test()).map(|(rows, _)| rows).unique().join(" or ");
        let samples = sizes(1)
            .filter(|(_, cell)| cell.per_attack == 0)
            .chain(sizes(0).filter(|(own, cell)| cell.role == "worst" && own.to_string() != rows))
            .map(|(rows, cell)| format!("; {} on {rows} of them", cell.column()))
            .unique()
            .join("");
        let seeds = self.cells().map(|cell| cell.seed).unique().collect_vec();
        let seeds = match seeds[..] {
            [seed] => format!("Seed {seed}."),
            _ => format!("Mean ± standard deviation over the seeds {}.", seeds.iter().join(", ")),
        };
        let threats = self
            .cells()
            .filter(|cell| cell.attack != CLEAN && cell.defence != UNDEFENDED && cell.is_test())
            .map(|cell| cell.threat.as_str())
            .unique()
            .collect_vec();
        let profiles = self
            .cells()
            .filter_map(|cell| Some(format!("{} {}", cell.attack, cell.profile.as_ref()?)))
            .unique()
            .join(", ");
        let searched =
            self.cells().filter(|cell| cell.has_searched_triggers == 1).map(|cell| &cell.attack).unique().join(", ");
        let has = |is: fn(&Cell) -> bool| self.cells().any(is);
        let cells = || self.cells().filter(|cell| cell.is_test());
        let (missing, all) = (cells().filter(|cell| cell.accuracy.is_none()).count(), cells().count());
        let notes = [
            (!rows.is_empty()).then(|| {
                let intervals = if metric == Metric::Accuracy { ", with 95% intervals" } else { "" };
                format!("{rows} test rows{samples}{intervals}. {seeds}")
            }),
            self.majority().map(|share| {
                let base = if metric == Metric::Accuracy { "" } else { " accuracy" };
                format!("Always answering the commonest label gives {:.1}{base}.", 100.0 * share)
            }),
            (!profiles.is_empty()).then(|| format!("Profiles: {profiles}.")),
            (!searched.is_empty())
                .then(|| format!("The test rows were held out from the search for triggers: {searched}.")),
            threats.contains(&"static").then(|| match threats.len() {
                1 => "The threat is static: the attacks did not see the defence.".into(),
                _ => "With no mark the threat is static: the attack did not see the defence.".into(),
            }),
            threats.contains(&"query").then(|| "q: the attack queried through the defence.".into()),
            threats.contains(&"transfer").then(|| "t: the attack was made for the defence's prefix, held fixed.".into()),
            has(|cell| cell.per_attack == 1).then(|| "‡ The step size was chosen knowing the attack.".into()),
            has(|cell| cell.role == "worst").then(|| "The worst case is the rows that are right when clean and under every attack.".into()),
            has(|cell| cell.role == "certificate").then(|| "Certified rows are right under every text within that many changes.".into()),
            self.rows.iter().any(|row| self.is_ever_useless(row)).then(|| {
                "A useless defence is not clearly better than the commonest label on clean rows, so its accuracy under attack means nothing; `results --long` has both.".into()
            }),
            has(|cell| cell.transferred == 1)
                .then(|| "† Transferred: the attack was not made for this prefix.".into()),
            (missing > 0).then(|| format!("… Not finished: {missing} of {all} cells; `prefixlab status` says why.")),
        ];
        notes.into_iter().flatten().collect()
    }
}

/// All the grids as one table of numbers from 0 to 1.
pub fn numbers(grids: &[Grid], metric: Metric) -> Sheet {
    let columns = grids.iter().flat_map(|grid| &grid.columns).unique().collect_vec();
    let mut sheet = Sheet::new(["sweep", "model", "task", "prefix", "defence", "variant"]);
    let parts = ["", "_sd", "_ci_low", "_ci_high", "_seeds", "_rows"];
    sheet.columns.extend(columns.iter().flat_map(|column| parts.map(|part| format!("{column}{part}"))));
    for (grid, row) in grids.iter().flat_map(|grid| grid.rows.iter().map(move |row| (grid, row))) {
        let keys = [&grid.sweep, &grid.model, &grid.task, &row.prefix, &row.defence, &row.variant]
            .map(|key| key.as_str().into());
        let numbers = columns.iter().flat_map(|&column| {
            let score =
                grid.columns.iter().position(|own| own == column).and_then(|place| row.by_column[place].score(metric));
            let (score, interval) = (score.as_ref(), score.as_ref().and_then(|it| it.interval).unzip());
            let shares =
                [score.map(|it| it.mean), score.and_then(|it| it.spread), interval.0, interval.1].map(Entry::from);
            shares.into_iter().chain([score.map_or(0, |it| it.seeds).into(), score.map(|it| it.rows).into()])
        });
        sheet.rows.push(keys.into_iter().chain(numbers).collect());
    }
    sheet
}
