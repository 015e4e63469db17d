//! What a run would do, and about how long it would take.

use crate::output;
use crate::prepare::Prepared;
use crate::worker_config::{WorkerConfig, ask_worker};
use anyhow::Result;
use prefixlab_coordinator::{reader::LabLocation, store::Table};
use prefixlab_core::plan::{Node, Plan, json};
use prefixlab_core::spec::Input;
use prefixlab_core::{digest::Digest, precision::Precision};
use prefixlab_report::format::{Format, bytes, duration, harmless};
use prefixlab_report::grouped;
use std::collections::HashMap;

/// The share of a bare product's speed that whole jobs reach on a CPU.
const CPU_EFFICIENCY: f64 = 0.8;
/// Operations per second. How much of a GPU's speed a job reaches has not been measured, so this is a plain guess.
const GPU_GUESS: f64 = 30e12;
/// Less work than this says more about overheads than about a device.
const ENOUGH_SECONDS: f64 = 5.0;
const MOST_LISTED_JOBS: usize = 30;

pub async fn print(prepared: &Prepared, place: &LabLocation, config: &WorkerConfig, all_jobs: bool) -> Result<()> {
    let plan = &prepared.planned.plan;
    prepared.planned.tasks.iter().chain([&String::new()]).try_for_each(|line| output::say(&harmless(line, &[])))?;
    let measured = measured_rates(place, &config.kind()).await?;
    let overall = match measured.get("") {
        Some(&rate) => Ok((rate, "by this lab's earlier jobs")),
        None => rate_before_any_job(plan, config),
    };
    let rate = |kind: &str| measured.get(kind).copied().unwrap_or(overall.as_ref().map_or(f64::INFINITY, |it| it.0));

    let (on_a_gpu, precision) = (config.devices[0].is_gpu(), prepared.precision.unwrap_or(config.devices[0].precision));
    let (mut seconds, mut ends, originals) = (Vec::new(), Vec::<f64>::new(), originals(plan, precision));
    for (index, (node, reused)) in plan.nodes.iter().zip(&prepared.reused).enumerate() {
        seconds.push(if reused.is_some() || originals[index] != index { 0.0 } else { node.cost / rate(&node.kind) });
        ends.push(seconds[index] + node.dependencies().map(|other| ends[originals[other]]).fold(0.0, f64::max));
    }
    let table = |heading: &str, groups: Vec<Vec<usize>>, name: fn(&Node) -> &str| {
        let rows = groups.iter().map(|nodes| {
            let reused = nodes.iter().filter(|&&node| prepared.reused[node].is_some()).count();
            let estimate = (reused < nodes.len() && overall.is_ok())
                .then(|| duration(nodes.iter().map(|&node| seconds[node]).sum()));
            let need =
                nodes.iter().map(|&node| plan.nodes[node].needs.bytes(true, precision)).max().filter(|&it| it > 0);
            let row = [name(&plan.nodes[nodes[0]]).into(), nodes.len().into(), reused.into(), estimate.into()];
            row.into_iter().chain(on_a_gpu.then(|| need.map(|need| bytes(need as f64)).into())).collect()
        });
        let columns = [heading, "shards", "reused", "estimate"].into_iter().chain(on_a_gpu.then_some("GPU memory"));
        Table { columns: columns.map(String::from).collect(), rows: rows.collect() }
    };
    let by_job = table("job", grouped(0..plan.nodes.len(), |&node| &plan.nodes[node].job), |node| &node.job);
    let jobs = by_job.rows.len();
    if all_jobs || jobs <= MOST_LISTED_JOBS {
        output::print(by_job, Format::Table)?;
        output::say("")?;
    }
    output::print(
        table("kind", grouped(0..plan.nodes.len(), |&node| &plan.nodes[node].kind), |node| &node.kind),
        Format::Table,
    )?;

    let (reused, workers) = (prepared.reused.iter().flatten().count(), config.devices.len());
    let total = ends.into_iter().fold(seconds.iter().sum::<f64>() / workers as f64, f64::max);
    let time = match overall {
        Ok((_, basis)) => format!("About {} on {workers} x {} ({basis}).", duration(total), config.kind()),
        Err(error) => harmless(&format!("The time is not known, as no worker starts here: {error:#}"), &[]),
    };
    let shards = plan.nodes.len();
    output::say(&format!("\n{jobs} jobs in {shards} shards: {reused} reused, {} to run.\n{time}", shards - reused))
}

/// Operations per second, and where that figure comes from. CPUs of one name can differ by more than twice.
fn rate_before_any_job(plan: &Plan, config: &WorkerConfig) -> Result<(f64, &'static str)> {
    let device = &config.devices[0];
    if device.is_gpu() {
        return Ok((GPU_GUESS, "a guess, until this lab has timed the device"));
    }
    let precision = plan.precision.unwrap_or(device.precision).to_string();
    let products: f64 = ask_worker(&["speed", &config.threads.to_string(), &precision])?.parse()?;
    Ok((CPU_EFFICIENCY * products, "by a short test of its speed"))
}

/// For each node, the first that will have the same key. Two defences may well try the same step sizes.
fn originals(plan: &Plan, precision: Precision) -> Vec<usize> {
    let (mut first, mut originals) = (HashMap::new(), Vec::new());
    for node in &plan.nodes {
        // An output that does not exist yet is named by the node that will make it.
        let inputs = node.inputs.iter().map(|(name, input)| match input {
            Input::Artifact(digest) => (name.clone(), *digest),
            Input::Output { node, name: output } => (name.clone(), Digest::of(&json(&(originals[*node], output)))),
        });
        originals.push(*first.entry(node.key(precision, &inputs.collect())).or_insert(originals.len()));
    }
    originals
}

/// By kind of job, and under the empty name for all kinds together.
async fn measured_rates(place: &LabLocation, device: &str) -> Result<HashMap<String, f64>> {
    if place.is_new() {
        return Ok(HashMap::new());
    }
    // An attempt that resumed from a checkpoint did only part of its job.
    let sql = "
        WITH timed AS (
            SELECT n.kind, n.cost, a.compute_seconds AS seconds FROM attempts a JOIN nodes n USING (revision, node)
            WHERE a.state = 'finished' AND a.number = 1 AND a.device = ?1 AND n.cost > 0)
        SELECT kind, total(cost), total(seconds) FROM timed GROUP BY kind UNION ALL SELECT '', total(cost), total(seconds) FROM timed";
    let rows: Vec<(String, f64, f64)> = serde_json::from_value(place.query(sql, &[device]).await?.rows.into())?;
    Ok(rows
        .into_iter()
        .filter(|row| row.2 >= ENOUGH_SECONDS)
        .map(|(kind, cost, seconds)| (kind, cost / seconds))
        .collect())
}
