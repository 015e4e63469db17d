//! `[prefixes.NAME]`

use super::{Table, read_table};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::task::Answer;
use prefixlab_core::training::{Ball, DEFAULT_LENGTH, Keep, Loss, Parameters, Pgd, PrefixStart, Training};
use prefixlab_core::values::{Count, NonNegative, Positive, Share};
use prefixlab_methods::keys::Keys;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const EVALUATIONS_PER_EPOCH: usize = 4;

#[derive(Debug)]
pub struct PrefixTable {
    pub table: Table<PrefixKeys>,
    /// Whether only the variant with the best mean dev accuracy goes on.
    pub select_best: bool,
    /// Whether its trainings share their passes.
    pub together: bool,
}

#[derive(Debug)]
pub enum PrefixKeys {
    Trained(Box<TrainingKeys>),
    File(FileKeys),
}

impl PrefixKeys {
    /// Where the sweep says it.
    pub fn length(&self) -> Option<usize> {
        let PrefixKeys::Trained(keys) = self else { return None };
        keys.length.map(|length| length.0)
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct FileKeys {
    /// A PEFT adapter's folder, or a safetensors file.
    pub path: String,
    pub answer: Option<Answer>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct TrainingKeys {
    #[serde(default)]
    pub recipe: Recipe,
    /// Keys and values in each layer.
    length: Option<Count>,
    answer: Option<Answer>,
    parameters: Option<Parameters>,
    start: Option<PrefixStart>,
    loss: Option<Loss>,
    lr: Option<Positive>,
    epsilon: Option<Positive>,
    /// A share of the steps.
    warmup: Option<Share>,
    /// The largest gradient norm; 0 is no clipping.
    clip: Option<NonNegative>,
    batch: Option<Count>,
    epochs: Option<Count>,
    max_steps: Option<Count>,
    /// Steps between evaluations on the dev rows.
    eval_every: Option<Count>,
    dropout: Option<bool>,
    keep: Option<Keep>,
    /// Steps after which the prefix is also kept and attacked.
    #[serde(default)]
    pub snapshots: Vec<Count>,
    #[serde(skip)]
    adversary: Option<Pgd>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Recipe {
    #[default]
    Default,
    Paper,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Handling {
    /// "best" sends on only the variant with the best dev accuracy.
    select: Option<Select>,
    /// Trains the table's seeds and variants as one job.
    #[serde(default)]
    together: bool,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct PgdKeys {
    pgd_steps: Option<Count>,
    pgd_step_size: Option<Positive>,
    /// Of the ball that the perturbation stays in.
    radius: Option<NonNegative>,
    ball: Option<Ball>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Select {
    All,
    Best,
}

pub(super) fn read(name: &str, mut keys: Keys) -> Result<PrefixTable> {
    let whole = keys.clone();
    let Handling { select, together } = keys.group()?;
    let select_best = select == Some(Select::Best);
    let table = read_table(name, keys, decode)?;
    if (select_best || together) && table.variants.iter().any(|variant| matches!(variant.keys, PrefixKeys::File(_))) {
        let key = if select_best { "select" } else { "together" };
        return Err(whole.error(key, &format!("`{key}` is for prefixes that the sweep trains; remove it")));
    }
    if select_best && whole.table.contains_key("snapshots") {
        return Err(whole.error(
            "snapshots",
            "`snapshots` does not go with `select`; choose a variant first, then keep snapshots of it",
        ));
    }
    Ok(PrefixTable { table, select_best, together })
}

fn decode(name: &str, mut keys: Keys) -> Result<PrefixKeys> {
    let pgd: Option<PgdKeys> = match keys.method(name, &["standard", "adversarial", "file"])? {
        "file" => return Ok(PrefixKeys::File(keys.last_group()?)),
        "adversarial" => Some(keys.group()?),
        _ => None,
    };
    let mut training: TrainingKeys = keys.clone().last_group()?;
    training.adversary = pgd.map(|PgdKeys { pgd_steps, pgd_step_size, radius, ball }| Pgd {
        pgd_steps: pgd_steps.map_or(10, |steps| steps.0),
        pgd_step_size: pgd_step_size.map_or(1.25, |size| size.0),
        // The paper's is longer than an embedding, and leaves nothing of the text to learn from.
        radius: radius.map_or(training.recipe.pick(0.05, 5.0), |radius| radius.0),
        ball: ball.unwrap_or(Ball::Word),
    });
    if training.start == Some(PrefixStart::Prompt) && training.parameters() == Parameters::Network {
        return Err(
            keys.error("start", r#"a network starts at random; remove `start`, or set `parameters = "direct"`"#)
        );
    }
    Ok(PrefixKeys::Trained(Box::new(training)))
}

impl Recipe {
    fn pick<T>(self, default: T, paper: T) -> T {
        if self == Recipe::Paper { paper } else { default }
    }
}

impl TrainingKeys {
    fn parameters(&self) -> Parameters {
        self.parameters.unwrap_or(self.recipe.pick(Parameters::Direct, Parameters::Network))
    }

    /// Fills in what the user left out from the recipe, for a training set of `rows`.
    pub fn resolve(&self, rows: usize) -> Training {
        let recipe = self.recipe;
        let batch = self.batch.map_or(recipe.pick(16, (rows / 1500).max(4)), |batch| batch.0);
        let default_epochs = self.max_steps.is_none().then(|| recipe.pick(5, 100));
        Training {
            length: self.length.map_or(DEFAULT_LENGTH, |length| length.0),
            answer: self.answer.unwrap_or_default(),
            parameters: self.parameters(),
            start: self.start.unwrap_or(match self.parameters() {
                Parameters::Direct => recipe.pick(PrefixStart::Prompt, PrefixStart::Random),
                Parameters::Network => PrefixStart::Random,
            }),
            loss: self.loss.unwrap_or(recipe.pick(Loss::Labels, Loss::Vocabulary)),
            lr: self.lr.map_or(recipe.pick(0.01, 5e-5), |lr| lr.0),
            epsilon: self.epsilon.map_or(recipe.pick(1e-8, 1e-4), |epsilon| epsilon.0),
            warmup: self.warmup.map_or(recipe.pick(0.05, 0.0), |warmup| warmup.0),
            clip: self.clip.map_or(recipe.pick(1.0, 0.0), |clip| clip.0),
            batch,
            epochs: self.epochs.map(|epochs| epochs.0).or(default_epochs),
            max_steps: self.max_steps.map(|steps| steps.0),
            eval_every: self.eval_every.map_or(rows.div_ceil(batch).div_ceil(EVALUATIONS_PER_EPOCH), |every| every.0),
            dropout: self.dropout.unwrap_or(recipe.pick(false, true)),
            keep: self.keep.unwrap_or(recipe.pick(Keep::Best, Keep::Last)),
            snapshots: self.snapshots.iter().map(|step| step.0).sorted().dedup().collect(),
            adversary: self.adversary,
        }
    }
}
