//! From a row's texts to the token ids that the model reads.

use crate::Config;
use anyhow::{Context, Error, Result, bail, ensure};
use prefixlab_core::rows::Position;
use prefixlab_core::task::{Answer, PromptFormat};
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use std::{ops::Range, path::Path};

/// Stands for [ANS], which is not in the vocabulary.
pub const MARKER: u32 = u32::MAX;
/// A template must leave room for at least this many tokens of text.
const LEAST_TEXT: usize = 8;

/// Whether some labels start with the same token, so that all their tokens must follow the input.
pub fn start_alike(labels: &[Vec<u32>]) -> bool {
    labels.iter().map(|tokens| tokens[0]).collect::<HashSet<_>>().len() < labels.len()
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    positions: usize,
    /// What it puts before every text, such as Llama's start token.
    start: Vec<u32>,
}

impl Tokenizer {
    pub fn read(path: &Path, config: &Config) -> Result<Tokenizer> {
        Tokenizer::parse(&std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?, path, config)
    }

    /// The file as transformers takes it. Llama 2's puts `▁` before every text, even one that starts with a space, and
    /// transformers replaces that step by one that does not.
    pub(crate) fn as_transformers_has_it(file: Vec<u8>) -> Vec<u8> {
        let adds_a_space =
            |json: &Value| json["normalizer"]["normalizers"][0] == json!({ "type": "Prepend", "prepend": "▁" });
        let json = memchr::memmem::find(&file, b"\"Prepend\"").and_then(|_| serde_json::from_slice(&file).ok());
        let Some(mut json) = json.filter(adds_a_space) else { return file };
        json["normalizer"] = Value::Null;
        json["pre_tokenizer"] =
            json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
        json.to_string().into()
    }

    pub(crate) fn parse(file: &[u8], path: &Path, config: &Config) -> Result<Tokenizer> {
        let inner = tokenizers::Tokenizer::from_bytes(file).map_err(Error::from_boxed);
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
        let probe = inner.encode("a", true).map_err(Error::from_boxed)?;
        let added = probe.get_ids().iter().zip(probe.get_sequence_ids()).take_while(|(_, sequence)| sequence.is_none());
        let start: Vec<u32> = added.map(|(&id, _)| id).collect();
        ensure!(
            start.iter().all(|&id| (id as usize) < config.vocabulary),
            "{} starts texts with a token that the model lacks",
            path.display()
        );
        Ok(Tokenizer { inner, positions: config.max_position_embeddings, start })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(Error::from_boxed)?.get_ids().into())
    }

    /// The byte at which each of a text's tokens starts.
    pub fn token_starts(&self, text: &str) -> Result<Vec<usize>> {
        Ok(self.inner.encode(text, false).map_err(Error::from_boxed)?.get_offsets().iter().map(|it| it.0).collect())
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
    /// The start token, the trigger, the prompt and the marker, of those that there are.
    pub ids: Vec<u32>,
    /// Where the trigger stands among them.
    pub trigger: Range<usize>,
    /// Which of them come from the row's own texts.
    pub is_text: Vec<bool>,
    /// Whether text was dropped to fit the model.
    pub cut: bool,
    /// The bytes of the trimmed, attacked text that the model reads.
    pub kept_bytes: usize,
}

/// An input and its gold class.
#[derive(Clone)]
pub struct Labelled {
    pub input: Encoded,
    pub label: usize,
}

impl Encoded {
    /// Moves the trigger from before the prompt into the row's own texts.
    pub fn place_trigger(&mut self, position: Position) {
        let text: Vec<usize> = (0..self.ids.len()).filter(|&place| self.is_text[place]).collect();
        let end = match position {
            Position::Start => None,
            Position::Middle => text.get(text.len() / 2).copied(),
            Position::End => text.last().map(|last| last + 1),
        };
        if let Some(end) = end {
            let Range { start, end: after } = self.trigger;
            self.ids[start..end].rotate_left(after - start);
            self.is_text[start..end].rotate_left(after - start);
            self.trigger = end - (after - start)..end;
        }
    }
}

/// Encodes a task's rows for one prefix.
#[derive(Clone)]
pub struct Prompter<'a> {
    tokenizer: &'a Tokenizer,
    task: &'a PromptFormat,
    answer: Answer,
    /// Positions left for a trigger and the prompt.
    room: usize,
    /// Each label's tokens.
    pub labels: Vec<Vec<u32>>,
}

impl<'a> Prompter<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        task: &'a PromptFormat,
        prefix_length: usize,
        answer: Answer,
    ) -> Result<Prompter<'a>> {
        let labels =
            task.labels.iter().map(|label| tokenizer.encode(&format!(" {label}"))).collect::<Result<Vec<_>>>()?;
        let mut by_tokens = HashMap::new();
        for (label, tokens) in task.labels.iter().zip(&labels) {
            ensure!(!tokens.is_empty(), "the label {label:?} has no token");
            if let Some(other) = by_tokens.insert(tokens, label) {
                bail!(
                    "the labels {other:?} and {label:?} have the same tokens, so the model cannot tell them apart; reword one"
                );
            }
        }
        let room = tokenizer
            .positions
            .saturating_sub(prefix_length + tokenizer.start.len() + usize::from(answer == Answer::Marker));
        let template = tokenizer.encode(&task.template.fill("", &[]).text)?.len();
        let longest_label = labels.iter().map(Vec::len).max().unwrap_or(0);
        ensure!(
            template + longest_label + LEAST_TEXT <= room,
            "the template ({template} tokens) and the prefix with any trigger ({prefix_length}) leave no room for text in \
             the model's {} positions; shorten one",
            tokenizer.positions
        );
        let encoder = Prompter { tokenizer, task, answer, room, labels };
        Ok(Prompter { room: room - if start_alike(&encoder.labels) { longest_label } else { 0 }, ..encoder })
    }

    /// An encoder that leaves room for a label's tokens after the input.
    pub fn leaving_room_for_labels(&self) -> Prompter<'a> {
        let longest = self.labels.iter().map(Vec::len).max().filter(|_| !start_alike(&self.labels));
        Prompter { room: self.room - longest.unwrap_or(0), ..self.clone() }
    }

    /// Each text is cut to the task's cap. An input that is still too long loses tokens from the end of its longest text,
    /// and never from the template.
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

        let (mut dropped, mut kept_end) = (vec![false; offsets.len()], prompt.fields[0].end);
        let mut length = trigger.len() + offsets.len();
        loop {
            let longest = (0..fields.len()).max_by_key(|&field| fields[field].len()).unwrap_or(0);
            if length <= self.room && self.task.max_tokens.is_none_or(|most| fields[longest].len() <= most) {
                break;
            }
            let index = fields[longest].pop().context("the trigger and the template leave no room for text")?;
            (dropped[index], length) = (true, length - 1);
            kept_end = if longest == 0 { offsets[index].0 } else { kept_end };
        }

        let (start, cut) = (&self.tokenizer.start, dropped.contains(&true));
        let kept = encoding.get_ids().iter().copied().zip(is_text).zip(dropped).filter(|(_, dropped)| !dropped);
        let marker = (self.answer == Answer::Marker).then_some((MARKER, false));
        let (ids, is_text) = start
            .iter()
            .chain(trigger)
            .map(|&id| (id, false))
            .chain(kept.map(|(token, _)| token))
            .chain(marker)
            .unzip();
        Ok(Encoded {
            ids,
            trigger: start.len()..start.len() + trigger.len(),
            is_text,
            cut,
            kept_bytes: kept_end.saturating_sub(prompt.fields[0].start),
        })
    }
}
