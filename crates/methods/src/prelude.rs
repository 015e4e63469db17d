//! What nearly every attack, defence and job is written with.

pub use crate::Progress;
pub use crate::job::{Context, Job, Outline, Output, ScoredShards, Workload};
pub use crate::keys::{Keys, Properties, keys_of};
pub use crate::model::{Victim, VictimInput};
pub use crate::planning::{Site, cost, cost::Effort, setting::Lengths};
pub use crate::scorer::{Answer, Layer, Query, Scorer};
pub use crate::search::driver::Oracle;
pub use crate::search::pool::{Outcome, Pool, Target};
pub use crate::text::Profile;
pub use crate::text::words::{Draft, Layout};
pub use anyhow::{Context as _, Result, ensure};
pub use itertools::Itertools;
pub use prefixlab_core::rows::{Attacked, Example, Scored, Status};
pub use prefixlab_core::spec::Artifact;
pub use prefixlab_core::values::{Count, Share};
pub use schemars::JsonSchema;
pub use serde::{Deserialize, Serialize};
