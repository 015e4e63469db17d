//! What a cost ratio needs: a standard training to set each against, and times that can be compared.

use super::cost;
use super::graph::{Graph, Shard};
use super::setting::{Setting, job_name};
use crate::job;
use crate::job::Spec;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{Origin, PlannedTraining};
use prefixlab_core::training::{Keep, PrefixStart, Training};
use serde_json::Value;

/// Steps that a `time` job measures.
const TIMED_STEPS: usize = 16;

/// Where trainings are timed alone, for when their own times cannot be compared.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    /// The kind of device to use if the sweep names none. Without it, any worker's will do.
    pub device: Option<String>,
    /// Time every training, and not only those that share their passes.
    pub everything: bool,
}

impl Timing {
    /// `trainings` are the plan's from `first` on.
    pub(super) fn plan(
        &self,
        graph: &mut Graph,
        setting: &Setting,
        first: usize,
        trainings: &[Training],
    ) -> Result<()> {
        set_baselines(&mut graph.plan.trainings, first);
        let (named, shared) = (&setting.sweep.time_on, graph.plan.trainings[first..].iter().any(|it| it.member > 0));
        if !named.is_empty() {
            add_timers(graph, setting, first, trainings, named)?;
        } else if shared || self.everything {
            add_timers(graph, setting, first, trainings, &[self.device.clone().unwrap_or_default()])?;
        }
        Ok(())
    }
}

/// Sets each training against the standard one most like it, under the same seed where there is one.
fn set_baselines(trainings: &mut [PlannedTraining], first: usize) {
    fn settings(training: &PlannedTraining) -> &Value {
        &training.description.settings["prefix"]
    }
    let standard: Vec<_> =
        (first..trainings.len()).filter(|&it| settings(&trainings[it])["method"] == "standard").collect();
    for index in first..trainings.len() {
        let training = &trainings[index];
        let distance = |&other: &usize| {
            let other = &trainings[other];
            let fields = settings(other).as_object().into_iter().flatten();
            let differences = fields.filter(|(key, value)| settings(training)[key] != **value).count();
            (differences, other.origin.seed != training.origin.seed)
        };
        let is_standard = standard.binary_search(&index).is_ok();
        trainings[index].baseline =
            if is_standard { Some(index) } else { standard.iter().copied().min_by_key(distance) };
    }
}

fn add_timers(
    graph: &mut Graph,
    setting: &Setting,
    first: usize,
    trainings: &[Training],
    devices: &[String],
) -> Result<()> {
    // Only what changes the time of a step is kept, so that seeds and step sizes share one measurement.
    let timed = trainings.iter().map(|training| Training {
        start: PrefixStart::Random,
        lr: 1e-6,
        epsilon: 1e-8,
        warmup: 0.0,
        epochs: None,
        max_steps: Some(TIMED_STEPS),
        eval_every: TIMED_STEPS,
        keep: Keep::Last,
        snapshots: Vec::new(),
        ..training.clone()
    });
    let timed: Vec<_> = timed.collect();
    let distinct = timed.iter().unique_by(|training| format!("{training:?}")).cloned().collect_vec();
    for device in devices.iter().filter(|_| !distinct.is_empty()) {
        let train = setting.data.train()?;
        let origin = Origin { prefix: "all".into(), ..graph.plan.trainings[first].origin.clone() };
        let cost =
            distinct.iter().map(|training| cost::training_steps(setting.facts(), train, training, TIMED_STEPS)).sum();
        let spec = Spec::Time { task: setting.task(), trainings: distinct.clone(), device: device.clone() };
        let shard = Shard::new(spec, cost).with(job::TRAIN, train.whole.clone());
        let timer = graph.add(
            job_name("time", &origin, &[device], &setting.data.description.variant),
            Some(setting),
            vec![shard],
        )?;
        for (planned, training) in graph.plan.trainings[first..].iter_mut().zip(&timed) {
            planned
                .timers
                .extend(distinct.iter().position(|other| other == training).map(|place| (timer.nodes.start, place)));
        }
    }
    Ok(())
}
