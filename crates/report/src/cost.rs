//! What training costs, and what each defence costs in its place.

use crate::selection::Selection;
use crate::sheet::Sheet;
use anyhow::Result;
use prefixlab_coordinator::store::Table;

/// The view `all_costs`, with when each training first reached the dev accuracy `?3`. Without one, that is a point
/// under what every standard training of its model and task reached.
const TO_TARGET: &str = "
    WITH looks AS MATERIALIZED (
        SELECT sweep, job, model, task, seed, variant, step, dev_accuracy,
            settings ->> '$.prefix.method' = 'standard' AS is_standard FROM all_curves WHERE IN_SWEEP),
    targets AS (
        SELECT sweep, model, task, coalesce(CAST(nullif(?3, '') AS REAL),
            (CAST(100 * coalesce(min(best) FILTER (WHERE is_standard), min(best)) + 1e-9 AS INTEGER) - 1) / 100.0) AS target
        FROM (SELECT *, max(dev_accuracy) AS best FROM looks GROUP BY sweep, job, seed, variant) GROUP BY 1, 2, 3),
    reached AS MATERIALIZED (
        SELECT sweep, job, seed, variant, target, min(step) FILTER (WHERE dev_accuracy >= target - 1e-9) AS step
        FROM looks JOIN targets USING (sweep, model, task) GROUP BY 1, 2, 3, 4)
    SELECT c.*, target AS target_dev_accuracy, epochs * step / steps AS epochs_to_target,
        seconds * step / steps AS seconds_to_target
    FROM all_costs c LEFT JOIN reached USING (sweep, job, seed, variant) WHERE SELECTED";

pub async fn training_numbers(selection: &Selection<'_>, target: Option<f64>) -> Result<Table> {
    of_trainings(selection, target).table(TO_TARGET).await
}

pub async fn training(selection: &Selection<'_>, target: Option<f64>) -> Result<Sheet> {
    let sql = format!(
        "SELECT sweep, model, task, seed, prefix, variant, device, steps, printf('%.1f', seconds) AS seconds,
            printf('%.1f', seconds_per_epoch) AS 'per epoch',
            iif(ratio_to_standard IS NULL, '', printf('%.2fx', ratio_to_standard)) AS 'to standard',
            printf('%.1f%%', 100 * dev_accuracy) AS 'dev accuracy', printf('%g%%', 100 * target_dev_accuracy) AS target,
            iif(seconds_to_target IS NULL, 'never', printf('%.1f s, %.2f epochs', seconds_to_target, epochs_to_target)) AS 'reached after',
            printf('%,d', trainable_parameters) AS parameters, printf('%.2f GB', peak_memory_bytes / 1e9) AS 'peak memory',
            nullif(timing, 'observed') AS timing
        FROM ({TO_TARGET})"
    );
    let mut sheet = Sheet::from(of_trainings(selection, target).table(&sql).await?).tidied("Training cost");
    if sheet.rows.len() > 1 && sheet.columns.iter().any(|column| column == "to standard") {
        sheet.notes.push("The ratio to standard is of the time per epoch, which grows with a training's rows.".into());
    }
    Ok(sheet)
}

fn of_trainings<'a>(selection: &Selection<'a>, target: Option<f64>) -> Selection<'a> {
    selection
        .without_filters(&["attack", "defence"])
        .with_parameter(&target.map_or(String::new(), |target| target.to_string()))
}

pub async fn defence_numbers(selection: &Selection<'_>) -> Result<Table> {
    selection.without_filters(&["attack"]).table("SELECT * FROM all_defence_costs WHERE SELECTED").await
}

pub async fn defences(selection: &Selection<'_>) -> Result<Sheet> {
    let seconds = |column| format!("iif({column} IS NULL, '', printf('%.1f s', {column}))");
    let sql = format!(
        "SELECT sweep, model, task, seed, prefix, defence, variant, device, {} AS collection, {} AS 'choice on dev', {} AS 'other set-up',
            printf('%.1f ms', 1000 * seconds_per_row) AS 'per test row',
            iif(plain_seconds_per_row IS NULL, '', printf('%.1f ms', 1000 * plain_seconds_per_row)) AS undefended,
            adversarial AS rival, {} AS 'its extra training',
            iif(break_even_rows IS NULL, '', printf('%,d rows', break_even_rows)) AS 'cheaper from'
        FROM all_defence_costs WHERE SELECTED",
        seconds("nullif(collection_seconds, 0)"),
        seconds("nullif(choice_seconds, 0)"),
        seconds("nullif(setup_seconds, 0)"),
        seconds("adversarial_extra_seconds"),
    );
    let mut sheet =
        Sheet::from(selection.without_filters(&["attack"]).table(&sql).await?).tidied("What each defence costs");
    if sheet.columns.iter().any(|column| column == "cheaper from") {
        sheet
            .notes
            .push("From so many test rows on, adversarial training takes less time in all than the defence.".into());
    }
    Ok(sheet)
}
