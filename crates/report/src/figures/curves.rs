//! Training curves, against epochs and against the clock.

use super::{Figure, Line, WIDTH, draw, lines, truncation_note};
use crate::grid::Grid;
use crate::grouped;
use crate::selection::Selection;
use anyhow::Result;
use itertools::{Itertools, iproduct};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Evaluation {
    sweep: String,
    model: String,
    task: String,
    name: String,
    seed: u64,
    epoch: f64,
    seconds: f64,
    dev_accuracy: f64,
    dev_loss: f64,
    shared: u8,
}

/// Those of running trainings too.
pub async fn evaluations(selection: &Selection<'_>) -> Result<Vec<Evaluation>> {
    let sql = "
        SELECT sweep, model, task, trim(prefix || ' ' || variant) AS name, seed, epoch, seconds, dev_accuracy, dev_loss, shared
        FROM _looks WHERE SELECTED AND epoch + seconds + dev_accuracy + dev_loss IS NOT NULL";
    selection.without_filters(&["attack", "defence"]).rows(sql).await
}

pub fn curves(grid: &Grid, evaluations: &[Evaluation]) -> Result<Option<Figure>> {
    let own =
        evaluations.iter().filter(|it| (&it.sweep, &it.model, &it.task) == (&grid.sweep, &grid.model, &grid.task));
    let prefixes = grouped(own, |it| &it.name);
    if prefixes.is_empty() {
        return Ok(None);
    }
    type Axis = (&'static str, fn(&Evaluation) -> f64);
    let across: [Axis; 2] = [("epochs", |it| it.epoch), ("seconds of training", |it| it.seconds)];
    let up: [Axis; 2] = [("dev accuracy (%)", |it| 100.0 * it.dev_accuracy), ("dev loss", |it| it.dev_loss)];
    let svg = draw((WIDTH, 520), &prefixes.iter().map(|points| points[0].name.clone()).collect_vec(), &[], |area| {
        for (area, ((y_title, y), (x_title, x))) in area.split_evenly((2, 2)).iter().zip(iproduct!(up, across)) {
            let of_prefix = |(series, points): (usize, &Vec<&Evaluation>)| {
                let line = |points: Vec<&&Evaluation>| {
                    points.iter().map(|it| (x(it), y(it))).sorted_by(|a, b| a.0.total_cmp(&b.0)).collect()
                };
                grouped(points, |it| it.seed)
                    .into_iter()
                    .map(|points| Line { series, points: line(points) })
                    .collect_vec()
            };
            lines(area, x_title, y_title, &prefixes.iter().enumerate().flat_map(of_prefix).collect_vec())?;
        }
        Ok(())
    })?;
    let is_shared = prefixes.iter().flatten().any(|it| it.shared == 1);
    let shared = if is_shared { " Prefixes that trained together share their seconds." } else { "" };
    let caption = format!(
        "Training, with a line for each seed. The seconds are of the steps alone.{shared}{}",
        truncation_note(prefixes.len())
    );
    Ok(Some(Figure { name: format!("curves {}", grid.name()), caption, svg }))
}
