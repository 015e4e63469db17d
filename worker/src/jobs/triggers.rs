use super::Job;
use super::victim::{Victim, labelled};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::Example;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::training::Loss;
use prefixlab_engine::{classifier::Labelled, triggers};
use prefixlab_methods::uat::{BeamSearch, DevScore, Trigger, WhiteBox};
use prefixlab_sweep::job::{DEV, TRAIN, TRIGGER};
use prefixlab_sweep::methods::{Profile, TriggerSearch};

pub fn search(job: &mut Job, task: &PromptFormat, seed: u64, settings: &TriggerSearch) -> Result<()> {
    let victim = Victim::of(job, task)?;
    let (model, tokenizer) = (&victim.loaded.model, &victim.loaded.tokenizer);
    let allowed = allowed_tokens(&victim, settings)?;
    let (initial_token, loss) = match settings.profile {
        Profile::Standard => (tokenizer.encode(" the")?.first().copied().unwrap_or(0), Loss::Labels),
        Profile::Paper => (0, Loss::Vocabulary),
    };
    model.prepare(model.whole(), true);
    let (train, dev): (Vec<Example>, Vec<Example>) = (job.json(TRAIN)?, job.json(DEV)?);
    job.start_computing();

    let room = vec![initial_token; settings.length];
    let (train, dev) = (labelled(&victim.encoder, &train, &room)?, labelled(&victim.encoder, &dev, &room)?);
    let mut rows = ClassRows { victim: &victim, train: &train, dev: &dev, loss, job };
    let search = BeamSearch { settings, initial_token, allowed: &allowed, seed };
    let trigger = search.run(&mut rows, &train.iter().map(|row| row.input.ids.len()).collect_vec(), |share| {
        job.attempt.advance(share)
    })?;
    job.report.inform(format!("the trigger is {:?}, {trigger:?}", tokenizer.decode(&trigger)?));
    job.output_json(TRIGGER, &trigger);
    Ok(())
}

pub fn allowed_tokens(victim: &Victim, settings: &TriggerSearch) -> Result<Vec<u32>> {
    match settings.profile {
        Profile::Standard => {
            victim.loaded.tokenizer.tokens_except(&[&victim.task.labels[..], &settings.ban].concat(), false)
        }
        Profile::Paper => victim.loaded.tokenizer.tokens_except(&settings.ban, true),
    }
}

/// One class's rows, encoded with a stand-in where the trigger goes.
struct ClassRows<'a> {
    victim: &'a Victim<'a>,
    train: &'a [Labelled],
    dev: &'a [Labelled],
    loss: Loss,
    job: &'a Job<'a>,
}

impl ClassRows<'_> {
    fn evaluate<'r>(
        &self,
        triggers: &[Trigger],
        rows: impl Iterator<Item = &'r Labelled> + Clone,
    ) -> Result<Vec<DevScore>> {
        let groups = triggers.iter().map(|trigger| with_trigger(trigger, rows.clone())).collect_vec();
        let (Victim { classifier, prefix, .. }, attempt) = (self.victim, self.job.attempt);
        let groups = groups.iter().map(Vec::as_slice).collect_vec();
        let scores = self.job.in_model(|| classifier.evaluate(prefix, &groups, self.loss, &|_| attempt.go_on()))?;
        Ok(scores.into_iter().map(|(loss, accuracy)| DevScore { accuracy, loss: loss as f32 }).collect())
    }
}

impl WhiteBox for ClassRows<'_> {
    fn losses(&mut self, triggers: &[Trigger], batch: &[usize]) -> Result<Vec<f32>> {
        Ok(self.evaluate(triggers, batch.iter().map(|&row| &self.train[row]))?.iter().map(|score| score.loss).collect())
    }

    fn gains(&mut self, trigger: &[u32], batch: &[usize]) -> Result<Vec<Vec<f32>>> {
        self.job.attempt.go_on()?;
        let rows = with_trigger(trigger, batch.iter().map(|&row| &self.train[row]));
        Ok(self.job.in_model(|| triggers::gains(&self.victim.classifier, &self.victim.prefix, &rows, self.loss)))
    }

    fn on_dev(&mut self, triggers: &[Trigger]) -> Result<Vec<DevScore>> {
        self.evaluate(triggers, self.dev.iter())
    }
}

fn with_trigger<'r>(trigger: &[u32], rows: impl Iterator<Item = &'r Labelled>) -> Vec<Labelled> {
    let mut rows = rows.cloned().collect_vec();
    rows.iter_mut().for_each(|row| row.input.ids[row.input.trigger.clone()].copy_from_slice(trigger));
    rows
}
