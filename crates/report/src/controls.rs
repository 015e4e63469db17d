//! What a robust prefix's controls show, as a table and in plain words.

use crate::cell::Cell;
use crate::grid::Column;
use crate::score::{Conditions, Score, per_cent};
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use crate::{grouped, lists};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::CLEAN;
use prefixlab_core::stats::{self, wilson};
use prefixlab_core::tuning::CONTROL_SEEDS;
use serde::Deserialize;

/// `cell` is the job of the defended cell that a control is set against.
const CONTROLS: &str = "
    SELECT c.*, cells.reference AS cell FROM (SELECT * FROM all_controls WHERE SELECTED) c
    CROSS JOIN revisions r ON (r.sweep, r.number) = (c.sweep, c.revision)
    CROSS JOIN cells ON (cells.revision, cells.job) = (r.id, c.job)";

#[derive(Deserialize)]
struct Control {
    sweep: String,
    cell: String,
    control: String,
    setting: u64,
    rows: f64,
    accuracy: f64,
    clean_rows_accuracy: Option<f64>,
    defended_accuracy: f64,
    undefended_accuracy: f64,
}

pub async fn numbers(selection: &Selection<'_>) -> Result<Sheet> {
    lists::of_cells(selection, CONTROLS, true).await
}

/// The table, whose notes are the plain words.
pub async fn sheet(selection: &Selection<'_>) -> Result<Sheet> {
    let selection = selection.with_clean();
    let all: Vec<Control> = selection.rows(CONTROLS).await?;
    let cells = if all.is_empty() { Vec::new() } else { Cell::all(&selection).await? };
    let by_cell = all.iter().into_group_map_by(|it| (&it.sweep, &it.cell));
    let cells = cells.iter().filter(|it| by_cell.contains_key(&(&it.sweep, &it.job))).collect_vec();
    let controls_of = |cells: &[&Cell]| {
        cells.iter().filter(|it| !it.is_void()).flat_map(|it| by_cell[&(&it.sweep, &it.job)].clone()).collect_vec()
    };
    let setting = |it: &&Cell| format!("{}, {}, {}, {}", it.sweep, it.model, it.task, it.row());
    let column = |it: &Control| match it.control.as_str() {
        "mixed" => format!("{}% attacked", it.setting),
        "size" => format!("batch {}", it.setting),
        other => other.replace('-', " "),
    };
    let columns = all.iter().map(column).unique().collect_vec();
    let keys = ["setting", "attack", "threat", "budget", "rows", "undefended", "defended"];
    let mut sheet = Sheet::new(keys.into_iter().chain(columns.iter().map(String::as_str)).chain(["doubts"]));
    for seeds in grouped(cells.iter().copied(), |it| (setting(it), Column::of(it))) {
        let (first, score, controls) = (seeds[0], Score::of(seeds.iter().copied()), controls_of(&seeds));
        let entry = |name: &String| {
            let own = controls.iter().copied().filter(|it| column(it) == *name).collect_vec();
            let clean = own.iter().filter_map(|it| it.clean_rows_accuracy).collect_vec();
            let shares = [mean(&own, |it| it.accuracy), stats::mean(clean)];
            shares.into_iter().filter(|share| !share.is_nan()).map(per_cent).join(" / ").into()
        };
        let shares = [mean(&controls, |it| it.undefended_accuracy), mean(&controls, |it| it.defended_accuracy)];
        let [threat, budget, doubts] = score.conditions().values();
        let keys = [setting(&first).into(), first.column().into(), threat, budget, first.rows.into()];
        let [undefended, defended] =
            score.mean().map_or_else(|words| [String::new(), words.into()], |_| shares.map(per_cent));
        let numbers = [undefended.into(), defended.into()].into_iter().chain(columns.iter().map(entry));
        sheet.rows.push(keys.into_iter().chain(numbers).chain([doubts]).map(Entry::Plain).collect());
        if first.attack != CLEAN && !controls.is_empty() {
            let clean = cells.iter().copied().filter(|it| it.attack == CLEAN && setting(it) == setting(&first));
            let subject = format!("{} on {}", score.conditions().after(&first.column()), setting(&first));
            sheet.notes.push(in_plain_words(&subject, &controls, &controls_of(&clean.collect_vec()), shares));
        }
    }
    sheet.notes.extend(Conditions::of(cells.iter().copied()).notes());
    sheet.notes.push(
        format!("Random controls are means over {CONTROL_SEEDS} seeds. Mixed batches show their attacked rows / their clean rows."),
    );
    let only = cells.iter().map(setting).all_equal_value().ok();
    let title = ["Controls, as accuracy in %"].into_iter().chain(only.as_deref()).join(": ");
    Ok(Sheet { title, ..sheet.without_columns(only.map(|_| "setting").as_slice()).without_empty_columns() })
}

fn mean(controls: &[&Control], share: fn(&Control) -> f64) -> f64 {
    stats::mean(controls.iter().map(|it| share(it)))
}

/// A control differs from the defence where it lies outside the defence's 95% interval.
fn in_plain_words(attack: &str, cell: &[&Control], clean: &[&Control], [undefended, defended]: [f64; 2]) -> String {
    let (low, high) = wilson(defended * cell[0].rows, cell[0].rows);
    let start = format!("Under {attack}, the defence gains {} points", per_cent(defended - undefended));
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
