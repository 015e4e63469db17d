//! The user's own defence: a program that is handed texts, and gives other texts or its own probabilities for them.

use super::{Defence, Part, Setup, layer};
use crate::prelude::*;
use crate::program::{CommandKeys, Running};
use prefixlab_core::random::{Stream, stream};
use prefixlab_core::task::PromptFormat;
use rand::RngExt;
use serde_json::json;
use std::cell::RefCell;

const ROWS_ON_A_LINE: usize = 256;
const LINES: &str = r#"{"texts": […]}, {"queries": […]} or {"probabilities": [[…], …]}"#;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Command {
    #[serde(flatten)]
    keys: CommandKeys,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    seed: Option<u64>,
}

impl Defence for Command {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Vec<Part<'a>>> {
        let (program, random) =
            (Running::start(self.keys.program()?, cx)?, stream(self.seed.unwrap_or(0), "defence", &[]));
        layer(Conversation { program: Some(program).into(), random: random.into(), task: victim.task })
    }

    fn read(keys: crate::keys::Keys) -> Result<Command> {
        Ok(Command { keys: keys.last_group()?, seed: None })
    }

    fn prepare(&mut self, site: &mut Site, _: &mut Setup) -> Result<()> {
        self.seed = Some(site.origin.seed);
        self.keys.gather("defence", site.graph)
    }

    fn runs_a_program(&self) -> bool {
        true
    }
}

/// What the program may print. A row's texts stand one after another.
#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    /// Its verdicts on the rows.
    Probabilities { probabilities: Vec<Vec<f32>> },
    /// Any rows, whose probabilities it is sent.
    Queries { queries: Vec<String> },
    /// The rows as the model is to read them.
    Texts { texts: Vec<String> },
}

struct Conversation<'a> {
    program: RefCell<Option<Running<'a>>>,
    /// Gives each line a seed of its own.
    random: RefCell<Stream>,
    task: &'a PromptFormat,
}

impl Layer for Conversation<'_> {
    fn score(&self, queries: Vec<Query>, inner: &dyn Scorer, progress: Progress) -> Result<Vec<Answer>> {
        let mut program = self.program.take().context("the defence's program has ended")?;
        let (mut answers, mut handed_on) = (Vec::new(), Vec::new());
        for rows in queries.chunks(ROWS_ON_A_LINE) {
            match self.exchange(&mut program, rows, inner, &|_| progress(0.0), &mut handed_on) {
                Ok(some) => answers.extend(some),
                failure => return program.finish(failure).map(|_| Vec::new()),
            }
        }
        self.program.replace(Some(program));
        // In one call, since what stands behind may cut them into batches.
        let mut scored = inner.score(handed_on, progress)?.into_iter();
        Ok(answers.into_iter().filter_map(|own| own.or_else(|| scored.next())).collect())
    }
}

impl Conversation<'_> {
    /// The program's own answer for each row, or `None` where it adds the row to `handed_on`.
    fn exchange(
        &self,
        program: &mut Running,
        rows: &[Query],
        inner: &dyn Scorer,
        progress: Progress,
        handed_on: &mut Vec<Query>,
    ) -> Result<Vec<Option<Answer>>> {
        let (fields, labels) = (self.task.template.fields().len(), &self.task.labels);
        let (texts, seed) =
            (rows.iter().flat_map(|row| &row.texts).collect_vec(), self.random.borrow_mut().random::<u32>());
        program.say(json!({ "texts": texts, "fields": fields, "labels": labels, "seed": seed }));
        loop {
            program.made_progress();
            match program.hear(LINES)? {
                Line::Texts { texts: new } => {
                    ensure!(
                        new.len() == texts.len(),
                        "the program gave {} texts for {}; give one for each",
                        new.len(),
                        texts.len()
                    );
                    handed_on.extend(
                        rows.iter()
                            .zip(new.chunks(fields))
                            .map(|(row, texts)| Query { texts: texts.into(), ..row.clone() }),
                    );
                    return Ok(vec![None; rows.len()]);
                }
                _ if inner.depends_on_row() => anyhow::bail!(
                    "a program before a robust prefix, or before robust encodings' training, can only give texts; use `fixed-robust-prefix`"
                ),
                Line::Queries { queries } => {
                    ensure!(
                        queries.len() % fields == 0,
                        "the program asked about {} texts, but each row has {fields}",
                        queries.len()
                    );
                    let queries = queries.chunks(fields).map(|texts| Query { texts: texts.into(), ..Query::default() });
                    let answers = inner.score(queries.collect(), progress)?;
                    program.say(json!({ "probabilities": answers.iter().map(|it| &it.probabilities).collect_vec() }));
                }
                Line::Probabilities { probabilities } => {
                    ensure!(
                        probabilities.len() == rows.len(),
                        "the program gave {} lists of probabilities for {} rows; give one for each",
                        probabilities.len(),
                        rows.len()
                    );
                    return rows
                        .iter()
                        .zip(probabilities)
                        .map(|(row, shares)| own_answer(row, shares, labels.len()).map(Some))
                        .collect();
                }
            }
        }
    }
}

/// Counts of votes will do, since the shares are scaled to a sum of 1.
fn own_answer(row: &Query, shares: Vec<f32>, labels: usize) -> Result<Answer> {
    let sum: f32 = shares.iter().sum();
    ensure!(
        shares.len() == labels && shares.iter().all(|&share| share >= 0.0) && sum.is_normal(),
        "the program gave the probabilities {shares:?}; give one for each of the {labels} labels, none below 0 and not all 0"
    );
    Ok(Answer {
        probabilities: shares.iter().map(|share| share / sum).collect(),
        texts: row.texts.clone(),
        ..Answer::default()
    })
}
