//! Tables with a line for each finished cell, or for each of its classes.

use crate::cell::Cell;
use crate::doubt::Doubt;
use crate::score::Conditions;
use crate::selection::{Selection, sql_per_cent};
use crate::sheet::{Entry, Sheet};
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashMap;

/// The columns of any list that say how well a classifier withstood an attack.
const OUTCOMES: &str = "accuracy,correct,ci_low,ci_high,95% interval,macro_f1,macro-F1,predicted,recall,precision,f1,\
    success,success_rate,failures,clean_rows_accuracy,defended_accuracy,undefended_accuracy";

/// Runs a query whose rows name a cell in the columns `sweep` and `cell`, and gives each row that cell's conditions.
/// A useless classifier's numbers stay, beside that word, so that they can be looked up somewhere.
pub async fn of_cells(selection: &Selection<'_>, sql: &str, for_programs: bool) -> Result<Sheet> {
    let mut sheet = Sheet::from(selection.table(sql).await?);
    let cells = if sheet.rows.is_empty() { Vec::new() } else { Cell::all(selection).await? };
    let cells: HashMap<_, _> = cells.iter().map(|cell| ((cell.sweep.clone(), cell.job.clone()), cell)).collect();
    let outcomes = sheet.columns.iter().positions(|name| OUTCOMES.split(',').contains(&name.as_str())).collect_vec();
    let ([sweep, job], places) =
        (["sweep", "cell"].map(|it| sheet.place(it)), Conditions::COLUMNS.map(|it| sheet.place(it)));
    let mut listed = Vec::new();
    sheet.rows.retain_mut(|row| {
        let Some(&cell) = cells.get(&(row[sweep].text(), row[job].text())) else { return false };
        places.into_iter().zip(Conditions::of([cell]).values()).for_each(|(place, value)| row[place] = value.into());
        for &place in outcomes.iter().filter(|_| cell.doubts.contains(&Doubt::NothingToTry)) {
            row[place] = Entry::from((place == outcomes[0] && !for_programs).then(|| Doubt::NothingToTry.name()));
        }
        listed.push(cell);
        true
    });
    Ok(Sheet { notes: Conditions::of(listed).notes(), ..sheet.without_columns(&["cell"]) })
}

/// A view's rows with their conditions, for programs.
pub async fn view(selection: &Selection<'_>, name: &str) -> Result<Sheet> {
    of_cells(selection, &format!("SELECT *, job AS cell FROM {name} WHERE SELECTED"), true).await
}

pub async fn long(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = "
        SELECT sweep, job AS cell, model, task, seed, prefix, defence, attack, variant, threat, budget,
            printf('%.1f%%', 100 * accuracy) AS accuracy,
            printf('%.1f-%.1f', 100 * ci_low, 100 * ci_high) AS '95% interval', correct || '/' || rows AS correct,
            printf('%.1f%%', 100 * macro_f1) AS 'macro-F1',
            iif(attack = 'clean', '', printf('%.1f%%', 100 * clean_accuracy)) AS 'when clean',
            CASE WHEN settings ->> '$.defence.lr' = 0 THEN 'off' ELSE settings ->> '$.defence.lr' END
                || iif(settings ->> '$.defence.choose' IS NULL, '', ', chosen on dev') AS 'step size'
        FROM all_results WHERE SELECTED";
    Ok(of_cells(selection, sql, false).await?.tidied("Accuracy"))
}

pub async fn classes(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = format!(
        "SELECT sweep, job AS cell, model, task, seed, prefix, defence, attack, variant, label, rows, {}
         FROM all_classes WHERE SELECTED",
        ["recall", "precision", "f1"].map(|column| format!("{} AS '{column}'", sql_per_cent(column))).join(", ")
    );
    Ok(of_cells(selection, &sql, false).await?.tidied("By class"))
}
