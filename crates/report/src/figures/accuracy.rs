//! The paper's chart: accuracy by attack, as grouped bars.

use super::{
    FONT, Figure, INK, LETTER_WIDTH, MOST_SERIES, WIDTH, axes, colour, draw, font, label, truncation_note, wrapped,
};
use crate::grid::Grid;
use crate::score::Conditions;
use anyhow::Result;
use itertools::{Itertools, iproduct};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

/// Of the room for one attack, the share that its bars take.
const GROUP: f64 = 0.8;
/// Above the plot, this is left for the marks of a full bar.
const HEADROOM: u32 = 30;

/// `None` until a cell has finished.
pub fn bars(grid: &Grid) -> Result<Option<Figure>> {
    if grid.cells().all(|cell| cell.accuracy.is_none()) {
        return Ok(None);
    }
    let (rows, count) = (&grid.rows[..grid.rows.len().min(MOST_SERIES)], grid.columns.len());
    let width = WIDTH.max(count as u32 * (14 * rows.len() as u32).max(116) + 100);
    let letters = (width - 100) / count as u32 / LETTER_WIDTH;
    let headings = grid.columns.iter().enumerate().map(|(place, column)| {
        // Of a long pick, the value says more than the key.
        let fit = |word: &str| {
            label(word.rsplit('=').next().filter(|_| word.len() > letters as usize).unwrap_or(word), letters as usize)
        };
        let parts = [column.name.split(' ').map(fit).join(" ")].into_iter().chain(grid.conditions(place).terms());
        parts.flat_map(|part| wrapped(&part, letters)).collect_vec()
    });
    let headings = headings.collect_vec();
    let below = 17 * headings.iter().map(Vec::len).max().unwrap_or(0).saturating_sub(2) as u32;
    let (legend, notes) = (rows.iter().map(|row| row.first.row()).collect_vec(), Conditions::of(grid.cells()).notes());
    let svg = draw((width, HEADROOM + 330 + below), &legend, &notes, |area| {
        let plot = area.margin(HEADROOM, below, 0, 0);
        let mut chart = axes(&plot, ("", 0.0..count as f64), ("accuracy (%)", 0.0..100.0))?;
        let bar = (GROUP / rows.len() as f64).min(0.3);
        for ((series, row), column) in iproduct!(rows.iter().enumerate(), 0..count) {
            let (score, ink) = (&row.scores[column], colour(series));
            let middle = column as f64 + 0.5 + bar * (series as f64 - (rows.len() - 1) as f64 / 2.0);
            let (low, high) = score.interval().unwrap_or_default();
            let words = match score.mean() {
                Ok(mean) => {
                    let corners = [(middle - 0.46 * bar, 0.0), (middle + 0.46 * bar, 100.0 * mean)];
                    chart.draw_series([Rectangle::new(corners, ink.filled())])?;
                    chart.draw_series([PathElement::new([(middle, 100.0 * low), (middle, 100.0 * high)], INK)])?;
                    let doubts = score.conditions().doubts;
                    doubts.iter().map(|it| it.words()[0].to_string() + &it.rows().iter().join("")).join("")
                }
                Err(_) if score.cells.is_empty() => "not run".into(),
                Err(words) => words.replace('…', "not finished"),
            };
            let (x, y) = chart.backend_coord(&(middle, 100.0 * high));
            let upright = font(FONT - 1, HPos::Left).transform(FontTransform::Rotate270);
            area.draw_text(&words, &upright.color(if score.mean().is_ok() { &INK } else { &ink }), (x, y - 4))?;
            let seeds = Some(score.by_seed()).filter(|seeds| seeds.len() > 1).into_iter().flatten();
            chart.draw_series(seeds.map(|accuracy| Circle::new((middle, 100.0 * accuracy), 2, INK.filled())))?;
        }
        let majority = grid.majority().map(|share| [(0.0, 100.0 * share), (count as f64, 100.0 * share)]);
        for line in majority.into_iter().map(|ends| DashedLineSeries::new(ends, 5, 5, INK.mix(0.5).into())) {
            chart.draw_series(line)?;
        }
        for (column, lines) in headings.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(column as f64 + 0.5, 0.0));
            for (place, line) in (0..).zip(lines) {
                area.draw_text(line, &font(FONT, HPos::Center), (x, y + 16 + 17 * place))?;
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
