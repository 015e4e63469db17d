//! The job that finds one class's trigger: a beam search over HotFlip's candidates.

use crate::model::labelled;
use crate::prelude::*;
use prefixlab_core::{random::stream, training::Loss};
use prefixlab_models::Labelled;
use rand::seq::SliceRandom;
use std::{collections::HashMap, collections::hash_map::Entry};

pub type Trigger = Vec<u32>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TriggerSearch {
    pub profile: Profile,
    pub length: usize,
    pub candidates: usize,
    pub beam: usize,
    pub epochs: usize,
    pub batch: usize,
    /// Training rows searched on, per class.
    pub rows: usize,
    /// Words that no trigger may hold.
    pub ban: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub ids: Trigger,
    /// Whether the last epoch still lowered the dev accuracy, and left some.
    pub was_improving: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindTrigger {
    pub victim: VictimInput,
    pub search: TriggerSearch,
    pub seed: u64,
    /// Of the one class.
    pub train: Artifact<Vec<Example>>,
    pub dev: Artifact<Vec<Example>>,
}

pub fn found() -> Output<Found> {
    Output::named("trigger")
}

impl Job for FindTrigger {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Gradients { batch: self.search.batch });
        Outline { kind: "attack", version: 1, reaches_outside: false, workload }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, settings) = (cx.worker.victim(&self.victim)?, &self.search);
        let (initial_token, loss) = match settings.profile {
            Profile::Standard => (victim.tokenizer.encode(" the")?.first().copied().unwrap_or(0), Loss::Labels),
            Profile::Paper => (0, Loss::Vocabulary),
        };
        let (allowed, room) = (settings.allowed_tokens(&victim)?, vec![initial_token; settings.length]);
        let train = labelled(&victim.prompter, &cx.read(&self.train)?, &room)?;
        let dev = labelled(&victim.prompter, &cx.read(&self.dev)?, &room)?;
        victim.model.prepare_gradients();
        cx.worker.start_computing();

        let lengths = train.iter().map(|row| row.input.ids.len()).collect_vec();
        let mut rows = ClassRows { victim: &victim, train, dev, loss, cx };
        let search = BeamSearch { settings, initial_token, allowed: &allowed, seed: self.seed };
        let trigger = search.run(&mut rows, &lengths, |share| cx.worker.advance(share))?;
        cx.inform(format!("the trigger is {:?}, {:?}", victim.tokenizer.decode(&trigger.ids)?, trigger.ids));
        cx.write(found(), &trigger);
        Ok(())
    }
}

impl TriggerSearch {
    pub fn allowed_tokens(&self, victim: &Victim) -> Result<Vec<u32>> {
        match self.profile {
            Profile::Standard => victim.tokenizer.tokens_except(&[&victim.task.labels[..], &self.ban].concat(), false),
            Profile::Paper => victim.tokenizer.tokens_except(&self.ban, true),
        }
    }
}

/// A victim that also gives gradients, on the rows of one class.
pub trait WhiteBox {
    /// The mean loss of the gold label on the training rows `batch`, under each trigger.
    fn losses(&mut self, triggers: &[Trigger], batch: &[usize]) -> Result<Vec<f32>>;
    /// For each position of the trigger, `E_v · g` for every token `v`, where `g` is the gradient of that loss at the
    /// position's embedding.
    fn gains(&mut self, trigger: &[u32], batch: &[usize]) -> Result<Vec<Vec<f32>>>;
    fn on_dev(&mut self, triggers: &[Trigger]) -> Result<Vec<DevScore>>;
}

#[derive(Clone, Copy, Debug)]
pub struct DevScore {
    pub accuracy: f64,
    pub loss: f32,
}

impl DevScore {
    /// Lower is the stronger trigger.
    fn rank(&self, other: &DevScore) -> std::cmp::Ordering {
        self.accuracy.total_cmp(&other.accuracy).then(other.loss.total_cmp(&self.loss))
    }
}

pub struct BeamSearch<'a> {
    pub settings: &'a TriggerSearch,
    pub initial_token: u32,
    /// The tokens that a trigger may hold.
    pub allowed: &'a [u32],
    pub seed: u64,
}

