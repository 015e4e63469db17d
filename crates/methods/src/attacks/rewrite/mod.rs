//! Sentence rewriting. It stands where the paper ran SCPN, but is another attack, and its numbers are not SCPN's.

pub mod candidates;
pub mod filters;
pub mod prompts;
pub mod rules;
mod served;

use super::{Attack, Attacker, Request, search};
use crate::planning::shared_job_name;
use crate::prelude::*;
use candidates::{Embeddings, RewriteSource, Rewriting, WriteCandidates};
use prefixlab_core::{plan::Role, records::Candidates};
use served::Served;
use std::collections::HashMap;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rewrite {
    #[serde(flatten)]
    #[schemars(skip)]
    rewriting: Rewriting,
    path: Option<String>,
    dev_path: Option<String>,
    /// For each shard of the rows.
    #[schemars(skip)]
    candidates: Option<Vec<Artifact<Vec<Candidates>>>>,
}

#[derive(Deserialize, JsonSchema)]
struct RewriteKeys {
    /// A file of rewrites, in place of the rules.
    path: Option<String>,
    dev_path: Option<String>,
    /// An OpenAI-compatible server, in place of the rules, such as "http://localhost:8000/v1".
    address: Option<String>,
    /// The served model's name.
    model: Option<String>,
    /// Adds the check of meaning.
    embeddings: Option<EmbeddingsKeys>,
    /// false keeps every rewrite but repeats.
    filters: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EmbeddingsKeys {
    address: String,
    model: String,
    min_cosine: Option<Share>,
}

impl Attack for Rewrite {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, _: &Lengths) -> Effort {
        Effort::whole_texts(4.0)
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let all = cx.read_all(self.candidates.as_deref().unwrap_or_default())?;
        let all: HashMap<_, _> = all.into_iter().map(|own| (own.row, own)).collect();
        search(async move |oracle| {
            first_to_fool(oracle, &all.get(&oracle.example.row).map_or(Vec::new(), Candidates::survivors)).await
        })
    }

    fn keys() -> Option<Properties> {
        Some(keys_of::<RewriteKeys>())
    }

    /// A `path` means a file, an `address` a served model, and neither the rules.
    fn read(keys: Keys) -> Result<Rewrite> {
        let RewriteKeys { path, dev_path, address, model, embeddings, filters } = keys.clone().last_group()?;
        let served = |key, address: String, model| {
            let is_plain = ["http://", "https://"].iter().any(|scheme| address.starts_with(scheme))
                && !address.contains(['@', '?']);
            let remedy = r#"write the address as "http://localhost:8000/v1", with no password in it; a key goes in PREFIXLAB_API_KEY"#;
            is_plain
                .then(|| Served { address: address.trim_end_matches('/').into(), model })
                .ok_or_else(|| keys.error(key, remedy))
        };
        let (source, (path, dev_path)) = match (path, dev_path, address, model) {
            (Some(path), dev_path, None, None) => (RewriteSource::File, (Some(path), dev_path)),
            (None, None, Some(address), Some(model)) => {
                (RewriteSource::Model(served("address", address, model)?), (None, None))
            }
            (None, None, None, None) => (RewriteSource::Rules, (None, None)),
            _ => {
                return Err(keys.error(
                    "address",
                    "give `path` for a file, both `address` and `model` for a server, or none of them",
                ));
            }
        };
        let filters = filters.unwrap_or(true);
        if embeddings.is_some() && !filters {
            return Err(keys.error("filters", "`filters = false` leaves `embeddings` unused; remove one of them"));
        }
        let embeddings = embeddings.map(|EmbeddingsKeys { address, model, min_cosine }| {
            served("embeddings", address, model)
                .map(|served| Embeddings { served, min_cosine: min_cosine.unwrap_or(Share(0.8)) })
        });
        let rewriting = Rewriting { source, filters, embeddings: embeddings.transpose()? };
        Ok(Rewrite { rewriting, path, dev_path, candidates: None })
    }

    /// One job for the task, whatever the model, the prefix and its seed.
    fn prepare(&mut self, site: &mut Site, &Request { rows, .. }: &Request) -> Result<bool> {
        let (data, (test, dev)) = (site.setting.data, (self.path.take(), self.dev_path.take()));
        let path = match (test, dev) {
            (Some(_), None) if rows.role == Role::Dev => return Ok(false),
            (test, dev) => {
                if rows.role == Role::Dev {
                    dev
                } else {
                    test
                }
            }
        };
        let path = path.map(|path| site.graph.locate(&path, site.origin));
        let variant = data.description.with_part("attack", site.label, &()).variant;
        let name = shared_job_name("rewrite", &[data.name, &site.name, rows.role.suffix()], &variant);
        self.candidates = Some(site.graph.once((&name, &path), |graph| {
            let read = |path| prefixlab_data::candidates::read(path, &rows.split.examples, rows.split.rows_in_file);
            let given = path.as_deref().map(read).transpose()?;
            if let (Some(path), Some(given)) = (&path, &given) {
                graph.read_from("attack", path)?;
                let missing = rows.shards.iter().flatten().filter(|it| !given.contains_key(&it.row)).count();
                let (path, all) = (path.display(), rows.count());
                let warning = format!("{path} has no line for {missing} of {all} rows, so the attack fails on those");
                graph.warnings.extend((missing > 0).then_some(warning));
            }
            let shards = rows.shards.iter().map(|shard| {
                let given = given.as_ref().map(|given| {
                    graph.upload(&shard.iter().map(|it| given.get(&it.row).cloned().unwrap_or_default()).collect())
                });
                let rows = graph.upload(&shard.iter().copied().cloned().collect());
                (WriteCandidates { rewriting: self.rewriting.clone(), seed: data.data_seed, rows, given }, 0.0)
            });
            let shards = shards.collect();
            Ok(graph.add(name.clone(), site.setting, shards)?.outputs(candidates::candidates()))
        })?);
        Ok(true)
    }

    fn narrow(&mut self, shard: usize) {
        self.candidates.iter_mut().for_each(|all| *all = vec![all.swap_remove(shard)]);
    }

    fn is_seeded(&self) -> bool {
        false
    }
}

/// Tries the rewrites in order, and stops at the first that fools the victim.
pub async fn first_to_fool(oracle: &Oracle<'_, '_>, rewrites: &[&str]) -> Outcome {
    for &text in rewrites {
        if oracle.ask_one(text).await.is_some_and(|verdict| verdict.fooled) {
            return Outcome::Fooled { text: text.into(), edits: Vec::new() };
        }
    }
    if rewrites.is_empty() { Outcome::NoCandidates } else { Outcome::Failed }
}
