//! The robust prefix (Yang & Liu, 2022): an offset to the prefix that is tuned on each test batch, to bring its activations
//! back to the manifold of the correct training rows. The engine's `robust` and `manifold` hold the mathematics.

use super::step_size::{Step, StepKeys, StepSize};
use super::{Acts, AnyDefence, Defence, Part, Setup};
use crate::model::{Collected, Manifold, labelled};
use crate::planning::job_name;
use crate::prelude::*;
use crate::scorer::tuner::Tuner;
use prefixlab_core::tuning::{CONTROL_SEEDS, Centre, Collection, Control, Tuning};
use prefixlab_data::table::json::for_each_item;
use std::io::{BufReader, Seek};
use std::{fs::File, ops::ControlFlow};

/// Rows are read from their file so many at a time, so that memory does not grow with them.
const ROWS_AT_A_TIME: usize = 8192;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RobustPrefix {
    #[serde(flatten)]
    #[schemars(skip)]
    pub tuning: Tuning,
    #[serde(flatten)]
    #[schemars(skip)]
    pub collection: Collection,
    /// Fitting puts one step in its place, so that defences which try the same step share their jobs.
    #[serde(flatten)]
    #[schemars(skip)]
    step_size: Option<StepSize>,
    #[schemars(skip)]
    fitted: Option<(Artifact<Manifold>, Step)>,
    #[schemars(skip)]
    control: Option<Control>,
    #[serde(skip)]
    has_controls: bool,
}

#[derive(Deserialize, JsonSchema)]
struct TuningKeys {
    steps: Option<Count>,
    /// How many of the first blocks the loss reads.
    blocks: Option<Count>,
    /// Of the singular values' sum, for the manifold.
    share: Option<Share>,
    centre: Option<Centre>,
}

#[derive(Deserialize, JsonSchema)]
struct BatchKeys {
    /// Test rows that are tuned together. It changes the result.
    batch: Option<Count>,
    /// Also runs it with a random offset, a random subspace, and shuffled, mixed and small batches.
    #[serde(default)]
    controls: bool,
}

impl RobustPrefix {
    /// The keys that do not concern its batches, and then `own`.
    pub fn keys_with(own: Properties) -> Option<Properties> {
        Some([keys_of::<StepKeys>(), keys_of::<TuningKeys>(), own].into_iter().flatten().collect())
    }

    pub fn read_with(mut keys: Keys, batch: Option<Count>) -> Result<RobustPrefix> {
        keys.rename("center", "centre");
        let TuningKeys { steps, blocks, share, centre } = keys.group()?;
        let (steps, batch) = (steps.unwrap_or(Count(10)), batch.unwrap_or(Count(64)));
        Ok(RobustPrefix {
            tuning: Tuning { steps, batch, centre: centre.unwrap_or(Centre::Batch) },
            collection: Collection { blocks: blocks.unwrap_or(Count(2)), share: share.unwrap_or(Share(0.99)) },
            step_size: Some(StepSize::read(keys)?),
            fitted: None,
            control: None,
            has_controls: false,
        })
    }

    /// `None` where its step size is 0.
    pub fn tuner<'a>(&self, cx: &Context, victim: &'a Victim) -> Result<Option<Tuner<'a>>> {
        let (manifold, step) = self.fitted.as_ref().context("the job lacks its manifold")?;
        let (tuning, lr) = (self.tuning, step.size(cx)?);
        let shuffle = if let Some(Control::Shuffled(seed)) = self.control { Some(seed) } else { None };
        let tuner = || {
            Ok(Tuner {
                victim,
                robust: victim.model.robust(&cx.bytes(manifold)?, tuning, lr, self.control)?,
                tuning,
                shuffle,
            })
        };
        (lr > 0.0).then(tuner).transpose()
    }
}

