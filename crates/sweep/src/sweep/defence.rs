//! `[defences.NAME]`

use super::command::CommandKeys;
use super::listed::Listed;
use super::schema::keys_of;
use super::source::Keys;
use crate::guard::{Backoff, Changes, Crops};
use crate::methods::StepSearch;
use anyhow::Result;
use prefixlab_core::tuning::{Centre, Collection, Tuning};
use prefixlab_core::values::{Count, NonNegative, Share};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const DEFAULT_GRID: [f64; 7] = [0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1];

pub(super) const METHODS: &[Listed<Vec<Part>>] = &[
    Listed {
        name: "robust-prefix",
        keys: || vec![keys_of::<RobustKeys>(), keys_of::<BatchKeys>()],
        read: robust_prefix,
    },
    Listed {
        name: "fixed-robust-prefix",
        keys: || vec![keys_of::<RobustKeys>(), keys_of::<FixedKeys>()],
        read: fixed_robust_prefix,
    },
    Listed {
        name: "recommended",
        keys: || vec![keys_of::<WordList>()],
        read: |keys| keys.last_group().map(recommended),
    },
    Listed { name: "spellcheck", keys: || vec![keys_of::<SpellcheckKeys>()], read: |keys| one(keys, Part::Spellcheck) },
    Listed { name: "normalise", keys: || vec![keys_of::<NormaliseKeys>()], read: |keys| one(keys, Part::Normalise) },
    Listed { name: "simplify", keys: || vec![keys_of::<SimplifyKeys>()], read: |keys| one(keys, Part::Simplify) },
    Listed { name: "crop", keys: || vec![keys_of::<CropKeys>()], read: |keys| one(keys, Part::Crop) },
    Listed { name: "encodings", keys: || vec![keys_of::<WordList>()], read: |keys| one(keys, Part::Encodings) },
    Listed {
        name: "augmentation",
        keys: || vec![keys_of::<AugmentationKeys>()],
        read: |keys| one(keys, Part::Augmentation),
    },
    Listed { name: "verify", keys: || vec![keys_of::<VerifyKeys>()], read: |keys| one(keys, Part::Verify) },
    Listed { name: "command", keys: || vec![keys_of::<CommandKeys>()], read: |keys| one(keys, Part::Command) },
    // Its parts are its members', which are looked up once every table has been read.
    Listed { name: "stack", keys: || vec![keys_of::<StackKeys>()], read: |_| Ok(Vec::new()) },
];

/// One or more parts, in the order in which a text meets them.
#[derive(Clone, Debug)]
pub struct Defence {
    pub method: &'static str,
    pub parts: Vec<Part>,
    /// The defences that it is made of, until they have been looked up.
    pub(super) stack: Vec<String>,
}

/// It serialises as the defence's `settings`.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "method", rename_all = "kebab-case")]
pub enum Part {
    RobustPrefix(Robust),
    FixedRobustPrefix {
        #[serde(flatten)]
        robust: Robust,
        rows: usize,
    },
    Normalise(NormaliseKeys),
    Spellcheck(SpellcheckKeys),
    Simplify(SimplifyKeys),
    Crop(CropKeys),
    Encodings(WordList),
    Augmentation(AugmentationKeys),
    Verify(VerifyKeys),
    Command(CommandKeys),
}

