//! What the attacks did: their measures, their triggers and rewrites, and examples to read.

use crate::lists;
use crate::selection::{Selection, sql_per_cent};
use crate::sheet::{Entry, Sheet};
use anyhow::{Result, bail};
use itertools::Itertools;
use prefixlab_coordinator::store::Table;
use prefixlab_core::records::Rejection;
use serde::Deserialize;
use serde_json::json;
use similar::{ChangeTag, TextDiff};
use std::time::Duration;

pub async fn measures(selection: &Selection<'_>) -> Result<Sheet> {
    let [success_rate, words_changed, control_accuracy] =
        ["success_rate", "words_changed", "control_accuracy"].map(sql_per_cent);
    let sql = &format!("
        SELECT sweep, job AS cell, model, task, seed, prefix, attack, nullif(defence, 'none') AS through, variant, profile,
            threat, budget, rows,
            {success_rate} AS success,
            iif(max_queries IS NULL, '', printf('%.1f / %g / %d', mean_queries, median_queries, max_queries)) AS queries,
            {words_changed} AS 'words changed',
            iif(edit_distance IS NULL, '', printf('%.1f', edit_distance)) AS 'edit distance',
            nullif(no_candidates, 0) AS 'no candidates', nullif(format_only, 0) AS 'format only',
            {control_accuracy} AS control
        FROM all_attack_measures WHERE SELECTED");
    let mut sheet = lists::of_cells(selection, sql, false).await?.tidied("Attacks");
    sheet.notes.push("Success is among the rows that were right when clean. Queries are mean / median / most.".into());
    if sheet.columns.iter().any(|column| column == "control") {
        sheet.notes.push(
            "The control is the accuracy with no search: under a random trigger, or on texts only rebuilt.".into(),
        );
    }
    Ok(sheet)
}

pub async fn triggers(selection: &Selection<'_>) -> Result<Sheet> {
    let [accuracy, random_accuracy] = ["accuracy", "random_accuracy"].map(sql_per_cent);
    let sql = &format!(
        "
        SELECT sweep, job AS cell, model, task, seed, prefix, attack, nullif(defence, 'none') AS through, variant,
            label AS 'on rows',
            json_quote(text) AS 'trigger', rows, {accuracy} AS accuracy,
            {random_accuracy} AS 'with a random trigger'
        FROM all_triggers WHERE SELECTED"
    );
    Ok(lists::of_cells(&selection.without_filters(&["defence"]), sql, false).await?.tidied("Triggers"))
}

/// How many rewrites each filter turned away.
pub async fn rejections(selection: &Selection<'_>) -> Result<Sheet> {
    let filters = Rejection::ALL.map(|filter| json!(filter).as_str().unwrap_or_default().to_string());
    let filters = filters.map(|filter| format!("nullif(sum(c.value ->> 1 IS '{filter}'), 0) AS '{filter}'")).join(", ");
    let sql = format!(
        "SELECT job, count(DISTINCT row) AS rows,
            count(DISTINCT row) - count(DISTINCT iif(c.value IS NOT NULL AND c.value ->> 1 IS NULL, row, NULL)) AS 'with none left',
            count(c.value) AS made, count(c.value) - count(c.value ->> 1) AS kept, {filters}
         FROM _rewritten LEFT JOIN json_each(candidates) c WHERE IN_SWEEP GROUP BY sweep, job"
    );
    Ok(Sheet::from(selection.table(&sql).await?).tidied("Rewrites, and those that each filter rejected"))
}

/// The rewrites that one job kept, as the lines of a file that the attack can read back.
pub async fn candidates(selection: &Selection<'_>, part_of_job: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Row {
        row: u32,
        text: String,
        candidates: String,
    }
    let jobs = selection.column("SELECT DISTINCT job FROM _rewritten WHERE IN_SWEEP").await?;
    let is_whole_name = jobs.iter().any(|job| job == part_of_job);
    let named = jobs
        .iter()
        .filter(|job| if is_whole_name { *job == part_of_job } else { job.contains(part_of_job) })
        .collect_vec();
    // The test rows' job is the start of the dev rows' name.
    let on_test = named.iter().filter(|job| !job.contains("/dev")).collect_vec();
    let job = match (&named[..], &on_test[..]) {
        ([job], _) | (_, &[job]) => job,
        _ if jobs.is_empty() => bail!("no `rewrite` attack has run in this sweep"),
        _ => bail!("name one of these jobs, or a part of its name: {}", jobs.join(", ")),
    };
    let sql = "
        SELECT row, text, (SELECT json_group_array(value ->> 0) FROM json_each(candidates) WHERE value ->> 1 IS NULL) AS candidates
        FROM _rewritten WHERE IN_SWEEP AND job = ?3 GROUP BY row";
    let line = |Row { row, text, candidates }| {
        Ok(json!({ "id": row, "text": text, "candidates": serde_json::from_str::<Vec<String>>(&candidates)? })
            .to_string())
    };
    selection.with_parameter(job).rows(sql).await?.into_iter().map(line).collect()
}

