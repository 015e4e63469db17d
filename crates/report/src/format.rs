//! Tables in five formats. Whatever a text holds, it stays text in each.

use crate::sheet::{Entry, Sheet};
use anyhow::{Result, ensure};
use comfy_table::{CellAlignment, presets};
use itertools::Itertools;
use serde_json::{Map, Value};

const TERMINAL_WIDTH: usize = 120;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
    Markdown,
    Latex,
}

impl Format {
    /// CSV and JSON give exact numbers, and a column for each fact.
    pub fn is_for_programs(self) -> bool {
        matches!(self, Format::Csv | Format::Json)
    }
}

pub fn render(sheet: &Sheet, format: Format) -> Result<String> {
    Ok(match format {
        Format::Table => aligned(sheet),
        Format::Csv => csv(&sheet.flattened())?,
        Format::Json => json(&sheet.flattened())?,
        Format::Markdown => markdown(sheet),
        Format::Latex => latex(sheet),
    })
}

pub fn aligned(sheet: &Sheet) -> String {
    let mut drawn = comfy_table::Table::new();
    let mut rows = lines(sheet, |text| harmless(text, &[]), ["[[", "]]"], |parts| parts.join("\n")).collect_vec();
    // A grid that is too wide for a terminal sets each interval, and each attack's variant, on a line of its own.
    let width = |column: usize| rows.iter().flat_map(|row| row[column].lines()).map(|it| it.chars().count() + 2).max();
    if (0..sheet.columns.len()).filter_map(width).sum::<usize>() > TERMINAL_WIDTH {
        for (row, entries) in sheet.rows.iter().enumerate() {
            for column in entries.iter().positions(|entry| matches!(entry, Entry::Score(_))) {
                rows[row + 1][column] = rows[row + 1][column].replacen(" (", "\n(", 1).replace("; ", ";\n");
                let name = harmless(&sheet.columns[column], &[]);
                let broken = if name.contains('=') { name.replace(' ', "\n") } else { name.replace(" (", "\n(") };
                rows[0][column] = rows[0][column].replacen(&name, &broken, 1);
            }
        }
    }
    drawn.load_style(presets::NOTHING).add_rows(rows);
    for (index, column) in drawn.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if sheet.is_numeric(index) { CellAlignment::Right } else { CellAlignment::Left });
    }
    let notes = sheet.all_notes().into_iter().map(|note| harmless(&note, &[]));
    [harmless(&sheet.title, &[]), drawn.trim_fmt()].into_iter().chain(notes).filter(|part| !part.is_empty()).join("\n")
}

/// For rows that end in long texts: a line of the other columns, then a line for each text.
pub fn blocks(sheet: &Sheet, texts: usize, in_colour: bool) -> String {
    let marks = if in_colour { ["\x1b[1;31m", "\x1b[0m"] } else { ["[[", "]]"] };
    let blocks = lines(sheet, |text| harmless(text, &[]), marks, in_a_line).skip(1).map(|row| {
        let named = sheet.columns.iter().zip(&row).collect_vec();
        let (facts, texts) = named.split_at(named.len().saturating_sub(texts));
        let facts =
            facts.iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| format!("{name} {text}")).join(", ");
        [facts].into_iter().chain(texts.iter().map(|(name, text)| format!("  {name:9}{text}"))).join("\n")
    });
    [harmless(&sheet.title, &[])].into_iter().chain(blocks).join("\n\n")
}

fn csv(sheet: &Sheet) -> Result<String> {
    // A spreadsheet would run a text that starts like a formula.
    let guard = |text: &str| {
        if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']) {
            format!("'{text}")
        } else {
            text.into()
        }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    lines(sheet, guard, ["", ""], in_a_line).try_for_each(|line| writer.write_record(line))?;
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end_matches('\n').into())
}

fn json(sheet: &Sheet) -> Result<String> {
    let repeated = sheet.columns.iter().duplicates().join(", ");
    ensure!(repeated.is_empty(), "a JSON object cannot hold two columns named {repeated}; rename one with AS");
    let value = |entry: &Entry| if let Entry::Plain(value) = entry { value.clone() } else { entry.text().into() };
    let object =
        |row: &Vec<Entry>| Value::Object(Map::from_iter(sheet.columns.iter().cloned().zip(row.iter().map(value))));
    Ok(format!("[{}]", sheet.rows.iter().map(object).format(",\n ")))
}

