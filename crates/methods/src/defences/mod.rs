//! Defences. Each is a struct of its settings, which are also its keys in a sweep file.
//!
//! A field that planning fills in is hidden from sweep files with `#[schemars(skip)]`.

mod stack;
pub mod step_size;
pub mod word_list;

pub use stack::{Defended, Setup, Stack, Transform};

use crate::model::Manifold;
use crate::planning::graph::Added;
use crate::prelude::*;
use crate::scorer::tuner::Tuner;
use prefixlab_core::tuning::{Collection, Control, Tuning};
use serde::de::DeserializeOwned;
use step_size::{Step, StepSize};

methods! { AnyDefence: Defence;
    "robust-prefix" => robust_prefix::RobustPrefix,
    "fixed-robust-prefix" => fixed_robust_prefix::FixedRobustPrefix,
    "recommended" => recommended::Recommended,
    "spellcheck" => spellcheck::Spellcheck,
    "normalise" => normalise::Normalise,
    "simplify" => simplify::Simplify,
    "crop" => crop::Crop,
    "encodings" => encodings::Encodings,
    "augmentation" => augmentation::Augmentation,
    "verify" => verify::Verify,
    "command" => command::Command,
    #[cfg(test)] "lowercase" => lowercase::Lowercase,
}

pub trait Defence {
    /// Raise it when a change alters results, so that stored ones are not reused.
    fn version(&self) -> u32;

    /// What it puts between a text and the prefix. It has no default, so no defence can do nothing by oversight.
    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Vec<Part<'a>>>;

    fn acts(&self) -> Acts<'_> {
        Acts::OnTexts
    }

    fn keys() -> Option<Properties>
    where
        Self: Sized + JsonSchema,
    {
        Some(keys_of::<Self>())
    }

    fn read(keys: Keys) -> Result<Self>
    where
        Self: Sized + DeserializeOwned + JsonSchema,
    {
        keys.last_group()
    }

    /// Uploads its files, and plans the jobs that come before any training.
    fn prepare(&mut self, _site: &mut Site, _setup: &mut Setup) -> Result<()> {
        Ok(())
    }

    /// Whether the prefix is trained again for it, on the rows that [`Self::prepare`] leaves in the setup.
    fn retrains(&self) -> bool {
        false
    }

    fn step_size(&self) -> Option<&StepSize> {
        None
    }

    /// Plans the jobs that need the final prefix, at one step size.
    fn fit(&mut self, _site: &mut Site, _setup: &mut Setup, _step: &Step) -> Result<()> {
        Ok(())
    }

    /// Itself again, with one part at a time made senseless.
    fn controls(&self) -> Vec<(Control, AnyDefence)> {
        Vec::new()
    }

    fn certificate(&self) -> Option<&dyn Certificate> {
        None
    }

    fn runs_a_program(&self) -> bool {
        false
    }
}

pub enum Acts<'a> {
    /// It hands on one text for each that it gets.
    OnTexts,
    /// It works on the answers to about so many texts for each.
    OnScores(f64),
    /// It tunes the prefix on batches of texts. The manifold is there once it has been fitted.
    OnBatches(Tuning, Collection, Option<&'a Artifact<Manifold>>),
    /// It does nothing at test time.
    Beforehand,
}

pub enum Part<'a> {
    Layer(Box<dyn Layer + 'a>),
    /// It takes the place of the prefix, behind every layer.
    Tuner(Tuner<'a>),
}

/// A defence that is one layer. A function from text to text is one.
pub fn layer<'a>(layer: impl Layer + 'a) -> Result<Vec<Part<'a>>> {
    Ok(vec![Part::Layer(Box::new(layer))])
}

/// A guarantee for the stack that it ends.
pub trait Certificate {
    fn test_rows(&self) -> Option<Count>;
    /// Plans it on the stack's `rows` clean verdicts. With the job come its column's name and its settings.
    fn plan(
        &self,
        site: &mut Site,
        stack: &Stack,
        clean: ScoredShards,
        rows: usize,
    ) -> Result<(Added, String, serde_json::Value)>;
}
