use super::Job;
use super::victim::{Victim, labelled};
use anyhow::Result;
use prefixlab_engine::manifold;
use prefixlab_experiment::job::{MANIFOLD, TRAIN};
use prefixlab_experiment::methods::{Collection, Task};
use prefixlab_experiment::rows::Example;

pub fn collect(job: &mut Job, task: &Task, collection: Collection) -> Result<()> {
    let (victim, examples): (_, Vec<Example>) = (Victim::of(job, task)?, job.json(TRAIN)?);
    let model = &victim.loaded.model;
    model.prepare(manifold::collecting_pass(model, collection), false);
    job.start_computing();

    let rows = labelled(&victim.encoder, &examples, &[])?;
    let (manifold, correct) =
        manifold::collect(&victim.classifier, &victim.prefix, &rows, collection, &|share| job.task.advance(share))?;
    let (ranks, width) = (manifold.ranks(), model.config.width);
    job.report
        .inform(format!("{correct} of {} training rows are correct; the ranks are {ranks:?} of {width}", rows.len()));
    if correct <= width {
        job.report.warn(format!(
            "only {correct} correct rows span the manifold, in {width} dimensions; give more training rows"
        ));
    }
    job.output(MANIFOLD, manifold.to_bytes(victim.loaded.weights())?);
    Ok(())
}
