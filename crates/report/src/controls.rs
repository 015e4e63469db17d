//! What a robust prefix's controls show, as a table and in plain words.

use crate::cell::Cell;
use crate::format::per_cent;
use crate::grouped;
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::CLEAN;
use prefixlab_core::stats;
use prefixlab_core::stats::wilson;
use prefixlab_core::tuning::CONTROL_SEEDS;
use serde::Deserialize;
use std::collections::HashMap;

#[derive(Deserialize)]
struct Control {
    sweep: String,
    /// The job of the defended cell.
    reference: String,
    /// Of that cell's row in the grid, and of its column.
    #[serde(skip)]
    name: String,
    attack: String,
    control: String,
    setting: u64,
    rows: f64,
    accuracy: f64,
    clean_rows_accuracy: Option<f64>,
    defended_accuracy: f64,
    undefended_accuracy: f64,
}

/// The table, whose notes are the plain words.
pub async fn sheet(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = "
        SELECT c.*, cells.reference FROM (SELECT * FROM all_controls WHERE SELECTED) c
        CROSS JOIN revisions r ON (r.sweep, r.number) = (c.sweep, c.revision)
        CROSS JOIN cells ON (cells.revision, cells.job) = (r.id, c.job)";
    let selection = selection.with_clean();
    let mut all: Vec<Control> = selection.rows(sql).await?;
    let cells = if all.is_empty() { Vec::new() } else { Cell::all(&selection).await? };
    let cells: HashMap<_, _> = cells.into_iter().map(|cell| ((cell.sweep.clone(), cell.job.clone()), cell)).collect();
    all.retain_mut(|control| {
        let Some(cell) = cells.get(&(control.sweep.clone(), control.reference.clone())) else { return false };
        let Cell { sweep, model, task, prefix, defence, .. } = cell;
        let name = format!("{sweep}, {model}, {task}, {prefix} + {defence} {}", cell.row_variant());
        (control.name, control.attack) = (name.trim().into(), cell.column());
        true
    });
    let column = |it: &Control| match it.control.as_str() {
        "mixed" => format!("{}% attacked", it.setting),
        "size" => format!("batch {}", it.setting),
        other => other.replace('-', " "),
    };
    let columns = all.iter().map(column).unique().collect_vec();
    let mut sheet = Sheet::new(
        ["setting", "attack", "undefended", "defended"].into_iter().chain(columns.iter().map(String::as_str)),
    );
    for cell in grouped(&all, |it| (&it.name, &it.attack)) {
        let entry = |name: &String| {
            let own = cell.iter().copied().filter(|it| column(it) == *name).collect_vec();
            let clean = own
                .first()
                .filter(|it| it.clean_rows_accuracy.is_some())
                .map(|_| mean(&own, |it| it.clean_rows_accuracy.unwrap_or(0.0)));
            let clean = clean.map_or(String::new(), |share| format!(" / {}", per_cent(share)));
            Entry::from((!own.is_empty()).then(|| per_cent(mean(&own, |it| it.accuracy)) + &clean))
        };
        let [undefended, defended] = [mean(&cell, |it| it.undefended_accuracy), mean(&cell, |it| it.defended_accuracy)];
        let keys =
            [cell[0].name.clone(), cell[0].attack.clone(), per_cent(undefended), per_cent(defended)].map(Entry::from);
        sheet.rows.push(keys.into_iter().chain(columns.iter().map(entry)).collect());
        let clean = all.iter().filter(|it| it.attack == CLEAN && it.name == cell[0].name).collect_vec();
        sheet.notes.extend((cell[0].attack != CLEAN).then(|| in_plain_words(&cell, &clean, undefended, defended)));
    }
    sheet.notes.push(
        format!("Random controls are means over {CONTROL_SEEDS} seeds. Mixed batches show their attacked rows / their clean rows."),
    );
    let is_one = all.iter().map(|it| &it.name).all_equal_value().ok();
    let title =
        is_one.map_or("Controls, as accuracy in %".into(), |name| format!("Controls, as accuracy in %: {name}"));
    Ok(Sheet { title, ..sheet.without_columns(&[if is_one.is_some() { "setting" } else { "" }]) })
}

fn mean(controls: &[&Control], share: fn(&Control) -> f64) -> f64 {
    stats::mean(&controls.iter().map(|it| share(it)).collect_vec())
}

/// A control differs from the defence where it lies outside the defence's 95% interval.
fn in_plain_words(cell: &[&Control], clean: &[&Control], undefended: f64, defended: f64) -> String {
    let (low, high) = wilson(defended * cell[0].rows, cell[0].rows);
    let start = format!(
        "Under {} ({}), the defence gains {:.1} points",
        cell[0].attack,
        cell[0].name,
        100.0 * (defended - undefended)
    );
    if undefended > high {
        return format!("{start}: it does harm.");
    }
    if undefended >= low {
        return format!("{start}, which is within the noise, so there is no gain to explain.");
    }
    let findings = [
        (
            "random-offset",
            None,
            "Noise of the same size",
            "any disturbance undoes this attack",
            "the offset's direction matters",
        ),
        (
            "random-subspace",
            None,
            "A random subspace",
            "the learned manifold is not what helps",
            "the learned manifold matters",
        ),
        (
            "shuffled",
            None,
            "With shuffled batches it",
            "sorting rows by length is not what helps",
            "it depends on sorting rows by length",
        ),
        (
            "mixed",
            Some(25),
            "With three rows in four clean it",
            "it also works in mostly clean traffic",
            "it needs attacked rows to come together",
        ),
        ("size", Some(1), "On each row alone it", "it needs no batch", "it needs a batch"),
    ];
    let sentences = findings.into_iter().filter_map(|(control, setting, subject, if_as_good, if_worse)| {
        let is_own = |it: &&Control| it.control == control && setting.is_none_or(|setting| it.setting == setting);
        let [own, on_clean] = [cell, clean].map(|all| all.iter().copied().filter(is_own).collect_vec());
        let accuracy = (!own.is_empty()).then(|| mean(&own, |it| it.accuracy))?;
        // A coin toss would "gain" too.
        if let Some(first) = on_clean.first() {
            let (kept, usual) = (mean(&on_clean, |it| it.accuracy), mean(&on_clean, |it| it.defended_accuracy));
            if kept < wilson(usual * first.rows, first.rows).0 {
                return Some(format!(
                    "{subject} loses {:.1} more points on clean rows, so its gain is no defence.",
                    100.0 * (usual - kept)
                ));
            }
        }
        // Only a quarter of a mixed batch is attacked.
        let (low, high) =
            if control == "mixed" { wilson(defended * cell[0].rows / 4.0, cell[0].rows / 4.0) } else { (low, high) };
        let verdict = if accuracy < low { if_worse } else { if_as_good };
        let beyond = if accuracy > high { ", which is more" } else { "" };
        Some(format!("{subject} gains {:.1}{beyond}, so {verdict}.", 100.0 * (accuracy - undefended)))
    });
    [format!("{start}.")].into_iter().chain(sentences).join(" ")
}
