//! A prefix that a lab holds, with its task and any defence: what `predict` uses and `export` writes.

use crate::stored::StoredSweep;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{CLEAN, Named, UNDEFENDED};
use prefixlab_core::task::PromptFormat;
use prefixlab_report::{cell::Cell, selection::Selection};
use prefixlab_sweep::guard::{Back, Guard};
use prefixlab_sweep::job;
use prefixlab_sweep::job::Spec;

pub struct Trained {
    pub cell: Cell,
    pub task: PromptFormat,
    pub guard: Guard,
    /// The model's files, the prefix, and what the guard reads.
    pub inputs: Named,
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
        let node =
            sweep.plan.nodes.iter().find(|node| node.job == cell.job).context("the plan lacks the cell's job")?;
        let (task, mut guard) = match serde_json::from_str(&node.spec)? {
            Spec::Evaluate { task } => (task, Guard::default()),
            Spec::Defend { task, guard, .. } => (task, guard),
            _ => bail!("{} classifies no rows", cell.job),
        };
        let mut inputs =
            sweep.inputs_of(node).context("the prefix's jobs have lost their outputs; run the sweep again")?;
        inputs.retain(|name, _| name != job::ROWS && !name.starts_with(job::SCORED));
        if let Back::Tuned { lr, .. } = &mut guard.back {
            *lr = cell.lr;
        }
        Ok(Trained { cell, task, guard, inputs })
    }

    pub fn input(&self, name: &str) -> Result<Digest> {
        self.inputs.get(name).copied().with_context(|| format!("the job has no {name}"))
    }
}
