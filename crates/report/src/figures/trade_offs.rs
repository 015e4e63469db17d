//! What robustness costs: in clean accuracy as the step size grows, and in time.

use super::{Figure, Line, WIDTH, draw, lines, truncation_note};
use crate::cell::Cell;
use crate::doubt::Doubt;
use crate::grid::{Column, Grid, Row};
use crate::grouped;
use crate::score::{Conditions, Score};
use crate::selection::Selection;
use anyhow::Result;
use itertools::{Itertools, iproduct};
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_core::stats::mean;
use serde::Deserialize;
use std::collections::HashMap;

const MOST_STEP_FIGURES: usize = 4;

/// A figure for each defence whose step size was chosen on the dev rows, or was tried at several on the test rows.
pub async fn step_sizes(selection: &Selection<'_>, grid: &Grid) -> Result<Vec<Figure>> {
    let own = selection.of_setting(&grid.model, &grid.task).without_filters(&["attack"]);
    let on_dev = Cell::with_roles(&own, &["dev"]).await?.into_iter().filter(|cell| cell.lr.is_some()).collect_vec();
    let sets = [("dev", on_dev), ("test", on_test(grid))];
    let sets = sets.into_iter().flat_map(|(rows, all)| grouped(all, Cell::row).into_iter().map(move |it| (rows, it)));
    let sets = sets.filter(|(_, cells)| !cells.iter().filter_map(|it| it.lr).filter(|&lr| lr > 0.0).all_equal());
    sets.take(MOST_STEP_FIGURES).map(|(rows, cells)| step_figure(grid, rows, &cells)).collect()
}

/// The cells with a given step size, as one row for all its values, with the undefended prefix as step 0.
fn on_test(grid: &Grid) -> Vec<Cell> {
    let mut all = Vec::new();
    for row @ Row { first, .. } in grid.rows.iter().filter(|row| row.first.is_chosen == 0 && row.first.lr.is_some()) {
        let row_picks = first.row_picks.only(|it| (&it.table, &*it.key) != (&first.defence, "lr"));
        let of_prefix = row_picks.only(|it| it.table != first.defence);
        let is_plain = |it: &&Cell| it.defence == UNDEFENDED && it.prefix == first.prefix && it.row_picks == of_prefix;
        all.extend(row.cells().chain(grid.cells().filter(is_plain)).map(|cell| Cell {
            defence: first.defence.clone(),
            row_picks: row_picks.clone(),
            lr: cell.lr.or(Some(0.0)),
            ..cell.clone()
        }));
    }
    all
}

