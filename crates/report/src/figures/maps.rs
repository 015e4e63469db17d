//! The slides' heat maps: three panels, each a lower triangle of tokens against tokens.

use super::{Area, FONT, Figure, LETTER_WIDTH, draw, font, label};
use anyhow::Result;
use itertools::{Itertools, iproduct};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use prefixlab_core::behaviour::{Matrix, Panel};

pub const PANELS: [&str; 3] = ["(a) clean", "(b) attacked", "(c) attacked, robust prefix"];
/// The data keeps the rest.
const MOST_TOKENS: usize = 64;
const MOST_LETTERS: usize = 14;
const SCALE_WIDTH: u32 = 40;
const TITLE: i32 = 50;
const TRIGGER_INK: RGBColor = RGBColor(190, 50, 0);

struct Map<'a> {
    panel: &'a Panel,
    rows: Vec<String>,
    columns: Vec<String>,
    /// How many of the first columns are the trigger's, which every row sees.
    trigger: usize,
    values: &'a Matrix,
}

pub fn attention(panels: &[Panel], name: &str, subject: &str) -> Result<Figure> {
    let maps = panels.iter().map(|panel| Map {
        panel,
        rows: names(&panel.tokens),
        columns: names(&panel.tokens),
        trigger: 0,
        values: &panel.attention,
    });
    let caption = format!(
        "Top-layer attention on {subject}. Each token on the left attends to those below, and its row sums to 1."
    );
    figure(format!("attention {name}"), caption, subject, &maps.collect_vec())
}

pub fn importance(panels: &[Panel], name: &str, subject: &str) -> Result<Figure> {
    let maps = panels.iter().map(|panel| Map {
        panel,
        rows: names(&[&panel.tokens[..], &["[answer]".into()]].concat()),
        columns: names(&[&panel.trigger[..], &panel.tokens].concat()),
        trigger: panel.trigger.len(),
        values: &panel.importance,
    });
    let trigger = if panels.iter().any(|panel| !panel.trigger.is_empty()) { " The trigger is in red." } else { "" };
    let caption = format!("Token importance (attention × gradient) on {subject}. Each row sums to 1.{trigger}");
    figure(format!("importance {name}"), caption, subject, &maps.collect_vec())
}

fn names(tokens: &[String]) -> Vec<String> {
    tokens
        .iter()
        .take(MOST_TOKENS)
        .map(|token| label(if token.trim().is_empty() { "␣" } else { token.trim() }, MOST_LETTERS))
        .collect()
}

fn figure(name: String, mut caption: String, subject: &str, maps: &[Map]) -> Result<Figure> {
    let longest = maps.iter().map(|map| map.rows.len().max(map.columns.len())).max().unwrap_or(0) as u32;
    let cell = (300 / longest.max(1)).clamp(15, 32);
    let letters =
        maps.iter().flat_map(|map| map.rows.iter().chain(&map.columns)).map(|name| name.chars().count()).max();
    let margin = LETTER_WIDTH * letters.unwrap_or(0) as u32 + 16;
    let widths = maps.iter().map(|map| margin + (cell * map.columns.len() as u32).max(190) + 14).collect_vec();
    let height = TITLE as u32 + margin + cell * maps.iter().map(|map| map.rows.len()).max().unwrap_or(0) as u32;
    let svg =
        draw((widths.iter().sum::<u32>() + SCALE_WIDTH, height), &[], &[format!("This is {subject}.")], |area| {
            scale(area, widths.iter().sum::<u32>() as i32)?;
            let mut left = margin;
            for ((map, title), width) in maps.iter().zip(PANELS).zip(&widths) {
                map.draw(area, title, left as i32, cell as i32)?;
                left += width;
            }
            Ok(())
        })?;
    if maps.iter().any(|map| map.values.len().max(map.trigger + map.panel.tokens.len()) > MOST_TOKENS) {
        caption += &format!(" Only the first {MOST_TOKENS} tokens are drawn.");
    }
    Ok(Figure { name, caption, svg })
}

fn shade(value: f32) -> RGBColor {
    let [red, green, blue] = [(240.0, 8.0), (245.0, 48.0), (252.0, 107.0)]
        .map(|(pale, dark): (f32, f32)| (pale + (dark - pale) * value) as u8);
    RGBColor(red, green, blue)
}

fn scale(area: &Area, left: i32) -> Result<()> {
    for step in 0..=10 {
        let top = TITLE + 6 * (10 - step);
        area.draw(&Rectangle::new([(left, top), (left + 12, top + 6)], shade(step as f32 / 10.0).filled()))?;
    }
    [("1", 3), ("0", 63)]
        .into_iter()
        .try_for_each(|(end, y)| Ok(area.draw_text(end, &font(FONT - 1, HPos::Left), (left + 17, TITLE + y))?))
}

impl Map<'_> {
    fn draw(&self, area: &Area, title: &str, left: i32, cell: i32) -> Result<()> {
        area.draw_text(title, &font(FONT, HPos::Left), (left, 14))?;
        let answer = format!("→ {} ({:.0}%)", label(&self.panel.predicted, 16), 100.0 * self.panel.confidence);
        area.draw_text(&answer, &font(FONT, HPos::Left), (left, 33))?;
        let middle = |index: usize| cell * index as i32 + cell / 2;
        for (row, column) in
            iproduct!(0..self.rows.len(), 0..self.columns.len()).filter(|(row, column)| *column <= row + self.trigger)
        {
            let value = self.values.get(row).and_then(|row| row.get(column)).map_or(0.0, |value| value.clamp(0.0, 1.0));
            let (x, y) = (left + cell * column as i32, TITLE + cell * row as i32);
            area.draw(&Rectangle::new([(x, y), (x + cell - 1, y + cell - 1)], shade(value).filled()))?;
            if cell >= 24 {
                let ink = font(14, HPos::Center).color(if value > 0.5 { &WHITE } else { &BLACK });
                area.draw_text(&format!("{value:.1}"), &ink, (x + cell / 2, y + cell / 2))?;
            }
        }
        for (row, name) in self.rows.iter().enumerate() {
            area.draw_text(name, &font(FONT - 1, HPos::Right), (left - 5, TITLE + middle(row)))?;
        }
        for (column, name) in self.columns.iter().enumerate() {
            let ink = font(FONT - 1, HPos::Right).transform(FontTransform::Rotate270);
            let ink = if column < self.trigger { ink.color(&TRIGGER_INK) } else { ink };
            area.draw_text(name, &ink, (left + middle(column), TITLE + cell * self.rows.len() as i32 + 5))?;
        }
        Ok(())
    }
}
