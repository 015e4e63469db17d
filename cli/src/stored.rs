//! A sweep as a lab holds it: its plan, and what its jobs have produced.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_coordinator::store::{IS_USERS_SWEEP, read_plan};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Named, Node, Plan};
use prefixlab_core::spec::Input;
use prefixlab_methods::defences::Stack;
use prefixlab_report::selection::Selection;
use prefixlab_sweep::planner::explain::stack_of;
use std::collections::HashMap;

pub struct StoredSweep {
    pub id: i64,
    /// `NAME@REVISION`
    pub name: String,
    pub source: String,
    pub digest: Digest,
    pub plan: Plan,
    /// By node.
    outputs: HashMap<usize, Named>,
}

impl StoredSweep {
    /// The selection must hold one sweep.
    pub async fn read(selection: &Selection<'_>) -> Result<StoredSweep> {
        let sql = &format!(
            "
            SELECT id, sweep || '@' || revision, source, plan
            FROM (SELECT r.*, r.number AS revision, latest FROM revisions r JOIN _revisions USING (id))
            WHERE IN_SWEEP AND {IS_USERS_SWEEP}"
        );
        let found: Vec<(i64, String, String, Digest)> =
            serde_json::from_value(selection.table(sql).await?.rows.into())?;
        let (id, name, source, digest) = match found.into_iter().at_most_one() {
            Ok(Some(one)) => one,
            Ok(None) => bail!("the lab has no sweep; run one first"),
            Err(several) => bail!("name one of the lab's sweeps: {}", several.map(|it| it.1).join(", ")),
        };
        let sql = "SELECT node, outputs FROM nodes n JOIN work w ON w.id = n.work WHERE revision = ?3 + 0 AND outputs IS NOT NULL";
        let outputs: Vec<(usize, String)> =
            serde_json::from_value(selection.with_parameter(&id.to_string()).table(sql).await?.rows.into())?;
        let outputs = outputs
            .into_iter()
            .map(|(node, named)| serde_json::from_str(&named).map(|named| (node, named)))
            .try_collect()?;
        let scratch = tempfile::tempdir()?;
        let plan = read_plan(&holding(selection.place, digest, scratch.path()).await?, digest);
        Ok(StoredSweep { id, name, source, digest, plan: plan.context("cannot read the sweep's plan")?, outputs })
    }

    /// `None` until every job that it waits for has finished.
    pub fn inputs_of(&self, node: &Node) -> Option<Named> {
        node.resolve(|other| self.outputs.get(&other))
    }

    /// The keys of one of a cell's tables, as the sweep file gave them.
    pub fn settings(&self, job: &str, part: &str) -> serde_json::Value {
        self.plan
            .cells
            .iter()
            .find(|cell| cell.job == job)
            .map(|cell| cell.description.settings[part].clone())
            .unwrap_or_default()
    }

    /// What classifies a cell's rows. It fails until the jobs that make its inputs have finished.
    pub fn stack(&self, job: &str) -> Result<Stack> {
        let cell = self.plan.cells.iter().find(|cell| cell.job == job).context("the plan lacks the cell")?;
        Ok(stack_of(&self.plan, cell, |input| self.digest(input).map(Input::Artifact))?.0)
    }

    pub fn digest(&self, input: &Input) -> Option<Digest> {
        input.digest(|node| self.outputs.get(&node))
    }
}

/// A folder that has an artifact: the lab's own, or `scratch` after a download.
pub async fn holding(place: &LabLocation, digest: Digest, scratch: &std::path::Path) -> Result<Artifacts> {
    match place {
        LabLocation::Folder(lab) => Ok(lab.artifacts()),
        LabLocation::Remote(_) => {
            let artifacts = Artifacts::at(scratch);
            if !artifacts.contains(digest) {
                place.connect().await?.download(digest, &artifacts).await?;
            }
            Ok(artifacts)
        }
    }
}
