//! The step size of test-time tuning, and its choice on dev rows.

use crate::prelude::*;
use prefixlab_core::{rows::accuracy, stats::mean, values::NonNegative};

const DEFAULT_GRID: [f64; 7] = [0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1];
/// Accuracies are fractions of a row count, so anything finer is rounding.
const ROUNDING: f64 = 1e-9;

#[derive(Deserialize, JsonSchema)]
pub struct StepKeys {
    /// The step size. Without it, one is chosen on the dev rows.
    lr: Option<NonNegative>,
    choose: Option<Choose>,
    /// Step sizes to choose from.
    grid: Option<Vec<NonNegative>>,
    /// The clean dev accuracy that a chosen step size may cost.
    max_clean_drop: Option<Share>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StepSize {
    Given {
        lr: f64,
    },
    /// The grid ascends from 0.
    Chosen {
        choose: Choose,
        grid: Vec<f64>,
        max_clean_drop: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Choose {
    /// One step size for all inputs.
    One,
    /// The best for each attack, as in the paper. A defender cannot do that.
    PerAttack,
}

impl StepSize {
    /// Refuses any key but its own.
    pub fn read(keys: Keys) -> Result<StepSize> {
        let StepKeys { lr, choose, grid, max_clean_drop } = keys.clone().last_group()?;
        if let Some(NonNegative(lr)) = lr {
            let message =
                "`lr` fixes the step size, so `choose`, `grid` and `max_clean_drop` do nothing; remove it or them";
            ensure!(choose.is_none() && grid.is_none() && max_clean_drop.is_none(), keys.error("lr", message));
            return Ok(StepSize::Given { lr });
        }
        let choose = choose.unwrap_or(Choose::One);
        let message = "a choice for each attack sets no limit on the clean loss; remove `max_clean_drop`";
        ensure!(choose == Choose::One || max_clean_drop.is_none(), keys.error("max_clean_drop", message));
        let grid = grid.map_or(DEFAULT_GRID.into(), |grid| grid.iter().map(|lr| lr.0).collect_vec());
        let grid = grid.into_iter().chain([0.0]).sorted_by(f64::total_cmp).dedup().collect();
        let max_clean_drop = max_clean_drop.map_or(if choose == Choose::One { 0.02 } else { 1.0 }, |share| share.0);
        Ok(StepSize::Chosen { choose, grid, max_clean_drop })
    }
}

/// One step size, as a job gets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Given(f64),
    Chosen(Artifact<f64>),
}

impl Step {
    pub fn size(&self, cx: &Context) -> Result<f64> {
        match self {
            Step::Given(lr) => Ok(*lr),
            Step::Chosen(choice) => cx.read(choice),
        }
    }

    /// For the names of jobs.
    pub fn mark(&self) -> String {
        if let Step::Given(lr) = self { format!("lr={lr}") } else { String::new() }
    }
}

/// Takes the step size with the best mean attacked accuracy, among those that keep the clean accuracy. A tie goes to the
/// smaller step. With no attack, it takes the largest step that keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChooseStep {
    /// The first is at the step size 0.
    pub trials: Vec<Trial>,
    pub max_clean_drop: f64,
}

/// The dev rows at one step size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub lr: f64,
    pub clean: ScoredShards,
    pub attacked: Vec<ScoredShards>,
}

pub fn chosen() -> Output<f64> {
    Output::named("step-size")
}

impl Job for ChooseStep {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "choose", version: 1, reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        ensure!(!self.trials.is_empty(), "the job has no step size to choose from");
        let (undefended, limit, mut scores) = (cx.rows(&self.trials[0].clean)?, self.max_clean_drop, Vec::new());
        for Trial { lr, clean, attacked } in &self.trials {
            let attacked: Vec<_> =
                attacked.iter().map(|rows| cx.rows(rows).map(|rows| accuracy(&rows))).try_collect()?;
            scores.push((
                clean_loss(&undefended, &cx.rows(clean)?),
                if attacked.is_empty() { *lr } else { mean(&attacked) },
            ));
        }
        let best = |errors: f64| {
            let keeps = |(loss, error): (f64, f64)| limit >= 1.0 || loss + errors * error <= limit + ROUNDING;
            first_best(scores.iter().enumerate().filter(|(_, it)| keeps(it.0)).map(|(index, it)| (index, it.1)))
        };
        // The best of several noisy losses is a lucky one, so a step size must keep the limit by a standard error.
        let (choice, lucky, rows) = (best(1.0), best(0.0), undefended.len());
        if 2.0 / rows as f64 > limit && choice != first_best(scores.iter().map(|it| it.1).enumerate()) && limit > 0.0 {
            cx.warn(format!(
                "with {rows} dev rows, one lost row is {:.1} points and as much again in noise, which breaks `max_clean_drop`; give more dev rows, or raise it",
                100.0 / rows as f64
            ));
        } else if lucky != choice {
            let (lr, (loss, error)) = (self.trials[lucky].lr, scores[lucky].0);
            cx.warn(format!(
                "the step size {lr} was passed over, since its clean loss of {:.1} ± {:.1} points on {rows} dev rows may break `max_clean_drop`; more dev rows would tell",
                100.0 * loss, 100.0 * error
            ));
        }
        cx.records.borrow_mut().choice = Some(choice);
        cx.write(chosen(), &self.trials[choice].lr);
        Ok(())
    }
}

/// The accuracy that is lost on the same rows, and its standard error.
fn clean_loss(undefended: &[Scored], defended: &[Scored]) -> (f64, f64) {
    let losses = undefended.iter().zip(defended).map(|(a, b)| f64::from(a.is_correct()) - f64::from(b.is_correct()));
    let (loss, spread) = prefixlab_core::stats::mean_and_spread(&losses.collect_vec());
    (loss, spread.unwrap_or(0.0) / (undefended.len() as f64).sqrt())
}

/// The index of the highest score. A tie goes to the earlier one.
pub fn first_best(scores: impl Iterator<Item = (usize, f64)>) -> usize {
    scores.reduce(|best, next| if next.1 > best.1 + ROUNDING { next } else { best }).map_or(0, |(index, _)| index)
}
