//! Tables in five formats. Whatever a text holds, it stays text in each.

use anyhow::{Result, ensure};
use comfy_table::{CellAlignment, presets};
use itertools::Itertools;
use prefixlab_coordinator::store::Table;
use serde_json::{Map, Value};
use std::io::Write;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
    Markdown,
    Latex,
}

#[derive(Debug, thiserror::Error)]
#[error("nobody is reading the output")]
pub struct Unread;

/// Prints a line to standard output.
pub fn say(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(Unread.into()),
        written => Ok(written?),
    }
}

pub fn print(table: &Table, format: Format) -> Result<()> {
    say(&render(table, format)?)
}

pub fn render(table: &Table, format: Format) -> Result<String> {
    Ok(match format {
        Format::Table => aligned(table),
        Format::Csv => csv(table)?,
        Format::Json => json(table)?,
        Format::Markdown => markdown(table),
        Format::Latex => latex(table),
    })
}

pub fn aligned(table: &Table) -> String {
    let mut drawn = comfy_table::Table::new();
    drawn.load_style(presets::NOTHING).add_rows(lines(table, |text| harmless(text, &[])));
    for (index, column) in drawn.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if is_numeric(table, index) { CellAlignment::Right } else { CellAlignment::Left });
    }
    drawn.trim_fmt()
}

fn csv(table: &Table) -> Result<String> {
    // A spreadsheet would run a text that starts like a formula.
    let guard = |text: &str| {
        if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']) {
            format!("'{text}")
        } else {
            text.into()
        }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    lines(table, guard).try_for_each(|line| writer.write_record(line))?;
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end_matches('\n').into())
}

fn json(table: &Table) -> Result<String> {
    let repeated = table.columns.iter().duplicates().join(", ");
    ensure!(repeated.is_empty(), "a JSON object cannot hold two columns named {repeated}; rename one with AS");
    let objects = table
        .rows
        .iter()
        .map(|row| Value::Object(table.columns.iter().cloned().zip(row.iter().cloned()).collect::<Map<_, _>>()));
    Ok(format!("[{}]", objects.format(",\n ")))
}

fn markdown(table: &Table) -> String {
    let escape = |c: char| if "\\`*_[]<>|&~$!".contains(c) { format!("\\{c}") } else { c.into() };
    let mut lines = lines(table, |text| harmless(text, &[]).chars().map(escape).collect()).collect_vec();
    lines.insert(
        1,
        (0..table.columns.len()).map(|index| if is_numeric(table, index) { "--:" } else { "---" }.into()).collect(),
    );
    lines.iter().map(|line| format!("| {} |", line.join(" | "))).join("\n")
}

fn latex(table: &Table) -> String {
    let escape = |c: char| match c {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{c}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' => "\\textless{}".into(),
        '>' => "\\textgreater{}".into(),
        '|' => "\\textbar{}".into(),
        // After the row before, these would be read as arguments of its `\\`.
        '[' | '*' => format!("{{{c}}}"),
        _ => c.into(),
    };
    let mut lines =
        lines(table, |text| harmless(text, &[]).chars().map(escape).collect()).map(|line| line.join(" & ") + " \\\\");
    let alignment: String =
        (0..table.columns.len()).map(|index| if is_numeric(table, index) { 'r' } else { 'l' }).collect();
    let heading = lines.next().unwrap_or_default();
    format!(
        "\\begin{{tabular}}{{{alignment}}}\n\\hline\n{heading}\n\\hline\n{}\n\\hline\n\\end{{tabular}}",
        lines.join("\n")
    )
}

/// The heading and then every row, as texts.
fn lines<'a>(table: &'a Table, escape: impl Fn(&str) -> String + 'a) -> impl Iterator<Item = Vec<String>> + 'a {
    let heading = table.columns.iter().map(|column| escape(column)).collect();
    let cell = move |value: &Value| match value {
        Value::String(text) => escape(text),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    [heading].into_iter().chain(table.rows.iter().map(move |row| row.iter().map(&cell).collect()))
}

/// Whether a column holds numbers, with or without a unit.
fn is_numeric(table: &Table, column: usize) -> bool {
    let is_number = |value: &Value| {
        value.as_str().is_none_or(|text| text.is_empty() || text.starts_with(|c: char| c.is_ascii_digit()))
    };
    table.rows.iter().all(|row| is_number(&row[column]))
}

/// Spells out the control characters, apart from `kept`, so that a text cannot drive the terminal.
pub fn harmless(text: &str, kept: &[char]) -> String {
    text.chars()
        .map(|c| if c.is_control() && !kept.contains(&c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub fn bytes(bytes: f64) -> String {
    if bytes < 1e9 { format!("{:.0} MB", bytes / 1e6) } else { format!("{:.1} GB", bytes / 1e9) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn texts_stay_texts_in_every_format() {
        let rows = [json!(["=1+1", -2]), json!(["50% & $_ <b>|", null]), json!(["\u{1b}[2J\n", 0.5])];
        let table: Table = serde_json::from_value(json!({ "columns": ["text", "n"], "rows": rows })).unwrap();
        let rendered = |format| render(&table, format).unwrap();
        assert_eq!(rendered(Format::Csv), "text,n\n'=1+1,-2\n50% & $_ <b>|,\n\"\u{1b}[2J\n\",0.5");
        assert!(rendered(Format::Markdown).contains(r"| 50% \& \$\_ \<b\>\| |  |"));
        assert!(rendered(Format::Latex).contains(r"50\% \& \$\_ \textless{}b\textgreater{}\textbar{} &  \\"));
        assert!(!rendered(Format::Table).contains('\u{1b}') && rendered(Format::Table).lines().count() == 4);
        assert_eq!(
            serde_json::from_str::<Value>(&rendered(Format::Json)).unwrap()[2],
            json!({ "text": "\u{1b}[2J\n", "n": 0.5 })
        );
    }
}
