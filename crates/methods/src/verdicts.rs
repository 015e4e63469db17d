//! Hands a job's classified rows on to later jobs, and to the database.

use crate::job::{Context, scored};
use crate::model::Victim;
use crate::text::distance;
use anyhow::{Context as _, Result};
use prefixlab_core::records::Prediction;
use prefixlab_core::rows::{Distance, Remark, Scored};

pub fn deliver(cx: &Context, victim: &Victim, mut rows: Vec<Scored>) -> Result<()> {
    rows.sort_by_key(|row| row.example.row);
    for row in &rows {
        let attack = row.attack.as_ref();
        let trigger = (!row.trigger().is_empty()).then(|| victim.tokenizer.decode(row.trigger()));
        cx.records.borrow_mut().predictions.push(Prediction {
            clean_text: row.example.text.clone(),
            text: (row.text() != row.example.text).then(|| row.text().into()),
            defended_text: row.defended_text.clone(),
            trigger: trigger.transpose()?,
            status: row.status(),
            queries: attack.map(|attack| attack.queries),
            edits: attack.map_or(Vec::new(), |attack| attack.edits.clone()),
            cut: row.cut,
            remark: attack.and_then(|attack| attack.remark),
            distance: distance(victim, row)?,
            batch: row.batch,
            ..verdict(row, &victim.task.labels)?
        });
    }
    cx.write(scored(), &rows);
    Ok(())
}

/// With none of the row's texts.
pub fn verdict(row: &Scored, labels: &[String]) -> Result<Prediction> {
    let label = |class: usize| labels.get(class).cloned().context("a row has a label that the task lacks");
    let confidence = *row.probabilities.get(row.predicted()).context("a row has no verdict")?;
    let (label, predicted) = (label(row.example.label)?, label(row.predicted())?);
    Ok(Prediction { row: row.example.row, label, predicted, confidence, ..Prediction::default() })
}

fn distance(victim: &Victim, row: &Scored) -> Result<Option<Distance>> {
    let Some(attack) = row.attack.as_ref().filter(|attack| attack.trigger.is_empty()) else { return Ok(None) };
    let lists_edits = !attack.edits.is_empty() || attack.remark == Some(Remark::FormatOnly);
    let (clean, kept) = (victim.read_part(&row.example.text, row)?, victim.read_part(&attack.text, row)?);
    let read = clean.chars().count();
    let edits = attack.edits.iter().filter(|edit| edit.at < read).count();
    Ok(Some(distance::between(clean, kept, lists_edits.then_some(edits))))
}
