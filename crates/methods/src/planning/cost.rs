//! Estimates of each job's floating-point operations. They order the queue and predict the time; no result depends
//! on them.

use super::setting::{Lengths, Split};
use prefixlab_core::training::Training;
use prefixlab_core::tuning::{Collection, Tuning};
use prefixlab_models::ModelFacts;

/// The share of a query's tokens that come after the edit, and so must be computed.
const AFTER_THE_EDIT: f64 = 0.7;
/// Of the tokens before the attacked text, such as a premise, the share that a query finds computed already.
const BEFORE_THE_TEXT: f64 = 0.65;

/// What an attack asks of the model for one row, on average over successes, failures and skipped rows.
#[derive(Clone, Copy)]
pub struct Effort {
    pub queries: f64,
    /// The share of each query that differs from those before it.
    pub computed: f64,
    /// How many times as long as the clean prompt its prompts are.
    pub growth: f64,
}

impl Effort {
    /// Queries that each change one word.
    pub fn edits(queries: f64) -> Effort {
        Effort { queries, computed: AFTER_THE_EDIT, growth: 1.0 }
    }

    pub fn whole_texts(queries: f64) -> Effort {
        Effort { queries, computed: 1.0, growth: 1.0 }
    }

    /// In passes over a clean row.
    pub fn passes(self, lengths: &Lengths, max_queries: Option<usize>) -> f64 {
        let queries = self.queries.min(max_queries.map_or(f64::MAX, |most| most as f64));
        queries * self.computed * (self.growth - BEFORE_THE_TEXT * lengths.before / lengths.prompt)
    }
}

/// One row through `blocks`. The last block gives only keys and values for most tokens, a sixth of its work.
fn pass(model: &ModelFacts, split: &Split, blocks: usize) -> f64 {
    split.lengths.prompt * (blocks as f64 - 5.0 / 6.0) * 2.0 * model.shape.block_weights() as f64
}

pub fn scoring(model: &ModelFacts, split: &Split, rows: usize) -> f64 {
    let per_label_token =
        2.0 * (model.shape.layers * model.shape.block_weights() + model.shape.vocabulary * model.shape.width) as f64;
    rows as f64 * (pass(model, split, model.shape.layers) + split.lengths.label_tokens * per_label_token)
}

pub fn training_steps(model: &ModelFacts, train: &Split, training: &Training, steps: usize) -> f64 {
    let rounds = 1 + training.adversary.map_or(0, |pgd| pgd.pgd_steps);
    2.0 * rounds as f64
        * steps as f64
        * training.batch.min(train.examples.len()) as f64
        * pass(model, train, model.shape.layers)
}

pub fn training(model: &ModelFacts, train: &Split, dev: &Split, training: &Training) -> f64 {
    let steps = training.steps(train.examples.len());
    let looks = steps.div_ceil(training.eval_every) as f64;
    training_steps(model, train, training, steps) + looks * scoring(model, dev, dev.examples.len())
}

/// The collected blocks run again in f32, which takes about twice as long.
pub fn collection(model: &ModelFacts, train: &Split, collection: &Collection) -> f64 {
    let rows = train.examples.len();
    scoring(model, train, rows) + 2.0 * rows as f64 * pass(model, train, collection.blocks.0)
}

pub fn robust_tuning(model: &ModelFacts, split: &Split, rows: usize, collection: &Collection, tuning: &Tuning) -> f64 {
    scoring(model, split, rows) + 1.7 * tuning.steps.0 as f64 * rows as f64 * pass(model, split, collection.blocks.0)
}
