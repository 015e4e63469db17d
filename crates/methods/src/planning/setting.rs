//! One model on one task: what all the jobs below it have in common.

use crate::model::{Bytes, ModelInput, Prefix, VictimInput};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::plan::{Description, Role};
use prefixlab_core::rows::Example;
use prefixlab_core::spec::Artifact;
use prefixlab_core::task::PromptFormat;
use prefixlab_data::keys::TaskKeys;
use prefixlab_models::{ModelFacts, ModelFiles};

/// So many evenly spaced rows give the mean count of tokens, and so many of those with most bytes the longest.
const ROWS_TOKENIZED: usize = 32;
const LONGEST_TOKENIZED: usize = 4;
const ROWS_MEASURED: usize = 10_000;
const BYTES_PER_TOKEN: f64 = 4.6;
/// GPT-2's longest input, past which text is cut.
const MAX_TOKENS: f64 = 1024.0;

pub struct Setting<'a> {
    pub model: &'a dyn ModelFiles,
    pub data: &'a TaskData<'a>,
    pub pack_tokens: Option<usize>,
    /// Among the sweep's prefixes.
    pub longest_prefix: usize,
    /// Of the training, dev and test rows. A split that the task lacks has none.
    pub tokens: [Tokens; 3],
    pub reads_whole_labels: bool,
}

pub struct TaskData<'a> {
    pub name: &'a str,
    pub keys: &'a TaskKeys,
    pub task: PromptFormat,
    pub data_seed: u64,
    pub description: Description,
    pub train: Option<Split>,
    pub dev: Option<Split>,
    pub test: Split,
}

pub struct Split {
    /// Of its file, for messages.
    pub name: String,
    pub rows_in_file: usize,
    pub examples: Vec<Example>,
    pub whole: Artifact<Vec<Example>>,
    pub lengths: Lengths,
}

impl TaskData<'_> {
    pub fn train(&self) -> Result<&Split> {
        self.train.as_ref().with_context(|| self.lacks("train"))
    }

    pub fn dev(&self) -> Result<&Split> {
        self.dev.as_ref().with_context(|| self.lacks("dev"))
    }

    pub fn split(&self, role: Role) -> Result<&Split> {
        if role == Role::Dev { self.dev() } else { Ok(&self.test) }
    }

    fn lacks(&self, split: &str) -> String {
        format!("this needs {split} rows; add `{split} = \"FILE\"` to [tasks.{}]", self.name)
    }
}

impl<'a> Setting<'a> {
    pub fn new(
        model: &'a dyn ModelFiles,
        data: &'a TaskData,
        pack_tokens: Option<usize>,
        longest_prefix: usize,
    ) -> Setting<'a> {
        // A task that the model cannot read is refused later, where the message can name the table at fault.
        let tokens = [data.train.as_ref(), data.dev.as_ref(), Some(&data.test)].map(|split| {
            split.and_then(|split| Tokens::of(model, &data.task, &split.examples).ok()).unwrap_or_default()
        });
        let reads_whole_labels = model.reads_whole_labels(&data.task).unwrap_or(false);
        Setting { model, data, pack_tokens, longest_prefix, tokens, reads_whole_labels }
    }

    pub fn facts(&self) -> &ModelFacts {
        self.model.facts()
    }

    pub fn model_input(&self) -> ModelInput {
        let ModelFacts { config, tokenizer, weights, .. } = self.facts();
        let weights = weights.iter().copied().map(Artifact::<Bytes>::from).collect();
        let pack_tokens = self.pack_tokens.and_then(std::num::NonZeroUsize::new);
        ModelInput { config: (*config).into(), tokenizer: (*tokenizer).into(), weights, pack_tokens }
    }

    pub fn victim(&self, prefix: Artifact<Prefix>) -> VictimInput {
        VictimInput { model: self.model_input(), task: self.data.task.clone(), prefix }
    }
}

/// The tokens in a split's inputs, as one model reads them. Memory follows from these.
#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub rows: usize,
    pub mean: usize,
    pub longest: usize,
}

impl Tokens {
    fn of(model: &dyn ModelFiles, task: &PromptFormat, examples: &[Example]) -> Result<Tokens> {
        let bytes = |example: &&Example| example.text.len() + example.others.iter().map(String::len).sum::<usize>();
        let spaced = examples.iter().step_by(examples.len().div_ceil(ROWS_TOKENIZED).max(1)).collect_vec();
        let longest = examples.iter().k_largest_by_key(LONGEST_TOKENIZED, bytes).collect_vec();
        let (spaced, longest) = (model.count_tokens(task, &spaced)?, model.count_tokens(task, &longest)?);
        Ok(Tokens {
            rows: examples.len(),
            mean: spaced.iter().sum::<usize>().div_ceil(spaced.len().max(1)),
            longest: spaced.into_iter().chain(longest).max().unwrap_or(0),
        })
    }
}

/// Means over a split's rows, guessed from their bytes. Cost follows from these.
#[derive(Default)]
pub struct Lengths {
    /// The tokens in a prompt, in its attacked text, and before that text.
    pub prompt: f64,
    pub attacked: f64,
    pub before: f64,
    /// In the attacked text.
    pub words: f64,
    /// What scoring a row adds to its prompt, where labels are read whole.
    pub label_tokens: f64,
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
