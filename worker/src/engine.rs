//! The engine behind the traits through which methods reach a model.

use crate::loaded::Loaded;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::behaviour::Matrix;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Loss;
use prefixlab_core::tuning::{Collection, Control, Tuning};
use prefixlab_engine::manifold::{Collector, Manifold};
use prefixlab_engine::{attention_maps, classifier::Classifier, prefix::Prefix, robust::RobustPrefix, triggers};
use prefixlab_methods::Progress;
use prefixlab_methods::model::{AddRows, Collected, Prefixed, Robust, Victim};
use prefixlab_models::{Encoded, Labelled, PrefixFile, Prompter};
use std::{cell::Cell, rc::Rc, time::Instant};

/// The seconds in calls that end with their result on the host, so that what an attack spends elsewhere can be seen.
#[derive(Default)]
pub struct ModelSeconds(pub Cell<Option<f64>>);

impl ModelSeconds {
    fn of<T>(&self, call: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), call());
        self.0.set(Some(self.0.get().unwrap_or(0.0) + started.elapsed().as_secs_f64()));
        result
    }
}

pub fn victim<'a>(
    loaded: &'a Loaded,
    task: &'a PromptFormat,
    prefix: &[u8],
    seconds: &'a ModelSeconds,
) -> Result<Victim<'a>> {
    let file = PrefixFile::parse(prefix, &loaded.model.config, loaded.weights())?;
    let prompter = Prompter::new(&loaded.tokenizer, task, file.length, file.answer)?;
    let (classifier, prefix) =
        (Classifier::new(&loaded.model, &prompter.labels).into(), Prefix::new(&file, &loaded.model));
    Ok(Victim {
        task,
        tokenizer: &loaded.tokenizer,
        prompter,
        model: Box::new(OnDevice { loaded, classifier, prefix, seconds }),
    })
}

struct OnDevice<'a> {
    loaded: &'a Loaded,
    classifier: Rc<Classifier<'a>>,
    prefix: Prefix,
    seconds: &'a ModelSeconds,
}

impl Prefixed for OnDevice<'_> {
    fn probabilities(&self, inputs: &[Encoded], progress: Progress) -> Result<Vec<Vec<f32>>> {
        self.seconds.of(|| self.classifier.probabilities(&self.prefix, inputs, progress))
    }

    fn evaluate(&self, groups: &[&[Labelled]], loss: Loss, progress: Progress) -> Result<Vec<(f64, f64)>> {
        self.seconds.of(|| self.classifier.evaluate(&self.prefix, groups, loss, progress))
    }

    fn prepare_gradients(&self) {
        self.loaded.model.prepare(self.loaded.model.whole(), true);
    }

    fn trigger_gains(&self, rows: &[Labelled], loss: Loss) -> Vec<Vec<f32>> {
        self.seconds.of(|| triggers::gains(&self.classifier, &self.prefix, rows, loss))
    }

    fn maps(&self, inputs: &[Encoded]) -> Result<Vec<(Matrix, Matrix)>> {
        let ids = inputs.iter().map(|input| &input.ids[..]).collect_vec();
        let maps = attention_maps::maps(&self.classifier, &self.prefix.keys_values, &ids)?;
        Ok(maps.into_iter().map(|maps| (maps.attention, maps.importance)).collect())
    }

    fn collect(&self, collection: Collection, feed: &mut dyn FnMut(AddRows) -> Result<()>) -> Result<Collected> {
        let mut collector = Collector::new(&self.classifier, &self.prefix, collection);
        feed(&mut |rows, progress| collector.add(rows, progress))?;
        let ((manifold, correct_rows), width) = (collector.finish()?, self.loaded.model.config.hidden_size);
        Ok(Collected {
            ranks: manifold.ranks(),
            manifold: manifold.to_bytes(self.loaded.weights())?,
            correct_rows,
            width,
        })
    }

    fn robust(
        &self,
        manifold: &[u8],
        tuning: Tuning,
        lr: f64,
        control: Option<Control>,
    ) -> Result<Box<dyn Robust + '_>> {
        let mut manifold = Manifold::parse(manifold, &self.loaded.model, self.loaded.weights())?;
        if let Some(Control::RandomSubspace(seed)) = control {
            manifold = manifold.randomised(seed);
        }
        let mut robust = RobustPrefix::new(&self.classifier, &self.prefix, &manifold, tuning, lr);
        robust.noise_seed = if let Some(Control::RandomOffset(seed)) = control { Some(seed) } else { None };
        Ok(Box::new(Tuned { untuned: self, robust }))
    }

    fn prefix_file(&self) -> Result<Vec<u8>> {
        self.prefix.to_file().to_bytes(self.loaded.weights())
    }
}

struct Tuned<'a> {
    untuned: &'a OnDevice<'a>,
    robust: RobustPrefix<'a>,
}

impl Robust for Tuned<'_> {
    fn classify(&self, batches: &[Vec<&[u32]>], slots: Option<&[usize]>, progress: Progress) -> Result<Vec<Vec<f32>>> {
        self.untuned.seconds.of(|| self.robust.classify(batches, slots, progress))
    }

    fn tune(&self, batch: Vec<&[u32]>, progress: Progress) -> Result<Box<dyn Prefixed + '_>> {
        let keys_values = self.untuned.seconds.of(|| self.robust.tune(&[batch], progress))?.past_kv;
        let (prefix, classifier) = (Prefix { keys_values, ..self.untuned.prefix }, self.untuned.classifier.clone());
        Ok(Box::new(OnDevice { prefix, classifier, ..*self.untuned }))
    }
}
