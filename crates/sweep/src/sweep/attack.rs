//! `[attacks.NAME]`

use super::command::CommandKeys;
use super::listed::Listed;
use super::schema::{Properties, keys_of};
use super::source::Keys;
use crate::methods::{Embeddings, Profile, Pwws, RewriteSource, Rewriting, Served, Threat, TriggerSearch, Viper};
use anyhow::Result;
use prefixlab_core::rows::Position;
use prefixlab_core::values::{Count, Share};
use schemars::JsonSchema;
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dev_rows: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threat: Option<Threat>,
    #[serde(skip_serializing_if = "Position::is_start")]
    pub position: Position,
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
    Typos(TyposKeys),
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

#[derive(Deserialize, JsonSchema)]
struct Sampling {
    /// Attacks a seeded sample of so many test rows.
    test_rows: Option<Count>,
    /// The same for the dev rows on which a step size or a trigger is chosen.
    dev_rows: Option<Count>,
    /// The default is "query" against a defence with no batch state, and "static" against the robust prefix.
    threat: Option<Threat>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct Placing {
    #[serde(default)]
    position: Position,
}

#[derive(Default, Deserialize, JsonSchema)]
struct Budget {
    /// For each row, the clean text included.
    max_queries: Option<Count>,
}

#[derive(Deserialize, JsonSchema)]
struct ProfileKey {
    /// VIPER's defaults are the paper's, so both profiles are the same.
    #[serde(rename = "profile")]
    _profile: Option<Profile>,
}

#[derive(Deserialize, JsonSchema)]
struct TextBuggerKeys {
    #[serde(default)]
    profile: Profile,
    /// A file of word vectors to take substitutes from, in place of WordNet.
    vectors: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct TyposKeys {
    /// Of the words with four or more letters.
    pub rate: Share,
}

impl Default for TyposKeys {
    fn default() -> TyposKeys {
        TyposKeys { rate: Share(0.2) }
    }
}

#[derive(Deserialize, JsonSchema)]
struct TriggerKeys {
    #[serde(default)]
    profile: Profile,
    length: Option<Count>,
    candidates: Option<Count>,
    beam: Option<Count>,
    epochs: Option<Count>,
    batch: Option<Count>,
    /// Training rows searched on, per class.
    rows: Option<Count>,
    /// Words that no trigger may hold.
    #[serde(default)]
    ban: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct GivenTriggers {
    /// In place of a search: token ids, by the label of the rows that they are put on.
    pub triggers: BTreeMap<String, Vec<u32>>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Files {
    /// The file for the test rows.
    pub path: String,
    /// The same for the dev rows. Without it the attack has no say in a step size.
    pub dev_path: Option<String>,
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

pub(super) const METHODS: &[Listed<Method>] = &[
    Listed { name: "pwws", keys: || vec![keys_of::<Pwws>()], read: |keys| keys.last_group().map(Method::Pwws) },
    Listed { name: "textbugger", keys: || vec![keys_of::<TextBuggerKeys>()], read: text_bugger },
    Listed {
        name: "viper",
        keys: || vec![keys_of::<Viper>(), keys_of::<ProfileKey>()],
        read: |mut keys| keys.group::<ProfileKey>().and_then(|_| keys.last_group()).map(Method::Viper),
    },
    Listed { name: "rewrite", keys: || vec![keys_of::<RewriteKeys>()], read: rewrite },
    Listed {
        name: "uat",
        keys: || vec![keys_of::<TriggerKeys>(), keys_of::<GivenTriggers>(), keys_of::<Placing>()],
        read: triggers,
    },
    Listed { name: "typos", keys: || vec![keys_of::<TyposKeys>()], read: |keys| keys.last_group().map(Method::Typos) },
    Listed { name: "file", keys: || vec![keys_of::<Files>()], read: |keys| keys.last_group().map(Method::File) },
    Listed {
        name: "command",
        keys: || vec![keys_of::<CommandKeys>()],
        read: |keys| keys.last_group().map(Method::Command),
    },
];

/// Whether it queries the victim about each row, and so has a budget and can adapt to a defence.
fn is_search(method: &str) -> bool {
    !["uat", "typos", "file"].contains(&method)
}

/// Its own keys, and those that it has in common with others.
pub(super) fn keys_for(method: &Listed<Method>) -> Vec<Properties> {
    let budget = is_search(method.name).then(keys_of::<Budget>);
    (method.keys)().into_iter().chain(budget).chain([keys_of::<Sampling>()]).collect()
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<AttackKeys> {
    let &Listed { name: method, read, .. } = Listed::find(METHODS, name, &mut keys)?;
    let (whole, is_search) = (keys.clone(), is_search(method));
    let Sampling { mut test_rows, dev_rows, threat } = keys.group()?;
    let Budget { mut max_queries } = if is_search { keys.group()? } else { Budget::default() };
    let Placing { position } = if method == "uat" { keys.group()? } else { Placing::default() };
    if !is_search && threat.is_some_and(|threat| threat != Threat::Static) {
        return Err(
            whole.error("threat", &format!("`{method}` makes no search on a row, so cannot adapt; remove `threat`"))
        );
    }
    // Every query of a robust prefix tunes a whole batch.
    if threat == Some(Threat::Query) {
        (test_rows, max_queries) = (test_rows.or(Some(Count(100))), max_queries.or(Some(Count(500))));
    }
    Ok(AttackKeys { method: read(keys)?, max_queries, test_rows, dev_rows, threat, position })
}

fn text_bugger(keys: Keys) -> Result<Method> {
    let TextBuggerKeys { profile, vectors } = keys.last_group()?;
    Ok(Method::TextBugger { profile, substitutes: if vectors.is_some() { "vectors" } else { "WordNet 3.0" }, vectors })
}

fn triggers(mut keys: Keys) -> Result<Method> {
    if keys.table.contains_key("triggers") {
        return keys.last_group().map(Method::GivenTriggers);
    }
    // So that a misspelt `triggers` is offered this name.
    keys.take_table("triggers")?;
    let TriggerKeys { profile, length, candidates, beam, epochs, batch, rows, ban } = keys.last_group()?;
    let or = |count: Option<Count>, default| count.map_or(default, |count| count.0);
    Ok(Method::SearchedTriggers(TriggerSearch {
        profile,
        length: or(length, 3),
        candidates: or(candidates, 5),
        beam: or(beam, 5),
        epochs: or(epochs, if profile == Profile::Paper { 10 } else { 5 }),
        batch: or(batch, 32),
        rows: or(rows, 512),
        ban,
    }))
}

/// A `path` means a file, an `address` a served model, and neither the rules.
fn rewrite(keys: Keys) -> Result<Method> {
    let RewriteKeys { path, dev_path, address, model, embeddings, filters } = keys.clone().last_group()?;
    let served = |key, address: String, model| {
        let is_plain =
            ["http://", "https://"].iter().any(|scheme| address.starts_with(scheme)) && !address.contains(['@', '?']);
        let remedy = r#"write the address as "http://localhost:8000/v1", with no password in it; a key goes in PREFIXLAB_API_KEY"#;
        is_plain
            .then(|| Served { address: address.trim_end_matches('/').into(), model })
            .ok_or_else(|| keys.error(key, remedy))
    };
    let (source, files) = match (path, dev_path, address, model) {
        (Some(path), dev_path, None, None) => (RewriteSource::File, Some(Files { path, dev_path })),
        (None, None, Some(address), Some(model)) => (RewriteSource::Model(served("address", address, model)?), None),
        (None, None, None, None) => (RewriteSource::Rules, None),
        _ => {
            return Err(keys
                .error("address", "give `path` for a file, both `address` and `model` for a server, or none of them"));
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
    Ok(Method::Rewrite { rewriting: Rewriting { source, filters, embeddings: embeddings.transpose()? }, files })
}
