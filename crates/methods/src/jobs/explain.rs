//! Looks inside the model, on the rows of a cell: the paper's maps of attention and importance.

use crate::defences::Stack;
use crate::prelude::*;
use crate::scorer::tuner::Tuner;
use prefixlab_core::behaviour::{Explanation, Matrix, Panel, Subject, rescaled};
use prefixlab_core::{behaviour, rows::argmax};
use prefixlab_models::Encoded;

/// Stands for the place of a typed text, which is in no file.
const TYPED: u32 = 0;
/// Examples are the successes whose clean text is nearest to this many words, since their maps can be read.
const READABLE_WORDS: usize = 6;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explain {
    /// It has no layers.
    pub stack: Stack,
    pub rows: ScoredShards,
    pub subject: Subject,
}

impl Job for Explain {
    fn outline(&self) -> Outline<'_> {
        self.stack.outline("explain", 1, false)
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, mut rows) = (cx.worker.victim(&self.stack.victim)?, cx.rows(&self.rows)?);
        let defended = self.stack.load(cx, &victim)?;
        cx.worker.start_computing();
        rows.extend(self.typed_row(&victim)?);
        let inputs = victim.encode_all(&rows.iter().map(Query::of).collect_vec())?;
        let alone =
            || (0..rows.len()).sorted_by_key(|&place| inputs[place].ids.len()).map(|place| vec![place]).collect();
        let batches = match &defended.tuner {
            // An adaptive attack changes lengths within the batches that it was given.
            Some(_) if rows.iter().all(|row| row.batch.is_some()) => {
                let by_batch = (0..rows.len())
                    .sorted_by_key(|&place| inputs[place].ids.len())
                    .into_group_map_by(|&place| rows[place].batch);
                by_batch.into_iter().sorted().map(|(_, places)| places).collect()
            }
            Some(tuner) => tuner.batches(&inputs),
            None => alone(),
        };
        let explainer = Explainer { victim: &victim, tuner: defended.tuner.as_ref(), rows: &rows, cx };

        let place_of = |row: u32| {
            let some = rows.iter().map(|it| it.example.row).k_smallest(5).join(", ");
            let place = rows.iter().position(|it| it.example.row == row);
            place.with_context(|| format!("row {row} is not among this attack's test rows; try one of {some}"))
        };
        let chosen = match self.subject {
            Subject::Row(row) => vec![place_of(row)?],
            Subject::Typed { .. } => vec![place_of(TYPED)?],
            Subject::Examples(count) => {
                let oddness = |it: &Example| (it.text.split_whitespace().count().abs_diff(READABLE_WORDS), it.row);
                let successes = rows.iter().positions(|row| row.status() == Some(Status::Success));
                successes.k_smallest_by_key(count, |&place| oddness(&rows[place].example)).collect()
            }
            Subject::Summary(size) => return explainer.summarise(&batches, size),
        };
        for place in chosen {
            let batch = batches.iter().find(|batch| batch.contains(&place)).context("the row is in no batch")?;
            let (Example { row, label, .. }, panels) =
                (&rows[place].example, explainer.panels(&[place], batch)?.concat());
            let (row, label) = (*row != TYPED).then(|| (*row, victim.task.labels[*label].clone())).unzip();
            cx.records.borrow_mut().explanations.push(Explanation::Maps { row, label, panels });
        }
        Ok(())
    }
}

impl Explain {
    fn typed_row(&self, victim: &Victim) -> Result<Option<Scored>> {
        let Subject::Typed { clean, attacked, trigger, others } = &self.subject else { return Ok(None) };
        let fields = &victim.task.template.fields()[1..];
        ensure!(others.len() == fields.len(), "the task also has {fields:?}; give each with --other");
        let trigger = victim.tokenizer.encode(format!(" {}", trigger.trim()).trim_end())?;
        let example = Example { row: TYPED, label: 0, text: clean.clone(), others: others.clone() };
        Ok(Some(Scored {
            attack: Some(Attacked { text: attacked.clone(), trigger, ..Attacked::default() }),
            ..example.into()
        }))
    }
}

struct Explainer<'a> {
    victim: &'a Victim<'a>,
    tuner: Option<&'a Tuner<'a>>,
    rows: &'a [Scored],
    cx: &'a Context<'a>,
}

impl Explainer<'_> {
    /// Batches are in order of length, so evenly spaced ones of about `size` rows stand for all.
    fn summarise(&self, batches: &[Vec<usize>], size: usize) -> Result<()> {
        let count = size.saturating_mul(batches.len()).div_ceil(self.rows.len().max(1)).min(batches.len());
        let mut measured = Vec::new();
        for done in 0..count {
            let batch = &batches[(2 * done + 1) * batches.len() / (2 * count)];
            measured.push(self.panels(batch, batch)?.iter().map(|panels| behaviour::measure(panels)).collect());
            self.cx.worker.advance((done + 1) as f64 / count as f64)?;
        }
        self.cx
            .records
            .borrow_mut()
            .explanations
            .push(Explanation::Summary { measures: behaviour::summarise(&measured) });
        Ok(())
    }

    /// For the row at each place: clean, attacked, and attacked under the prefix as it is tuned on `batch`.
    fn panels(&self, places: &[usize], batch: &[usize]) -> Result<Vec<Vec<Panel>>> {
        let go_on = |_| self.cx.worker.go_on();
        let [attacked, batch] =
            [places, batch].map(|some| some.iter().map(|&it| Query::of(&self.rows[it])).collect_vec());
        let clean = places.iter().map(|&place| Query::of(&self.rows[place].example.clone().into())).collect_vec();
        let tuned = self.tuner.map(|tuner| tuner.frozen(&batch, &go_on)).transpose()?;

        let mut panels = vec![Vec::new(); places.len()];
        for (queries, victim) in
            [(&clean, self.victim), (&attacked, self.victim)].into_iter().chain(tuned.iter().map(|it| (&attacked, it)))
        {
            let inputs = victim.encode_all(queries)?;
            let (maps, probabilities) = (victim.model.maps(&inputs)?, victim.model.probabilities(&inputs, &go_on)?);
            for (panels, input, maps, probabilities) in itertools::izip!(&mut panels, &inputs, maps, probabilities) {
                panels.push(self.panel(input, maps, &probabilities)?);
            }
        }
        Ok(panels)
    }

    fn panel(
        &self,
        input: &Encoded,
        (attention, importance): (Matrix, Matrix),
        probabilities: &[f32],
    ) -> Result<Panel> {
        let (trigger, text) =
            (input.trigger.clone().collect_vec(), input.is_text.iter().positions(|&is| is).collect_vec());
        let spelled = |places: &[usize]| {
            places.iter().map(|&place| self.victim.tokenizer.decode(&[input.ids[place]])).try_collect()
        };
        let predicted = argmax(probabilities);
        Ok(Panel {
            predicted: self.victim.task.labels[predicted].clone(),
            confidence: probabilities[predicted],
            trigger: spelled(&trigger)?,
            tokens: spelled(&text)?,
            attention: rescaled(&attention, &text, &text),
            importance: rescaled(&importance, &[&text[..], &[input.ids.len() - 1]].concat(), &[trigger, text].concat()),
        })
    }
}