fn markdown(sheet: &Sheet) -> String {
    let escape = |text: &str| -> String {
        let escape = |c: char| if "\\`*_[]<>|&~$!".contains(c) { format!("\\{c}") } else { c.into() };
        harmless(text, &[]).chars().map(escape).collect()
    };
    let mut lines = lines(sheet, escape, ["**", "**"], in_a_line).collect_vec();
    lines.insert(
        1,
        (0..sheet.columns.len()).map(|index| if sheet.is_numeric(index) { "--:" } else { "---" }.into()).collect(),
    );
    let table = lines.iter().map(|line| format!("| {} |", line.join(" | "))).join("\n");
    let parts =
        [escape(&sheet.title), table].into_iter().chain(sheet.all_notes().into_iter().map(|note| escape(&note)));
    parts.filter(|part| !part.is_empty()).join("\n\n")
}

/// A `tabular` that needs no package, with its title above it and its notes below.
fn latex(sheet: &Sheet) -> String {
    let escape = |c: char| match c {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{c}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' => "\\textless{}".into(),
        '>' => "\\textgreater{}".into(),
        '|' => "\\textbar{}".into(),
        '"' => "\\texttt{\"}".into(),
        '→' => "$\\to$".into(),
        '±' => "$\\pm$".into(),
        // After the row before, these would be read as arguments of its `\\`.
        '[' | '*' => format!("{{{c}}}"),
        // pdfLaTeX stops at a character that its default fonts lack.
        _ if c.is_ascii() || "…†‡§¶–—‘’“”".contains(c) || (('À'..='ÿ').contains(&c) && !"ÐðÞþ".contains(c)) => {
            c.into()
        }
        _ => format!("{{[}}U+{:04X}]", u32::from(c)),
    };
    let escape = |text: &str| harmless(text, &[]).chars().map(escape).collect();
    let stacked = |parts: Vec<String>| match &parts[..] {
        [name] => name.clone(),
        _ => format!("\\begin{{tabular}}[b]{{@{{}}r@{{}}}}{}\\end{{tabular}}", parts.join("\\\\")),
    };
    let mut lines = lines(sheet, escape, ["\\textbf{", "}"], stacked).map(|line| line.join(" & ") + " \\\\");
    let alignment: String =
        (0..sheet.columns.len()).map(|index| if sheet.is_numeric(index) { 'r' } else { 'l' }).collect();
    let (heading, rows) = (lines.next().unwrap_or_default(), lines.join("\n"));
    let table =
        format!("\\begin{{tabular}}{{{alignment}}}\n\\hline\n{heading}\n\\hline\n{rows}\n\\hline\n\\end{{tabular}}");
    let notes = sheet.all_notes().into_iter().map(|note| format!("{{\\footnotesize {}\\par}}", escape(&note)));
    [escape(&sheet.title), table].into_iter().chain(notes).filter(|part| !part.is_empty()).join("\n\n")
}

fn in_a_line(parts: Vec<String>) -> String {
    if parts.len() == 1 { parts.concat() } else { format!("{} ({})", parts[0], parts[1..].join("; ")) }
}

/// The heading and then every row, as texts. `marks` go around what is highlighted, and `heading` joins a column's
/// name to its terms.
fn lines<'a>(
    sheet: &'a Sheet,
    escape: impl Fn(&str) -> String + 'a,
    [open, close]: [&'a str; 2],
    heading: fn(Vec<String>) -> String,
) -> impl Iterator<Item = Vec<String>> + 'a {
    let parts = sheet.columns.iter().enumerate().map(|(place, name)| [vec![name.clone()], sheet.terms(place)].concat());
    let heading = parts.map(|parts| heading(parts.iter().map(|part| escape(part)).collect())).collect();
    let cell = move |entry: &Entry| match entry {
        Entry::Plain(Value::Number(number)) => number.to_string(),
        Entry::Marked(pieces) => pieces
            .iter()
            .map(|(text, marked)| if *marked { [open, &escape(text), close].concat() } else { escape(text) })
            .collect(),
        _ => escape(&entry.text()),
    };
    [heading].into_iter().chain(sheet.rows.iter().map(move |row| row.iter().map(&cell).collect()))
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
        ..360_000.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub fn bytes(bytes: f64) -> String {
    if bytes < 1e9 { format!("{:.0} MB", bytes / 1e6) } else { format!("{:.1} GB", bytes / 1e9) }
}

/// A name that is safe in a path, an address and LaTeX.
pub fn slug(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    format!("{:.120}", words.format("-").to_string().to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use prefixlab_coordinator::store::Table;
    use serde_json::json;

    #[test]
    fn texts_stay_texts_in_every_format() {
        let rows = [json!(["=1+1", -2]), json!(["50% & $_ <b>|", null]), json!(["\u{1b}[2J\n", 0.5])];
        let table: Table = serde_json::from_value(json!({ "columns": ["text", "n"], "rows": rows })).unwrap();
        let table = Sheet::from(table);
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