#[derive(Clone, Debug, Serialize)]
pub struct Robust {
    #[serde(flatten)]
    pub tuning: Tuning,
    #[serde(flatten)]
    pub collection: Collection,
    #[serde(flatten)]
    pub step_size: StepSize,
    #[serde(skip)]
    pub controls: bool,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum StepSize {
    Given {
        lr: f64,
    },
    Chosen {
        choose: Choose,
        #[serde(flatten)]
        search: StepSearch,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Choose {
    /// One step size for all inputs.
    One,
    /// The best for each attack, as in the paper. A defender cannot do that.
    PerAttack,
}

#[derive(Deserialize, JsonSchema)]
struct RobustKeys {
    /// The step size. Without it, one is chosen on the dev rows.
    lr: Option<NonNegative>,
    steps: Option<Count>,
    /// How many of the first blocks the loss reads.
    blocks: Option<Count>,
    /// Of the singular values' sum, for the manifold.
    share: Option<Share>,
    centre: Option<Centre>,
    choose: Option<Choose>,
    /// Step sizes to choose from.
    grid: Option<Vec<NonNegative>>,
    /// The clean dev accuracy that a chosen step size may cost.
    max_clean_drop: Option<Share>,
}

#[derive(Deserialize, JsonSchema)]
struct BatchKeys {
    /// Test rows that are tuned together. It changes the result.
    batch: Option<Count>,
    /// Also runs it with a random offset, a random subspace, and shuffled, mixed and small batches.
    #[serde(default)]
    controls: bool,
}

#[derive(Deserialize, JsonSchema)]
struct FixedKeys {
    /// The training rows that the offset is tuned on, once.
    rows: Option<Count>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct WordList {
    /// A file with more words to know, one on each line with or without its count.
    pub words: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct NormaliseKeys {
    /// Also maps letters of other scripts that look like Latin ones.
    pub look_alikes: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct SpellcheckKeys {
    pub backoff: Backoff,
    /// A file with more words to know, one on each line with or without its count.
    pub words: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct SimplifyKeys {
    /// A word that the training rows have fewer times is rare.
    pub rare: Count,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct CropKeys {
    /// For each view of a text, how many of its first tokens are dropped.
    pub drop: Vec<usize>,
    /// Crops only where a dropped token is one that the training rows have fewer times. 0 always crops.
    pub rare: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct AugmentationKeys {
    pub attack: Augmenter,
    /// The training rows that are attacked. The default is all.
    pub rows: Option<Count>,
    pub max_queries: Option<Count>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Augmenter {
    #[default]
    Pwws,
    TextBugger,
    /// Four copies of each row, with no query.
    Typos,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct VerifyKeys {
    /// The default is "typos" behind robust encodings, and "synonyms" otherwise.
    pub changes: Option<Changes>,
    /// The most words that change at once. The default is 1, or for typos behind robust encodings all.
    pub radius: Option<Count>,
    /// Certifies a seeded sample of so many test rows.
    pub test_rows: Option<Count>,
}

#[derive(Deserialize, JsonSchema)]
struct StackKeys {
    /// Other defences of this sweep, or methods with their defaults, in the order in which a text meets them.
    stack: Vec<String>,
}

impl Default for SimplifyKeys {
    fn default() -> SimplifyKeys {
        SimplifyKeys { rare: Count(8) }
    }
}

impl Default for CropKeys {
    fn default() -> CropKeys {
        CropKeys { drop: vec![3, 5], rare: 2 }
    }
}

impl CropKeys {
    pub fn crops(&self) -> Crops {
        Crops { drop: self.drop.clone(), if_rarer_than: (self.rare > 0).then_some(self.rare) }
    }
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<Defence> {
    let is_stack = keys.table.contains_key("stack") && !keys.table.contains_key("method");
    let &Listed { name: method, read, .. } = Listed::find(METHODS, if is_stack { "stack" } else { name }, &mut keys)?;
    let parts = read(keys.clone())?;
    let stack = if method == "stack" { keys.clone().last_group::<StackKeys>()?.stack } else { Vec::new() };
    match &parts[..] {
        [Part::Crop(crop)] if !(1..=16).contains(&crop.drop.len()) => {
            Err(keys.error("drop", "`drop` must list 1 to 16 counts of tokens"))
        }
        _ => Ok(Defence { method, parts, stack }),
    }
}

fn one<K: DeserializeOwned + JsonSchema>(keys: Keys, part: fn(K) -> Part) -> Result<Vec<Part>> {
    Ok(vec![part(keys.last_group()?)])
}

fn robust_prefix(mut keys: Keys) -> Result<Vec<Part>> {
    let BatchKeys { batch, controls } = keys.group()?;
    Ok(vec![Part::RobustPrefix(robust(keys, batch, controls)?)])
}

fn fixed_robust_prefix(mut keys: Keys) -> Result<Vec<Part>> {
    let rows = keys.group::<FixedKeys>()?.rows.unwrap_or(Count(64));
    Ok(vec![Part::FixedRobustPrefix { robust: robust(keys, Some(rows), false)?, rows: rows.0 }])
}

/// Found by a search on dev rows, which docs/defences.md describes.
fn recommended(WordList { words }: WordList) -> Vec<Part> {
    vec![
        Part::Normalise(NormaliseKeys { look_alikes: true }),
        Part::Simplify(SimplifyKeys::default()),
        Part::Spellcheck(SpellcheckKeys { backoff: Backoff::Pass, words }),
        Part::Crop(CropKeys::default()),
    ]
}

fn robust(mut keys: Keys, batch: Option<Count>, controls: bool) -> Result<Robust> {
    keys.rename("center", "centre");
    let RobustKeys { lr, steps, blocks, share, centre, choose, grid, max_clean_drop } = keys.clone().last_group()?;
    let step_size = match lr {
        Some(_) if choose.is_some() || grid.is_some() || max_clean_drop.is_some() => {
            let message =
                "`lr` fixes the step size, so `choose`, `grid` and `max_clean_drop` do nothing; remove it or them";
            return Err(keys.error("lr", message));
        }
        Some(lr) => StepSize::Given { lr: lr.0 },
        None if choose == Some(Choose::PerAttack) && max_clean_drop.is_some() => {
            return Err(keys.error(
                "max_clean_drop",
                "a choice for each attack sets no limit on the clean loss; remove `max_clean_drop`",
            ));
        }
        None => {
            let (mut grid, choose) =
                (grid.unwrap_or(DEFAULT_GRID.map(NonNegative).into()), choose.unwrap_or(Choose::One));
            grid.push(NonNegative(0.0));
            grid.sort_by(|a, b| a.0.total_cmp(&b.0));
            grid.dedup();
            let max_clean_drop = max_clean_drop.unwrap_or(Share(if choose == Choose::One { 0.02 } else { 1.0 }));
            StepSize::Chosen { choose, search: StepSearch { grid, max_clean_drop } }
        }
    };
    Ok(Robust {
        collection: Collection { blocks: blocks.unwrap_or(Count(2)), share: share.unwrap_or(Share(0.99)) },
        tuning: Tuning {
            steps: steps.unwrap_or(Count(10)),
            batch: batch.unwrap_or(Count(64)),
            centre: centre.unwrap_or(Centre::Batch),
        },
        step_size,
        controls,
    })
}

impl Defence {
    pub fn robust(&self) -> Option<&Robust> {
        self.parts.iter().find_map(|part| match part {
            Part::RobustPrefix(robust) | Part::FixedRobustPrefix { robust, .. } => Some(robust),
            _ => None,
        })
    }

    /// Whether it trains a prefix of its own.
    pub fn retrains(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Encodings(_) | Part::Augmentation(_)))
    }

    pub fn needs_dev_rows(&self) -> bool {
        self.robust().is_some_and(|robust| matches!(robust.step_size, StepSize::Chosen { .. }))
    }

    /// A stack's are its last robust part's, with all its parts beside them.
    pub fn settings(&self) -> serde_json::Value {
        let mut settings = match (&self.parts[..], self.robust()) {
            ([only], _) if self.method != "stack" => return serde_json::json!(only),
            (_, robust) => robust.map_or(serde_json::json!({}), |robust| serde_json::json!(robust)),
        };
        (settings["method"], settings["parts"]) = (self.method.into(), serde_json::json!(self.parts));
        settings
    }
}
