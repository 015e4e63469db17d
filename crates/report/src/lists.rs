//! Tables with a line for each finished cell, or for each of its classes.

use crate::selection::{Selection, sql_per_cent};
use crate::sheet::Sheet;
use anyhow::Result;

pub async fn long(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = "
        SELECT sweep, model, task, seed, prefix, defence, attack, variant, printf('%.1f%%', 100 * accuracy) AS accuracy,
            printf('%.1f-%.1f', 100 * ci_low, 100 * ci_high) AS '95% interval', correct || '/' || rows AS correct,
            printf('%.1f%%', 100 * macro_f1) AS 'macro-F1',
            iif(attack = 'clean', '', printf('%.1f%%', 100 * clean_accuracy)) AS 'when clean',
            iif(attack = 'clean', '', threat || iif(transferred, ', transferred', '')) AS threat,
            CASE WHEN settings ->> '$.defence.lr' = 0 THEN 'off' ELSE settings ->> '$.defence.lr' END
                || iif(settings ->> '$.defence.choose' IS NULL, '', ', chosen on dev') AS 'step size'
        FROM all_results WHERE SELECTED";
    Ok(Sheet::from(selection.table(sql).await?).tidied("Accuracy"))
}

pub async fn classes(selection: &Selection<'_>) -> Result<Sheet> {
    let sql = format!(
        "SELECT sweep, model, task, seed, prefix, defence, attack, variant, label, rows, {} FROM all_classes WHERE SELECTED",
        ["recall", "precision", "f1"].map(|column| format!("{} AS '{column}'", sql_per_cent(column))).join(", ")
    );
    Ok(Sheet::from(selection.table(&sql).await?).tidied("By class"))
}
