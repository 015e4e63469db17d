//! Texts in, probabilities out. A prefix is a scorer, a defence wraps one, and an attack queries one.

pub mod tuner;

use crate::Progress;
use crate::model::Victim;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::{Position, Scored};
use prefixlab_models::{Encoded, Tokenizer};
use std::collections::HashMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    /// The row that asks.
    pub row: u32,
    /// The field that attacks change, and then the others.
    pub texts: Vec<String>,
    pub trigger: Vec<u32>,
    pub position: Position,
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub probabilities: Vec<f32>,
    /// The texts as they reached whatever gave the answer.
    pub texts: Vec<String>,
    /// Whether that was the model, reading them once.
    pub is_direct: bool,
    /// Whether text was dropped to fit the model.
    pub cut: bool,
    /// Rows of one batch shared their test-time tuning.
    pub batch: Option<usize>,
}

pub trait Scorer {
    /// One answer for each query.
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>>;

    /// Whether the same texts may get another answer in another row.
    fn depends_on_row(&self) -> bool {
        false
    }
}

/// A defence that stands in front of a scorer. It may change the texts, ask about as many as it likes, and answer as it
/// sees fit.
pub trait Layer {
    fn score(&self, queries: Vec<Query>, inner: &dyn Scorer, progress: Progress) -> Result<Vec<Answer>>;
}

/// Every text of a row is changed, since a defender does not know which was attacked.
impl<F: Fn(&str) -> String> Layer for F {
    fn score(&self, mut queries: Vec<Query>, inner: &dyn Scorer, progress: Progress) -> Result<Vec<Answer>> {
        queries.iter_mut().flat_map(|query| &mut query.texts).for_each(|text| *text = self(text));
        inner.score(queries, progress)
    }
}

impl Query {
    /// The row as it now stands, attacked or not.
    pub fn of(row: &Scored) -> Query {
        let position = row.attack.as_ref().map(|attack| attack.position).unwrap_or_default();
        Query { trigger: row.trigger().into(), position, ..Query::with_text(row, row.text().into()) }
    }

    pub fn with_text(row: &Scored, text: String) -> Query {
        let texts = [text].into_iter().chain(row.example.others.iter().cloned()).collect();
        Query { row: row.example.row, texts, ..Query::default() }
    }

    /// Writes the trigger into the text, which is how a defender would meet it.
    pub fn spell_trigger(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let (ids, Some(text)) = (std::mem::take(&mut self.trigger), self.texts.first_mut()) else { return Ok(()) };
        if !ids.is_empty() {
            let (whole, trigger) = (text.trim(), tokenizer.decode(&ids)?);
            let spaces = whole.match_indices(char::is_whitespace).map(|(at, _)| at).collect_vec();
            *text = match (self.position, spaces.get(spaces.len() / 2)) {
                (Position::Start, _) => format!("{} {whole}", trigger.trim()),
                (Position::Middle, Some(&at)) => format!("{}{trigger}{}", &whole[..at], &whole[at..]),
                _ => format!("{whole}{trigger}"),
            };
        }
        Ok(())
    }
}

impl Answer {
    /// The mean of several answers about `texts`.
    pub fn mean(texts: Vec<String>, answers: &[Answer]) -> Answer {
        let mean = |class: usize| answers.iter().map(|it| it.probabilities[class]).sum::<f32>() / answers.len() as f32;
        let probabilities = (0..answers.first().map_or(0, |first| first.probabilities.len())).map(mean).collect();
        Answer { probabilities, texts, cut: answers.iter().any(|it| it.cut), ..Answer::default() }
    }

    /// Becomes the verdict on a row.
    pub fn put(self, row: &mut Scored) {
        row.defended_text = self.texts.into_iter().next().filter(|text| text != row.text());
        (row.probabilities, row.cut, row.batch) = (self.probabilities, row.cut || self.cut, self.batch);
    }
}

impl Victim<'_> {
    pub fn encode(&self, query: &Query) -> Result<Encoded> {
        let (text, others) = query.texts.split_first().map_or(("", &[][..]), |(text, others)| (text, others));
        let mut input = self.prompter.encode(text, others, &query.trigger)?;
        input.place_trigger(query.position);
        Ok(input)
    }

    pub fn encode_all(&self, queries: &[Query]) -> Result<Vec<Encoded>> {
        queries.iter().map(|query| self.encode(query)).collect()
    }
}

impl Scorer for Victim<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        let inputs = self.encode_all(&queries)?;
        Ok(direct_answers(queries, &inputs, self.model.probabilities(&inputs, progress)?))
    }
}

fn direct_answers(queries: Vec<Query>, inputs: &[Encoded], probabilities: Vec<Vec<f32>>) -> Vec<Answer> {
    let answer = |(query, input, probabilities): (Query, &Encoded, _)| Answer {
        probabilities,
        texts: query.texts,
        is_direct: true,
        cut: input.cut,
        batch: None,
    };
    itertools::izip!(queries, inputs, probabilities).map(answer).collect()
}

/// Asks once about texts that come several times, as they do once a defence has corrected them.
pub struct Distinct<'a>(pub &'a dyn Scorer);

impl Scorer for Distinct<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        let distinct = queries.iter().unique_by(|query| &query.texts).collect_vec();
        let answers = self.0.score(distinct.iter().copied().cloned().collect(), progress)?;
        let answers: HashMap<_, _> = distinct.iter().map(|query| &query.texts).zip(answers).collect();
        Ok(queries.iter().map(|query| answers[&query.texts].clone()).collect())
    }
}

/// Gives no probabilities, only the texts that reach it.
pub struct Echo;

impl Scorer for Echo {
    fn score(&self, queries: Vec<Query>, _: Progress) -> Result<Vec<Answer>> {
        Ok(queries
            .into_iter()
            .map(|query| Answer { texts: query.texts, is_direct: true, ..Answer::default() })
            .collect())
    }

    /// What takes the texts from here may tune on them together.
    fn depends_on_row(&self) -> bool {
        true
    }
}
