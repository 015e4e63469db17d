//! The settings of each method, with every default filled in. They are what a job's key hashes.

use crate::template::Template;
use crate::values::{Count, NonNegative, Share};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub template: Template,
    pub labels: Vec<String>,
    /// The most that are read of each text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<usize>,
}

/// Where the class is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// At an added all-zero embedding, the paper's [ANS].
    #[default]
    Marker,
    LastToken,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub length: usize,
    pub answer: Answer,
    pub parameters: Parameters,
    #[serde(default, skip_serializing_if = "PrefixStart::is_random")]
    pub start: PrefixStart,
    pub loss: Loss,
    pub lr: f64,
    pub epsilon: f64,
    /// The share of the steps over which the step size rises.
    pub warmup: f64,
    /// The largest gradient norm, or 0 for no clipping.
    pub clip: f64,
    pub batch: usize,
    pub epochs: Option<usize>,
    pub max_steps: Option<usize>,
    pub eval_every: usize,
    pub dropout: bool,
    pub keep: Keep,
    /// Steps after which the prefix is kept as well, ascending.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<usize>,
    #[serde(flatten)]
    pub adversary: Option<Pgd>,
}

/// Of the hidden layer of [`Parameters::Network`].
pub const NETWORK_WIDTH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Parameters {
    /// The prefix itself.
    Direct,
    /// Embeddings and a two-layer network that produce it.
    Network,
}

/// What a prefix is before its first step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PrefixStart {
    #[default]
    Random,
    /// The keys and values that the model itself gives the template's words and the labels.
    Prompt,
}

impl PrefixStart {
    fn is_random(&self) -> bool {
        *self == PrefixStart::Random
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    Labels,
    /// Over the whole vocabulary, on the label's tokens and an end-of-text token.
    Vocabulary,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Best,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pgd {
    pub pgd_steps: usize,
    pub pgd_step_size: f64,
    pub radius: f64,
    pub ball: Ball,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ball {
    Word,
    #[serde(alias = "sent")]
    Sentence,
}

impl Training {
    pub fn steps_per_epoch(&self, rows: usize) -> usize {
        rows.div_ceil(self.batch)
    }

    pub fn steps(&self, rows: usize) -> usize {
        let by_epochs = self.epochs.map(|epochs| epochs.saturating_mul(self.steps_per_epoch(rows)));
        by_epochs.into_iter().chain(self.max_steps).min().unwrap_or(0)
    }

    /// Whether the rows of the two can go through the model in the same passes.
    pub fn packs_with(&self, other: &Training) -> bool {
        let pass = |t: &Training| (t.answer, t.loss, t.dropout, t.adversary);
        pass(self) == pass(other)
    }
}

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

/// Where in the text a trigger is put.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    /// Before the whole prompt, where it was searched.
    #[default]
    Start,
    Middle,
    End,
}

impl Position {
    pub fn is_start(&self) -> bool {
        *self == Position::Start
    }
}

/// How the canonical manifold is estimated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collection {
    pub blocks: Count,
    /// The share of the singular values' sum that the kept directions must pass.
    pub share: Share,
}

/// Test-time tuning, apart from its step size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub steps: Count,
    pub batch: Count,
    pub centre: Centre,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Centre {
    /// On the batch's own mean. A batch of one row is not centred.
    Batch,
    /// On the mean of the collected training rows.
    Training,
}

impl Tuning {
    /// Cuts `rows` into batches. A last batch of one row joins the one before it.
    pub fn batches(&self, rows: usize) -> Vec<std::ops::Range<usize>> {
        let size = self.batch.0;
        let mut batches: Vec<_> = (0..rows).step_by(size).map(|start| start..rows.min(start + size)).collect();
        if let [.., before, last] = batches.as_mut_slice()
            && size > 1
            && last.len() == 1
        {
            before.end = rows;
            batches.pop();
        }
        batches
    }
}

/// How a step size is picked on the dev rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepSearch {
    /// Ascending, from 0.
    pub grid: Vec<NonNegative>,
    pub max_clean_drop: Share,
}
