//! A worker whose model is a function of the text, so that any job can run in the test's own process.

use crate::Progress;
use crate::attacks::AnyAttack;
use crate::defences::{AnyDefence, Stack};
use crate::job::{Context, Job, MemberRows, ScoredShards, Worker};
use crate::jobs::{attack::AttackRows, evaluate::Evaluate};
use crate::model::{AddRows, Collected, ModelInput, Prefixed, Robust, TrainedPrefix, Victim, VictimInput};
use crate::scorer::tuner::Shard;
use anyhow::{Result, bail};
use prefixlab_core::behaviour::Matrix;
use prefixlab_core::records::{Records, TrainingRecord};
use prefixlab_core::rows::{Example, Scored};
use prefixlab_core::task::{Answer, PromptFormat};
use prefixlab_core::training::{Loss, Training};
use prefixlab_core::tuning::{Collection, Control, Tuning};
use prefixlab_core::{digest::Digest, plan::json, spec::Artifact};
use prefixlab_models::{Config, Encoded, Labelled, Prompter, Tokenizer, tiny::Tiny};
use serde_json::{Value, json};
use std::{cell::RefCell, collections::HashMap, path::PathBuf, sync::LazyLock};

pub static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    Tiny { layers: 1, positions: 512, ..Tiny::default() }.write(folder.path()).unwrap();
    Tokenizer::read(&folder.path().join("tokenizer.json"), &Config::read(&folder.path().join("config.json")).unwrap())
        .unwrap()
});

pub struct MockWorker {
    /// The logit of class 0 against class 1.
    pub logit: fn(&str) -> f32,
    /// What tuning on a batch adds to it.
    pub offset: fn(&[String]) -> f32,
    pub dev_accuracy: f64,
    pub files: RefCell<HashMap<Digest, Vec<u8>>>,
}

impl MockWorker {
    pub fn new(logit: fn(&str) -> f32) -> MockWorker {
        MockWorker { logit, offset: |_| 0.0, dev_accuracy: 1.0, files: RefCell::default() }
    }

    pub fn put<T>(&self, value: &impl serde::Serialize) -> Artifact<T> {
        let digest = Digest::of(&json(value));
        self.files.borrow_mut().insert(digest, json(value));
        digest.into()
    }

    /// All of class 0.
    pub fn rows(&self, texts: &[&str]) -> ScoredShards {
        vec![self.put(&Vec::from_iter(examples(texts).into_iter().map(Scored::from)))]
    }

    pub fn stack(&self, defences: Value) -> Stack {
        let model =
            ModelInput { config: self.put(&0), tokenizer: self.put(&0), weights: Vec::new(), pack_tokens: None };
        let task = PromptFormat {
            template: "{text}".to_string().try_into().unwrap(),
            labels: vec!["no".into(), "yes".into()],
            max_tokens: None,
        };
        let defences: Vec<AnyDefence> = serde_json::from_value(defences).unwrap();
        Stack { victim: VictimInput { model, task, prefix: self.put(&0) }, defences }
    }

    /// Its first output, and its records.
    pub fn run<T>(&self, job: &dyn Job) -> Result<(Artifact<T>, Records)> {
        let cx = Context::new(self);
        job.run(&cx)?;
        let bytes = cx.outputs.take().into_iter().next().unwrap_or_default().1;
        let digest = Digest::of(&bytes);
        self.files.borrow_mut().insert(digest, bytes);
        Ok((digest.into(), cx.records.take()))
    }

    pub fn evaluate(&self, stack: &Stack, rows: &ScoredShards) -> ScoredShards {
        let job = Evaluate {
            stack: stack.clone(),
            rows: rows.clone(),
            has_verdicts: false,
            shard: Shard::WHOLE,
            mixed: None,
        };
        vec![self.run(&job).unwrap().0]
    }

    pub fn attack(&self, stack: &Stack, attack: &Value, rows: &ScoredShards, replayed: &ScoredShards) -> AttackRows {
        let (attack, clean): (AnyAttack, _) =
            (serde_json::from_value(attack.clone()).unwrap(), self.evaluate(stack, rows));
        let (stack, replayed) = (stack.clone(), replayed.clone());
        AttackRows { stack, attack, max_queries: None, seed: 1, clean, replayed, is_exact: false, shard: Shard::WHOLE }
    }

    /// The verdicts of `stack` on the static attack's texts.
    pub fn replayed(&self, stack: &Stack, attack: &Value, rows: &ScoredShards) -> ScoredShards {
        let texts = self.run(&self.attack(&self.stack(json!([])), attack, rows, &Vec::new())).unwrap().0;
        self.evaluate(stack, &vec![texts])
    }

    pub fn read_rows(&self, rows: &ScoredShards) -> Vec<Scored> {
        Context::new(self).rows(rows).unwrap()
    }

