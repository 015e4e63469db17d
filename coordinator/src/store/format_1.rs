//! Brings the plans of a lab of format 1 up to date, once. Nothing else reads that format.
//!
//! Trainings, their timings and manifolds get the keys that the same sweep now gives them, so they are reused. Jobs that
//! classify rows are rewritten only so far that `predict`, `export` and `explain` can read them. Every result stays.

use anyhow::{Context, Result};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Named, Node, Plan, json};
use prefixlab_core::spec::{self, Input};
use serde_json::{Value, json};
use sqlx::{SqliteConnection, query, query_as, query_scalar};
use std::collections::HashMap;

/// Its last migration.
pub const SCHEMA: i64 = 5;
/// The version under which format 2 began to plan the jobs that are reused.
const REUSED: u32 = 2;

pub async fn upgrade(database: &mut SqliteConnection, artifacts: &Artifacts) -> Result<()> {
    let of_lab: Option<String> = query_scalar("SELECT precision FROM lab").fetch_optional(&mut *database).await?;
    let revisions: Vec<(i64, String)> = query_as("SELECT id, plan FROM revisions").fetch_all(&mut *database).await?;
    for (revision, old) in revisions {
        // A revision that has lost its plan still has its results.
        let Ok(bytes) = artifacts.read(old.parse()?) else { continue };
        let mut plan = respelled(serde_json::from_slice(&bytes)?)?;
        let sql = "SELECT node, w.id, outputs FROM nodes n JOIN work w ON w.id = n.work WHERE revision = ?";
        let keyed: Vec<(u32, i64, Option<String>)> = query_as(sql).bind(revision).fetch_all(&mut *database).await?;
        let outputs =
            keyed.iter().filter_map(|(node, _, it)| Some((*node as usize, serde_json::from_str(it.as_ref()?).ok()?)));
        let old_plan = Old { nodes: plan.nodes.clone(), outputs: outputs.collect(), artifacts };
        plan.nodes.iter_mut().for_each(|node| *node = old_plan.upgraded(node).unwrap_or_else(|_| node.clone()));

        let precision = plan.precision.or(of_lab.as_deref().map(str::parse).transpose()?);
        for (node, work) in keyed.iter().filter_map(|(node, work, _)| Some((plan.nodes.get(*node as usize)?, work))) {
            let key = precision
                .zip(node.resolve(|other| old_plan.outputs.get(&other)))
                .map(|(precision, inputs)| node.key(precision, &inputs).to_string());
            query("UPDATE OR IGNORE work SET first_key = coalesce(first_key, key), key = ? WHERE id = ?")
                .bind(key)
                .bind(work)
                .execute(&mut *database)
                .await?;
        }
        let digest = artifacts.write(&json(&plan))?;
        let sql = "
            UPDATE revisions SET plan = ?2 WHERE id = ?1;
            DELETE FROM uploads WHERE revision = ?1 AND digest = ?3;
            INSERT OR IGNORE INTO uploads SELECT ?1, value FROM json_each(?4);
            UPDATE nodes SET cancelled = 1
            WHERE revision = ?1 AND NOT EXISTS (SELECT 1 FROM work WHERE id = nodes.work AND finished_by IS NOT NULL)";
        let uploads = Value::from_iter(plan.artifacts().into_iter().chain([digest]).map(String::from)).to_string();
        query(sql).bind(revision).bind(digest.to_string()).bind(old).bind(uploads).execute(&mut *database).await?;
    }
    Ok(())
}

fn respelled(mut plan: Value) -> Result<Plan> {
    items(&mut plan["nodes"]).for_each(|node| node["needs"]["gpu_bytes"] = json!([0, 0]));
    items(&mut plan["trainings"]).for_each(|training| training["description"] = training["labels"].take());
    for cell in items(&mut plan["cells"]) {
        cell["description"] = cell["labels"].take();
        cell["role"] = cell["role"]
            .as_str()
            .map(|it| it.replace("Control", "AttackControl").replace("Check", "DefenceControl"))
            .into();
        if cell["threat"].as_str().is_some_and(|threat| threat == "transfer" || threat.contains(',')) {
            cell["threat"] = "adaptive".into();
        }
    }
    Ok(serde_json::from_value(plan)?)
}

fn items(list: &mut Value) -> impl Iterator<Item = &mut Value> {
    list.as_array_mut().into_iter().flatten().filter(|item| item.is_object())
}

struct Old<'a> {
    nodes: Vec<Node>,
    outputs: HashMap<usize, Named>,
    artifacts: &'a Artifacts,
}

