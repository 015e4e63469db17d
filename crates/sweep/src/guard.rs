//! What stands between a text and its label, apart from the prefix.
//!
//! Every defence is some text front ends, a prefix (the undefended one, or one made for it), and a back end.

use crate::program::Program;
use prefixlab_core::tuning::Tuning;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Guard {
    /// In order. Those that know words read `WORDS`, and a program's files are `FILE.place.index`.
    pub fronts: Vec<Front>,
    pub back: Back,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Front {
    /// Drops accents, or with `look_alikes` maps whatever looks like a Latin letter to it.
    Normalise {
        look_alikes: bool,
    },
    Spellcheck(Backoff),
    /// Swaps a word that the training rows have fewer times than this for its commonest synonym.
    Simplify(u64),
    Encodings,
    Command(Program),
}

/// What becomes of a word that the corrector does not recognise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Backoff {
    #[default]
    Pass,
    /// The word `a`.
    Neutral,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Back {
    #[default]
    Plain,
    /// The robust prefix. It reads `MANIFOLD`, and `STEP_SIZE` unless that is given.
    Tuned {
        tuning: Tuning,
        lr: Option<f64>,
        control: Option<Control>,
    },
    Crops(Crops),
}

/// The mean probabilities over views of a text that each lack some of its first tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crops {
    pub drop: Vec<usize>,
    /// Only a text with a token among those that the training rows have fewer times than this is cropped.
    pub if_rarer_than: Option<u64>,
}

/// A robust prefix with one part made senseless, to see whether that part matters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", content = "value", rename_all = "kebab-case")]
pub enum Control {
    /// Each holds its seed.
    RandomOffset(u64),
    RandomSubspace(u64),
    Shuffled(u64),
    /// The per cent of rows that are attacked. The others come from `CLEAN`.
    Mixed(u64),
    Size(usize),
}

/// The texts that a certificate covers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Threats {
    pub changes: Changes,
    /// The most words that change at once, or all of them.
    pub radius: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Changes {
    /// PWWS's, in its standard profile.
    Synonyms,
    /// One inner edit of a word.
    Typos,
}

/// How often the training rows have each word, and what stands for it under robust encodings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Words {
    /// In lower case, the commonest first.
    pub counts: Vec<(String, u64)>,
    /// For each of the first words, the place of its cluster's commonest. Empty unless it was asked for.
    pub clusters: Vec<u32>,
}

impl Front {
    /// How often its results have changed.
    pub(crate) fn revisions(&self) -> u32 {
        match self {
            Front::Normalise { .. } => 2,
            _ => 1,
        }
    }

    fn needs_words(&self) -> bool {
        match self {
            Front::Spellcheck(_) | Front::Simplify(_) | Front::Encodings => true,
            Front::Normalise { .. } | Front::Command(_) => false,
        }
    }
}

impl Guard {
    /// Then typos that encode alike are one text to the model.
    pub fn is_encodings_alone(&self) -> bool {
        self.fronts == [Front::Encodings]
    }

    /// Whether a row's answer depends on the others in its batch.
    pub fn tuning(&self) -> Option<Tuning> {
        if let Back::Tuned { tuning, .. } = self.back { Some(tuning) } else { None }
    }

    pub fn runs_a_program(&self) -> bool {
        self.fronts.iter().any(|front| matches!(front, Front::Command(_)))
    }

    pub fn needs_words(&self) -> bool {
        self.fronts.iter().any(Front::needs_words)
            || matches!(self.back, Back::Crops(Crops { if_rarer_than: Some(_), .. }))
    }
}
