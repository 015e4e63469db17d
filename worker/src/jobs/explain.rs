use super::{Job, victim::Victim};
use crate::defended::Defended;
use crate::fronts::vocabulary;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::behaviour;
use prefixlab_core::behaviour::{Explanation, Panel, Subject, rescaled};
use prefixlab_core::rows::{Attacked, Example, Scored, Status, argmax};
use prefixlab_core::task::PromptFormat;
use prefixlab_engine::attention_maps::{Maps, maps};
use prefixlab_engine::prefix::Prefix;
use prefixlab_engine::robust::RobustPrefix;
use prefixlab_models::Encoded;
use prefixlab_sweep::guard::Guard;
use prefixlab_sweep::job::SCORED;

/// Stands for the place of a typed text, which is in no file.
const TYPED: u32 = 0;
/// Examples are the successes whose clean text is nearest to this many words, since their maps can be read.
const READABLE_WORDS: usize = 6;

pub fn explain(job: &mut Job, task: &PromptFormat, guard: &Guard, subject: &Subject) -> Result<()> {
    let (victim, mut rows, vocabulary) =
        (Victim::of(job, task)?, job.rows(SCORED)?, vocabulary(guard, &|name| job.bytes(name))?);
    let defended = Defended::new(&victim, guard, &vocabulary, &|name| job.bytes(name), job.attempt)?;
    job.start_computing();

    if let Subject::Typed { clean, attacked, trigger, others } = subject {
        let fields = &task.template.fields()[1..];
        ensure!(others.len() == fields.len(), "the task also has {fields:?}; give each with --other");
        let trigger = if trigger.trim().is_empty() {
            Vec::new()
        } else {
            victim.loaded.tokenizer.encode(&format!(" {}", trigger.trim()))?
        };
        let attack = Attacked {
            text: attacked.clone(),
            trigger,
            position: Default::default(),
            status: Status::Failed,
            queries: 0,
            edits: Vec::new(),
            remark: None,
        };
        let example = Example { row: TYPED, label: 0, text: clean.clone(), others: others.clone() };
        rows.push(Scored { example, attack: Some(attack), probabilities: Vec::new(), cut: false });
    }
    let encoded = defended.encode(&rows)?;
    let order = defended.batches(&encoded);
    let inputs = order.iter().flatten().map(|&place| (encoded[place].ids.clone(), rows[place].clone())).collect_vec();
    let batches =
        order.iter().scan(0, |end, batch| Some(std::mem::replace(end, *end + batch.len())..*end)).collect_vec();
    let place_of = |row: u32| {
        let place = inputs.iter().position(|(_, it)| it.example.row == row);
        let some = inputs.iter().map(|(_, it)| it.example.row).k_smallest(5).join(", ");
        place.with_context(|| format!("row {row} is not among this attack's test rows; try one of {some}"))
    };
    let explainer = Explainer { victim: &victim, defence: defended.robust.as_ref(), job };

    let chosen = match subject {
        Subject::Row(row) => vec![place_of(*row)?],
        Subject::Typed { .. } => vec![place_of(TYPED)?],
        Subject::Examples(count) => {
            let is_success = |row: &Scored| row.attack.as_ref().is_some_and(|attack| attack.status == Status::Success);
            let oddness =
                |example: &Example| (example.text.split_whitespace().count().abs_diff(READABLE_WORDS), example.row);
            let successes = inputs.iter().positions(|(_, row)| is_success(row));
            successes.k_smallest_by_key(*count, |&place| oddness(&inputs[place].1.example)).collect()
        }
        Subject::Summary(rows) => {
            // Batches are in order of length, so evenly spaced ones stand for all.
            let count = (rows * batches.len()).div_ceil(inputs.len().max(1)).min(batches.len());
            let mut measured = Vec::new();
            for (done, batch) in (0..count).map(|it| (it, &batches[(2 * it + 1) * batches.len() / (2 * count)])) {
                let batch = &inputs[batch.clone()];
                measured
                    .push(explainer.panels(batch, batch)?.iter().map(|panels| behaviour::measure(panels)).collect());
                job.attempt.advance((done + 1) as f64 / count as f64)?;
            }
            job.report.explanations.push(Explanation::Summary { measures: behaviour::summarise(&measured) });
            return Ok(());
        }
    };
    let explanations = chosen.into_iter().map(|place| {
        let batch = batches.iter().find(|batch| batch.contains(&place)).context("the row is in no batch")?;
        let Example { row, label, .. } = inputs[place].1.example;
        Ok(Explanation::Maps {
            row: (row != TYPED).then_some(row),
            label: (row != TYPED).then(|| task.labels[label].clone()),
            panels: explainer.panels(&inputs[place..=place], &inputs[batch.clone()])?.concat(),
        })
    });
    job.report.explanations = explanations.collect::<Result<_>>()?;
    Ok(())
}

struct Explainer<'a> {
    victim: &'a Victim<'a>,
    defence: Option<&'a RobustPrefix<'a>>,
    job: &'a Job<'a>,
}

impl Explainer<'_> {
    /// For each row: clean, attacked, and attacked under the prefix as it is tuned on `batch`.
    fn panels(&self, rows: &[(Vec<u32>, Scored)], batch: &[(Vec<u32>, Scored)]) -> Result<Vec<Vec<Panel>>> {
        let (victim, prefix) = (self.victim, &self.victim.prefix.keys_values);
        let attacked = rows.iter().map(|(_, row)| row.clone()).collect_vec();
        let clean = attacked.iter().map(|row| Scored { attack: None, ..row.clone() }).collect_vec();
        let batch = [batch.iter().map(|(ids, _)| &ids[..]).collect()];
        let tuned = self.defence.map(|defence| defence.tune(&batch, &|_| self.job.attempt.go_on())).transpose()?;

        let mut panels = vec![Vec::new(); rows.len()];
        let robust = tuned.as_ref().map(|tuned| (&attacked, &tuned.past_kv));
        for (rows, context) in [(&clean, prefix), (&attacked, prefix)].into_iter().chain(robust) {
            self.job.attempt.go_on()?;
            let inputs: Vec<_> = rows.iter().map(|row| victim.encode(row)).try_collect()?;
            let all = maps(&victim.classifier, context, &inputs.iter().map(|input| &input.ids[..]).collect_vec())?;
            let prefix = Prefix { keys_values: context.shallow_clone(), ..victim.prefix };
            let probabilities = victim.classifier.probabilities(&prefix, &inputs, &|_| self.job.attempt.go_on())?;
            for (panels, input, maps, probabilities) in itertools::izip!(&mut panels, &inputs, all, probabilities) {
                panels.push(self.panel(input, &maps, &probabilities)?);
            }
        }
        Ok(panels)
    }

    fn panel(&self, input: &Encoded, maps: &Maps, probabilities: &[f32]) -> Result<Panel> {
        let (trigger, text) =
            (input.trigger.clone().collect_vec(), input.is_text.iter().positions(|&is| is).collect_vec());
        let spelled = |places: &[usize]| {
            places.iter().map(|&place| self.victim.loaded.tokenizer.decode(&[input.ids[place]])).try_collect()
        };
        let predicted = argmax(probabilities);
        Ok(Panel {
            predicted: self.victim.task.labels[predicted].clone(),
            confidence: probabilities[predicted],
            trigger: spelled(&trigger)?,
            tokens: spelled(&text)?,
            attention: rescaled(&maps.attention, &text, &text),
            importance: rescaled(
                &maps.importance,
                &[&text[..], &[input.ids.len() - 1]].concat(),
                &[trigger, text].concat(),
            ),
        })
    }
}
