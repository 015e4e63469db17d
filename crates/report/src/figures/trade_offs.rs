//! What robustness costs: in clean accuracy as the step size grows, and in time.

use super::{Figure, Line, WIDTH, draw, lines, truncation_note};
use crate::grid::{Grid, Metric, Row};
use crate::grouped;
use crate::selection::Selection;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_core::stats::mean;
use serde::Deserialize;
use std::collections::HashMap;

const MOST_STEP_FIGURES: usize = 4;

/// One accuracy at one step size.
#[derive(Deserialize)]
struct Trial {
    /// The prefix and the defence, with their variants.
    name: String,
    attack: String,
    lr: f64,
    accuracy: f64,
}

/// A figure for each defence whose step size was chosen on the dev rows, or was tried at several on the test rows.
pub async fn step_sizes(selection: &Selection<'_>, grid: &Grid) -> Result<Vec<Figure>> {
    let sql = "
        SELECT * FROM (
            SELECT c.id, c.sweep, c.number AS revision, c.latest, c.model, c.task, c.seed, c.prefix, c.defence, c.variant,
                trim(c.prefix || ' + ' || c.defence || ' ' || clean.variant) AS name,
                trim(c.attack || ' ' || iif(clean.variant = '', planned.variant, replace(planned.variant, clean.variant, ''))) AS attack,
                c.settings ->> '$.defence.lr' AS lr, c.accuracy
            FROM _cells c CROSS JOIN cells planned ON planned.id = c.id
            CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
            WHERE c.role = 'dev' AND c.defence <> 'none' AND c.rows IS NOT NULL)
        WHERE SELECTED ORDER BY id";
    let on_dev = selection.of_grid(grid).without_filters(&["attack"]).rows::<Trial>(sql).await?;
    let sets = [("dev", on_dev), ("test", on_test(grid))];
    let sets = sets
        .iter()
        .flat_map(|(rows, trials)| grouped(trials, |it| &it.name).into_iter().map(move |trials| (*rows, trials)));
    let sets = sets
        .filter(|(_, trials)| trials.iter().filter(|it| it.lr > 0.0).map(|it| it.lr.to_bits()).unique().count() > 1);
    sets.take(MOST_STEP_FIGURES).map(|(rows, trials)| step_figure(grid, rows, &trials)).collect()
}

/// The rows of a grid that differ only in their given step size, with the undefended prefix as step 0.
fn on_test(grid: &Grid) -> Vec<Trial> {
    let mut trials = Vec::new();
    for row in grid.rows.iter().filter(|row| row.cells().all(|cell| cell.is_chosen == 0)) {
        let Some(lr) = row.cells().find_map(|cell| cell.lr) else { continue };
        let without = |start: String| row.variant.split(' ').filter(|word| !word.starts_with(&start)).join(" ");
        let (variant, of_prefix) = (without(format!("{}.lr=", row.defence)), without(format!("{}.", row.defence)));
        let plain =
            grid.rows.iter().find(|it| it.defence == UNDEFENDED && it.prefix == row.prefix && it.variant == of_prefix);
        let name = format!("{} + {} {variant}", row.prefix, row.defence);
        for (source, lr) in [(row, lr)].into_iter().chain(plain.map(|plain| (plain, 0.0))) {
            let scores = grid
                .columns
                .iter()
                .zip(&source.by_column)
                .filter_map(|(attack, seeds)| Some((attack, seeds.score(Metric::Accuracy)?)));
            trials.extend(scores.map(|(attack, score)| Trial {
                name: name.trim().into(),
                attack: attack.clone(),
                lr,
                accuracy: score.mean,
            }));
        }
    }
    trials
}

fn step_figure(grid: &Grid, rows: &str, trials: &[&Trial]) -> Result<Figure> {
    let attacks = grouped(trials, |it| &it.attack);
    let by_step = attacks.iter().enumerate().map(|(series, trials)| {
        let point =
            |seeds: Vec<&&&Trial>| (seeds[0].lr, 100.0 * mean(&seeds.iter().map(|it| it.accuracy).collect_vec()));
        let points = grouped(trials, |it| it.lr.to_bits()).into_iter().map(point).sorted_by(|a, b| a.0.total_cmp(&b.0));
        Line { series, points: points.collect() }
    });
    let by_step = by_step.collect_vec();
    let clean =
        attacks.iter().position(|trials| trials[0].attack == CLEAN).map_or(&[][..], |place| &by_step[place].points);
    let against_clean = by_step.iter().filter(|line| attacks[line.series][0].attack != CLEAN).map(|line| {
        let points =
            line.points.iter().filter_map(|&(lr, accuracy)| Some((clean.iter().find(|it| it.0 == lr)?.1, accuracy)));
        Line { series: line.series, points: points.collect() }
    });
    let against_clean = against_clean.collect_vec();
    let svg = draw((WIDTH, 300), &attacks.iter().map(|trials| trials[0].attack.clone()).collect_vec(), |area| {
        let panels = area.split_evenly((1, if against_clean.is_empty() { 1 } else { 2 }));
        lines(&panels[0], "step size", &format!("{rows} accuracy (%)"), &by_step)?;
        panels.get(1).map_or(Ok(()), |area| lines(area, "clean accuracy (%)", "attacked accuracy (%)", &against_clean))
    })?;
    let name = &trials[0].name;
    let caption = format!(
        "{name}: clean and attacked accuracy on the {rows} rows, as the step size grows from 0.{}",
        truncation_note(attacks.len())
    );
    Ok(Figure { name: format!("step-size {} {name} {rows}", grid.name()), caption, svg })
}

