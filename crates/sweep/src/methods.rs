//! The settings of each method, with every default filled in. They are what a job's key hashes.

use prefixlab_core::values::{Count, NonNegative, Share};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// Edits spans of the original text, and leaves the rest alone.
    #[default]
    Standard,
    /// Copies the quirks of the tools that the paper ran.
    Paper,
}

impl Profile {
    fn is_standard(&self) -> bool {
        *self == Profile::Standard
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TriggerSearch {
    #[serde(default, skip_serializing_if = "Profile::is_standard")]
    pub profile: Profile,
    pub length: usize,
    pub candidates: usize,
    pub beam: usize,
    pub epochs: usize,
    pub batch: usize,
    /// Training rows searched on, per class.
    pub rows: usize,
    /// Words that no trigger may hold.
    pub ban: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pwws {
    pub profile: Profile,
    /// Stands in for a word while its saliency is measured.
    pub placeholder: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Viper {
    pub table: LookAlikes,
    /// With which each letter is replaced.
    pub probability: Share,
    /// The most draws for one row.
    pub generations: Count,
}

impl Default for Pwws {
    fn default() -> Pwws {
        Pwws { profile: Profile::Standard, placeholder: "[UNK]".into() }
    }
}

impl Default for Viper {
    fn default() -> Viper {
        Viper { table: LookAlikes::Eces, probability: Share(0.3), generations: Count(120) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LookAlikes {
    /// One for each letter, as in the paper.
    Eces,
    /// The same letter with a mark, by Unicode's names.
    Names,
    /// By Unicode's security data.
    Confusables,
}

/// Where the rewrites of a text come from, and how they are checked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewriting {
    #[serde(flatten)]
    pub source: RewriteSource,
    /// Whether meaning, negation, antonyms and numbers are checked.
    pub filters: bool,
    pub embeddings: Option<Embeddings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "lowercase")]
pub enum RewriteSource {
    Rules,
    File,
    Model(Served),
}

/// A model behind an OpenAI-compatible address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub address: String,
    pub model: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embeddings {
    #[serde(flatten)]
    pub served: Served,
    pub min_cosine: Share,
}

/// How much an attack sees of a defence.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Threat {
    /// Nothing: the undefended prefix is attacked, as in the paper.
    Static,
    /// The robust prefix as it is tuned on the attacked batch, frozen.
    Transfer,
    /// Every query goes through the whole defence.
    Query,
}

impl Threat {
    pub fn name(self) -> &'static str {
        ["static", "transfer", "query"][self as usize]
    }
}

/// How a step size is picked on the dev rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepSearch {
    /// Ascending, from 0.
    pub grid: Vec<NonNegative>,
    pub max_clean_drop: Share,
}
