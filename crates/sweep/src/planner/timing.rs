//! What a cost ratio needs: a standard training to set each against, and times that can be compared.

use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::plan::{Origin, PlannedTraining};
use prefixlab_core::training::{Keep, PrefixStart, Training};
use prefixlab_methods::jobs::train::Time;
use prefixlab_methods::planning::{cost, graph::Graph, job_name, setting::Setting};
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
    /// `trainings` are the plan's from `first` on, and `named` the kinds of device that the sweep names.
    pub(super) fn plan(
        &self,
        graph: &mut Graph,
        setting: &Setting,
        named: &[String],
        first: usize,
        trainings: &[Training],
    ) -> Result<()> {
        set_baselines(&mut graph.plan.trainings[first..], first, trainings);
        let shared = graph.plan.trainings[first..].iter().any(|it| it.member > 0);
        if !named.is_empty() {
            add_timers(graph, setting, first, trainings, named)?;
        } else if shared || self.everything {
            add_timers(graph, setting, first, trainings, &[self.device.clone().unwrap_or_default()])?;
        }
        Ok(())
    }
}

/// Sets each training against the standard one most like it, under the same seed where there is one.
fn set_baselines(planned: &mut [PlannedTraining], first: usize, trainings: &[Training]) {
    fn settings(training: &PlannedTraining) -> &Value {
        &training.description.settings["prefix"]
    }
    let standard = trainings.iter().positions(|training| training.adversary.is_none()).collect_vec();
    for (index, training) in trainings.iter().enumerate() {
        let distance = |&other: &usize| {
            let (own, other) = (&planned[index], &planned[other]);
            let fields = settings(other).as_object().into_iter().flatten();
            (fields.filter(|(key, value)| settings(own)[key] != **value).count(), other.origin.seed != own.origin.seed)
        };
        let baseline =
            if training.adversary.is_none() { Some(index) } else { standard.iter().copied().min_by_key(distance) };
        planned[index].baseline = baseline.map(|baseline| first + baseline);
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
    let distinct = timed.iter().unique_by(prefixlab_core::plan::json).cloned().collect_vec();
    for device in devices.iter().filter(|_| !distinct.is_empty()) {
        let train = setting.data.train()?;
        let origin = Origin { prefix: "all".into(), ..graph.plan.trainings[first].origin.clone() };
        let cost =
            distinct.iter().map(|training| cost::training_steps(setting.facts(), train, training, TIMED_STEPS)).sum();
        let (model, task, train) = (setting.model_input(), setting.data.task.clone(), train.whole.clone());
        let job = Time { model, task, trainings: distinct.clone(), device: device.clone(), train };
        let timer = graph.add(
            job_name("time", &origin, &[device], &setting.data.description.variant),
            setting,
            vec![(job, cost)],
        )?;
        for (planned, training) in graph.plan.trainings[first..].iter_mut().zip(&timed) {
            planned
                .timers
                .extend(distinct.iter().position(|other| other == training).map(|place| (timer.nodes.start, place)));
        }
    }
    Ok(())
}
