//! Prefix-tuning (Li & Liang, 2021), standard or adversarial, of one prefix or of several in the same passes.
//!
//! The order of the rows, the dropout and the perturbations follow from a prefix's seed and the step's number. So a
//! prefix trains the same alone, in company, or resumed from a checkpoint.

mod checkpoint;
pub mod objective;
mod parameters;
pub mod pgd;

use crate::Progress;
use crate::adam::AdamStep;
use crate::classifier::Classifier;
use crate::prefix::Prefix;
use crate::stage::Graphs;
use anyhow::{Result, ensure};
use itertools::Itertools;
use objective::{BatchRow, Objective, Sums};
use parameters::PrefixParameters;
use prefixlab_core::random::stream;
use prefixlab_core::records::{Evaluation, TrainingRecord};
use prefixlab_core::training::{Keep, Loss, Member, Training};
use prefixlab_models::Labelled;
use prefixlab_models::MARKER;
use rand::{RngExt, seq::SliceRandom};
use std::{ops::Range, time::Instant};
use tch::{Kind, Tensor};

/// A prefix to train, with the rows as it reads them. Without dev rows its steps are only timed.
pub struct TrainingSetup<'a> {
    pub member: &'a Member,
    pub train: &'a [Labelled],
    pub dev: &'a [Labelled],
}

/// One prefix in training.
struct TrainingRun<'a> {
    setup: TrainingSetup<'a>,
    parameters: PrefixParameters,
    /// Its prefix's rows among the pasts.
    past: Range<usize>,
    /// The epoch whose order of rows this is.
    order: Option<(usize, Vec<usize>)>,
    /// The sum of the losses since the last evaluation. It stays on the device, which no step then waits for.
    recent_loss: Tensor,
    kept: Tensor,
    /// One for each of the training's `snapshots`. Those still to come hold the first prefix.
    snapshots: Vec<Tensor>,
    history: History,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
struct History {
    steps: usize,
    seconds: f64,
    curve: Vec<Evaluation>,
    kept: Option<Evaluation>,
}

pub struct Trainer<'a> {
    classifier: &'a Classifier<'a>,
    runs: Vec<TrainingRun<'a>>,
    sums: Sums,
    /// Of the optimisers' steps.
    updates: Graphs,
}

