//! Sheets and figures as HTML. maud escapes every text; only our own SVG, style and script go in raw.

use crate::cell::Cell;
use crate::figures::Figure;
use crate::format::harmless;
use crate::sheet::{Entry, Sheet};
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// A page that loads nothing from anywhere. `script` is its nonce and its text.
pub fn shell(title: &str, body: Markup, script: Option<(&str, &str)>) -> String {
    let scripts =
        script.map_or(String::new(), |(nonce, _)| format!("; script-src 'nonce-{nonce}'; connect-src 'self'"));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="referrer" content="no-referrer";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src 'unsafe-inline'; img-src data:" (scripts) };
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                main { (body) }
                @if let Some((nonce, text)) = script { script nonce=(nonce) { (PreEscaped(text)) } }
            }
        }
    };
    page.into_string()
}

/// With `examples`, the start of an address, each score links to the rows behind it.
pub fn sheet(sheet: &Sheet, examples: Option<&str>) -> Markup {
    let numeric: Vec<_> = (0..sheet.columns.len()).map(|column| sheet.is_numeric(column)).collect();
    html! {
        @if !sheet.rows.is_empty() {
            div.sheet {
                @if !sheet.title.is_empty() { h3 { (sheet.title) } }
                div.wide tabindex="0" { table {
                    thead { tr { @for (place, name) in sheet.columns.iter().enumerate() {
                        th.number[numeric[place]] scope="col" { (name) @for term in sheet.terms(place) { small { (term) } } }
                    } } }
                    tbody { @for row in &sheet.rows {
                        tr { @for (one, numeric) in row.iter().zip(&numeric) {
                            td.number[*numeric].prose[matches!(one, Entry::Marked(_))] { (entry(one, examples)) }
                        } }
                    } }
                } }
                @for note in sheet.all_notes() { p.note { (note) } }
            }
        }
    }
}

fn entry(entry: &Entry, examples: Option<&str>) -> Markup {
    html! {
        @match entry {
            Entry::Marked(pieces) => @for (text, marked) in pieces {
                @if *marked { mark { (harmless(text, &[])) } } @else { (harmless(text, &[])) }
            },
            Entry::Score(score) => {
                @let (value, detail) = score.text();
                @if let Some((start, cell)) = examples.zip(score.cells.first().filter(|cell| cell.is_test())) {
                    a href={ (start) "&" (query(cell)) } { (value) }
                } @else { (value) }
                small { (detail) }
            },
            Entry::Plain(_) => (harmless(&entry.text(), &[])),
        }
    }
}

/// The filters that select a cell under every seed.
fn query(Cell { sweep, revision, model, task, prefix, defence, attack, variant, .. }: &Cell) -> String {
    let names = ["sweep", "model", "task", "prefix", "defence", "attack", "variant"];
    let values = [&format!("{sweep}@{revision}"), model, task, prefix, defence, attack, variant];
    serde_urlencoded::to_string(Vec::from_iter(names.into_iter().zip(values))).unwrap_or_default()
}

/// `file` is where the figure also stands alone.
pub fn figure(figure: &Figure, file: Option<&str>) -> Markup {
    html! {
        figure {
            div.wide tabindex="0" role="img" aria-label=(figure.caption) { (PreEscaped(&figure.svg)) }
            figcaption { (figure.caption) @if let Some(file) = file { " " a href=(file) { "SVG" } } }
        }
    }
}

pub fn warnings(warnings: &[String]) -> Markup {
    const MOST: usize = 20;
    html! {
        @if !warnings.is_empty() {
            ul.warnings {
                @for warning in warnings.iter().take(MOST) { li { (warning) } }
                @if warnings.len() > MOST { li { "and " (warnings.len() - MOST) " more" } }
            }
        }
    }
}