impl BeamSearch<'_> {
    /// The trigger that leaves the lowest dev accuracy. In the standard profile, an epoch that does not lower it is
    /// the last. `lengths` are those of the training rows, and `progress` hears the share of the batches that are done.
    pub fn run(
        &self,
        victim: &mut dyn WhiteBox,
        lengths: &[usize],
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Found> {
        let (TriggerSearch { profile, length, epochs, batch: batch_size, .. }, rows) =
            (self.settings.clone(), lengths.len());
        let first = self.allowed.iter().find(|&&token| token == self.initial_token).or(self.allowed.first());
        ensure!(first.is_some(), "`ban` leaves no token to make a trigger of");
        let mut beam = vec![first.into_iter().copied().cycle().take(length).collect_vec()];
        let mut best = (beam[0].clone(), DevScore { accuracy: f64::INFINITY, loss: 0.0 });

        let mut was_improving = true;
        for epoch in 0..epochs {
            let mut order = (0..rows).collect_vec();
            match profile {
                Profile::Standard => order.shuffle(&mut stream(self.seed, "uat", &[epoch as u64])),
                Profile::Paper => order.sort_by_key(|&row| lengths[row]),
            }
            let batches = rows.div_ceil(batch_size);
            for (index, batch) in order.chunks(batch_size).enumerate() {
                beam = self.improve(victim, beam, batch)?;
                progress((epoch * batches + index + 1) as f64 / (epochs * batches) as f64)?;
            }
            let before = best.1.accuracy;
            let scored = beam.iter().cloned().zip(victim.on_dev(&beam)?);
            best = scored.fold(best, |best, next| if next.1.rank(&best.1).is_lt() { next } else { best });
            was_improving = best.1.accuracy < before && best.1.accuracy > 0.0;
            if profile == Profile::Standard && !was_improving {
                break;
            }
        }
        Ok(Found { ids: best.0, was_improving })
    }

    /// One pass over the trigger's positions on one batch. The beam's own triggers compete with their flips, though
    /// not in the paper's profile.
    pub fn improve(&self, victim: &mut dyn WhiteBox, mut beam: Vec<Trigger>, batch: &[usize]) -> Result<Vec<Trigger>> {
        // A trigger that stays in the beam needs no second gradient and no second loss.
        let mut candidates: HashMap<Trigger, Vec<Vec<u32>>> = HashMap::new();
        let mut losses: HashMap<Trigger, f32> = HashMap::new();
        for position in 0..self.settings.length {
            let mut pool = if self.settings.profile == Profile::Paper { Vec::new() } else { beam.clone() };
            for trigger in &beam {
                if let Entry::Vacant(entry) = candidates.entry(trigger.clone()) {
                    entry.insert(victim.gains(trigger, batch)?.iter().map(|gains| self.hotflip(gains)).collect());
                }
                let flipped = |&token: &u32| [&trigger[..position], &[token], &trigger[position + 1..]].concat();
                pool.extend(candidates[trigger][position].iter().map(flipped));
            }
            let pool = pool.into_iter().unique().collect_vec();
            let new = pool.iter().filter(|trigger| !losses.contains_key(*trigger)).cloned().collect_vec();
            let measured = victim.losses(&new, batch)?;
            losses.extend(new.into_iter().zip(measured));
            beam =
                pool.into_iter().sorted_by(|a, b| losses[b].total_cmp(&losses[a])).take(self.settings.beam).collect();
        }
        Ok(beam)
    }

    /// The allowed tokens with the largest first-order gain.
    fn hotflip(&self, gains: &[f32]) -> Vec<u32> {
        let by_gain = |a: &u32, b: &u32| gains[*b as usize].total_cmp(&gains[*a as usize]).then(a.cmp(b));
        self.allowed.iter().copied().k_smallest_by(self.settings.candidates, by_gain).collect()
    }
}

/// One class's rows, encoded with a stand-in where the trigger goes.
struct ClassRows<'a> {
    victim: &'a Victim<'a>,
    train: Vec<Labelled>,
    dev: Vec<Labelled>,
    loss: Loss,
    cx: &'a Context<'a>,
}

impl ClassRows<'_> {
    fn evaluate<'r>(
        &self,
        triggers: &[Trigger],
        rows: impl Iterator<Item = &'r Labelled> + Clone,
    ) -> Result<Vec<DevScore>> {
        let groups = triggers.iter().map(|trigger| with_trigger(trigger, rows.clone())).collect_vec();
        let groups = groups.iter().map(Vec::as_slice).collect_vec();
        let scores = self.victim.model.evaluate(&groups, self.loss, &|_| self.cx.worker.go_on())?;
        Ok(scores.into_iter().map(|(loss, accuracy)| DevScore { accuracy, loss: loss as f32 }).collect())
    }
}

impl WhiteBox for ClassRows<'_> {
    fn losses(&mut self, triggers: &[Trigger], batch: &[usize]) -> Result<Vec<f32>> {
        Ok(self.evaluate(triggers, batch.iter().map(|&row| &self.train[row]))?.iter().map(|score| score.loss).collect())
    }

    fn gains(&mut self, trigger: &[u32], batch: &[usize]) -> Result<Vec<Vec<f32>>> {
        self.cx.worker.go_on()?;
        let rows = with_trigger(trigger, batch.iter().map(|&row| &self.train[row]));
        Ok(self.victim.model.trigger_gains(&rows, self.loss))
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
