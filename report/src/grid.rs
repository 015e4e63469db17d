//! The paper's table: a row for each prefix and defence, a column for each attack, and the mean over seeds.

use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_experiment::stats::{mean_and_spread, wilson};
use prefixlab_experiment::sweep::CLEAN;
use serde::Deserialize;
use std::{collections::HashMap, hash::Hash};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Metric {
    #[default]
    Accuracy,
    MacroF1,
}

/// One cell of the plan, finished or not.
#[derive(Clone, Deserialize)]
pub struct Cell {
    pub id: i64,
    pub sweep: String,
    pub revision: u32,
    pub job: String,
    pub model: String,
    pub task: String,
    pub seed: u64,
    pub prefix: String,
    pub attack: String,
    pub defence: String,
    pub variant: String,
    /// As planned, of it and of its clean rows. They differ by the attack's part.
    pub planned_variant: String,
    clean_variant: String,
    /// `test`, or for a column that sums others up `worst` or `certificate`.
    pub role: String,
    threat: String,
    profile: Option<String>,
    has_searched_triggers: u8,
    per_attack: u8,
    transferred: u8,
    is_sample: u8,
    pub lr: Option<f64>,
    pub is_chosen: u8,
    rows: Option<u64>,
    pub accuracy: Option<f64>,
    macro_f1: Option<f64>,
    majority: Option<f64>,
    clean_accuracy: Option<f64>,
}

impl Cell {
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Cell>> {
        Ok(Cell::with_summaries(selection).await?.into_iter().filter(|cell| cell.role == "test").collect())
    }

    async fn with_summaries(selection: &Selection<'_>) -> Result<Vec<Cell>> {
        let sql = "
            SELECT * FROM (
                SELECT c.id, c.sweep, c.number AS revision, c.latest, c.job, c.model, c.task, c.seed, c.prefix, c.attack,
                    c.defence, c.variant, planned.variant AS planned_variant, clean.variant AS clean_variant, c.threat,
                    c.role, iif(c.step_choice IS NULL, 0, c.settings ->> '$.defence.choose' = 'per-attack') AS per_attack,
                    c.transferred, clean.role = 'sample' AS is_sample, c.step_choice IS NOT NULL AS is_chosen,
                    c.settings ->> '$.attack.profile' AS profile, c.settings -> '$.attack.epochs' IS NOT NULL AS has_searched_triggers,
                    iif(c.defence = 'none', NULL, c.settings ->> '$.defence.lr') AS lr, c.rows,
                    iif(clean.rows IS NULL, NULL, c.accuracy) AS accuracy, iif(c.role = 'test', c.macro_f1, NULL) AS macro_f1, c.majority,
                    1.0 * clean.correct / clean.rows AS clean_accuracy
                FROM _cells c
                CROSS JOIN cells planned ON planned.id = c.id
                CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
                WHERE c.role IN ('test', 'worst', 'certificate'))
            WHERE SELECTED ORDER BY role <> 'test', role DESC, id";
        selection.rows(sql).await
    }

    /// The values that the attack's table takes from lists.
    fn attack_variant(&self) -> String {
        let [own, clean] = [&self.planned_variant, &self.clean_variant].map(|it| it.split_whitespace().collect_vec());
        let start = own.iter().zip(&clean).take_while(|(a, b)| a == b).count();
        own.iter().skip(start).take(own.len().saturating_sub(clean.len())).join(" ")
    }

    /// The attack with its variant, such as `viper table=names`.
    pub fn column(&self) -> String {
        format!("{} {}", self.attack, self.attack_variant().replace(&format!("{}.", self.attack), "")).trim().into()
    }

    pub fn row_variant(&self) -> String {
        self.variant.replacen(&self.attack_variant(), "", 1).split_whitespace().join(" ")
    }
}

/// The cells of one place in a grid, one for each seed.
#[derive(Default)]
pub struct Spot(pub Vec<Cell>);

