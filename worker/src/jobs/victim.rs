//! A job's prefix on its model and task: texts in, probabilities out.

use super::{Job, Loaded};
use anyhow::{Result, ensure};
use prefixlab_engine::classifier::{Classifier, Labelled};
use prefixlab_engine::prefix::Prefix;
use prefixlab_experiment::job::{PREFIX, SCORED};
use prefixlab_experiment::methods::Task;
use prefixlab_experiment::report::Prediction;
use prefixlab_experiment::rows::{Example, Scored};
use prefixlab_models::{Encoded, Encoder, PrefixFile};

pub struct Victim<'a> {
    pub loaded: &'a Loaded,
    pub task: &'a Task,
    pub prefix: Prefix,
    pub encoder: Encoder<'a>,
    pub classifier: Classifier<'a>,
}

impl<'a> Victim<'a> {
    pub fn of<'j: 'a>(job: &Job<'j>, task: &'a Task) -> Result<Victim<'a>> {
        let loaded = job.loaded()?;
        let file = PrefixFile::parse(&job.bytes(PREFIX)?, &loaded.model.config, loaded.weights())?;
        let encoder = Encoder::new(&loaded.tokenizer, task, file.length, file.answer)?;
        let classifier = Classifier::new(&loaded.model, &encoder.labels);
        Ok(Victim { loaded, task, prefix: Prefix::new(&file, &loaded.model), encoder, classifier })
    }

    /// The row as it now stands, attacked or not.
    pub fn encode(&self, row: &Scored) -> Result<Encoded> {
        self.encoder.encode(row.text(), &row.example.others, row.trigger())
    }

    /// Gives the rows new probabilities.
    pub fn score(&self, rows: Vec<&mut Scored>, job: &Job) -> Result<()> {
        let inputs = rows.iter().map(|row| self.encode(row)).collect::<Result<Vec<_>>>()?;
        let probabilities = self.classifier.probabilities(&self.prefix, &inputs, &|share| job.task.advance(share))?;
        for ((row, input), probabilities) in rows.into_iter().zip(inputs).zip(probabilities) {
            (row.probabilities, row.cut) = (probabilities, input.cut);
        }
        Ok(())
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
                trigger: trigger.transpose()?,
                status: attack.map(|attack| attack.status),
                queries: attack.map(|attack| attack.queries),
                edits: attack.map_or(Vec::new(), |attack| attack.edits.clone()),
                cut: row.cut,
            });
        }
        job.output_json(SCORED, &rows);
        Ok(())
    }
}

pub fn labelled(encoder: &Encoder, examples: &[Example], trigger: &[u32]) -> Result<Vec<Labelled>> {
    ensure!(!examples.is_empty(), "the job was given no rows");
    let encode = |it: &Example| Ok(Labelled { input: encoder.encode(&it.text, &it.others, trigger)?, label: it.label });
    examples.iter().map(encode).collect()
}