/// Up to `limit` successes of each attack, the same ones every time. Undefended, unless a defence is asked for.
pub async fn successes(selection: &Selection<'_>, limit: usize) -> Result<Table> {
    let defence = if selection.filters.contains_key("defence") { "true" } else { "defence = 'none'" };
    some_rows(
        selection,
        &format!("{defence} AND attack <> 'clean' AND status = 'success' AND predicted <> label"),
        limit,
    )
    .await
}

/// From each cell, up to `limit` of the predictions that meet an SQL condition.
pub async fn some_rows(selection: &Selection<'_>, condition: &str, limit: usize) -> Result<Table> {
    let sql = format!(
        "SELECT sweep, job, model, task, seed, prefix, attack, defence, variant, row, label, predicted, confidence,
            queries, clean_text, text, trigger_text, edits
         FROM (SELECT *, row_number() OVER (PARTITION BY sweep, job ORDER BY row * (2654435761 + 40503 * length(job)) % 65521) AS place
               FROM all_predictions WHERE SELECTED AND {condition})
         WHERE place <= {limit} ORDER BY sweep, job, row"
    );
    selection.table(&sql).await
}

/// Predictions with their edits highlighted. `table` has the columns of [`some_rows`].
pub fn examples(table: Table) -> Sheet {
    let mut sheet = Sheet::from(table);
    let column = |name: &str| sheet.columns.iter().position(|column| column == name).expect("the query has it");
    let [clean, attacked, trigger, confidence] = ["clean_text", "text", "trigger_text", "confidence"].map(column);
    for row in &mut sheet.rows {
        let (before, mut after) = differences(&row[clean].text(), &row[attacked].text());
        if !row[trigger].text().is_empty() {
            after.splice(..0, [(row[trigger].text().trim().into(), true), (" ".into(), false)]);
        }
        (row[clean], row[attacked]) = (Entry::Marked(before), Entry::Marked(after));
        row[confidence] = row[confidence].text().parse().map(|p: f64| format!("{:.0}%", 100.0 * p)).ok().into();
    }
    (sheet.columns[clean], sheet.columns[attacked]) = ("clean".into(), "attacked".into());
    let is_unchanged = sheet.rows.iter().all(|row| row[clean] == row[attacked]);
    sheet
        .without_columns(&["job", "trigger_text", "edits", if is_unchanged { "attacked" } else { "" }])
        .tidied("Successful attacks")
}

type Pieces = Vec<(String, bool)>;

/// Each text, with the words that the other lacks highlighted.
fn differences(before: &str, after: &str) -> (Pieces, Pieces) {
    let diff = TextDiff::configure().timeout(Duration::from_millis(100)).diff_unicode_words(before, after);
    let side = |other: ChangeTag| {
        let changes = diff.iter_all_changes().filter(|change| change.tag() != other);
        let mut pieces =
            changes.map(|change| (change.value().to_string(), change.tag() != ChangeTag::Equal)).collect_vec();
        // A space is highlighted only between two highlighted words, which it joins into one run.
        for index in (0..pieces.len()).filter(|&index| pieces[index].0.trim().is_empty()).collect_vec() {
            pieces[index].1 = index > 0 && pieces[index - 1].1 && pieces.get(index + 1).is_some_and(|next| next.1);
        }
        pieces.into_iter().coalesce(|a, b| if a.1 == b.1 { Ok((a.0 + &b.0, a.1)) } else { Err((a, b)) }).collect()
    };
    (side(ChangeTag::Insert), side(ChangeTag::Delete))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_changed_words_are_highlighted() {
        let (before, after) = differences("one from the heart .", "one from te h art .");
        let shown = |pieces: Pieces| {
            pieces.into_iter().map(|(text, marked)| if marked { format!("[{text}]") } else { text }).join("")
        };
        assert_eq!((shown(before), shown(after)), ("one from [the heart] .".into(), "one from [te h art] .".into()));
    }
}
