//! `[attacks.NAME]`

use anyhow::{Result, ensure};
use prefixlab_core::plan::Threat;
use prefixlab_core::values::Count;
use prefixlab_methods::attacks::{Access, AnyAttack};
use prefixlab_methods::{keys::Keys, list::Method};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// It serialises as the attack's `settings`.
#[derive(Debug, Serialize)]
pub struct AttackKeys {
    #[serde(flatten)]
    pub method: AnyAttack,
    pub max_queries: Option<usize>,
    pub test_rows: Option<Count>,
    pub dev_rows: Option<Count>,
    pub threat: Threat,
}

/// Those that every attack takes.
#[derive(Deserialize, JsonSchema)]
pub(super) struct CommonKeys {
    /// For each row of a search, the clean text included.
    max_queries: Option<Count>,
    /// Attacks a seeded sample of so many test rows.
    test_rows: Option<Count>,
    /// The same for the dev rows on which a step size or a trigger is chosen.
    dev_rows: Option<Count>,
    /// What the attack knows of each defence. The default is "adaptive", for every attack that can adapt.
    threat: Option<ThreatKey>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ThreatKey {
    /// Nothing: the undefended prefix is attacked, as in the paper.
    Static,
    /// The whole defence.
    Adaptive,
    /// The same, and each query tunes its batch afresh where the defence has batches.
    Query,
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<AttackKeys> {
    let (entry, whole) = (Method::find(AnyAttack::METHODS, name, &mut keys)?, keys.clone());
    let CommonKeys { max_queries, test_rows, dev_rows, threat } = keys.group()?;
    let (method, name) = ((entry.read)(keys)?, entry.name);
    let no_search = format!("`{name}` makes no search on a row, so has no budget; remove `max_queries`");
    ensure!(max_queries.is_none() || method.access() == Access::Scores, whole.error("max_queries", &no_search));
    let threat = match (threat, method.access()) {
        (Some(ThreatKey::Static), _) | (None, Access::Nothing) => Threat::Static,
        (_, Access::Nothing) => {
            return Err(
                whole.error("threat", &format!("`{name}` never sees the victim, so cannot adapt; remove `threat`"))
            );
        }
        (Some(ThreatKey::Adaptive) | None, _) => Threat::Adaptive,
        (Some(ThreatKey::Query), _) => Threat::Query,
    };
    Ok(AttackKeys { method, max_queries: max_queries.map(|most| most.0), test_rows, dev_rows, threat })
}