pub struct Score {
    pub mean: f64,
    /// The standard deviation over seeds.
    pub spread: Option<f64>,
    /// Wilson's, for one seed's rows at the mean: more seeds on the same rows do not narrow it.
    pub interval: Option<(f64, f64)>,
    pub seeds: usize,
    pub rows: u64,
}

impl Spot {
    pub fn score(&self, metric: Metric) -> Option<Score> {
        let done = self
            .0
            .iter()
            .filter(|cell| cell.accuracy.is_some() && (metric == Metric::Accuracy || cell.role == "test"))
            .collect_vec();
        let values =
            done.iter().filter_map(|cell| if metric == Metric::Accuracy { cell.accuracy } else { cell.macro_f1 });
        let (rows, (mean, spread)) = (done.first()?.rows?, mean_and_spread(&values.collect_vec()));
        let interval = (metric == Metric::Accuracy).then(|| wilson(mean * rows as f64, rows as f64));
        Some(Score { mean, spread, interval, seeds: done.len(), rows })
    }

    fn entry(&self, metric: Metric, is_void: bool) -> Entry {
        let Some(cell) = self.0.first().filter(|cell| metric == Metric::Accuracy || cell.role == "test") else {
            return "".into();
        };
        let Some(Score { mean, spread, interval, seeds, .. }) = self.score(metric) else { return "…".into() };
        let spread = spread.map_or(String::new(), |spread| format!(" ± {:.1}", 100.0 * spread));
        let clean = self.0.iter().filter_map(|cell| cell.clean_accuracy).collect_vec();
        let details = [
            interval.map(|(low, high)| format!("{:.1}–{:.1}", 100.0 * low, 100.0 * high)),
            (cell.is_sample == 1 && metric == Metric::Accuracy)
                .then(|| format!("clean {:.1}", 100.0 * mean_and_spread(&clean).0)),
            (seeds < self.0.len()).then(|| format!("{seeds} of {} seeds", self.0.len())),
        ];
        let marks = [
            (cell.transferred == 1, "†"),
            (cell.role == "test" && cell.threat == "query", "q"),
            (cell.role == "test" && cell.threat == "transfer", "t"),
            (cell.per_attack == 1, "‡"),
        ];
        let marks: String = marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
        if is_void && cell.attack != CLEAN {
            return "useless".into();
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
            value: format!("{:.1}{spread}{}", 100.0 * mean, if marks.is_empty() { marks } else { format!(" {marks}") }),
            detail: details.into_iter().flatten().join("; "),
            query: serde_urlencoded::to_string(keys.filter(|_| cell.role == "test").collect_vec()).unwrap_or_default(),
        }
    }
}

pub struct Row {
    pub prefix: String,
    pub defence: String,
    pub variant: String,
    /// One for each column.
    pub spots: Vec<Spot>,
}

impl Row {
    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.spots.iter().flat_map(|spot| &spot.0)
    }

    pub fn name(&self) -> String {
        let defence = if self.defence == "none" { String::new() } else { format!(" + {}", self.defence) };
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

/// The groups in the order of their first members.
pub fn grouped<T, K: Hash + Eq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}

