//! The cells of a sweep, as every table reads them: each accuracy with its threat, its budget and its doubts.

use crate::doubt::Doubt;
use crate::selection::Selection;
use crate::variant::{Pick, Variant};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_core::stats::is_at_chance;
use serde::Deserialize;

/// One cell of the plan, finished or not.
#[derive(Clone, Debug, PartialEq, Deserialize)]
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
    /// `test` or `dev`, or for a column that sums others up `worst` or `certificate`.
    pub role: String,
    pub threat: String,
    pub profile: Option<String>,
    pub has_searched_triggers: u8,
    /// Whether its prefix starts from the same values under every seed.
    pub shares_start: u8,
    pub is_sample: u8,
    pub lr: Option<f64>,
    pub is_chosen: u8,
    pub rows: Option<u64>,
    pub accuracy: Option<f64>,
    pub macro_f1: Option<f64>,
    pub majority: Option<f64>,
    /// On the same rows, under the same defence.
    pub clean_accuracy: Option<f64>,
    /// The picks of its attack, and all the others.
    #[serde(skip)]
    pub attack_picks: Variant,
    #[serde(skip)]
    pub row_picks: Variant,
    /// Those of the latter that the dev rows chose.
    #[serde(skip)]
    pub chosen_picks: Variant,
    /// A search has one, and a worst case those of its attacks. `None` is no limit.
    #[serde(skip)]
    pub budgets: Vec<Option<u64>>,
    #[serde(skip)]
    pub doubts: Vec<Doubt>,
    /// How many attacks a worst case covers.
    #[serde(skip)]
    pub attacks: usize,
}

/// A cell as the lab has it, with what the rest of it is worked out from.
#[derive(Deserialize)]
struct Stored {
    #[serde(flatten)]
    cell: Cell,
    planned_variant: String,
    clean_variant: String,
    makes_queries: u8,
    budget: Option<u64>,
    per_attack: u8,
    transferred: u8,
    had_nothing_to_try: Option<u8>,
    out_of_queries: Option<u64>,
    undecided: Option<u64>,
    unconverged: Option<u64>,
    /// A worst case's jobs, as a JSON list. Without it, it covers its whole row.
    covered: Option<String>,
}

const STORED: &str = "
    SELECT * FROM (
        SELECT c.id, c.sweep, c.number AS revision, c.latest, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence,
            c.variant, planned.variant AS planned_variant, clean.variant AS clean_variant, c.threat, c.role, c.budget,
            iif(c.step_choice IS NULL, 0, c.settings ->> '$.defence.choose' IS 'per-attack') AS per_attack,
            c.transferred, clean.role = 'sample' AS is_sample, c.step_choice IS NOT NULL AS is_chosen,
            c.settings ->> '$.attack.profile' AS profile, c.settings ->> '$.prefix.start' IS 'prompt' AS shares_start,
            coalesce(c.settings ->> '$.attack.method' NOT IN ('uat', 'typos', 'file'), 0) AS makes_queries,
            c.settings ->> '$.attack.method' IS 'uat' AND c.settings ->> '$.attack.triggers' IS NULL AS has_searched_triggers,
            iif(c.defence = 'none', NULL, c.settings ->> '$.defence.lr') AS lr, c.settings -> '$.worst.jobs' AS covered,
            c.rows, iif(clean.rows IS NULL, NULL, c.accuracy) AS accuracy, c.macro_f1, c.majority,
            1.0 * clean.correct / clean.rows AS clean_accuracy,
            2 * (c.remarks ->> 'no-candidates') > c.attacked AS had_nothing_to_try, c.remarks ->> 'undecided' AS undecided,
            c.remarks ->> 'out-of-queries' AS out_of_queries, c.remarks ->> 'unconverged' AS unconverged
        FROM _cells c
        CROSS JOIN cells planned ON planned.id = c.id
        CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
        WHERE c.role IN (SELECT value FROM json_each(?3)))
    WHERE SELECTED ORDER BY role <> 'test', role DESC, id";

impl Cell {
    pub async fn all(selection: &Selection<'_>) -> Result<Vec<Cell>> {
        Cell::with_roles(selection, &["test"]).await
    }

    pub async fn with_roles(selection: &Selection<'_>, roles: &[&str]) -> Result<Vec<Cell>> {
        // A cell is judged by the others of its row, so they are read whether or not they are asked for.
        let whole_rows = selection.without_filters(&["attack", "variant"]);
        let stored: Vec<Stored> = whole_rows.with_parameter(&serde_json::to_string(roles)?).rows(STORED).await?;
        let mut stored = stored.into_iter().map(Stored::alone).collect_vec();
        let rows = stored.iter_mut().into_group_map_by(|Stored { cell, .. }| {
            ([&cell.sweep, &cell.model, &cell.task].map(String::clone), cell.seed, cell.row())
        });
        rows.into_values().try_for_each(judge)?;
        let cells = stored.into_iter().map(|it| it.cell);
        Ok(cells
            .filter(|it| selection.keeps("attack", &it.attack) && selection.keeps("variant", &it.variant))
            .collect())
    }

