//! Figures as SVG that stands alone: a white ground, system fonts, and colours that the colour-blind can tell apart.

pub mod accuracy;
pub mod curves;
pub mod maps;
pub mod timeline;
pub mod trade_offs;

use crate::format::harmless;
use anyhow::Result;
use itertools::Itertools;
use plotters::coord::{Shift, cartesian::Cartesian2d, types::RangedCoordf64};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use std::ops::Range;

const WIDTH: u32 = 860;
const FONT: u32 = 17;
/// Of a letter in that font, roughly. An SVG is written with no font at hand.
const LETTER_WIDTH: u32 = 7;
const LEGEND_LINE: u32 = 22;
const NOTE_LINE: u32 = 17;
/// More cannot be told apart.
const MOST_SERIES: usize = 12;
const INK: RGBColor = RGBColor(34, 34, 34);
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's, then four of Paul Tol's.
const PALETTE: [u32; MOST_SERIES] = [
    0x0072b2, 0xe69f00, 0x009e73, 0xd55e00, 0x56b4e9, 0xcc79a7, 0x555555, 0xddcc33, 0x332288, 0x882255, 0x999933,
    0x44aa99,
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub struct Figure {
    /// What its file is named after.
    pub name: String,
    pub caption: String,
    pub svg: String,
}

/// A line through points, in the colour of a legend's entry.
struct Line {
    series: usize,
    points: Vec<(f64, f64)>,
}

fn colour(series: usize) -> RGBColor {
    let [_, red, green, blue] = PALETTE[series % MOST_SERIES].to_be_bytes();
    RGBColor(red, green, blue)
}

fn font(size: u32, horizontal: HPos) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK).pos(Pos::new(horizontal, VPos::Center))
}

/// A user's text as a label: no control character, which XML forbids, and at most so many letters.
fn label(text: &str, most: usize) -> String {
    let text = harmless(text, &[]).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    if text.chars().count() <= most { text } else { text.chars().take(most.saturating_sub(1)).chain(['…']).collect() }
}

/// A text as lines of about so many letters.
fn wrapped(text: &str, most: u32) -> Vec<String> {
    let fits = |line: &str, word: &str| line.chars().count() + word.chars().count() < most as usize;
    let words = text.split(' ').map(|word| label(word, most as usize));
    words.coalesce(|line, word| if fits(&line, &word) { Ok(line + " " + &word) } else { Err((line, word)) }).collect()
}

/// What a caption adds when there were too many series to draw.
fn truncation_note(count: usize) -> String {
    if count > MOST_SERIES {
        format!(" Only the first {MOST_SERIES} of {count} are drawn; `report` takes filters.")
    } else {
        String::new()
    }
}

/// Draws a plot of this size, with the legend and the notes beneath it, since the file may be shown with no caption.
fn draw(
    (width, height): (u32, u32),
    legend: &[String],
    notes: &[String],
    plot: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    const LEFT: u32 = 60;
    let legend = legend.iter().take(MOST_SERIES).map(|name| label(name, 100)).collect_vec();
    let notes = notes.iter().flat_map(|note| wrapped(note, (width - LEFT) / LETTER_WIDTH)).collect_vec();
    let places = legend.iter().scan((LEFT, 0), |next, name| {
        let length = 40 + LETTER_WIDTH * name.chars().count() as u32;
        let place = if next.0 > LEFT && next.0 + length > width { (LEFT, next.1 + LEGEND_LINE) } else { *next };
        *next = (place.0 + length, place.1);
        Some(place)
    });
    let places = places.collect_vec();
    let mut svg = String::new();
    {
        let legend_height = places.last().map_or(0, |place| place.1 + LEGEND_LINE + 4);
        let size = (width, height + legend_height + NOTE_LINE * notes.len() as u32);
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        let (top, bottom) = whole.split_vertically(height);
        plot(&top)?;
        for (series, (name, (x, y))) in legend.iter().zip(places).enumerate() {
            let (x, y) = (x as i32, y as i32 + 10);
            bottom.draw(&Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour(series).filled()))?;
            bottom.draw_text(name, &font(FONT, HPos::Left), (x + 18, y))?;
        }
        for (line, note) in (0..).zip(&notes) {
            let place = (LEFT as i32, (legend_height + NOTE_LINE * line + 7) as i32);
            bottom.draw_text(note, &font(FONT - 2, HPos::Left), place)?;
        }
        whole.present()?;
    }
    Ok(svg)
}

/// Axes with their titles. An axis with no title is left for the caller to label.
fn axes<'a, 'b>(
    area: &'a Area<'b>,
    (x_title, x): (&str, Range<f64>),
    (y_title, y): (&str, Range<f64>),
) -> Result<Chart<'a, 'b>> {
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(22)
        .x_label_area_size(46)
        .y_label_area_size(58)
        .build_cartesian_2d(x, y)?;
    let number = |value: &f64| ((value * 1e6).round() / 1e6 + 0.0).to_string();
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(INK).label_style(("sans-serif", FONT));
    mesh.x_labels(if x_title.is_empty() { 0 } else { 7 })
        .y_labels(if y_title.is_empty() { 0 } else { 8 })
        .x_label_formatter(&number)
        .y_label_formatter(&number);
    mesh.x_desc(x_title).y_desc(y_title).draw()?;
    Ok(chart)
}

/// A little wider than the values.
fn around(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (low, high) = values.filter(|value| value.is_finite()).minmax().into_option().unwrap_or((0.0, 1.0));
    let margin = if high > low { 0.06 * (high - low) } else { high.abs().max(1e-3) * 0.1 };
    (if low >= 0.0 { (low - margin).max(0.0) } else { low - margin })..high + margin
}

fn lines(area: &Area, x_title: &str, y_title: &str, lines: &[Line]) -> Result<()> {
    let lines = lines.iter().filter(|line| line.series < MOST_SERIES).collect_vec();
    let points = || lines.iter().flat_map(|line| &line.points);
    let mut chart =
        axes(area, (x_title, around(points().map(|point| point.0))), (y_title, around(points().map(|point| point.1))))?;
    for Line { series, points } in &lines {
        chart.draw_series(LineSeries::new(points.iter().copied(), colour(*series).stroke_width(2)))?;
        let marked = points.iter().filter(|_| points.len() <= 30);
        chart.draw_series(
            marked.map(|&point| Circle::new(point, if points.len() == 1 { 5 } else { 3 }, colour(*series).filled())),
        )?;
    }
    Ok(())
}
