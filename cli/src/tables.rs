//! The accuracy and cost tables. CSV and JSON give a view's rows as they are; the other formats are for people.

use crate::format::{self, Format, harmless, say};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_coordinator::{reader::Place, store::Table};
use prefixlab_experiment::note;
use serde_json::Value;

/// `?1` is empty, a sweep's name, or `name@revision`.
const CHOSEN: &str = "((latest AND ?1 IN ('', sweep)) OR sweep || '@' || revision = ?1)";
/// Where one of these is the same in every row, it moves to the heading.
const COMMON: [&str; 5] = ["sweep", "model", "task", "seed", "device"];

const RESULTS: &str = "
    SELECT sweep, model, task, seed, prefix, defence, attack, variant, printf('%.1f%%', 100 * accuracy) AS accuracy,
        printf('%.1f-%.1f', 100 * ci_low, 100 * ci_high) AS '95% interval', correct || '/' || rows AS correct,
        iif(attack = 'clean', '', printf('%.1f%%', 100 * clean_accuracy)) AS 'when clean',
        iif(attack = 'clean', '', threat || iif(transferred, ', transferred', '')) AS threat,
        CASE WHEN settings ->> '$.defence.lr' = 0 THEN 'off' ELSE settings ->> '$.defence.lr' END
            || iif(settings ->> '$.defence.choose' IS NULL, '', ', chosen on dev') AS 'step size'
    FROM all_results";

const COSTS: &str = "
    SELECT sweep, model, task, seed, prefix, variant, device, steps, printf('%.1f', seconds) AS seconds,
        printf('%.1f', seconds_per_epoch) AS 'per epoch',
        iif(ratio_to_standard IS NULL, '', printf('%.2fx', ratio_to_standard)) AS 'to standard',
        printf('%,d', trainable_parameters) AS parameters, printf('%.2f GB', peak_memory_bytes / 1e9) AS 'peak memory',
        printf('%.1f%%', 100 * dev_accuracy) AS 'dev accuracy', nullif(timing, 'observed') AS timing
    FROM all_costs";

const TRIGGERS: &str = "
    SELECT model, task, seed, prefix, attack, variant, label AS 'on rows', json_quote(text) AS 'trigger', rows,
        printf('%.1f%%', 100 * accuracy) AS accuracy,
        iif(random_accuracy IS NULL, '', printf('%.1f%%', 100 * random_accuracy)) AS 'with a random trigger'
    FROM triggers JOIN (SELECT sweep, revision, latest FROM sweeps) USING (sweep)";

pub async fn results(place: &Place, sweep: &str, format: Format) -> Result<()> {
    print(place, sweep, format, "Accuracy", RESULTS, "all_results").await?;
    let sql = format!(
        "SELECT count(*) FROM (SELECT sweep, number AS revision, latest FROM _cells WHERE role = 'test' AND rows IS NULL) WHERE {CHOSEN}"
    );
    match count(place, &sql, sweep).await? {
        0 => {}
        missing => note!("{missing} cells are not finished; `prefixlab status` says why"),
    }
    Ok(())
}

pub async fn cost(place: &Place, sweep: &str, format: Format) -> Result<()> {
    print(place, sweep, format, "Training cost", COSTS, "all_costs").await
}

/// What a sweep ends with: its tables, and what its jobs warned of.
pub async fn summary(place: &Place, sweep: &str) -> Result<()> {
    results(place, sweep, Format::Table).await?;
    for (title, sql) in [("Triggers", TRIGGERS), ("Training cost", COSTS)] {
        let table = place.query(&format!("{sql} WHERE {CHOSEN}"), &[sweep]).await?;
        if !table.rows.is_empty() {
            say("")?;
            print_for_people(table, title, Format::Table)?;
        }
    }
    let sql = format!(
        "SELECT DISTINCT job || ': ' || text FROM logs JOIN (SELECT sweep, revision, latest FROM sweeps) USING (sweep)
         WHERE warning AND {CHOSEN}
         UNION ALL SELECT job || ': ' || count(*) || ' texts were cut to fit the model' FROM all_predictions
         WHERE cut AND defence = 'none' AND {CHOSEN} GROUP BY job
         UNION ALL SELECT DISTINCT job || ': no cost ratio, as it and the standard training ran on different kinds of '
             || 'device; submit the sweep again to have both timed on one' FROM all_costs own
         WHERE {CHOSEN} AND NOT EXISTS (SELECT 1 FROM all_costs c WHERE (c.sweep, c.revision, c.job) =
             (own.sweep, own.revision, own.job) AND c.ratio_to_standard IS NOT NULL)
         AND EXISTS (SELECT 1 FROM all_costs c WHERE (c.sweep, c.revision, c.model, c.task) =
             (own.sweep, own.revision, own.model, own.task) AND c.ratio_to_standard IS NOT NULL)"
    );
    for warning in place.query(&sql, &[sweep]).await?.rows.iter().flatten().filter_map(Value::as_str) {
        note!("warning: {}", harmless(warning, &[]));
    }
    Ok(())
}

async fn print(place: &Place, sweep: &str, format: Format, title: &str, for_people: &str, view: &str) -> Result<()> {
    let is_known =
        sweep.is_empty() || count(place, &format!("SELECT count(*) FROM sweeps WHERE {CHOSEN}"), sweep).await? > 0;
    ensure!(
        is_known,
        "the lab has no sweep `{sweep}`; `prefixlab query \"SELECT sweep, revision FROM sweeps\"` lists them"
    );
    match format {
        Format::Csv | Format::Json => {
            format::print(&place.query(&format!("SELECT * FROM {view} WHERE {CHOSEN}"), &[sweep]).await?, format)
        }
        _ => print_for_people(place.query(&format!("{for_people} WHERE {CHOSEN}"), &[sweep]).await?, title, format),
    }
}

/// Leaves out empty columns. On a terminal, those of [`COMMON`] that never change go into the heading.
fn print_for_people(mut table: Table, title: &str, format: Format) -> Result<()> {
    let mut common = Vec::new();
    for index in (0..table.columns.len()).rev() {
        let Ok(value) = table.rows.iter().map(|row| &row[index]).all_equal_value() else { continue };
        let is_common = format == Format::Table && COMMON.contains(&table.columns[index].as_str());
        if is_common {
            common.insert(0, value.as_str().map_or_else(|| format!("{} {value}", table.columns[index]), String::from));
        }
        if is_common || value.is_null() || value == "" {
            table.columns.remove(index);
            table.rows.iter_mut().for_each(|row| drop(row.remove(index)));
        }
    }
    if format == Format::Table {
        say(&harmless(
            &[title.to_string()].into_iter().chain((!common.is_empty()).then(|| common.join(", "))).join(": "),
            &[],
        ))?;
    }
    format::print(&table, format)
}

async fn count(place: &Place, sql: &str, sweep: &str) -> Result<u64> {
    Ok(place.query(sql, &[sweep]).await?.rows.iter().flatten().find_map(Value::as_u64).unwrap_or(0))
}
