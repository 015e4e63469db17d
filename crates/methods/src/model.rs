//! What methods may ask of a model. The worker answers with the engine.

use crate::Progress;
use anyhow::{Result, ensure};
use prefixlab_core::behaviour::Matrix;
use prefixlab_core::records::TrainingRecord;
use prefixlab_core::rows::{Example, Scored};
use prefixlab_core::spec::Artifact;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Loss;
use prefixlab_core::tuning::{Collection, Control, Tuning};
use prefixlab_models::{Encoded, Labelled, Prompter, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What an artifact holds that is not JSON.
#[derive(Clone, Debug, PartialEq)]
pub enum Bytes {}
#[derive(Clone, Debug, PartialEq)]
pub enum Prefix {}
#[derive(Clone, Debug, PartialEq)]
pub enum Manifold {}

/// A model among a job's inputs. A job may hold several, and the worker loads them all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelInput {
    pub config: Artifact<Bytes>,
    pub tokenizer: Artifact<Bytes>,
    pub weights: Vec<Artifact<Bytes>>,
    /// It moves results by rounding, so is part of the job.
    pub pack_tokens: Option<std::num::NonZeroUsize>,
}

impl ModelInput {
    /// Each one that stands anywhere in a job, so that no job or method has to list its own.
    pub fn all_in(job: &Value) -> Vec<ModelInput> {
        let (mut found, mut waiting) = (Vec::new(), vec![job]);
        while let Some(value) = waiting.pop() {
            match value {
                Value::Array(items) => waiting.extend(items),
                Value::Object(fields) => match ModelInput::deserialize(value) {
                    Ok(model) => found.extend(Some(model).filter(|model| !found.contains(model))),
                    Err(_) => waiting.extend(fields.values()),
                },
                _ => {}
            }
        }
        found
    }
}

/// What a [`Victim`] is loaded from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VictimInput {
    pub model: ModelInput,
    pub task: PromptFormat,
    pub prefix: Artifact<Prefix>,
}

/// A prefix on its model and task, with no defence.
pub struct Victim<'a> {
    pub task: &'a PromptFormat,
    pub tokenizer: &'a Tokenizer,
    pub prompter: Prompter<'a>,
    pub model: Box<dyn Prefixed + 'a>,
}

/// A model under a prefix: token ids in, numbers out.
pub trait Prefixed {
    fn probabilities(&self, inputs: &[Encoded], progress: Progress) -> Result<Vec<Vec<f32>>>;
    /// The mean loss and the accuracy of each group of rows.
    fn evaluate(&self, groups: &[&[Labelled]], loss: Loss, progress: Progress) -> Result<Vec<(f64, f64)>>;
    /// Lays out the weights for backward passes now, so that this counts as loading.
    fn prepare_gradients(&self);
    /// For each position of the rows' trigger, `E_v · g` for every token `v`, where `g` is the gradient of their mean
    /// loss at the position's embedding.
    fn trigger_gains(&self, rows: &[Labelled], loss: Loss) -> Vec<Vec<f32>>;
    /// The attention and the importance in the top layer, for each input.
    fn maps(&self, inputs: &[Encoded]) -> Result<Vec<(Matrix, Matrix)>>;
    /// Estimates the canonical manifold from the correct ones of the rows that `feed` hands over, a part at a time.
    fn collect(&self, collection: Collection, feed: &mut dyn FnMut(AddRows) -> Result<()>) -> Result<Collected>;
    fn robust(
        &self,
        manifold: &[u8],
        tuning: Tuning,
        lr: f64,
        control: Option<Control>,
    ) -> Result<Box<dyn Robust + '_>>;
    fn prefix_file(&self) -> Result<Vec<u8>>;
}

pub type AddRows<'a> = &'a mut dyn FnMut(&[Labelled], Progress) -> Result<()>;

pub struct Collected {
    pub manifold: Vec<u8>,
    pub correct_rows: usize,
    pub ranks: Vec<usize>,
    pub width: usize,
}

/// A prefix with an offset that is tuned on each batch.
pub trait Robust {
    /// The probabilities of every row, batch after batch, or with `slots` of one row in each batch.
    fn classify(&self, batches: &[Vec<&[u32]>], slots: Option<&[usize]>, progress: Progress) -> Result<Vec<Vec<f32>>>;
    /// The prefix as it is tuned on one batch.
    fn tune(&self, batch: Vec<&[u32]>, progress: Progress) -> Result<Box<dyn Prefixed + '_>>;
}

/// What a training gives: its record, and the files of its prefix and of its snapshots by their steps.
pub struct TrainedPrefix {
    pub record: TrainingRecord,
    pub prefix: Vec<u8>,
    pub snapshots: Vec<(usize, Vec<u8>)>,
}

impl<'a> Victim<'a> {
    /// The same under another prefix of the same length.
    pub fn under(&self, model: Box<dyn Prefixed + 'a>) -> Victim<'a> {
        Victim { model, prompter: self.prompter.clone(), ..*self }
    }

    /// The start of `text` that the model reads when it stands in `row`. What lies past the cut cannot move it.
    pub fn read_part<'t>(&self, text: &'t str, row: &Scored) -> Result<&'t str> {
        let input = self.prompter.encode(text, &row.example.others, row.trigger())?;
        Ok(if input.cut { &text[..text.len() - text.trim_start().len() + input.kept_bytes] } else { text })
    }
}

pub fn labelled(prompter: &Prompter, examples: &[Example], trigger: &[u32]) -> Result<Vec<Labelled>> {
    ensure!(!examples.is_empty(), "the job was given no rows");
    let encode =
        |it: &Example| Ok(Labelled { input: prompter.encode(&it.text, &it.others, trigger)?, label: it.label });
    examples.iter().map(encode).collect()
}
