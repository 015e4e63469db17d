//! A prefix that a lab holds, with its task and any defence: what `predict` uses and `export` writes.

use crate::stored::StoredSweep;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_methods::defences::Stack;
use prefixlab_report::{cell::Cell, selection::Selection};

pub struct Trained {
    pub cell: Cell,
    pub stack: Stack,
    /// All the artifacts that the stack reads.
    pub inputs: Vec<Digest>,
}

impl Trained {
    /// One for each finished cell of clean rows that is selected.
    pub async fn all(selection: &Selection<'_>, sweep: &StoredSweep) -> Result<Vec<Trained>> {
        let cells = Cell::all(&selection.without_filters(&["attack"])).await?;
        let cells = cells.into_iter().filter(|cell| cell.attack == CLEAN && cell.accuracy.is_some());
        let all: Vec<_> = cells.map(|cell| Trained::of(cell, sweep)).try_collect()?;
        ensure!(!all.is_empty(), "no finished prefix fits; `prefixlab results` shows those that there are");
        Ok(all)
    }

    /// With no defence, unless one is asked for.
    pub async fn one(selection: &Selection<'_>, sweep: &StoredSweep) -> Result<Trained> {
        let mut selection = selection.clone();
        selection.filters.entry("defence").or_insert(vec![UNDEFENDED.into()]);
        let all = Trained::all(&selection, sweep).await?;
        let options = |Trained { cell, .. }: &Trained| {
            let values = [&cell.model, &cell.task, &cell.seed.to_string(), &cell.prefix, &cell.defence, &cell.variant];
            let names = ["model", "task", "seed", "prefix", "defence", "variant"];
            names
                .into_iter()
                .zip(values)
                .map(|(name, value)| format!("--{name} {}", shlex::try_quote(value).unwrap_or_default()))
                .collect_vec()
        };
        let choices = all.iter().map(options).collect_vec();
        all.into_iter().exactly_one().map_err(|_| {
            let differs = |place: usize| !choices.iter().map(|choice| &choice[place]).all_equal();
            let lines = choices
                .iter()
                .take(20)
                .map(|choice| (0..choice.len()).filter(|&place| differs(place)).map(|place| &choice[place]).join(" "));
            anyhow::anyhow!("{} prefixes fit; choose one with\n  {}", choices.len(), lines.format("\n  "))
        })
    }

    fn of(cell: Cell, sweep: &StoredSweep) -> Result<Trained> {
        let stack = sweep.stack(&cell.job).context("the prefix's jobs have lost their outputs; run the sweep again")?;
        let (_, inputs) = prefixlab_core::spec::split(serde_json::to_value(&stack)?)?;
        Ok(Trained { cell, stack, inputs: inputs.values().filter_map(|input| sweep.digest(input)).collect() })
    }
}