impl<'a> Trainer<'a> {
    /// Every run must pack with the others, by [`Training::packs_with`], and have training rows.
    pub fn new(classifier: &'a Classifier, setups: Vec<TrainingSetup<'a>>) -> Trainer<'a> {
        let model = classifier.model;
        model.prepare(model.whole(), true);
        let mut past = 0..0;
        let runs = setups.into_iter().map(|setup| {
            let Member { seed, training } = setup.member;
            if training.loss == Loss::Vocabulary {
                model.head();
            }
            if training.dropout {
                model.dropout_tables();
            }
            let parameters = PrefixParameters::new(model, training, *seed, &prompt(&setup.train[0], classifier));
            let recent_loss = Tensor::zeros([], (Kind::Float, model.runtime.device));
            let kept = parameters.prefix();
            let snapshots = training.snapshots.iter().map(|_| parameters.prefix()).collect();
            past = past.end..past.end + training.length;
            let (past, history) = (past.clone(), History::default());
            TrainingRun { setup, parameters, past, order: None, recent_loss, kept, snapshots, history }
        });
        let runs = runs.collect_vec();
        let sums = Sums::new(model, &runs.iter().map(|run| run.kept.shallow_clone()).collect_vec());
        Trainer { classifier, runs, sums, updates: model.runtime.graphs() }
    }

    pub fn is_finished(&self) -> bool {
        !self.runs.iter().any(TrainingRun::has_steps_left)
    }

    /// Takes steps until a prefix is due an evaluation on the dev rows, and takes it, or until `pause` says so.
    /// Only the steps are timed. Returns the evaluations, each with its run's index.
    pub fn advance(&mut self, pause: &dyn Fn() -> bool, progress: Progress) -> Result<Vec<(usize, Evaluation)>> {
        let classifier = self.classifier;
        let total = self.runs.iter().map(TrainingRun::total_steps).max().unwrap_or(0);
        let active = self.runs.iter().positions(TrainingRun::has_steps_left).collect_vec();
        let report = |steps: usize| progress(steps as f64 / total as f64);

        classifier.model.runtime.synchronize();
        let started = Instant::now();
        while let Some(done) = active.first().map(|&first| self.runs[first].history.steps) {
            self.add_gradients(&active, &|| report(done))?;
            self.update(&active);
            if active.iter().any(|&index| self.runs[index].is_evaluation_due()) || pause() {
                break;
            }
        }
        classifier.model.runtime.synchronize();
        let seconds = started.elapsed().as_secs_f64();

        let mut evaluations = Vec::new();
        for index in active {
            let run = &mut self.runs[index];
            run.history.seconds += seconds;
            if run.is_evaluation_due() && !run.setup.dev.is_empty() {
                let done = run.history.steps;
                evaluations.push((index, run.evaluate(classifier, &|_| report(done))?));
            }
        }
        Ok(evaluations)
    }

    /// Starts the count of steps and seconds over, so that the same batches come again. The prefixes stay as they are.
    pub fn rewind(&mut self) {
        self.runs.iter_mut().for_each(|run| run.history = History::default());
    }

    /// The first half of a step, with the batches of all the `active` runs in the same packs.
    fn add_gradients(&mut self, active: &[usize], go_on: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut rows = Vec::new();
        for &prefix in active {
            let run = &mut self.runs[prefix];
            let batch = run.next_batch();
            let mut random = stream(run.setup.member.seed, "step", &[run.history.steps as u64]);
            let (weight, past) = ((batch.len() as f32).recip(), &run.past);
            let row = |example| BatchRow { example, prefix, past: past.clone(), weight, seed: random.random() };
            rows.extend(batch.into_iter().map(row));
        }
        let training = self.runs[0].training();
        Objective { classifier: self.classifier, training, rows: &rows }.add_to(&mut self.sums, go_on)
    }

    /// The second half: each run's optimiser takes its part of the gradient.
    fn update(&mut self, active: &[usize]) {
        let (sums, mut stage) = (&mut self.sums, self.updates.stage(true));
        let settings = active.iter().map(|&index| self.runs[stage.constant(index)].next_step()).collect_vec();
        let steps = AdamStep::stage(&settings, &mut stage);
        stage.run(|| {
            for (&index, step) in active.iter().zip(&steps) {
                let run = &mut self.runs[index];
                run.parameters.step(&run.own(&sums.gradient), run.training().clip, step);
                run.own(&sums.past_kv).copy_(&run.parameters.prefix());
                run.recent_loss += sums.losses.get(index as i64);
            }
            let _ = (sums.gradient.zero_(), sums.losses.zero_());
        });
        for &index in active {
            let run = &mut self.runs[index];
            run.history.steps += 1;
            if let Ok(place) = run.training().snapshots.binary_search(&run.history.steps) {
                run.snapshots[place] = run.parameters.prefix();
            }
        }
    }

    /// The steps taken by the run that has taken most, and their seconds.
    pub fn position(&self) -> (usize, f64) {
        let furthest = self.runs.iter().map(|run| &run.history).max_by_key(|history| history.steps);
        furthest.map_or((0, 0.0), |history| (history.steps, history.seconds))
    }

    /// A run's prefix after each step that its training names.
    pub fn snapshots(&self, setup: usize) -> impl Iterator<Item = (usize, Prefix)> {
        let (training, snapshots) = (self.runs[setup].training(), &self.runs[setup].snapshots);
        let prefixes =
            snapshots.iter().map(|kept| Prefix { keys_values: kept.shallow_clone(), answer: training.answer });
        training.snapshots.iter().copied().zip(prefixes)
    }

    /// The prefix that each run keeps, and how its training went.
    pub fn results(&self) -> Vec<(Prefix, TrainingRecord)> {
        let result = |run: &TrainingRun| {
            let record = TrainingRecord {
                steps: run.history.steps,
                steps_per_epoch: run.training().steps_per_epoch(run.setup.train.len()),
                seconds: run.history.seconds,
                shared: self.runs.len() > 1,
                trainable_parameters: run.parameters.count(),
                peak_memory_bytes: self.classifier.model.runtime.peak_memory_bytes(),
                curve: run.history.curve.clone(),
                dev_accuracy: run.history.kept.map(|evaluation| evaluation.dev_accuracy),
                prefix: None,
            };
            (Prefix { keys_values: run.kept.shallow_clone(), answer: run.training().answer }, record)
        };
        self.runs.iter().map(result).collect()
    }
}

