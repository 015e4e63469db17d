//! The jobs on a timeline, with a lane for each worker's device.

use super::{FONT, Figure, WIDTH, axes, colour, draw, font, label};
use crate::grouped;
use crate::selection::Selection;
use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use serde::Deserialize;

/// A longer time in which nothing ran, as between two runs, is cut to this.
const LONGEST_GAP: f64 = 2.0;
const LANE: u32 = 34;
const MOST_LANES: usize = 64;

#[derive(Deserialize)]
struct Attempt {
    kind: String,
    worker: String,
    device: String,
    start: f64,
    seconds: f64,
}

pub async fn timeline(selection: &Selection<'_>) -> Result<Option<Figure>> {
    let sql = "
        SELECT kind, worker, device, unixepoch(started_at, 'subsec') AS start, load_seconds + compute_seconds AS seconds
        FROM all_timings WHERE IN_SWEEP AND compute_seconds IS NOT NULL GROUP BY key, attempt ORDER BY start";
    let mut attempts: Vec<Attempt> = selection.rows(sql).await?;
    let (mut cut, mut end) = (attempts.first().map_or(0.0, |first| first.start), 0.0f64);
    for attempt in &mut attempts {
        cut += (attempt.start - cut - end - LONGEST_GAP).max(0.0);
        attempt.start -= cut;
        end = end.max(attempt.start + attempt.seconds);
    }
    if attempts.is_empty() {
        return Ok(None);
    }
    let kinds = attempts.iter().map(|it| it.kind.clone()).unique().collect_vec();
    let lanes = lanes(&attempts);
    let (unit, seconds) =
        [("hours", 3600.0), ("minutes", 60.0)].into_iter().find(|unit| end > 5.0 * unit.1).unwrap_or(("seconds", 1.0));
    let count = lanes.len().min(MOST_LANES);
    let svg = draw((WIDTH, 70 + LANE * count as u32), &kinds, &[], |area| {
        let mut chart = axes(area, (unit, 0.0..(end / seconds).max(1e-3)), ("", 0.0..count as f64))?;
        for (index, lane) in lanes.iter().take(count).enumerate() {
            let top = (count - index) as f64;
            // Neighbours of one kind that are too short to see become one bar.
            let spans = lane.iter().map(|it| (&it.kind, it.start, it.start + it.seconds));
            let spans = spans
                .coalesce(|a, b| if a.0 == b.0 && b.2 - a.2 < end / 400.0 { Ok((a.0, a.1, b.2)) } else { Err((a, b)) });
            chart.draw_series(spans.map(|(kind, from, to)| {
                let series = kinds.iter().position(|known| known == kind).unwrap_or(0);
                let mut bar =
                    Rectangle::new([(from / seconds, top - 0.48), (to / seconds, top - 0.92)], colour(series).filled());
                bar.set_margin(0, 0, 0, u32::from(to - from > end / 200.0));
                bar
            }))?;
            let (x, y) = chart.backend_coord(&(0.0, top - 0.25));
            area.draw_text(
                &label(&format!("{}: {}", place(lane[0]), lane[0].device), 100),
                &font(FONT - 2, HPos::Left),
                (x + 5, y),
            )?;
        }
        Ok(())
    })?;
    let more = if lanes.len() > count {
        format!(" The first {count} of {} devices are drawn.", lanes.len())
    } else {
        String::new()
    };
    let caption =
        format!("The jobs on each device, reused ones included. Time in which nothing ran is left out.{more}");
    Ok(Some(Figure { name: format!("timeline {}", selection.sweep), caption, svg }))
}

/// A worker's name ends in a part that is new at each start.
fn place(attempt: &Attempt) -> &str {
    attempt.worker.rsplit_once('/').map_or(&attempt.worker, |(place, _)| place)
}

/// Workers in one place share a lane, unless they ran at the same time.
fn lanes(attempts: &[Attempt]) -> Vec<Vec<&Attempt>> {
    let mut lanes: Vec<Vec<&Attempt>> = Vec::new();
    for own in grouped(attempts, |it| &it.worker) {
        let is_free = |lane: &&mut Vec<&Attempt>| {
            (place(lane[0]), &lane[0].device) == (place(own[0]), &own[0].device)
                && lane.iter().all(|it| it.start + it.seconds <= own[0].start)
        };
        match lanes.iter_mut().find(is_free) {
            Some(lane) => lane.extend(own),
            None => lanes.push(own),
        }
    }
    lanes
}
