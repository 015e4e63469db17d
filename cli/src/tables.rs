//! The accuracy and cost tables. CSV and JSON give a view's rows as they are; the other formats are for people.

use crate::arguments::ResultsOptions;
use crate::output::{print, say};
use anyhow::Result;
use prefixlab_coordinator::reader::Place;
use prefixlab_experiment::note;
use prefixlab_report::format::{self, Format, harmless};
use prefixlab_report::{attacks, selection::Selection, sheet::Sheet};
use std::io::IsTerminal;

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

pub async fn results(place: &Place, options: ResultsOptions) -> Result<()> {
    let (selection, format) = (options.chosen.selection(place).await?, options.format);
    if options.examples {
        let successes = attacks::successes(&selection, options.limit as usize).await?;
        let in_colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        return match format {
            Format::Csv | Format::Json => print(successes, format),
            Format::Table if successes.rows.is_empty() => say("No attack has succeeded."),
            Format::Table => say(&format::blocks(&attacks::examples(successes), 2, in_colour)),
            _ => print(attacks::examples(successes), format),
        };
    }
    match (options.attacks, format.is_for_programs()) {
        (true, true) => print(
            selection.without(&["defence"]).table("SELECT * FROM all_attack_measures WHERE SELECTED").await?,
            format,
        ),
        (true, false) => print(attacks::measures(&selection).await?, format),
        _ => view(&selection, format, "Accuracy", RESULTS, "all_results").await,
    }
}

pub async fn cost(place: &Place, sweep: &str, format: Format) -> Result<()> {
    view(&Selection::of(place, sweep).checked().await?, format, "Training cost", COSTS, "all_costs").await
}

/// What a sweep ends with: its tables, and what its jobs warned of.
pub async fn summary(place: &Place, sweep: &str) -> Result<()> {
    let selection = Selection::of(place, sweep);
    view(&selection, Format::Table, "Accuracy", RESULTS, "all_results").await?;
    let costs = Sheet::from(selection.table(&format!("{COSTS} WHERE SELECTED")).await?).tidied("Training cost");
    let sheets = [
        attacks::measures(&selection).await?,
        attacks::triggers(&selection).await?,
        attacks::rejections(&selection).await?,
        costs,
    ];
    for sheet in sheets.into_iter().filter(|sheet| !sheet.rows.is_empty()) {
        say("")?;
        print(sheet, Format::Table)?;
    }
    let sql =
        "SELECT DISTINCT job || ': ' || text FROM logs JOIN (SELECT sweep, revision, latest FROM sweeps) USING (sweep)
         WHERE warning AND IN_SWEEP
         UNION ALL SELECT job || ': ' || count(*) || ' texts were cut to fit the model' FROM all_predictions
         WHERE cut AND defence = 'none' AND IN_SWEEP GROUP BY job
         UNION ALL SELECT DISTINCT job || ': no cost ratio, as it and the standard training ran on different kinds of '
             || 'device; submit the sweep again to have both timed on one' FROM all_costs own
         WHERE IN_SWEEP AND NOT EXISTS (SELECT 1 FROM all_costs c WHERE (c.sweep, c.revision, c.job) =
             (own.sweep, own.revision, own.job) AND c.ratio_to_standard IS NOT NULL)
         AND EXISTS (SELECT 1 FROM all_costs c WHERE (c.sweep, c.revision, c.model, c.task) =
             (own.sweep, own.revision, own.model, own.task) AND c.ratio_to_standard IS NOT NULL)";
    for warning in selection.column(sql).await? {
        note!("warning: {}", harmless(&warning, &[]));
    }
    Ok(())
}

async fn view(selection: &Selection<'_>, format: Format, title: &str, for_people: &str, view: &str) -> Result<()> {
    match format.is_for_programs() {
        true => print(selection.table(&format!("SELECT * FROM {view} WHERE SELECTED")).await?, format),
        false => {
            print(Sheet::from(selection.table(&format!("{for_people} WHERE SELECTED")).await?).tidied(title), format)
        }
    }
}
