//! What `explain` jobs found, as figures and tables.

use crate::figures::{Figure, maps};
use crate::selection::{CELLS, Selection};
use crate::sheet::Sheet;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::behaviour::{Explanation, Measure};
use serde::Deserialize;

pub struct Explained {
    /// The model, task, seed, prefix, attack and defence, as its job names them.
    pub setting: String,
    pub explanation: Explanation,
}

/// The newest of those that were asked for come first, then the sweep's own, a trigger's and a defended one ahead.
pub async fn of_sweep(selection: &Selection<'_>, limit: usize) -> Result<Vec<Explained>> {
    let sql = format!(
        "SELECT job, body FROM _explanations WHERE IN_SWEEP AND job IN (
            SELECT 'explain' || substr(job, instr(job, ':')) FROM {CELLS}
            WHERE SELECTED)
         GROUP BY work, place
         ORDER BY max(asked * run_id) DESC, json_array_length(body, '$.maps.panels') DESC,
            row_number() OVER (PARTITION BY json_array_length(body, '$.maps.panels[1].trigger') > 0 ORDER BY work), work
         LIMIT {limit}"
    );
    read(selection, &sql).await
}

/// Those of one call of `prefixlab explain`, which ran as the sweep `run`.
pub async fn of_run(selection: &Selection<'_>, run: &str) -> Result<Vec<Explained>> {
    read(&selection.with_parameter(run), "SELECT job, body FROM _explanations WHERE run = ?3 ORDER BY place").await
}

async fn read(selection: &Selection<'_>, sql: &str) -> Result<Vec<Explained>> {
    #[derive(Deserialize)]
    struct Row {
        job: String,
        body: String,
    }
    let found = |Row { job, body }| {
        Ok(Explained { setting: job.replacen("explain:", "", 1), explanation: serde_json::from_str(&body)? })
    };
    selection.rows(sql).await?.into_iter().map(found).collect()
}

impl Explained {
    /// The attention map and the importance map, unless it is a summary.
    pub fn figures(&self) -> Result<Vec<Figure>> {
        let Explanation::Maps { row, label, panels } = &self.explanation else { return Ok(Vec::new()) };
        let subject =
            row.zip(label.as_ref()).map_or("a typed pair".into(), |(row, label)| format!("row {row} ({label})"));
        Ok(vec![maps::attention(panels, &self.setting, &subject)?, maps::importance(panels, &self.setting, &subject)?])
    }

    pub fn sheet(&self) -> Sheet {
        match &self.explanation {
            Explanation::Maps { panels, .. } => {
                let rows = panels.iter().zip(maps::PANELS).map(|(panel, name)| {
                    let number = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.2}"));
                    let text = [&panel.trigger[..], &panel.tokens].concat().concat();
                    let answer = format!("{} ({:.0}%)", panel.predicted, 100.0 * panel.confidence);
                    [
                        name.into(),
                        text.trim().into(),
                        answer,
                        number(panel.evenness()),
                        number(panel.trigger_share(false)),
                    ]
                    .map(Into::into)
                    .into()
                });
                let sheet = Sheet {
                    rows: rows.collect(),
                    ..Sheet::new(["panel", "text", "predicted", "evenness", "trigger share"])
                };
                sheet.tidied(&self.setting)
            }
            Explanation::Summary { measures } => {
                let rows = measures.iter().map(|Measure { name, texts, means, difference }| {
                    let means =
                        (0..3).map(|panel| means.get(panel).copied().flatten().map(|mean| format!("{mean:.3}")).into());
                    let difference =
                        difference.map(|[mean, low, high]| format!("{mean:+.3} ({low:+.3} to {high:+.3})"));
                    [name.as_str().into(), (*texts).into()]
                        .into_iter()
                        .chain(means)
                        .chain([difference.into()])
                        .collect_vec()
                });
                let columns =
                    ["measure", "texts"].into_iter().chain(maps::PANELS).chain(["(c) less (b), 95% interval"]);
                let note = "These measures are prefixlab's own, and cannot be compared with the paper's values.";
                Sheet { rows: rows.collect(), notes: vec![note.into()], ..Sheet::new(columns) }
                    .tidied(&format!("Behaviour of {}", self.setting))
            }
        }
    }
}
