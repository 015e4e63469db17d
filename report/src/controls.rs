//! What a robust prefix's controls show, as a table and in plain words.

use crate::grid::grouped;
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_experiment::stats::{mean_and_spread, wilson};
use prefixlab_experiment::sweep::CLEAN;
use serde::Deserialize;

#[derive(Deserialize)]
struct Control {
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
        SELECT *, trim(model || ', ' || task || ', ' || prefix || ' + ' || defence || ' ' || variant) AS name
        FROM all_controls WHERE SELECTED";
    let all: Vec<Control> = selection.rows(sql).await?;
    let column = |it: &Control| match it.control.as_str() {
        "mixed" => format!("{}% attacked", it.setting),
        "size" => format!("batch {}", it.setting),
        other => other.replace('-', " "),
    };
    let columns = all.iter().map(column).unique().collect_vec();
    let mut sheet = Sheet::new(
        ["setting", "attack", "undefended", "defended"].into_iter().chain(columns.iter().map(String::as_str)),
    );
    let percent = |share: f64| format!("{:.1}", 100.0 * share);
    for cell in grouped(&all, |it| (&it.name, &it.attack)) {
        let entry = |name: &String| {
            let own = cell.iter().copied().filter(|it| column(it) == *name).collect_vec();
            let clean = own
                .first()
                .filter(|it| it.clean_rows_accuracy.is_some())
                .map(|_| mean(&own, |it| it.clean_rows_accuracy.unwrap_or(0.0)));
            let clean = clean.map_or(String::new(), |share| format!(" / {}", percent(share)));
            Entry::from((!own.is_empty()).then(|| percent(mean(&own, |it| it.accuracy)) + &clean))
        };
        let [undefended, defended] = [mean(&cell, |it| it.undefended_accuracy), mean(&cell, |it| it.defended_accuracy)];
        let keys =
            [cell[0].name.clone(), cell[0].attack.clone(), percent(undefended), percent(defended)].map(Entry::from);
        sheet.rows.push(keys.into_iter().chain(columns.iter().map(entry)).collect());
        let clean = all.iter().filter(|it| it.attack == CLEAN && it.name == cell[0].name).collect_vec();
        sheet.notes.extend((cell[0].attack != CLEAN).then(|| in_plain_words(&cell, &clean, undefended, defended)));
    }
    sheet.notes.push(
        "Random controls are means over five seeds. Mixed batches show their attacked rows / their clean rows.".into(),
    );
    let is_one = all.iter().map(|it| &it.name).all_equal_value().ok();
    let title =
        is_one.map_or("Controls, as accuracy in %".into(), |name| format!("Controls, as accuracy in %: {name}"));
    Ok(Sheet { title, ..sheet.without_columns(&[if is_one.is_some() { "setting" } else { "" }]) })
}

fn mean(controls: &[&Control], share: fn(&Control) -> f64) -> f64 {
    mean_and_spread(&controls.iter().map(|it| share(it)).collect_vec()).0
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
