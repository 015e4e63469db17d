//! From a sweep file to a submitted plan.

use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::digest::Digest;
use prefixlab_core::note;
use prefixlab_core::plan::{Named, Plan, json};
use prefixlab_core::precision::Precision;
use prefixlab_models::{LocalModel, ModelFiles, hub::DataSets};
use prefixlab_proto::{Client, PROTOCOL, Revision, Submission};
use prefixlab_sweep::planner;
use prefixlab_sweep::planner::{Planned, Timing};
use prefixlab_sweep::sweep::{Sweep, prefix::PrefixKeys};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub struct Prepared {
    pub planned: Planned,
    /// For each node, the kind of device on which the lab has already computed it.
    pub reused: Vec<Option<String>>,
    /// The sweep's, or else the lab's. In a new lab the first worker settles it.
    pub precision: Option<Precision>,
    source: String,
    model_files: HashMap<Digest, PathBuf>,
}

/// `device` is the kind on which new jobs are expected to run, if that is known.
pub async fn prepare(path: &Path, place: &LabLocation, device: Option<String>, dry_run: bool) -> Result<Prepared> {
    let sweep = Sweep::read(path)?;
    // A prefix from a file is checked against the weights.
    let mut prefixes = sweep.prefixes.iter().flat_map(|prefix| &prefix.table.variants);
    let fetch_weights = !dry_run || prefixes.any(|it| !matches!(it.keys, PrefixKeys::Trained(_)));
    let models: OnceCell<Vec<LocalModel>> = OnceCell::new();
    let open_models = || {
        if models.get().is_none() {
            let opened = sweep.models.iter().map(|name| LocalModel::open(name, &sweep.locate(""), fetch_weights));
            let _ = models.set(opened.collect::<Result<_>>().with_context(|| path.display().to_string())?);
        }
        Ok(models.get().into_iter().flatten().map(|model| model as &dyn ModelFiles).collect())
    };
    let plan = |everything| {
        tokio::task::block_in_place(|| {
            planner::plan(&sweep, &Timing { device: device.clone(), everything }, &DataSets, open_models)
        })
    };

    let mut planned = plan(false)?;
    let finished = Finished::in_lab(place).await?;
    let reused = finished.reused(&planned.plan, place);
    // Trainings that ran on different kinds of device cannot be compared by their own times.
    let kinds = planned.plan.trainings.iter().filter_map(|training| reused[training.node].as_ref().or(device.as_ref()));
    if !kinds.into_iter().all_equal() {
        planned = plan(true)?;
    }
    planned.warnings.iter().for_each(|warning| note!("warning: {warning}"));
    note_changed_files(&planned.plan, place).await?;
    let mut model_files = HashMap::new();
    for model in models.into_inner().into_iter().flatten() {
        planned.uploads.insert(model.facts().tokenizer, model.tokenizer_file);
        model_files.extend(model.files);
    }
    let (reused, precision) = (finished.reused(&planned.plan, place), planned.plan.precision.or(finished.precision));
    Ok(Prepared { reused, precision, planned, source: sweep.text, model_files })
}

async fn note_changed_files(plan: &Plan, place: &LabLocation) -> Result<()> {
    if place.is_new() {
        return Ok(());
    }
    let sql = "SELECT name, hash, revision FROM provenance WHERE sweep = ?1 AND latest AND kind <> 'model'";
    let before: Vec<(String, Digest, u32)> =
        serde_json::from_value(place.query(sql, &[&plan.sweep]).await?.rows.into())?;
    for (name, hash, revision) in before {
        let hashes = plan.sources.iter().filter(|source| source.name == name).map(|source| source.hash).collect_vec();
        if !hashes.is_empty() && !hashes.contains(&hash) {
            note!("{name} has changed since {}@{revision}", plan.sweep);
        }
    }
    Ok(())
}

impl Prepared {
    /// For a plan that reads only what the lab holds.
    pub async fn of_plan(plan: Plan, place: &LabLocation) -> Result<Prepared> {
        let finished = Finished::in_lab(place).await?;
        let (reused, precision) = (finished.reused(&plan, place), plan.precision.or(finished.precision));
        let planned = Planned { plan, uploads: HashMap::new(), warnings: Vec::new(), tasks: Vec::new() };
        Ok(Prepared { planned, reused, precision, source: String::new(), model_files: HashMap::new() })
    }

    pub async fn submit(mut self, place: &LabLocation, client: &Client, priority: i32) -> Result<Revision> {
        if let LabLocation::Folder(lab) = place {
            self.model_files.iter().try_for_each(|(digest, path)| lab.artifacts().link(*digest, path))?;
        }
        let plan = json(&self.planned.plan);
        let digest = Digest::of(&plan);
        self.planned.uploads.insert(digest, plan);
        let needed = self.planned.plan.artifacts().into_iter().chain([digest]).collect_vec();
        for missing in client.missing(&needed).await? {
            if let Some(bytes) = self.planned.uploads.get(&missing) {
                client.upload(missing, &bytes[..], None).await?;
            } else if let Some(path) = self.model_files.get(&missing) {
                note!("uploading {}", path.display());
                client.upload(missing, tokio::fs::File::open(path).await?, None).await?;
            }
        }
        let submission = Submission { protocol: PROTOCOL, plan: digest.to_string(), source: self.source, priority };
        Ok(client.rpc().submit(submission).await?.into_inner())
    }
}

/// What a lab has computed.
#[derive(Default)]
struct Finished {
    precision: Option<Precision>,
    /// Each key's outputs, and the kind of device that made them.
    work: HashMap<Digest, (Named, String)>,
}

impl Finished {
    async fn in_lab(place: &LabLocation) -> Result<Finished> {
        let mut finished = Finished::default();
        if place.is_new() {
            return Ok(finished);
        }
        let sql =
            "SELECT w.key, w.outputs, a.device, lab.precision FROM work w JOIN attempts a ON a.id = w.finished_by, lab";
        for row in place.query(sql, &[]).await?.rows {
            let (key, outputs, device, precision): (Digest, String, String, _) = serde_json::from_value(row.into())?;
            finished.work.insert(key, (serde_json::from_str(&outputs)?, device));
            finished.precision = Some(precision);
        }
        Ok(finished)
    }

    fn reused(&self, plan: &Plan, place: &LabLocation) -> Vec<Option<String>> {
        let is_there =
            |output: &Digest| !matches!(place, LabLocation::Folder(lab) if !lab.artifacts().contains(*output));
        let mut found: Vec<Option<&(Named, String)>> = Vec::new();
        for node in &plan.nodes {
            let inputs = node.resolve(|other| found[other].map(|(outputs, _)| outputs));
            let key =
                plan.precision.or(self.precision).zip(inputs).map(|(precision, inputs)| node.key(precision, &inputs));
            found.push(key.and_then(|key| self.work.get(&key)).filter(|(outputs, _)| outputs.values().all(is_there)));
        }
        found.into_iter().map(|work| work.map(|(_, device)| device.clone())).collect()
    }
}