/// The template's own tokens, which any row has around its texts, and then the labels'.
fn prompt(row: &Labelled, classifier: &Classifier) -> Vec<u32> {
    let template = row.input.ids.iter().zip(&row.input.is_text).filter(|&(&id, is_text)| !is_text && id != MARKER);
    template.map(|(&id, _)| id).chain(classifier.labels.concat()).collect()
}

/// The factor on the step size after `done` steps: a linear rise, then a linear fall towards zero.
fn schedule(done: usize, total: usize, warmup: f64) -> f64 {
    let rising = (warmup * total as f64).ceil() as usize;
    if done < rising { (done + 1) as f64 / rising as f64 } else { (total - done) as f64 / (total - rising) as f64 }
}

impl<'a> TrainingRun<'a> {
    fn training(&self) -> &'a Training {
        &self.setup.member.training
    }

    fn total_steps(&self) -> usize {
        self.training().steps(self.setup.train.len())
    }

    fn has_steps_left(&self) -> bool {
        self.history.steps < self.total_steps()
    }

    fn is_evaluation_due(&self) -> bool {
        self.history.steps.is_multiple_of(self.training().eval_every) || !self.has_steps_left()
    }

    /// Its rows of something that has the shape of the pasts.
    fn own(&self, all: &Tensor) -> Tensor {
        all.narrow(0, self.past.start as i64, self.past.len() as i64)
    }

    /// The number, size and ε of the optimiser's next step.
    fn next_step(&self) -> (usize, f64, f64) {
        let (training, done) = (self.training(), self.history.steps);
        (done + 1, training.lr * schedule(done, self.total_steps(), training.warmup), training.epsilon)
    }

    fn next_batch(&mut self) -> Vec<&'a Labelled> {
        let (rows, batch, seed) = (self.setup.train, self.training().batch, self.setup.member.seed);
        let per_epoch = self.training().steps_per_epoch(rows.len());
        let (epoch, within) = (self.history.steps / per_epoch, self.history.steps % per_epoch);
        self.order.take_if(|(of_epoch, _)| *of_epoch != epoch);
        let (_, order) = self.order.get_or_insert_with(|| {
            let mut order = (0..rows.len()).collect_vec();
            order.shuffle(&mut stream(seed, "order", &[epoch as u64]));
            (epoch, order)
        });
        order.iter().skip(within * batch).take(batch).map(|&index| &rows[index]).collect()
    }

    fn evaluate(&mut self, classifier: &Classifier, progress: Progress) -> Result<Evaluation> {
        let (step, dev, training) = (self.history.steps, self.setup.dev, self.training());
        let prefix = Prefix { keys_values: self.parameters.prefix(), answer: training.answer };
        let (dev_loss, dev_accuracy) = classifier.evaluate(&prefix, &[dev], Loss::Labels, progress)?[0];

        let since = step - self.history.curve.last().map_or(0, |evaluation| evaluation.step);
        let train_loss = self.recent_loss.double_value(&[]) / since as f64;
        let _ = self.recent_loss.zero_();
        ensure!(
            train_loss.is_finite() && dev_loss.is_finite(),
            "the training diverged by step {step} (seed {}, lr {}); lower `lr`, or take that value out of its list",
            self.setup.member.seed,
            training.lr
        );
        let evaluation = Evaluation { step, train_loss, dev_loss, dev_accuracy, seconds: self.history.seconds };
        let merit = |evaluation: Evaluation| (evaluation.dev_accuracy, -evaluation.dev_loss);
        if training.keep == Keep::Last || self.history.kept.is_none_or(|kept| merit(evaluation) > merit(kept)) {
            (self.kept, self.history.kept) = (prefix.keys_values, Some(evaluation));
        }
        self.history.curve.push(evaluation);
        Ok(evaluation)
    }
}
