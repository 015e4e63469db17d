//! A prefix that a lab holds, with its task and any defence: what `predict` uses and `export` writes.

use crate::files::write;
use crate::output::say;
use crate::stored::{StoredSweep, holding};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_experiment::guard::{Back, Guard};
use prefixlab_experiment::job::{self, CONFIG, MANIFOLD, PREFIX, Spec};
use prefixlab_experiment::methods::Task;
use prefixlab_experiment::plan::Named;
use prefixlab_experiment::sweep::{CLEAN, UNDEFENDED};
use prefixlab_models::{Config, PrefixFile, adapter, identity};
use prefixlab_report::document::slug;
use prefixlab_report::grid::Cell;
use prefixlab_report::selection::Selection;
use serde_json::json;
use std::path::Path;

pub struct Trained {
    pub cell: Cell,
    pub task: Task,
    pub guard: Guard,
    /// The model's files, the prefix, and what the guard reads.
    pub inputs: Named,
}

impl Trained {
    /// One for each finished cell of clean rows that is selected.
    pub async fn all(selection: &Selection<'_>, sweep: &StoredSweep) -> Result<Vec<Trained>> {
        let cells = Cell::all(&selection.without(&["attack"])).await?;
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

    fn input(&self, name: &str) -> Result<prefixlab_experiment::digest::Digest> {
        self.inputs.get(name).copied().with_context(|| format!("the job has no {name}"))
    }
}

/// Writes each selected prefix as a PEFT adapter: into `folder` if there is one, and into a folder each if several.
pub async fn export(selection: &Selection<'_>, folder: &Path) -> Result<()> {
    crate::files::check_is_new(folder)?;
    let (sweep, scratch) = (StoredSweep::read(selection).await?, tempfile::tempdir()?);
    let all = Trained::all(selection, &sweep).await?;
    let prefixes = prefixlab_report::grid::grouped(&all, |it| (it.cell.prefix.clone(), it.inputs.get(PREFIX).copied()));
    for (number, uses) in prefixes.iter().enumerate() {
        let first @ Trained { cell, task, .. } = uses[0];
        let name = slug(&format!(
            "{} {} seed {} {} {} {}",
            cell.model.rsplit('/').next().unwrap_or(""),
            cell.task,
            cell.seed,
            cell.prefix,
            if cell.defence == UNDEFENDED { "" } else { &cell.defence },
            cell.variant
        ));
        let own = match folder.join(&name) {
            _ if prefixes.len() == 1 => folder.into(),
            taken if taken.exists() => folder.join(format!("{name}-{number}")),
            free => free,
        };
        let fetched = async |digest| holding(selection.place, digest, scratch.path()).await?.verified_path(digest);
        let config = Config::read(&fetched(first.input(CONFIG)?).await?)?;
        let bytes = std::fs::read(fetched(first.input(PREFIX)?).await?)?;
        let weights = (0..).map_while(|part| first.inputs.get(&job::weights(part)).copied()).collect_vec();
        let prefix = PrefixFile::parse(&bytes, &config, identity(&weights))?;
        write(&own, adapter::TENSOR_FILE, bytes)?;
        write(
            &own,
            adapter::CONFIG_FILE,
            format!("{:#}\n", adapter::configuration(&cell.model, &config, prefix.length)),
        )?;

        let (mut defences, mut manifolds) = (Vec::new(), Vec::new());
        for defended in uses.iter().filter(|it| it.cell.defence != UNDEFENDED) {
            let mut settings = json!({ "name": defended.cell.defence, "front_ends": defended.guard.fronts });
            if let Back::Crops(crops) = &defended.guard.back {
                settings["crops"] = json!(crops);
            }
            let Some(&manifold) = defended.inputs.get(MANIFOLD) else {
                defences.push(settings);
                continue;
            };
            manifolds.extend(Some(manifold).filter(|it| !manifolds.contains(it)));
            let file = match manifolds.iter().position(|it| *it == manifold) {
                Some(place @ 1..) => format!("manifold-{}.safetensors", place + 1),
                _ => "manifold.safetensors".into(),
            };
            write(&own, &file, std::fs::read(fetched(manifold).await?)?)?;
            (settings["manifold"], settings["lr"], settings["tuning"]) =
                (file.into(), defended.cell.lr.into(), json!(defended.guard.tuning()));
            defences.push(settings);
        }
        let facts = json!({
            "model": cell.model, "template": task.template, "labels": task.labels, "max_tokens": task.max_tokens,
            "lowercase": sweep.task_settings(&cell.job)["lowercase"] == true, "answer": prefix.answer, "defences": defences,
        });
        write(&own, "prefixlab.json", format!("{facts:#}\n"))?;
        say(&own.display().to_string())?;
    }
    Ok(())
}
