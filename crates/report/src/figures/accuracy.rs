//! The paper's chart: accuracy by attack, as grouped bars.

use super::{FONT, Figure, INK, LETTER_WIDTH, MOST_SERIES, WIDTH, axes, colour, draw, font, label, truncation_note};
use crate::grid::{Grid, Metric, Row};
use anyhow::Result;
use itertools::{Itertools, iproduct};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

/// Of the room for one attack, the share that its bars take.
const GROUP: f64 = 0.8;

/// `None` until a cell has finished.
pub fn bars(grid: &Grid) -> Result<Option<Figure>> {
    if grid.cells().all(|cell| cell.accuracy.is_none()) {
        return Ok(None);
    }
    let (rows, count) = (&grid.rows[..grid.rows.len().min(MOST_SERIES)], grid.columns.len());
    let width = WIDTH.max(count as u32 * (9 * rows.len() as u32).max(92) + 100);
    let svg = draw((width, 340), &rows.iter().map(Row::name).collect_vec(), |area| {
        let mut chart = axes(area, ("", 0.0..count as f64), ("accuracy (%)", 0.0..100.0))?;
        let bar = (GROUP / rows.len() as f64).min(0.3);
        for ((series, row), column) in iproduct!(rows.iter().enumerate(), 0..count) {
            let is_shown = !grid.is_useless(row, &row.by_column[column]);
            let Some(score) = row.by_column[column].score(Metric::Accuracy).filter(|_| is_shown) else { continue };
            let (middle, mean) =
                (column as f64 + 0.5 + bar * (series as f64 - (rows.len() - 1) as f64 / 2.0), 100.0 * score.mean);
            chart.draw_series([Rectangle::new(
                [(middle - 0.46 * bar, 0.0), (middle + 0.46 * bar, mean)],
                colour(series).filled(),
            )])?;
            chart.draw_series(
                score
                    .interval
                    .map(|(low, high)| PathElement::new([(middle, 100.0 * low), (middle, 100.0 * high)], INK)),
            )?;
            let seeds = row.by_column[column].0.iter().filter_map(|cell| cell.accuracy).filter(|_| score.seeds > 1);
            chart.draw_series(seeds.map(|accuracy| Circle::new((middle, 100.0 * accuracy), 2, INK.filled())))?;
        }
        let majority = grid.majority().map(|share| [(0.0, 100.0 * share), (count as f64, 100.0 * share)]);
        for line in majority.into_iter().map(|ends| DashedLineSeries::new(ends, 5, 5, INK.mix(0.5).into())) {
            chart.draw_series(line)?;
        }
        let letters = ((width - 100) / count as u32 / LETTER_WIDTH) as usize;
        for (column, name) in grid.columns.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(column as f64 + 0.5, 0.0));
            for (line, part) in name.splitn(2, ' ').enumerate() {
                // Of a long variant, the value says more than the key.
                let part = if part.chars().count() > letters { part.rsplit('=').next().unwrap_or(part) } else { part };
                area.draw_text(&label(part, letters), &font(FONT, HPos::Center), (x, y + 16 + 17 * line as i32))?;
            }
        }
        Ok(())
    })?;
    let seeds =
        if grid.cells().map(|cell| cell.seed).all_equal() { "" } else { " Bars are means, and dots are seeds." };
    let caption = format!(
        "Accuracy by attack, with 95% intervals. The dashed line is the commonest label's share.{seeds}{}",
        truncation_note(grid.rows.len())
    );
    Ok(Some(Figure { name: format!("accuracy {}", grid.name()), caption, svg }))
}
