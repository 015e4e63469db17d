//! What `explain` jobs found, as figures and tables.

use crate::cell::Cell;
use crate::figures::{Figure, maps};
use crate::score::Conditions;
use crate::selection::{CELLS, Selection};
use crate::sheet::Sheet;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::behaviour::{Explanation, Measure};
use serde::Deserialize;

pub struct Explained {
    /// The cell whose rows it explains.
    cell: Cell,
    pub explanation: Explanation,
}

/// The newest of those that were asked for come first, then the sweep's own, a trigger's and a defended one ahead.
pub async fn of_sweep(selection: &Selection<'_>, limit: usize) -> Result<Vec<Explained>> {
    let sql = format!(
        "SELECT sweep, cell, body FROM _explanations WHERE IN_SWEEP AND cell IN (SELECT job FROM {CELLS} WHERE SELECTED)
         GROUP BY work, place
         ORDER BY max(asked * run_id) DESC, json_array_length(body, '$.maps.panels') DESC,
            row_number() OVER (PARTITION BY json_array_length(body, '$.maps.panels[1].trigger') > 0 ORDER BY work), work
         LIMIT {limit}"
    );
    read(selection, &sql).await
}

/// Those of one call of `prefixlab explain`, which ran as the sweep `run`.
pub async fn of_run(selection: &Selection<'_>, run: &str) -> Result<Vec<Explained>> {
    read(&selection.with_parameter(run), "SELECT sweep, cell, body FROM _explanations WHERE run = ?3 ORDER BY place")
        .await
}

async fn read(selection: &Selection<'_>, sql: &str) -> Result<Vec<Explained>> {
    #[derive(Deserialize)]
    struct Row {
        sweep: String,
        cell: String,
        body: String,
    }
    let (rows, cells) = (selection.rows(sql).await?, Cell::all(selection).await?);
    let found = |Row { sweep, cell, body }| {
        let cell = cells.iter().find(|it| (&it.sweep, &it.job) == (&sweep, &cell))?.clone();
        Some(serde_json::from_str(&body).map(|explanation| Explained { cell, explanation }))
    };
    Ok(rows.into_iter().filter_map(found).try_collect()?)
}

impl Explained {
    fn setting(&self) -> String {
        let Cell { model, task, seed, .. } = &self.cell;
        let attack = Conditions::of([&self.cell]).after(&self.cell.column());
        format!("{attack} on {model}, {task}, seed {seed}, {}", self.cell.row())
    }

    /// The attention map and the importance map, unless it is a summary.
    pub fn figures(&self) -> Result<Vec<Figure>> {
        let Explanation::Maps { row, label, panels } = &self.explanation else { return Ok(Vec::new()) };
        let subject =
            row.zip(label.as_ref()).map_or("a typed pair".into(), |(row, label)| format!("row {row} ({label})"));
        let (name, subject) = (
            format!("{} {} {subject}", self.cell.row(), self.cell.column()),
            format!("{subject}, under {}", self.setting()),
        );
        Ok(vec![maps::attention(panels, &name, &subject)?, maps::importance(panels, &name, &subject)?])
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
                sheet.tidied(&self.setting())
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
                    .tidied(&format!("Behaviour under {}", self.setting()))
            }
        }
    }
}
