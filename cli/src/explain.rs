//! `explain`: one more job on the rows of a finished cell.

use crate::arguments::ExplainOptions;
use crate::output::print;
use crate::prepare::Prepared;
use crate::stored::StoredSweep;
use crate::worker_config::WorkerConfig;
use crate::{Ending, files, monitor, progress, run};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::behaviour::Subject;
use prefixlab_core::note;
use prefixlab_core::plan::{CLEAN, Node, Plan, UNDEFENDED};
use prefixlab_core::spec::Input;
use prefixlab_report::cell::Cell;
use prefixlab_report::explanations;
use prefixlab_sweep::planner::explain;

pub async fn explain(place: &LabLocation, options: ExplainOptions) -> Result<Ending> {
    let selection = options.chosen.selection(place).await?;
    let sweep = StoredSweep::read(&selection).await?;
    let subject = match (options.row, options.text, options.summary) {
        (Some(row), ..) => Subject::Row(row),
        (_, Some(clean), _) => Subject::Typed {
            attacked: options.attacked.unwrap_or_else(|| clean.clone()),
            clean,
            trigger: options.trigger.unwrap_or_default(),
            others: options.other,
        },
        (.., true) => Subject::Summary(options.rows as usize),
        _ => Subject::Examples(1),
    };

    // Of the cells that the filters leave, the first that is attacked and defended.
    let finished = Cell::all(&selection).await?.into_iter().filter(|cell| cell.accuracy.is_some());
    let finished = finished.filter(|own| {
        sweep.plan.cells.iter().any(|cell| cell.job == own.job && explain::can_explain(&sweep.plan, cell))
    });
    let chosen = finished.min_by_key(|cell| (cell.attack == CLEAN, cell.defence == UNDEFENDED));
    let chosen = chosen.context("no finished cell that is undefended, or under a robust prefix alone, fits; `prefixlab results` shows those that there are")?;
    let cell = sweep.plan.cells.iter().find(|cell| cell.job == chosen.job).context("the plan lacks the cell")?;
    let node = explain::node(&sweep.plan, cell, subject)?;
    let inputs = sweep.inputs_of(&node).context("the cell's jobs have lost their outputs; run the sweep again")?;
    let node =
        Node { inputs: inputs.into_iter().map(|(name, digest)| (name, Input::Artifact(digest))).collect(), ..node };
    let plan = Plan {
        sweep: format!("explain:{}", sweep.name),
        precision: sweep.plan.precision,
        nodes: vec![node],
        ..Plan::default()
    };

    let prepared = Prepared::of_plan(plan, place).await?;
    let status = match place {
        LabLocation::Folder(lab) if lab.live_access_file().is_none() => {
            let job = run::Local {
                config: &WorkerConfig::choose(&options.devices, false)?,
                limits: Default::default(),
                page: None,
            };
            match job.run(lab, prepared).await? {
                Ok(status) => status,
                Err(signal) => return Ok(Ending::Signalled(signal)),
            }
        }
        // Somebody is waiting for it, so it goes ahead of the sweeps.
        _ => progress::follow(place, &prepared.submit(place, &place.connect().await?, i32::MAX).await?).await?,
    };
    if status.done < status.total {
        note!("{}", monitor::describe_sweep(&status));
        return Ok(Ending::JobFailed);
    }

    let Some(found) = explanations::of_run(&selection, &format!("{}@{}", status.sweep, status.revision)).await?.pop()
    else {
        bail!("no attack succeeded in {}; name a row with --row, or type a pair with --text", chosen.job);
    };
    let figures = found.figures()?;
    let name = if figures.is_empty() { "summary.json" } else { "maps.json" };
    files::write(&options.out, name, serde_json::to_string(&found.explanation)?)?;
    let names = ["attention.svg", "importance.svg"].into_iter().take(figures.len()).collect_vec();
    names.iter().zip(figures).try_for_each(|(name, figure)| files::write(&options.out, name, figure.svg))?;
    note!("wrote {} in {}", names.into_iter().chain([name]).join(", "), options.out.display());
    print(found.sheet(), options.format).map(|()| Ending::Done)
}
