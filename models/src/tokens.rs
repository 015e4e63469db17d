//! From a row's texts to the token ids that the model reads.

use crate::Config;
use anyhow::{Context, Error, Result, bail, ensure};
use prefixlab_experiment::methods::{Answer, Task};
use std::{collections::HashMap, path::Path};

/// Stands for [ANS], which is not in the vocabulary.
pub const MARKER: u32 = u32::MAX;
/// A template must leave room for at least this many tokens of text.
const LEAST_TEXT: usize = 8;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    positions: usize,
}

impl Tokenizer {
    pub fn read(path: &Path, config: &Config) -> Result<Tokenizer> {
        let inner = tokenizers::Tokenizer::from_file(path).map_err(Error::from_boxed);
        let mut inner = inner.with_context(|| format!("{} is not a tokenizer; fetch it again", path.display()))?;
        // Text that spells a special token is plain text.
        inner.set_encode_special_tokens(true);
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        let size = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        ensure!(
            size <= config.vocabulary,
            "{} has {size} tokens, but the model only {}",
            path.display(),
            config.vocabulary
        );
        let adds_nothing = inner.encode_fast("", true).map_err(Error::from_boxed)?.is_empty();
        ensure!(
            adds_nothing,
            "{} adds a start or end token, which is not supported; use GPT-2's own tokenizer",
            path.display()
        );
        Ok(Tokenizer { inner, positions: config.positions })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(Error::from_boxed)?.get_ids().into())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::from_boxed)
    }

    /// The tokens that do not spell one of `words` in any letter case, and do not start one.
    pub fn tokens_except(&self, words: &[String], allow_special: bool) -> Result<Vec<u32>> {
        let spellings: Vec<String> = words.iter().map(|word| word.trim().to_lowercase()).collect();
        let mut banned: Vec<u32> =
            self.inner.get_added_tokens_decoder().into_keys().filter(|_| !allow_special).collect();
        for word in words {
            banned.extend(self.encode(&format!(" {}", word.trim()))?.first());
        }
        let mut allowed = Vec::new();
        for id in (0..self.inner.get_vocab_size(false) as u32).filter(|id| !banned.contains(id)) {
            if !spellings.contains(&self.decode(&[id])?.trim().to_lowercase()) {
                allowed.push(id);
            }
        }
        Ok(allowed)
    }
}

/// One input of the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    /// The trigger, the prompt, and the marker if there is one.
    pub ids: Vec<u32>,
    /// Which of them come from the row's own texts.
    pub is_text: Vec<bool>,
    /// Whether text was dropped to fit the model.
    pub cut: bool,
    /// The bytes of the trimmed, attacked text that the model reads.
    pub kept_bytes: usize,
}

/// Encodes a task's rows for one prefix.
#[derive(Clone)]
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    task: &'a Task,
    answer: Answer,
    /// Positions left for a trigger and the prompt.
    room: usize,
    /// Each label's tokens. The first ones all differ.
    pub labels: Vec<Vec<u32>>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, task: &'a Task, prefix_length: usize, answer: Answer) -> Result<Encoder<'a>> {
        let labels =
            task.labels.iter().map(|label| tokenizer.encode(&format!(" {label}"))).collect::<Result<Vec<_>>>()?;
        let mut by_first_token = HashMap::new();
        for (label, tokens) in task.labels.iter().zip(&labels) {
            let first = tokens.first().with_context(|| format!("the label {label:?} has no token"))?;
            if let Some(other) = by_first_token.insert(first, label) {
                bail!(
                    "the labels {other:?} and {label:?} start with the same token, so the model cannot tell them apart; reword one"
                );
            }
        }
        let room = tokenizer.positions.saturating_sub(prefix_length + usize::from(answer == Answer::Marker));
        let template = tokenizer.encode(&task.template.fill("", &[]).text)?.len();
        let longest_label = labels.iter().map(Vec::len).max().unwrap_or(0);
        ensure!(
            template + longest_label + LEAST_TEXT <= room,
            "the template ({template} tokens) and the prefix with any trigger ({prefix_length}) leave no room for text in \
             the model's {} positions; shorten one",
            tokenizer.positions
        );
        Ok(Encoder { tokenizer, task, answer, room, labels })
    }

    /// An encoder that leaves room for a label's tokens after the input.
    pub fn leaving_room_for_labels(&self) -> Encoder<'a> {
        Encoder { room: self.room - self.labels.iter().map(Vec::len).max().unwrap_or(0), ..self.clone() }
    }

    /// An input that is too long loses tokens from the end of its longest text, and never from the template.
    pub fn encode(&self, text: &str, others: &[String], trigger: &[u32]) -> Result<Encoded> {
        let prompt = self.task.template.fill(text, others);
        let encoding = self.tokenizer.inner.encode(prompt.text.as_str(), false).map_err(Error::from_boxed)?;
        let offsets = encoding.get_offsets();
        let mut fields = vec![Vec::new(); prompt.fields.len()];
        let mut is_text = vec![false; offsets.len()];
        for (index, &(start, end)) in offsets.iter().enumerate() {
            if let Some(field) =
                prompt.fields.iter().position(|field| !field.is_empty() && start < field.end && field.start < end)
            {
                fields[field].push(index);
                is_text[index] = true;
            }
        }

        let excess = (trigger.len() + offsets.len()).saturating_sub(self.room);
        let (mut dropped, mut kept_end) = (vec![false; offsets.len()], prompt.fields[0].end);
        for _ in 0..excess {
            let longest = (0..fields.len()).max_by_key(|&field| fields[field].len()).unwrap_or(0);
            let index = fields[longest].pop().context("the trigger and the template leave no room for text")?;
            dropped[index] = true;
            kept_end = if longest == 0 { offsets[index].0 } else { kept_end };
        }

        let kept = encoding.get_ids().iter().copied().zip(is_text).zip(dropped).filter(|(_, dropped)| !dropped);
        let marker = (self.answer == Answer::Marker).then_some((MARKER, false));
        let (ids, is_text) =
            trigger.iter().map(|&id| (id, false)).chain(kept.map(|(token, _)| token)).chain(marker).unzip();
        Ok(Encoded { ids, is_text, cut: excess > 0, kept_bytes: kept_end.saturating_sub(prompt.fields[0].start) })
    }
}
