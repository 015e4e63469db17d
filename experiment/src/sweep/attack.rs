//! `[attacks.NAME]`

use super::source::Keys;
use crate::methods::{Profile, TriggerSearch};
use crate::values::Count;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug)]
pub enum AttackKeys {
    TextBugger(TextBuggerKeys),
    SearchedTriggers(TriggerSearch),
    GivenTriggers(GivenTriggers),
    File(FileKeys),
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TextBuggerKeys {
    #[serde(default)]
    pub profile: Profile,
    pub max_queries: Option<Count>,
    /// Word vectors to take substitutes from, in place of WordNet.
    pub vectors: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GivenTriggers {
    /// Token ids, by the label of the rows that they are put on.
    pub triggers: BTreeMap<String, Vec<u32>>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FileKeys {
    pub path: String,
    /// The dev rows under the same attack. Without them the attack has no say in a step size.
    pub dev_path: Option<String>,
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<AttackKeys> {
    Ok(match keys.method(name, &["textbugger", "uat", "file"])? {
        "textbugger" => AttackKeys::TextBugger(keys.decode()?),
        "uat" if keys.table.contains_key("triggers") => AttackKeys::GivenTriggers(keys.decode()?),
        "uat" => AttackKeys::SearchedTriggers(trigger_search(keys)?),
        _ => AttackKeys::File(keys.decode()?),
    })
}

fn trigger_search(mut keys: Keys) -> Result<TriggerSearch> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Rest {
        #[serde(default)]
        ban: Vec<String>,
    }
    keys.take::<Profile>("profile")?;
    keys.take_table("triggers")?;
    let mut count = |key, default| keys.take(key).map(|count| count.unwrap_or(Count(default)).0);
    Ok(TriggerSearch {
        length: count("length", 3)?,
        candidates: count("candidates", 5)?,
        beam: count("beam", 5)?,
        epochs: count("epochs", 5)?,
        batch: count("batch", 32)?,
        rows: count("rows", 512)?,
        ban: keys.decode::<Rest>()?.ban,
    })
}
