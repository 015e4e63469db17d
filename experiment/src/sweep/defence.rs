//! `[defences.NAME]`

use super::source::Keys;
use crate::methods::{Centre, Collection, StepSearch, Tuning};
use crate::values::{Count, NonNegative, Share};
use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULT_GRID: [f64; 6] = [0.01, 0.02, 0.03, 0.05, 0.075, 0.1];

/// The robust prefix.
#[derive(Debug)]
pub struct Defence {
    pub collection: Collection,
    pub tuning: Tuning,
    pub step_size: StepSize,
}

#[derive(Debug)]
pub enum StepSize {
    Given(f64),
    Chosen(StepSearch),
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RobustKeys {
    /// The step size. Without it, one is chosen on the dev rows.
    lr: Option<NonNegative>,
    steps: Option<Count>,
    /// Test rows that are tuned together. It changes the result.
    batch: Option<Count>,
    /// How many of the first blocks the loss reads.
    blocks: Option<Count>,
    /// Of the singular values' sum, for the manifold.
    share: Option<Share>,
    centre: Option<Centre>,
    choose: Option<Choose>,
    /// Step sizes to choose from.
    grid: Option<Vec<NonNegative>>,
    /// The clean dev accuracy that a chosen step size may cost.
    max_clean_drop: Option<Share>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Choose {
    One,
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<Defence> {
    keys.method(name, &["robust-prefix"])?;
    keys.rename("center", "centre");
    let robust: RobustKeys = keys.clone().last_group()?;
    let step_size = match robust.lr {
        Some(_) if robust.choose.is_some() || robust.grid.is_some() || robust.max_clean_drop.is_some() => {
            let message =
                "`lr` fixes the step size, so `choose`, `grid` and `max_clean_drop` do nothing; remove it or them";
            return Err(keys.error("lr", message));
        }
        Some(lr) => StepSize::Given(lr.0),
        None => {
            let mut grid = robust.grid.unwrap_or(DEFAULT_GRID.map(NonNegative).into());
            grid.push(NonNegative(0.0));
            grid.sort_by(|a, b| a.0.total_cmp(&b.0));
            grid.dedup();
            StepSize::Chosen(StepSearch { grid, max_clean_drop: robust.max_clean_drop.unwrap_or(Share(0.02)) })
        }
    };
    Ok(Defence {
        collection: Collection {
            blocks: robust.blocks.unwrap_or(Count(2)),
            share: robust.share.unwrap_or(Share(0.99)),
        },
        tuning: Tuning {
            steps: robust.steps.unwrap_or(Count(10)),
            batch: robust.batch.unwrap_or(Count(64)),
            centre: robust.centre.unwrap_or(Centre::Batch),
        },
        step_size,
    })
}
