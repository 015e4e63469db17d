//! A job's prefix on its model and task: texts in, probabilities out.

use super::Job;
use crate::loaded::Loaded;
use anyhow::{Result, ensure};
use prefixlab_core::records::Prediction;
use prefixlab_core::rows::{Distance, Example, Remark, Scored};
use prefixlab_core::task::PromptFormat;
use prefixlab_engine::classifier::{Classifier, Labelled};
use prefixlab_engine::prefix::Prefix;
use prefixlab_methods::distance;
use prefixlab_methods::pool::{self, Progress, Query};
use prefixlab_models::{Encoded, PrefixFile, Prompter};
use prefixlab_sweep::job::{PREFIX, SCORED};

pub struct Victim<'a> {
    pub loaded: &'a Loaded,
    pub task: &'a PromptFormat,
    pub prefix: Prefix,
    pub encoder: Prompter<'a>,
    pub classifier: Classifier<'a>,
}

impl<'a> Victim<'a> {
    pub fn of<'j: 'a>(job: &Job<'j>, task: &'a PromptFormat) -> Result<Victim<'a>> {
        Victim::new(job.loaded()?, task, &job.bytes(PREFIX)?)
    }

    pub fn new(loaded: &'a Loaded, task: &'a PromptFormat, prefix: &[u8]) -> Result<Victim<'a>> {
        let file = PrefixFile::parse(prefix, &loaded.model.config, loaded.weights())?;
        let encoder = Prompter::new(&loaded.tokenizer, task, file.length, file.answer)?;
        let classifier = Classifier::new(&loaded.model, &encoder.labels);
        Ok(Victim { loaded, task, prefix: Prefix::new(&file, &loaded.model), encoder, classifier })
    }

    /// The row as it now stands, attacked or not.
    pub fn encode(&self, row: &Scored) -> Result<Encoded> {
        self.encode_as(row, row.text(), &row.example.others)
    }

    /// The same with other texts in its place.
    pub fn encode_as(&self, row: &Scored, text: &str, others: &[String]) -> Result<Encoded> {
        let mut input = self.encoder.encode(text, others, row.trigger())?;
        input.place_trigger(row.attack.as_ref().map(|attack| attack.position).unwrap_or_default());
        Ok(input)
    }

    /// Gives the rows new probabilities.
    pub fn score(&self, rows: Vec<&mut Scored>, job: &Job) -> Result<()> {
        let inputs = rows.iter().map(|row| self.encode(row)).collect::<Result<Vec<_>>>()?;
        let probabilities = self.probabilities(&inputs, job, &|share| job.attempt.advance(share))?;
        for ((row, input), probabilities) in rows.into_iter().zip(inputs).zip(probabilities) {
            (row.probabilities, row.cut) = (probabilities, input.cut);
        }
        Ok(())
    }

    fn probabilities(&self, inputs: &[Encoded], job: &Job, progress: Progress) -> Result<Vec<Vec<f32>>> {
        job.in_model(|| self.classifier.probabilities(&self.prefix, inputs, progress))
    }

    /// The start of `text` that the model reads when it stands in `row`. What lies past the cut cannot move it.
    pub fn read_part<'t>(&self, text: &'t str, row: &Scored) -> Result<&'t str> {
        let input = self.encoder.encode(text, &row.example.others, row.trigger())?;
        Ok(if input.cut { &text[..text.len() - text.trim_start().len() + input.kept_bytes] } else { text })
    }

    fn distance(&self, row: &Scored) -> Result<Option<Distance>> {
        let Some(attack) = row.attack.as_ref().filter(|attack| attack.trigger.is_empty()) else { return Ok(None) };
        let lists_edits = !attack.edits.is_empty() || attack.remark == Some(Remark::FormatOnly);
        let (clean, kept) = (self.read_part(&row.example.text, row)?, self.read_part(&attack.text, row)?);
        let read = clean.chars().count();
        let edits = attack.edits.iter().filter(|edit| edit.at < read).count();
        Ok(Some(distance::between(clean, kept, lists_edits.then_some(edits))))
    }

    /// Hands the rows on to later jobs, and to the database.
    pub fn deliver(&self, rows: &[Scored], job: &mut Job) -> Result<()> {
        for row in rows {
            let (example, attack, predicted) = (&row.example, row.attack.as_ref(), row.predicted());
            let trigger = (!row.trigger().is_empty()).then(|| self.loaded.tokenizer.decode(row.trigger()));
            job.report.predictions.push(Prediction {
                row: example.row,
                label: self.task.labels[example.label].clone(),
                predicted: self.task.labels[predicted].clone(),
                confidence: row.probabilities[predicted],
                clean_text: example.text.clone(),
                text: (row.text() != example.text).then(|| row.text().into()),
                defended_text: None,
                trigger: trigger.transpose()?,
                status: attack.map(|attack| attack.status),
                queries: attack.map(|attack| attack.queries),
                edits: attack.map_or(Vec::new(), |attack| attack.edits.clone()),
                cut: row.cut,
                remark: attack.and_then(|attack| attack.remark),
                distance: self.distance(row)?,
                batch: None,
            });
        }
        job.output_json(SCORED, &rows);
        Ok(())
    }
}

/// The victim as a search sees it.
pub struct Queried<'a>(pub &'a Victim<'a>, pub &'a Job<'a>);

impl pool::Victim for Queried<'_> {
    fn probabilities(&mut self, queries: &[Query], progress: Progress) -> Result<Vec<Vec<f32>>> {
        let Queried(victim, job) = self;
        let inputs = queries.iter().map(|query| victim.encoder.encode(&query.text, query.others, &[]));
        victim.probabilities(&inputs.collect::<Result<Vec<_>>>()?, job, progress)
    }
}

pub fn labelled(encoder: &Prompter, examples: &[Example], trigger: &[u32]) -> Result<Vec<Labelled>> {
    ensure!(!examples.is_empty(), "the job was given no rows");
    let encode = |it: &Example| Ok(Labelled { input: encoder.encode(&it.text, &it.others, trigger)?, label: it.label });
    examples.iter().map(encode).collect()
}
