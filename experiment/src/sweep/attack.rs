//! `[attacks.NAME]`

use super::command::{self, CommandKeys};
use super::source::Keys;
use crate::methods::{Embeddings, LookAlikes, Profile, Pwws, RewriteSource, Rewriting, Served, TriggerSearch, Viper};
use crate::values::{Count, Share};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Serialize)]
pub struct AttackKeys {
    #[serde(flatten)]
    pub method: Method,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_queries: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_rows: Option<Count>,
}

/// It serialises as the attack's `settings`.
#[derive(Debug, Serialize)]
#[serde(tag = "method", rename_all = "lowercase")]
pub enum Method {
    Pwws(Pwws),
    TextBugger {
        profile: Profile,
        /// Word vectors to take substitutes from, in place of WordNet.
        vectors: Option<String>,
        substitutes: &'static str,
    },
    Viper(Viper),
    Typos {
        rate: Share,
    },
    Rewrite {
        #[serde(flatten)]
        rewriting: Rewriting,
        #[serde(flatten)]
        files: Option<Files>,
    },
    #[serde(rename = "uat")]
    SearchedTriggers(TriggerSearch),
    #[serde(rename = "uat")]
    GivenTriggers(GivenTriggers),
    File(Files),
    Command(CommandKeys),
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GivenTriggers {
    /// Token ids, by the label of the rows that they are put on.
    pub triggers: BTreeMap<String, Vec<u32>>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Files {
    pub path: String,
    /// The same for the dev rows. Without it the attack has no say in a step size.
    pub dev_path: Option<String>,
}

const METHODS: [&str; 8] = ["pwws", "textbugger", "viper", "rewrite", "uat", "typos", "file", "command"];

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<AttackKeys> {
    let method = keys.method(name, &METHODS)?;
    let test_rows = keys.take("test_rows")?;
    let max_queries = if ["uat", "typos", "file"].contains(&method) { None } else { keys.take("max_queries")? };
    let attack = |method| Ok(AttackKeys { method, max_queries, test_rows });
    let method = match method {
        "pwws" => Method::Pwws(Pwws {
            profile: profile(&mut keys)?,
            placeholder: keys.take("placeholder")?.unwrap_or("[UNK]".into()),
        }),
        "textbugger" => {
            let (profile, vectors) = (profile(&mut keys)?, keys.take::<String>("vectors")?);
            Method::TextBugger {
                profile,
                substitutes: if vectors.is_some() { "vectors" } else { "WordNet 3.0" },
                vectors,
            }
        }
        "viper" => Method::Viper(viper(&mut keys)?),
        "typos" => Method::Typos { rate: keys.take("rate")?.unwrap_or(Share(0.2)) },
        "rewrite" => return attack(rewrite(keys)?),
        "uat" if keys.table.contains_key("triggers") => return attack(Method::GivenTriggers(keys.decode()?)),
        "uat" => Method::SearchedTriggers(trigger_search(&mut keys)?),
        "file" => return attack(Method::File(keys.decode()?)),
        _ => Method::Command(command::take(&mut keys)?),
    };
    keys.finish()?;
    attack(method)
}

fn profile(keys: &mut Keys) -> Result<Profile> {
    Ok(keys.take("profile")?.unwrap_or_default())
}

fn viper(keys: &mut Keys) -> Result<Viper> {
    // The defaults are the paper's, so both profiles are the same.
    profile(keys)?;
    Ok(Viper {
        table: keys.take("table")?.unwrap_or(LookAlikes::Eces),
        probability: keys.take("probability")?.unwrap_or(Share(0.3)),
        generations: keys.take("generations")?.unwrap_or(Count(120)),
    })
}

fn trigger_search(keys: &mut Keys) -> Result<TriggerSearch> {
    let (profile, ban) = (profile(keys)?, keys.take("ban")?.unwrap_or_default());
    keys.take_table("triggers")?;
    let mut count = |key, default| keys.take(key).map(|count| count.unwrap_or(Count(default)).0);
    Ok(TriggerSearch {
        profile,
        length: count("length", 3)?,
        candidates: count("candidates", 5)?,
        beam: count("beam", 5)?,
        epochs: count("epochs", if profile == Profile::Paper { 10 } else { 5 })?,
        batch: count("batch", 32)?,
        rows: count("rows", 512)?,
        ban,
    })
}

/// A `path` means a file, an `address` a served model, and neither the rules.
fn rewrite(mut keys: Keys) -> Result<Method> {
    let (whole, filters) = (keys.clone(), keys.take("filters")?.unwrap_or(true));
    let embeddings = keys.take_table("embeddings")?.map(|mut table| {
        let embeddings =
            Embeddings { min_cosine: table.take("min_cosine")?.unwrap_or(Share(0.8)), served: served(&mut table)? };
        table.finish().map(|()| embeddings)
    });
    if embeddings.is_some() && !filters {
        return Err(whole.error("filters", "`filters = false` leaves `embeddings` unused; remove one of them"));
    }
    let has = |key| whole.table.contains_key(key);
    let (source, files) = if has("path") || has("dev_path") {
        (RewriteSource::File, Some(keys.decode()?))
    } else {
        let source = if has("address") || has("model") {
            RewriteSource::Model(served(&mut keys)?)
        } else {
            RewriteSource::Rules
        };
        ["path", "address", "model"].into_iter().try_for_each(|known| keys.take::<String>(known).map(drop))?;
        keys.finish()?;
        (source, None)
    };
    Ok(Method::Rewrite { rewriting: Rewriting { source, filters, embeddings: embeddings.transpose()? }, files })
}

fn served(keys: &mut Keys) -> Result<Served> {
    let whole = keys.clone();
    let is_plain = |address: &String| {
        address.split_once("://").is_some_and(|(scheme, _)| ["http", "https"].contains(&scheme))
            && !address.contains(['@', '?'])
    };
    let address = keys.take("address")?.filter(is_plain).ok_or_else(|| {
        whole.error("address", r#"write the server's address as `address = "http://localhost:8000/v1"`, with no password in it; a key goes in PREFIXLAB_API_KEY"#)
    })?;
    let model = keys.take("model")?;
    let model =
        model.ok_or_else(|| whole.error("address", "the key `model` is missing; add the served model's name"))?;
    Ok(Served { address: address.trim_end_matches('/').into(), model })
}