    pub fn result(&self, job: &AttackRows) -> Vec<Scored> {
        self.read_rows(&vec![self.run(job).unwrap().0])
    }
}

pub fn examples(texts: &[&str]) -> Vec<Example> {
    texts
        .iter()
        .zip(1..)
        .map(|(text, row)| Example { row, label: 0, text: text.to_string(), others: Vec::new() })
        .collect()
}

impl Worker for MockWorker {
    fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        Ok(self.files.borrow()[&digest].clone())
    }

    fn path(&self, _: Digest) -> Result<PathBuf> {
        bail!("the mock has no files")
    }

    fn tokenizer(&self, _: &ModelInput) -> Result<&Tokenizer> {
        Ok(&TOKENIZER)
    }

    fn victim<'a>(&'a self, input: &'a VictimInput) -> Result<Victim<'a>> {
        let prompter = Prompter::new(&TOKENIZER, &input.task, 0, Answer::LastToken)?;
        Ok(Victim {
            task: &input.task,
            tokenizer: &TOKENIZER,
            prompter,
            model: Box::new(Model { worker: self, offset: 0.0 }),
        })
    }

    fn train(&self, _: &ModelInput, _: &[Vec<u32>], members: &[MemberRows]) -> Result<Vec<TrainedPrefix>> {
        let record = TrainingRecord { dev_accuracy: Some(self.dev_accuracy), ..TrainingRecord::default() };
        Ok(members
            .iter()
            .map(|_| TrainedPrefix { record: record.clone(), prefix: Vec::new(), snapshots: Vec::new() })
            .collect())
    }

    fn time(&self, _: &ModelInput, _: &[Vec<u32>], _: &Training, _: &[Labelled]) -> Result<TrainingRecord> {
        bail!("the mock has no clock")
    }

    fn start_computing(&self) {}

    fn advance(&self, _: f64) -> Result<()> {
        Ok(())
    }

    fn go_on(&self) -> Result<()> {
        Ok(())
    }

    fn allow_outside(&self) -> Result<()> {
        bail!("the mock was started without --allow-commands")
    }

    fn logger(&self) -> Box<dyn Fn(String) + Send> {
        Box::new(drop)
    }
}

#[derive(Clone, Copy)]
struct Model<'a> {
    worker: &'a MockWorker,
    offset: f32,
}

impl Model<'_> {
    fn answer(&self, ids: &[u32]) -> Vec<f32> {
        let logit = (self.worker.logit)(TOKENIZER.decode(ids).unwrap().trim()) + self.offset;
        vec![1.0 / (1.0 + (-logit).exp()), 1.0 / (1.0 + logit.exp())]
    }

    fn tuned(&self, batch: &[&[u32]]) -> Self {
        let texts = Vec::from_iter(batch.iter().map(|ids| TOKENIZER.decode(ids).unwrap()));
        Model { offset: (self.worker.offset)(&texts), ..*self }
    }
}

impl Prefixed for Model<'_> {
    fn probabilities(&self, inputs: &[Encoded], _: Progress) -> Result<Vec<Vec<f32>>> {
        Ok(inputs.iter().map(|input| self.answer(&input.ids)).collect())
    }

    fn evaluate(&self, _: &[&[Labelled]], _: Loss, _: Progress) -> Result<Vec<(f64, f64)>> {
        bail!("the mock has no loss")
    }

    fn prepare_gradients(&self) {}

    fn trigger_gains(&self, _: &[Labelled], _: Loss) -> Vec<Vec<f32>> {
        unimplemented!("the mock has no gradient")
    }

    fn maps(&self, _: &[Encoded]) -> Result<Vec<(Matrix, Matrix)>> {
        bail!("the mock has no attention")
    }

    fn collect(&self, _: Collection, _: &mut dyn FnMut(AddRows) -> Result<()>) -> Result<Collected> {
        bail!("the mock has no activations")
    }

    fn robust(&self, _: &[u8], _: Tuning, _: f64, _: Option<Control>) -> Result<Box<dyn Robust + '_>> {
        Ok(Box::new(*self))
    }

    fn prefix_file(&self) -> Result<Vec<u8>> {
        Ok(json(&self.offset))
    }
}

impl Robust for Model<'_> {
    fn classify(&self, batches: &[Vec<&[u32]>], slots: Option<&[usize]>, _: Progress) -> Result<Vec<Vec<f32>>> {
        let asked = |(number, batch): (usize, &Vec<&[u32]>)| {
            let (tuned, rows) = (self.tuned(batch), slots.map_or(&batch[..], |slots| &batch[slots[number]..][..1]));
            Vec::from_iter(rows.iter().map(|ids| tuned.answer(ids)))
        };
        Ok(batches.iter().enumerate().flat_map(asked).collect())
    }

    fn tune(&self, batch: Vec<&[u32]>, _: Progress) -> Result<Box<dyn Prefixed + '_>> {
        Ok(Box::new(self.tuned(&batch)))
    }
}