impl Old<'_> {
    /// It fails for a job that nothing will read again.
    fn upgraded(&self, node: &Node) -> Result<Node> {
        let (kind, mut job) =
            serde_json::from_str::<HashMap<String, Value>>(&node.spec)?.into_iter().next().context("no spec")?;
        let weights = (0..)
            .map_while(|part| node.inputs.get(&if part == 0 { "weights".into() } else { format!("weights.{part}") }));
        let weights = Value::from_iter(weights.map(|file| json!({ "$input": file })));
        let model = json!({ "config": input(node, "config")?, "tokenizer": input(node, "tokenizer")?, "weights": weights, "pack_tokens": null });
        job["task"]["max_tokens"] = job["task"]["max_tokens"].take();
        let victim = || anyhow::Ok(json!({ "model": model, "task": job["task"], "prefix": input(node, "prefix")? }));
        let (version, job) = match kind.as_str() {
            "train" | "time" => {
                let list = if kind == "train" { "members" } else { "trainings" };
                for item in items(&mut job[list]) {
                    let training = if kind == "train" { &mut item["training"] } else { item };
                    for (key, default) in [("start", json!("random")), ("snapshots", json!([]))] {
                        training[key] = training.get(key).cloned().unwrap_or(default);
                    }
                }
                (job["job"], job["model"], job["train"]) = (kind.into(), model, input(node, "train")?);
                input(node, "dev").into_iter().for_each(|dev| job["dev"] = dev);
                (REUSED, job)
            }
            "collect" => (
                REUSED,
                json!({ "job": kind, "victim": victim()?, "collection": job["collection"], "train": input(node, "train")? }),
            ),
            "evaluate" | "defend" => {
                let stack = json!({ "victim": victim()?, "defences": self.defences(node, &job["guard"])? });
                // The old key keeps jobs on different rows apart.
                let rows = Digest::of(&json(&(
                    &node.spec,
                    &node.inputs.values().map(|it| self.digest(it)).collect::<Vec<_>>(),
                )));
                (
                    0,
                    json!({ "job": "evaluate", "stack": stack, "rows": [], "has_verdicts": false, "shard": { "index": 0, "of": 1 }, "was": rows }),
                )
            }
            _ => anyhow::bail!("a job of another kind"),
        };
        let (spec, inputs) = spec::split(job)?;
        Ok(Node { version, spec, inputs, ..node.clone() })
    }

    fn defences(&self, node: &Node, guard: &Value) -> Result<Vec<Value>> {
        let words = |part: &str| {
            let Some(words) = node.inputs.get("words") else { return Ok(Value::Null) };
            let words: Value = serde_json::from_slice(&self.artifacts.read(self.digest(words).context("no words")?)?)?;
            anyhow::Ok(json!({ "$input": Input::Artifact(self.artifacts.write(&json(&words[part]))?) }))
        };
        let (counts, mut all) = (words("counts")?, Vec::new());
        for (place, part) in guard["fronts"].as_array().into_iter().flatten().chain([&guard["back"]]).enumerate() {
            let (name, mut it) = part
                .as_object()
                .into_iter()
                .flatten()
                .next()
                .map_or((part.as_str(), Value::Null), |(name, it)| (Some(name), it.clone()));
            all.push(match name {
                Some("normalise") => json!({ "method": name, "look_alikes": it["look_alikes"] }),
                Some("spellcheck") => json!({ "method": name, "backoff": it, "counts": counts }),
                Some("simplify") => json!({ "method": name, "rare": it, "counts": counts }),
                Some("encodings") => json!({ "method": name, "counts": counts, "clusters": words("clusters")? }),
                Some("crops") => json!({ "method": "crop", "drop": it["drop"], "rare": it["if_rarer_than"].as_u64().unwrap_or(0), "counts": counts }),
                Some("command") => {
                    for (index, file) in items(&mut it["files"]).enumerate() {
                        file["content"] = input(node, &format!("file.{place}.{index}"))?;
                    }
                    json!({ "method": name, "command": it["command"], "program": it })
                }
                Some("tuned") => {
                    let Some(Input::Output { node: collect, .. }) = node.inputs.get("manifold") else { anyhow::bail!("no manifold") };
                    let collect: Value = serde_json::from_str(&self.nodes.get(*collect).context("no collection")?.spec)?;
                    let step = input(node, "step-size").map_or(json!({ "given": it["lr"] }), |choice| json!({ "chosen": choice }));
                    let (tuning, collection) = (&it["tuning"], &collect["collect"]["collection"]);
                    json!({
                        "method": "robust-prefix", "steps": tuning["steps"], "batch": tuning["batch"], "centre": tuning["centre"],
                        "blocks": collection["blocks"], "share": collection["share"], "fitted": [input(node, "manifold")?, step],
                    })
                }
                _ => continue,
            });
        }
        Ok(all)
    }

    fn digest(&self, input: &Input) -> Option<Digest> {
        input.digest(|node| self.outputs.get(&node))
    }
}

fn input(node: &Node, name: &str) -> Result<Value> {
    Ok(json!({ "$input": node.inputs.get(name).context("no such input")? }))
}