fn step_figure(grid: &Grid, rows: &str, cells: &[Cell]) -> Result<Figure> {
    let (attacks, mut notes, mut by_step) = (grouped(cells, |it| Column::of(it)), Vec::new(), Vec::new());
    for (series, cells) in attacks.iter().enumerate() {
        let (mut points, mut gaps) = (Vec::new(), Vec::new());
        let steps = grouped(cells.iter().copied(), |it| it.lr.map(f64::to_bits)).into_iter();
        for (lr, seeds) in steps.map(|it| (it[0].lr.unwrap_or(0.0), it)).sorted_by(|a, b| a.0.total_cmp(&b.0)) {
            match Score::of(seeds).mean() {
                Ok(accuracy) => points.push((lr, 100.0 * accuracy)),
                Err(words) => gaps.push(format!(" At {lr} it has no point: {}.", words.replace('…', "not finished"))),
            }
        }
        notes.push(format!("{}.{}", Conditions::of(cells.iter().copied()).after(&cells[0].column()), gaps.concat()));
        by_step.push(Line { series, points });
    }
    let legend =
        attacks.iter().map(|cells| format!("{} ({})", cells[0].column(), cells[0].threat).replace(" (none)", ""));
    notes.extend(Conditions::of(cells).notes());
    let clean =
        attacks.iter().position(|cells| cells[0].attack == CLEAN).map_or(&[][..], |place| &by_step[place].points);
    let against_clean = by_step.iter().filter(|line| attacks[line.series][0].attack != CLEAN).map(|line| {
        let points =
            line.points.iter().filter_map(|&(lr, accuracy)| Some((clean.iter().find(|it| it.0 == lr)?.1, accuracy)));
        Line { series: line.series, points: points.collect() }
    });
    let against_clean = against_clean.collect_vec();
    let svg = draw((WIDTH, 300), &legend.collect_vec(), &notes, |area| {
        let panels = area.split_evenly((1, if against_clean.is_empty() { 1 } else { 2 }));
        lines(&panels[0], "step size", &format!("{rows} accuracy (%)"), &by_step)?;
        panels.get(1).map_or(Ok(()), |area| lines(area, "clean accuracy (%)", "attacked accuracy (%)", &against_clean))
    })?;
    let name = cells[0].row();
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
    let costs: Vec<Cost> = selection.of_setting(&grid.model, &grid.task).without_filters(&["attack"]).rows(sql).await?;
    let Some(costs) = grouped(&costs, |cost| &cost.device).into_iter().max_by_key(Vec::len) else { return Ok(None) };
    let seconds: HashMap<_, _> = costs.iter().map(|cost| (&cost.job, cost.seconds)).collect();

    let is_useless = |row: &&Row| row.cells().any(|cell| cell.doubts.contains(&Doubt::Useless));
    let timed = grid.rows.iter().filter(|row| row.cells().any(|cell| seconds.contains_key(&cell.job)));
    let (useless, rows): (Vec<_>, Vec<_>) = timed.partition(is_useless);
    // Only attacks that have a number in every row, or the means could not be compared.
    let is_common = |&column: &usize| {
        rows.iter().map(|row| &row.scores[column]).all(|score| score.mean().is_ok() && score.cells[0].is_test())
    };
    let (clean, attacks): (Vec<_>, Vec<_>) =
        (0..grid.columns.len()).filter(is_common).partition(|&column| grid.columns[column].name == CLEAN);
    if attacks.is_empty() || rows.len() < 2 {
        return Ok(None);
    }
    let point = |row: &&&Row| {
        let over = |columns: &[usize]| mean(columns.iter().filter_map(|&column| row.scores[column].mean().ok()));
        (mean(row.cells().filter_map(|cell| seconds.get(&cell.job))), [over(&clean), over(&attacks)])
    };
    let series = grouped(&rows, |Row { first, .. }| without_snapshot(first));
    let drawn = |column: usize| rows.iter().flat_map(move |row| &row.scores[column].cells);
    let names = attacks.iter().map(|&column| Conditions::of(drawn(column)).after(&grid.columns[column].name));
    let mut notes = vec![format!("Attacked accuracy is the mean over {}.", names.format(", "))];
    notes.extend(useless.iter().map(|row| format!("{} is useless, and is not drawn.", row.first.row())));
    notes.extend(Conditions::of(attacks.iter().flat_map(|&column| drawn(column))).notes());
    let legend = series.iter().map(|rows| {
        let cells = iproduct!(rows, &attacks).flat_map(|(row, &column)| &row.scores[column].cells);
        let marks = Conditions::of(cells).doubts.iter().map(|doubt| doubt.words()[0]).join("");
        format!("{} {marks}", without_snapshot(&rows[0].first))
    });
    let svg = draw((WIDTH, 300), &legend.collect_vec(), &notes, |area| {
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
         Lines join snapshots.{}",
        costs[0].device,
        truncation_note(series.len())
    );
    Ok(Some(Figure { name: format!("cost {}", grid.name()), caption, svg }))
}

fn without_snapshot(cell: &Cell) -> String {
    Cell { row_picks: cell.row_picks.only(|it| (&it.table, &*it.key) != (&cell.prefix, "step")), ..cell.clone() }.row()
}
