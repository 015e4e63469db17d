//! The cells of a sweep, as every table reads them.

use crate::selection::Selection;
use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;

/// One cell of the plan, finished or not.
#[derive(Clone, Deserialize)]
pub struct Cell {
    pub id: i64,
    pub sweep: String,
    pub revision: u32,
    pub job: String,
    pub model: String,
    pub task: String,
    pub seed: u64,
    pub prefix: String,
    pub attack: String,
    pub defence: String,
    pub variant: String,
    /// As planned, of it and of its clean rows. They differ by the attack's part.
    pub planned_variant: String,
    clean_variant: String,
    /// `test`, or for a column that sums others up `worst` or `certificate`.
    pub role: String,
    pub threat: String,
    pub profile: Option<String>,
    pub has_searched_triggers: u8,
    pub per_attack: u8,
    pub transferred: u8,
    pub is_sample: u8,
    pub lr: Option<f64>,
    pub is_chosen: u8,
    pub rows: Option<u64>,
    pub accuracy: Option<f64>,
    pub macro_f1: Option<f64>,
    pub majority: Option<f64>,
    pub clean_accuracy: Option<f64>,
    /// On the same rows.
    pub undefended_accuracy: Option<f64>,
}

impl Cell {
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Cell>> {
        Ok(Cell::with_summaries(selection).await?.into_iter().filter(Cell::is_test).collect())
    }

    /// With the worst cases and certificates too.
    pub async fn with_summaries(selection: &Selection<'_>) -> Result<Vec<Cell>> {
        let sql = "
            SELECT * FROM (
                SELECT c.id, c.sweep, c.number AS revision, c.latest, c.job, c.model, c.task, c.seed, c.prefix, c.attack,
                    c.defence, c.variant, planned.variant AS planned_variant, clean.variant AS clean_variant, c.threat,
                    c.role, iif(c.step_choice IS NULL, 0, c.settings ->> '$.defence.choose' = 'per-attack') AS per_attack,
                    c.transferred, clean.role = 'sample' AS is_sample, c.step_choice IS NOT NULL AS is_chosen,
                    c.settings ->> '$.attack.profile' AS profile, c.settings -> '$.attack.epochs' IS NOT NULL AS has_searched_triggers,
                    iif(c.defence = 'none', NULL, c.settings ->> '$.defence.lr') AS lr, c.rows,
                    iif(clean.rows IS NULL, NULL, c.accuracy) AS accuracy, iif(c.role = 'test', c.macro_f1, NULL) AS macro_f1, c.majority,
                    1.0 * clean.correct / clean.rows AS clean_accuracy, 1.0 * plain.correct / plain.rows AS undefended_accuracy
                FROM _cells c
                CROSS JOIN cells planned ON planned.id = c.id
                CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
                LEFT JOIN cells plain ON plain.revision = c.revision AND plain.job = c.undefended
                WHERE c.role IN ('test', 'worst', 'certificate'))
            WHERE SELECTED ORDER BY role <> 'test', role DESC, id";
        selection.rows(sql).await
    }

    pub fn is_test(&self) -> bool {
        self.role == "test"
    }

    /// The values that the attack's table takes from lists.
    fn attack_variant(&self) -> String {
        let [own, clean] = [&self.planned_variant, &self.clean_variant].map(|it| it.split_whitespace().collect_vec());
        let start = own.iter().zip(&clean).take_while(|(a, b)| a == b).count();
        own.iter().skip(start).take(own.len().saturating_sub(clean.len())).join(" ")
    }

    /// The attack with its variant, such as `viper table=names`.
    pub fn column(&self) -> String {
        format!("{} {}", self.attack, self.attack_variant().replace(&format!("{}.", self.attack), "")).trim().into()
    }

    pub fn row_variant(&self) -> String {
        self.variant.replacen(&self.attack_variant(), "", 1).split_whitespace().join(" ")
    }
}