    pub fn is_test(&self) -> bool {
        self.role == "test"
    }

    pub fn is_void(&self) -> bool {
        self.doubts.iter().any(|doubt| doubt.voids())
    }

    /// The attack with its picks, such as `typos rate=0.5`. The threat is left to be said apart.
    pub fn column(&self) -> String {
        let picks = self.attack_picks.0.iter().filter(|it| (&*it.key, &it.value) != ("threat", &self.threat));
        Variant(picks.map(|it| Pick { table: String::new(), ..it.clone() }).collect()).after(&self.attack)
    }

    /// The classifier, such as `standard + robust robust.lr=0.05`.
    pub fn row(&self) -> String {
        let defence = if self.defence == UNDEFENDED { String::new() } else { format!(" + {}", self.defence) };
        self.row_picks.after(&format!("{}{defence}", self.prefix))
    }
}

impl Stored {
    /// Fills in what follows from the cell itself.
    fn alone(mut self) -> Stored {
        let cell = &mut self.cell;
        let [all, planned, clean] = [&cell.variant, &self.planned_variant, &self.clean_variant]
            .map(|text| Variant::parse(text, &[&cell.task, &cell.prefix, &cell.attack, &cell.defence]));
        cell.attack_picks = planned.without(&clean);
        (cell.row_picks, cell.chosen_picks) = (all.without(&cell.attack_picks), all.without(&planned));
        cell.budgets.extend((self.makes_queries == 1).then_some(self.budget));
        let doubts = [
            (self.had_nothing_to_try == Some(1)).then_some(Doubt::NothingToTry),
            self.out_of_queries.map(Doubt::OutOfQueries),
            self.undecided.map(Doubt::Undecided),
            self.unconverged.map(|_| Doubt::Unconverged),
            (self.transferred == 1).then_some(Doubt::Transferred),
            (self.per_attack == 1 && cell.attack != CLEAN).then_some(Doubt::StepSizeForAttack),
        ];
        cell.doubts.extend(doubts.into_iter().flatten());
        // An earlier prefixlab calls every undefended cell static, even in a variant that names another threat.
        let is_undefended_search = cell.defence == UNDEFENDED && self.makes_queries == 1;
        if let Some(pick) = cell.attack_picks.0.iter().find(|it| it.key == "threat" && is_undefended_search) {
            cell.threat = pick.value.clone();
        }
        self
    }
}

/// Adds what follows from the other cells of one classifier and seed, of which the worst cases come after the attacks.
fn judge(mut row: Vec<&mut Stored>) -> Result<()> {
    let at_chance = |it: &Cell| Some(is_at_chance(it.clean_accuracy?, it.rows? as f64, it.majority?));
    let on_all_rows = row.iter().find(|it| it.cell.attack == CLEAN).and_then(|it| at_chance(&it.cell));
    for place in 0..row.len() {
        let (earlier, rest) = row.split_at_mut(place);
        let Stored { cell, per_attack, covered, .. } = &mut *rest[0];
        // A step size for one attack, or one on trial, makes a classifier of its own.
        let is_own = cell.role == "dev" || (*per_attack == 1 && cell.is_test());
        if cell.attack != CLEAN && on_all_rows.filter(|_| !is_own).or_else(|| at_chance(cell)) == Some(true) {
            cell.doubts.push(Doubt::Useless);
        }
        if cell.role == "worst" {
            let covered: Option<Vec<String>> = covered.as_deref().map(serde_json::from_str).transpose()?;
            let parts = earlier.iter().map(|it| &it.cell).filter(|it| it.is_test() && it.attack != CLEAN);
            let parts = parts.filter(|it| covered.as_ref().is_none_or(|jobs| jobs.contains(&it.job)));
            let (idle, parts): (Vec<_>, Vec<_>) = parts.partition(|it| it.doubts.contains(&Doubt::NothingToTry));
            cell.attacks = idle.len() + parts.len();
            cell.budgets = parts.iter().flat_map(|it| it.budgets.clone()).collect();
            cell.doubts.extend(parts.iter().flat_map(|it| &it.doubts));
            let lack = if parts.is_empty() { Doubt::NothingToTry } else { Doubt::FewerAttacks };
            cell.doubts.extend((!idle.is_empty()).then_some(lack));
        }
    }
    Ok(())
}