/// Mean accuracy under attack against the time to train, defend and classify, on the commonest kind of device.
pub async fn robustness_by_cost(selection: &Selection<'_>, grid: &Grid) -> Result<Option<Figure>> {
    #[derive(Deserialize)]
    struct Cost {
        job: String,
        device: String,
        seconds: f64,
    }
    let sql = "
        WITH defences AS MATERIALIZED (
            SELECT job, device, max(collection_seconds + choice_seconds + setup_seconds) AS seconds FROM all_defence_costs WHERE SELECTED GROUP BY 1, 2),
        trainings AS MATERIALIZED (SELECT job, device, training_seconds FROM all_result_costs WHERE SELECTED AND attack = 'clean')
        SELECT job, device, training_seconds + iif(r.defence = 'none', 0, d.seconds) + r.seconds AS seconds
        FROM trainings JOIN (SELECT job, defence, seconds FROM all_results WHERE SELECTED) r USING (job)
        LEFT JOIN defences d USING (job, device) WHERE r.defence = 'none' OR d.seconds IS NOT NULL";
    let costs: Vec<Cost> = selection.of_grid(grid).without_filters(&["attack"]).rows(sql).await?;
    let Some(costs) = grouped(&costs, |cost| &cost.device).into_iter().max_by_key(Vec::len) else { return Ok(None) };
    let seconds: HashMap<_, _> = costs.iter().map(|cost| (&cost.job, cost.seconds)).collect();

    // Only attacks that every row has met, or the means could not be compared.
    let rows = grid
        .rows
        .iter()
        .filter(|row| !grid.is_ever_useless(row) && row.cells().any(|cell| seconds.contains_key(&cell.job)))
        .collect_vec();
    let is_common = |&column: &usize| {
        rows.iter().all(|row| {
            row.by_column[column].score(Metric::Accuracy).is_some() && row.by_column[column].0[0].role == "test"
        })
    };
    let attacks =
        (0..grid.columns.len()).filter(|&column| grid.columns[column] != CLEAN).filter(is_common).collect_vec();
    if attacks.is_empty() || rows.len() < 2 {
        return Ok(None);
    }
    let point = |row: &&&Row| {
        let times = row.cells().filter_map(|cell| seconds.get(&cell.job).copied()).collect_vec();
        let accuracies = attacks
            .iter()
            .filter_map(|&column| Some(row.by_column[column].score(Metric::Accuracy)?.mean))
            .collect_vec();
        let clean = grid
            .columns
            .iter()
            .position(|column| column == CLEAN)
            .and_then(|column| row.by_column[column].score(Metric::Accuracy));
        (mean(&times), [clean.map_or(f64::NAN, |score| score.mean), mean(&accuracies)])
    };
    let name = |row: &&&Row| {
        row.name().split(' ').filter(|word| !word.starts_with(&format!("{}.step=", row.prefix))).join(" ")
    };
    let series = grouped(&rows, name);
    let svg = draw((WIDTH, 300), &series.iter().map(|rows| name(&rows[0])).collect_vec(), |area| {
        for (panel, (area, title)) in
            area.split_evenly((1, 2)).iter().zip(["clean accuracy (%)", "attacked accuracy (%)"]).enumerate()
        {
            let line = |(series, rows): (usize, &Vec<&&Row>)| {
                let points = rows.iter().map(point).map(|(seconds, accuracies)| (seconds, 100.0 * accuracies[panel]));
                Line { series, points: points.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect() }
            };
            lines(area, "seconds in all", title, &series.iter().enumerate().map(line).collect_vec())?;
        }
        Ok(())
    })?;
    let caption = format!(
        "Robustness against cost: the time to train, to set up the defence and to classify the clean test rows, on {}. \
         Attacked accuracy is the mean over {}. Lines join snapshots.{}",
        costs[0].device,
        attacks.iter().map(|&column| &grid.columns[column]).join(", "),
        truncation_note(series.len())
    );
    Ok(Some(Figure { name: format!("cost {}", grid.name()), caption, svg }))
}
