//! The robust prefix's offset, tuned once on clean training rows and then kept.

use super::step_size::{Step, StepSize};
use super::{Acts, Defence, Part, Setup, robust_prefix::RobustPrefix};
use crate::model::Prefix;
use crate::prelude::*;
use prefixlab_core::sample::sample;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FixedRobustPrefix {
    #[serde(flatten)]
    robust: RobustPrefix,
    rows: Count,
}

#[derive(Deserialize, JsonSchema)]
struct RowsKey {
    /// The training rows that the offset is tuned on, once.
    rows: Option<Count>,
}

impl Defence for FixedRobustPrefix {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        Ok(Vec::new())
    }

    fn acts(&self) -> Acts<'_> {
        Acts::Beforehand
    }

    fn keys() -> Option<Properties> {
        RobustPrefix::keys_with(keys_of::<RowsKey>())
    }

    fn read(mut keys: Keys) -> Result<FixedRobustPrefix> {
        let rows = keys.group::<RowsKey>()?.rows;
        RobustPrefix::read_with(keys, rows).map(|robust| FixedRobustPrefix { rows: robust.tuning.batch, robust })
    }

    fn step_size(&self) -> Option<&StepSize> {
        self.robust.step_size()
    }

    fn fit(&mut self, site: &mut Site, setup: &mut Setup, step: &Step) -> Result<()> {
        self.robust.fit(site, setup, step)?;
        let (data, robust) = (site.setting.data, self.robust.clone());
        let rows = sample(&data.train()?.examples, self.rows.0, data.data_seed);
        let cost =
            cost::robust_tuning(site.setting.facts(), data.train()?, rows.len(), &robust.collection, &robust.tuning);
        let rows = site.graph.upload(&rows);
        let job = TuneOnce { victim: setup.stack.victim.clone(), robust, rows: setup.recoded(site, rows, "fixed")? };
        let job = site.add_once("fix", &step.mark(), job, cost)?;
        setup.stack.victim.prefix = job.output(tuned());
        setup.jobs.push(job.name);
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TuneOnce {
    victim: VictimInput,
    robust: RobustPrefix,
    rows: Artifact<Vec<Example>>,
}

fn tuned() -> Output<Prefix> {
    Output::named("prefix")
}

impl Job for TuneOnce {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Tuning(self.robust.tuning, self.robust.collection.blocks.0));
        Outline { kind: "prepare", version: 1 + self.robust.version(), reaches_outside: false, workload }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let victim = cx.worker.victim(&self.victim)?;
        let (tuner, rows) = (self.robust.tuner(cx, &victim)?, cx.read(&self.rows)?);
        cx.worker.start_computing();
        let batch: Vec<_> = rows.into_iter().map(|example| Query::of(&example.into())).collect();
        let frozen = tuner.as_ref().map(|tuner| tuner.frozen(&batch, &|share| cx.worker.advance(share))).transpose()?;
        cx.write_bytes(tuned(), frozen.as_ref().unwrap_or(&victim).model.prefix_file()?);
        Ok(())
    }
}