impl Grid {
    /// The clean column stays whatever attacks are asked for, since a defence cannot be judged without it.
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Grid>> {
        let mut selection = selection.clone();
        selection.filters.entry("attack").and_modify(|attacks| attacks.push(CLEAN.into()));
        let settings = grouped(Cell::with_summaries(&selection).await?, |it| {
            (it.sweep.clone(), it.model.clone(), it.task.clone())
        });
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
            let spots = columns.iter().map(|column| Spot(by_column.remove(column).unwrap_or_default()));
            Row { prefix, defence, variant, spots: spots.collect() }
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

    /// A defence that breaks a working classifier would score about as well under any attack as it does clean.
    pub fn is_useless(&self, row: &Row) -> bool {
        let is_at_chance = |row: &Row| {
            let clean = row.spots.iter().find(|spot| spot.0.iter().any(|cell| cell.attack == CLEAN));
            Some(clean?.score(Metric::Accuracy)?.interval?.0 <= self.majority()?)
        };
        let is_its_variant =
            |other: &Row| format!("{} ", row.variant).starts_with(format!("{} ", other.variant).trim_start());
        let mut plain = self
            .rows
            .iter()
            .filter(|other| other.defence == "none" && other.prefix == row.prefix && is_its_variant(other));
        row.defence != "none"
            && is_at_chance(row) == Some(true)
            && plain.all(|plain| is_at_chance(plain) == Some(false))
    }

    pub fn sheet(&self, metric: Metric) -> Sheet {
        let mut sheet = Sheet::new(
            ["prefix", "defence", "variant", "step size"].into_iter().chain(self.columns.iter().map(String::as_str)),
        );
        for row in &self.rows {
            let keys = [row.prefix.clone(), row.defence.clone(), row.variant.clone(), row.step_size()].map(Entry::from);
            sheet.rows.push(
                keys.into_iter().chain(row.spots.iter().map(|spot| spot.entry(metric, self.is_useless(row)))).collect(),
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
        let rows = sizes(0).filter(|(_, cell)| cell.role == "test").map(|(rows, _)| rows).unique().join(" or ");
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
            .filter(|cell| cell.attack != CLEAN && cell.defence != "none" && cell.role == "test")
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
        let cells = || self.cells().filter(|cell| cell.role == "test");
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
            self.rows.iter().any(|row| self.is_useless(row)).then(|| {
                "A useless defence is not clearly better than the commonest label on clean rows, so its accuracy under attack means nothing.".into()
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
                grid.columns.iter().position(|own| own == column).and_then(|place| row.spots[place].score(metric));
            let (score, interval) = (score.as_ref(), score.as_ref().and_then(|it| it.interval).unzip());
            let shares =
                [score.map(|it| it.mean), score.and_then(|it| it.spread), interval.0, interval.1].map(Entry::from);
            shares.into_iter().chain([score.map_or(0, |it| it.seeds).into(), score.map(|it| it.rows).into()])
        });
        sheet.rows.push(keys.into_iter().chain(numbers).collect());
    }
    sheet
}

/// A line for each finished cell, seeds apart.
pub async fn long(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = "
        SELECT sweep, model, task, seed, prefix, defence, attack, variant, printf('%.1f%%', 100 * accuracy) AS accuracy,
            printf('%.1f-%.1f', 100 * ci_low, 100 * ci_high) AS '95% interval', correct || '/' || rows AS correct,
            printf('%.1f%%', 100 * macro_f1) AS 'macro-F1',
            iif(attack = 'clean', '', printf('%.1f%%', 100 * clean_accuracy)) AS 'when clean',
            iif(attack = 'clean', '', threat || iif(transferred, ', transferred', '')) AS threat,
            CASE WHEN settings ->> '$.defence.lr' = 0 THEN 'off' ELSE settings ->> '$.defence.lr' END
                || iif(settings ->> '$.defence.choose' IS NULL, '', ', chosen on dev') AS 'step size'
        FROM all_results WHERE SELECTED";
    Ok(Sheet::from(selection.table(sql).await?).tidied("Accuracy"))
}

pub async fn classes(selection: &Selection<'_>) -> Result<Sheet> {
    let percent = |column| format!("iif({column} IS NULL, '', printf('%.1f%%', 100 * {column})) AS '{column}'");
    let sql = format!(
        "SELECT sweep, model, task, seed, prefix, defence, attack, variant, label, rows, {} FROM all_classes WHERE SELECTED",
        ["recall", "precision", "f1"].map(percent).join(", ")
    );
    Ok(Sheet::from(selection.table(&sql).await?).tidied("By class"))
}
