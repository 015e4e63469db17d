//! Prefix-tuning (Li & Liang, 2021), standard or adversarial, of one prefix or of several in the same passes.
//!
//! The order of the rows, the dropout and the perturbations follow from a prefix's seed and the step's number. So a
//! prefix trains the same alone, in company, or resumed from a checkpoint.

mod checkpoint;
pub mod objective;
mod parameters;
pub mod pgd;

use crate::Progress;
use crate::adam::Step;
use crate::classifier::{Classifier, Labelled};
use crate::prefix::Prefix;
use crate::stage::Graphs;
use anyhow::{Result, ensure};
use itertools::Itertools;
use objective::{Draw, Objective, Sums};
use parameters::Trainable;
use prefixlab_core::random::stream;
use prefixlab_core::records::{Evaluation, TrainingRecord};
use prefixlab_core::training::{Keep, Loss, Member, Training};
use prefixlab_models::MARKER;
use rand::{RngExt, seq::SliceRandom};
use std::{ops::Range, time::Instant};
use tch::{Kind, Tensor};

/// A prefix to train, with the rows as it reads them. Without dev rows its steps are only timed.
pub struct Trainee<'a> {
    pub member: &'a Member,
    pub train: &'a [Labelled],
    pub dev: &'a [Labelled],
}

/// One prefix in training.
struct Learner<'a> {
    trainee: Trainee<'a>,
    trainable: Trainable,
    /// Its prefix's rows among the contexts.
    context: Range<usize>,
    /// The epoch whose order of rows this is.
    order: Option<(usize, Vec<usize>)>,
    /// The sum of the losses since the last look. It stays on the device, which no step then waits for.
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
    learners: Vec<Learner<'a>>,
    sums: Sums,
    /// Of the optimisers' steps.
    updates: Graphs,
}

