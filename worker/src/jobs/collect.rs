use super::Job;
use super::victim::{Victim, labelled};
use anyhow::Result;
use prefixlab_core::rows::Example;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::tuning::Collection;
use prefixlab_data::table::json::for_each_item;
use prefixlab_engine::manifold::Collector;
use prefixlab_sweep::job::{MANIFOLD, TRAIN};
use std::io::{BufReader, Seek};
use std::{fs::File, ops::ControlFlow};

/// Rows are read from their file so many at a time, so that memory does not grow with them.
const ROWS_AT_A_TIME: usize = 8192;

pub fn collect(job: &mut Job, task: &PromptFormat, collection: Collection) -> Result<()> {
    let (victim, file) = (Victim::of(job, task)?, File::open(job.path(TRAIN)?)?);
    let mut collector = Collector::new(&victim.classifier, &victim.prefix, collection);
    job.start_computing();

    let (size, mut rows, mut done) = (file.metadata()?.len() as f64, 0, 0.0);
    let mut add = |examples: &mut Vec<Example>| {
        let (before, read) = (done, (&file).stream_position()? as f64 / size);
        (rows, done) = (rows + examples.len(), read);
        let examples = labelled(&victim.encoder, &std::mem::take(examples), &[])?;
        collector.add(&examples, &|share| job.attempt.advance(before + share * (read - before)))
    };
    let mut waiting = Vec::new();
    for_each_item(BufReader::new(&file), |example| {
        if waiting.len() == ROWS_AT_A_TIME {
            add(&mut waiting)?;
        }
        waiting.push(example);
        Ok(ControlFlow::Continue(()))
    })?;
    add(&mut waiting)?;

    let (manifold, correct) = collector.finish()?;
    let (ranks, width) = (manifold.ranks(), victim.loaded.model.config.hidden_size);
    job.report.inform(format!("{correct} of {rows} training rows are correct; the ranks are {ranks:?} of {width}"));
    if correct <= width {
        job.report.warn(format!(
            "only {correct} correct rows span the manifold, in {width} dimensions; give more training rows"
        ));
    }
    job.output(MANIFOLD, manifold.to_bytes(victim.loaded.weights())?);
    Ok(())
}