impl Defence for RobustPrefix {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Vec<Part<'a>>> {
        Ok(self.tuner(cx, victim)?.map(Part::Tuner).into_iter().collect())
    }

    fn acts(&self) -> Acts<'_> {
        Acts::OnBatches(self.tuning, self.collection, self.fitted.as_ref().map(|(manifold, _)| manifold))
    }

    fn keys() -> Option<Properties> {
        RobustPrefix::keys_with(keys_of::<BatchKeys>())
    }

    fn read(mut keys: Keys) -> Result<RobustPrefix> {
        let BatchKeys { batch, controls } = keys.group()?;
        Ok(RobustPrefix { has_controls: controls, ..RobustPrefix::read_with(keys, batch)? })
    }

    fn step_size(&self) -> Option<&StepSize> {
        self.step_size.as_ref()
    }

    fn fit(&mut self, site: &mut Site, setup: &mut Setup, step: &Step) -> Result<()> {
        let (model, collection) = (site.setting.facts(), self.collection);
        let (layers, victim) = (model.shape.layers, setup.stack.victim.clone());
        ensure!(collection.blocks.0 <= layers, "`blocks` can be at most {layers}, the depth of {}", model.name);
        let name = if victim == site.victim {
            job_name("collect", site.origin, &[], site.variant)
        } else {
            site.job_name("collect", "")
        };
        let cost = cost::collection(model, site.setting.data.train()?, &collection);
        let job = Collect { victim, collection, train: setup.train(site)? };
        let job = site.graph.add_once(name, site.setting, job, cost)?;
        (self.step_size, self.fitted) = (None, Some((job.output(manifold()), step.clone())));
        setup.collection = Some(job.name);
        Ok(())
    }

    fn controls(&self) -> Vec<(Control, AnyDefence)> {
        let seeded = itertools::iproduct!(
            [Control::RandomOffset, Control::RandomSubspace, Control::Shuffled],
            1..=CONTROL_SEEDS
        );
        let all = seeded
            .map(|(control, seed)| control(seed))
            .chain([25, 50, 75].map(Control::Mixed))
            .chain([1, 2, 4, 8].map(Control::Size));
        let changed = |control| match control {
            Control::Size(size) => {
                RobustPrefix { tuning: Tuning { batch: Count(size), ..self.tuning }, ..self.clone() }
            }
            _ => RobustPrefix { control: Some(control), ..self.clone() },
        };
        all.filter(|_| self.has_controls).map(|control| (control, changed(control).into())).collect()
    }
}

/// Estimates the canonical manifold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collect {
    victim: VictimInput,
    collection: Collection,
    train: Artifact<Vec<Example>>,
}

fn manifold() -> Output<Manifold> {
    Output::named("manifold")
}

impl Job for Collect {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Collection { blocks: self.collection.blocks.0 });
        Outline { kind: "collect", version: 1, reaches_outside: false, workload }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, file) = (cx.worker.victim(&self.victim)?, File::open(cx.worker.path(self.train.digest()?)?)?);
        let (size, mut rows, mut done) = (file.metadata()?.len() as f64, 0, 0.0);
        let collected = victim.model.collect(self.collection, &mut |add_rows| {
            cx.worker.start_computing();
            let mut add = |examples: &mut Vec<Example>| {
                let (before, read) = (done, (&file).stream_position()? as f64 / size);
                (rows, done) = (rows + examples.len(), read);
                let examples = labelled(&victim.prompter, &std::mem::take(examples), &[])?;
                add_rows(&examples, &|share| cx.worker.advance(before + share * (read - before)))
            };
            let mut waiting = Vec::new();
            for_each_item(BufReader::new(&file), |example| {
                if waiting.len() == ROWS_AT_A_TIME {
                    add(&mut waiting)?;
                }
                waiting.push(example);
                Ok(ControlFlow::Continue(()))
            })?;
            add(&mut waiting)
        })?;

        let Collected { correct_rows: correct, ranks, width, .. } = &collected;
        cx.inform(format!("{correct} of {rows} training rows are correct; the ranks are {ranks:?} of {width}"));
        if correct <= width {
            cx.warn(format!(
                "only {correct} correct rows span the manifold, in {width} dimensions; give more training rows"
            ));
        }
        cx.write_bytes(manifold(), collected.manifold);
        Ok(())
    }
}