impl<'a> Trainer<'a> {
    /// Every trainee must pack with the others, by [`Training::packs_with`], and have training rows.
    pub fn new(classifier: &'a Classifier, trainees: Vec<Trainee<'a>>) -> Trainer<'a> {
        let model = classifier.model;
        model.prepare(model.whole(), true);
        let mut context = 0..0;
        let learners = trainees.into_iter().map(|trainee| {
            let Member { seed, training } = trainee.member;
            if training.loss == Loss::Vocabulary {
                model.head();
            }
            if training.dropout {
                model.dropout_tables();
            }
            let trainable = Trainable::new(model, training, *seed, &prompt(&trainee.train[0], classifier));
            let recent_loss = Tensor::zeros([], (Kind::Float, model.runtime.device));
            let kept = trainable.prefix();
            let snapshots = training.snapshots.iter().map(|_| trainable.prefix()).collect();
            context = context.end..context.end + training.length;
            let (context, history) = (context.clone(), History::default());
            Learner { trainee, trainable, context, order: None, recent_loss, kept, snapshots, history }
        });
        let learners = learners.collect_vec();
        let sums = Sums::new(model, &learners.iter().map(|learner| learner.kept.shallow_clone()).collect_vec());
        Trainer { classifier, learners, sums, updates: model.runtime.graphs() }
    }

    pub fn is_finished(&self) -> bool {
        !self.learners.iter().any(Learner::has_steps_left)
    }

    /// Takes steps until a prefix is due a look at the dev rows, and takes it, or until `pause` says so.
    /// Only the steps are timed. Returns the looks, each with its trainee's index.
    pub fn advance(&mut self, pause: &dyn Fn() -> bool, progress: Progress) -> Result<Vec<(usize, Evaluation)>> {
        let classifier = self.classifier;
        let total = self.learners.iter().map(Learner::total_steps).max().unwrap_or(0);
        let active = self.learners.iter().positions(Learner::has_steps_left).collect_vec();
        let report = |steps: usize| progress(steps as f64 / total as f64);

        classifier.model.runtime.synchronize();
        let started = Instant::now();
        while let Some(done) = active.first().map(|&first| self.learners[first].history.steps) {
            self.add_gradients(&active, &|| report(done))?;
            self.update(&active);
            if active.iter().any(|&index| self.learners[index].is_due_a_look()) || pause() {
                break;
            }
        }
        classifier.model.runtime.synchronize();
        let seconds = started.elapsed().as_secs_f64();

        let mut looks = Vec::new();
        for index in active {
            let learner = &mut self.learners[index];
            learner.history.seconds += seconds;
            if learner.is_due_a_look() && !learner.trainee.dev.is_empty() {
                let done = learner.history.steps;
                looks.push((index, learner.look(classifier, &|_| report(done))?));
            }
        }
        Ok(looks)
    }

    /// Starts the count of steps and seconds over, so that the same batches come again. The prefixes stay as they are.
    pub fn rewind(&mut self) {
        self.learners.iter_mut().for_each(|learner| learner.history = History::default());
    }

    /// The first half of a step, with the batches of all the `active` learners in the same packs.
    fn add_gradients(&mut self, active: &[usize], go_on: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut draws = Vec::new();
        for &prefix in active {
            let learner = &mut self.learners[prefix];
            let batch = learner.next_batch();
            let mut random = stream(learner.trainee.member.seed, "step", &[learner.history.steps as u64]);
            let (weight, context) = ((batch.len() as f32).recip(), &learner.context);
            let draw = |row| Draw { row, prefix, context: context.clone(), weight, seed: random.random() };
            draws.extend(batch.into_iter().map(draw));
        }
        let training = self.learners[0].training();
        Objective { classifier: self.classifier, training, draws: &draws }.add_to(&mut self.sums, go_on)
    }

    /// The second half: each learner's optimiser takes its part of the gradient.
    fn update(&mut self, active: &[usize]) {
        let (sums, mut stage) = (&mut self.sums, self.updates.stage(true));
        let settings = active.iter().map(|&index| self.learners[stage.constant(index)].next_step()).collect_vec();
        let steps = Step::stage(&settings, &mut stage);
        stage.run(|| {
            for (&index, step) in active.iter().zip(&steps) {
                let learner = &mut self.learners[index];
                learner.trainable.step(&learner.own(&sums.gradient), learner.training().clip, step);
                learner.own(&sums.contexts).copy_(&learner.trainable.prefix());
                learner.recent_loss += sums.losses.get(index as i64);
            }
            let _ = (sums.gradient.zero_(), sums.losses.zero_());
        });
        for &index in active {
            let learner = &mut self.learners[index];
            learner.history.steps += 1;
            if let Ok(place) = learner.training().snapshots.binary_search(&learner.history.steps) {
                learner.snapshots[place] = learner.trainable.prefix();
            }
        }
    }

    /// The steps taken by the trainee that has taken most, and their seconds.
    pub fn position(&self) -> (usize, f64) {
        let furthest = self.learners.iter().map(|learner| &learner.history).max_by_key(|history| history.steps);
        furthest.map_or((0, 0.0), |history| (history.steps, history.seconds))
    }

    /// A trainee's prefix after each step that its training names.
    pub fn snapshots(&self, trainee: usize) -> impl Iterator<Item = (usize, Prefix)> {
        let (training, snapshots) = (self.learners[trainee].training(), &self.learners[trainee].snapshots);
        let prefixes =
            snapshots.iter().map(|kept| Prefix { keys_values: kept.shallow_clone(), answer: training.answer });
        training.snapshots.iter().copied().zip(prefixes)
    }

    /// The prefix that each trainee keeps, and how its training went.
    pub fn results(&self) -> Vec<(Prefix, TrainingRecord)> {
        let result = |learner: &Learner| {
            let record = TrainingRecord {
                steps: learner.history.steps,
                steps_per_epoch: learner.training().steps_per_epoch(learner.trainee.train.len()),
                seconds: learner.history.seconds,
                shared: self.learners.len() > 1,
                trainable_parameters: learner.trainable.count(),
                peak_memory_bytes: self.classifier.model.runtime.peak_memory_bytes(),
                curve: learner.history.curve.clone(),
                dev_accuracy: learner.history.kept.map(|look| look.dev_accuracy),
                prefix: None,
            };
            (Prefix { keys_values: learner.kept.shallow_clone(), answer: learner.training().answer }, record)
        };
        self.learners.iter().map(result).collect()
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

impl<'a> Learner<'a> {
    fn training(&self) -> &'a Training {
        &self.trainee.member.training
    }

    fn total_steps(&self) -> usize {
        self.training().steps(self.trainee.train.len())
    }

    fn has_steps_left(&self) -> bool {
        self.history.steps < self.total_steps()
    }

    fn is_due_a_look(&self) -> bool {
        self.history.steps.is_multiple_of(self.training().eval_every) || !self.has_steps_left()
    }

    /// Its rows of something that has the shape of the contexts.
    fn own(&self, all: &Tensor) -> Tensor {
        all.narrow(0, self.context.start as i64, self.context.len() as i64)
    }

    /// The number, size and ε of the optimiser's next step.
    fn next_step(&self) -> (usize, f64, f64) {
        let (training, done) = (self.training(), self.history.steps);
        (done + 1, training.lr * schedule(done, self.total_steps(), training.warmup), training.epsilon)
    }

    fn next_batch(&mut self) -> Vec<&'a Labelled> {
        let (rows, batch, seed) = (self.trainee.train, self.training().batch, self.trainee.member.seed);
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

    fn look(&mut self, classifier: &Classifier, progress: Progress) -> Result<Evaluation> {
        let (step, dev, training) = (self.history.steps, self.trainee.dev, self.training());
        let prefix = Prefix { keys_values: self.trainable.prefix(), answer: training.answer };
        let (dev_loss, dev_accuracy) = classifier.judge(&prefix, &[dev], Loss::Labels, progress)?[0];

        let since = step - self.history.curve.last().map_or(0, |look| look.step);
        let train_loss = self.recent_loss.double_value(&[]) / since as f64;
        let _ = self.recent_loss.zero_();
        ensure!(
            train_loss.is_finite() && dev_loss.is_finite(),
            "the training diverged by step {step} (seed {}, lr {}); lower `lr`, or take that value out of its list",
            self.trainee.member.seed,
            training.lr
        );
        let look = Evaluation { step, train_loss, dev_loss, dev_accuracy, seconds: self.history.seconds };
        let merit = |look: Evaluation| (look.dev_accuracy, -look.dev_loss);
        if training.keep == Keep::Last || self.history.kept.is_none_or(|kept| merit(look) > merit(kept)) {
            (self.kept, self.history.kept) = (prefix.keys_values, Some(look));
        }
        self.history.curve.push(look);
        Ok(look)
    }
}
