//! The part of a defence that changes texts before the model reads them.

use crate::program::{Running, Supervisor};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_methods::command::Conversation;
use prefixlab_methods::defences::{Vocabulary, encodings::Clusters, normalise, simplify, spellcheck::Corrector};
use prefixlab_methods::wordnet::WordNet;
use prefixlab_sweep::guard::{Front, Guard};
use prefixlab_sweep::job::{FILE, WORDS, numbered};
use serde::Deserialize;
use serde_json::json;
use std::cell::RefCell;

/// Gives an input's bytes by its name.
pub type Inputs<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>>;
/// A program gets so many texts on one line.
const TEXTS_AT_A_TIME: usize = 256;

pub fn vocabulary(guard: &Guard, inputs: Inputs) -> Result<Vocabulary> {
    Ok(Vocabulary::new(if guard.needs_words() { serde_json::from_slice(&inputs(WORDS)?)? } else { Default::default() }))
}

/// A defence's text front ends.
pub struct Fronts<'a>(Vec<Stage<'a>>);

enum Stage<'a> {
    Each(Box<dyn Fn(&str) -> String + 'a>),
    Program(RefCell<Option<Running<'a>>>),
}

impl<'a> Fronts<'a> {
    pub fn start(
        fronts: &[Front],
        vocabulary: &'a Vocabulary,
        inputs: Inputs,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Fronts<'a>> {
        let stage = |(place, front): (usize, &Front)| {
            Ok(Stage::Each(match *front {
                Front::Normalise { look_alikes: false } => Box::new(normalise::without_accents),
                Front::Normalise { look_alikes: true } => Box::new(normalise::without_look_alikes),
                Front::Simplify(rare) => {
                    // Unpacked now, so that its time counts as loading.
                    WordNet::embedded();
                    Box::new(move |text| simplify::simplified(text, vocabulary, rare))
                }
                Front::Spellcheck(backoff) => {
                    let corrector = Corrector::new(vocabulary, backoff);
                    Box::new(move |text| corrector.correct(text))
                }
                Front::Encodings => {
                    let clusters = Clusters::new(vocabulary);
                    Box::new(move |text| clusters.encode(text))
                }
                Front::Command(ref program) => {
                    let files: Vec<_> =
                        (0..program.files.len()).map(|index| inputs(&numbered(FILE, &[place, index]))).try_collect()?;
                    return Ok(Stage::Program(RefCell::new(Some(Running::start(program, &files, supervisor)?))));
                }
            }))
        };
        fronts.iter().enumerate().map(stage).collect::<Result<_>>().map(Fronts)
    }

    /// Every text of every row goes through, since a defender does not know which was attacked.
    pub fn apply(&self, rows: Vec<Vec<String>>) -> Result<Vec<Vec<String>>> {
        let (width, mut texts) = (rows.first().map_or(1, Vec::len), rows.into_iter().flatten().collect_vec());
        for stage in &self.0 {
            texts = match stage {
                Stage::Each(change) => texts.iter().map(|text| change(text)).collect(),
                Stage::Program(slot) => {
                    let mut program = slot.take().context("the defence's program has ended")?;
                    match texts.chunks(TEXTS_AT_A_TIME).map(|some| exchange(&mut program, some)).flatten_ok().collect()
                    {
                        Ok(changed) => (changed, slot.replace(Some(program))).0,
                        failure => program.finish(failure)?,
                    }
                }
            };
        }
        Ok(texts.chunks(width).map(Vec::from).collect())
    }
}

fn exchange(program: &mut Running, texts: &[String]) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Answer {
        texts: Vec<String>,
    }
    program.made_progress();
    program.say(json!({ "texts": texts }).to_string());
    let line = program.hear()?;
    let answer = serde_json::from_str::<Answer>(&line).ok();
    let answer = answer.with_context(|| {
        format!(r#"the program printed {:?}; each line must be {{"texts": […]}}"#, format!("{line:.200}"))
    })?;
    ensure!(
        answer.texts.len() == texts.len(),
        "the program gave {} texts for {}; give one for each",
        answer.texts.len(),
        texts.len()
    );
    Ok(answer.texts)
}
