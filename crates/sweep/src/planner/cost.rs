//! Estimates of each job's floating-point operations. They order the queue and predict the time; no result depends
//! on them.

use super::{ModelFacts, setting::Split};
use crate::guard::{Changes, Threats};
use crate::job::{Attack, Search};
use crate::methods::{Profile, TriggerSearch};
use itertools::Itertools;
use prefixlab_core::rows::Example;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Training;
use prefixlab_core::tuning::{Collection, Tuning};

const ROWS_MEASURED: usize = 10_000;
const BYTES_PER_TOKEN: f64 = 4.6;
/// GPT-2's longest input, past which text is cut.
const MAX_TOKENS: f64 = 1024.0;
/// The share of a query's tokens that come after the edit, and so must be computed.
const AFTER_THE_EDIT: f64 = 0.7;
/// Of the tokens before the attacked text, such as a premise, the share that a query finds computed already.
const BEFORE_THE_TEXT: f64 = 0.65;
/// The tokens that VIPER's accents add for each token of a text.
const ADDED_BY_DISGUISE: f64 = 2.3;

/// Means over a split's rows.
#[derive(Default)]
pub struct Lengths {
    /// The tokens in a prompt, in its attacked text, and before that text.
    prompt: f64,
    attacked: f64,
    before: f64,
    /// In the attacked text.
    words: f64,
    /// What scoring a row adds to its prompt, where labels are read whole.
    label_tokens: f64,
}

impl Lengths {
    pub fn of(task: &PromptFormat, examples: &[Example]) -> Lengths {
        let most = task.max_tokens.map_or(MAX_TOKENS, |most| most as f64);
        let some = examples.iter().step_by(examples.len().div_ceil(ROWS_MEASURED).max(1));
        let (share, blank) = ((some.len() as f64).recip(), task.template.fill("", &[]));
        let start = blank.fields[0].start;
        let mut means = Lengths { label_tokens: label_tokens(task), ..Lengths::default() };
        for example in some {
            let texts = [&example.text].into_iter().chain(&example.others).map(|text| tokens(text).min(most));
            let texts = texts.collect_vec();
            let earlier = texts.iter().zip(&blank.fields).filter(|(_, place)| place.start < start);
            let prompt = (texts.iter().sum::<f64>() + tokens(&blank.text) + 1.0).min(MAX_TOKENS);
            means.prompt += share * prompt;
            means.attacked += share * texts[0];
            means.before += share * (tokens(&blank.text[..start]) + earlier.map(|it| it.0).sum::<f64>()).min(prompt);
            means.words += share * (example.text.split_whitespace().count() as f64).min(most);
        }
        means
    }

    /// How many times as long as the clean prompt an attack's prompts are.
    pub fn growth_under(&self, attack: &Attack) -> f64 {
        match attack {
            Attack::Search { search: Search::Viper { .. }, .. } => {
                1.0 + ADDED_BY_DISGUISE * self.attacked / self.prompt
            }
            _ => 1.0,
        }
    }
}

/// GPT-2 spells most other scripts nearly byte by byte.
fn tokens(text: &str) -> f64 {
    text.bytes().map(|byte| if byte.is_ascii() { BYTES_PER_TOKEN.recip() } else { 0.7 }).sum()
}

/// Labels that start alike are each fed after the prompt, and every such token also goes through the vocabulary.
fn label_tokens(task: &PromptFormat) -> f64 {
    let words = || task.labels.iter().map(|label| label.split(|c: char| !c.is_alphanumeric()));
    if words().map(|mut words| words.next()).all_unique() { 0.0 } else { 0.8 * words().flatten().count() as f64 }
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

/// The counts are means over successes, failures and skipped rows of film reviews.
pub fn attack(model: &ModelFacts, split: &Split, rows: usize, attack: &Attack) -> f64 {
    let Attack::Search { search, max_queries } = attack else { return scoring(model, split, rows) };
    let Lengths { prompt, before, words, .. } = split.lengths;
    let (queries, after_the_edit) = match search {
        Search::TextBugger { .. } => (1.3 * words, AFTER_THE_EDIT),
        Search::Pwws(pwws) if pwws.profile == Profile::Paper => (5.0 * words, AFTER_THE_EDIT),
        Search::Pwws(_) | Search::Command { .. } => (3.0 * words, AFTER_THE_EDIT),
        Search::Verify(Threats { changes: Changes::Typos, .. }) => (60.0 * words, AFTER_THE_EDIT),
        Search::Verify(_) => (2.0 * words, AFTER_THE_EDIT),
        Search::Viper { .. } => (10.0, 1.0),
        Search::Rewrite => (4.0, 1.0),
    };
    let computed = after_the_edit * (split.lengths.growth_under(attack) - BEFORE_THE_TEXT * before / prompt);
    scoring(model, split, rows) * queries.min(max_queries.map_or(f64::MAX, |most| most as f64)) * computed
}

/// Most searches that may stop early do so after their second epoch.
pub fn trigger_search(model: &ModelFacts, train: &Split, search: &TriggerSearch, rows: usize, dev_rows: usize) -> f64 {
    let passes_per_row = search.length as f64 * search.beam as f64 * (2.0 + 0.8 * search.candidates as f64);
    let epoch = passes_per_row * scoring(model, train, rows) + search.beam as f64 * scoring(model, train, dev_rows);
    (if search.profile == Profile::Paper { search.epochs } else { search.epochs.min(2) }) as f64 * epoch
}

pub fn robust_tuning(model: &ModelFacts, split: &Split, rows: usize, collection: &Collection, tuning: &Tuning) -> f64 {
    scoring(model, split, rows) + 1.7 * tuning.steps.0 as f64 * rows as f64 * pass(model, split, collection.blocks.0)
}
