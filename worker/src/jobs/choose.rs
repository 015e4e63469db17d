use super::Job;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::accuracy;
use prefixlab_sweep::choice;
use prefixlab_sweep::choice::StepTrial;
use prefixlab_sweep::job::{DEV_ACCURACY, PREFIX, SCORED, STEP_SIZE, numbered};
use prefixlab_sweep::methods::StepSearch;

pub fn step_size(job: &mut Job, search: &StepSearch, attacks: usize) -> Result<()> {
    let accuracy = |step, attack| job.shards(&numbered(SCORED, &[step, attack])).map(|rows| accuracy(&rows));
    let trial = |step| {
        Ok(StepTrial {
            clean: accuracy(step, 0)?,
            attacked: (1..=attacks).map(|attack| accuracy(step, attack)).try_collect()?,
        })
    };
    let chosen = choice::step_size(search, &(0..search.grid.len()).map(trial).collect::<Result<Vec<_>>>()?);
    job.report.choice = Some(chosen);
    job.output_json(STEP_SIZE, &search.grid[chosen]);
    Ok(())
}

pub fn best_variant(job: &mut Job, variants: usize, seeds: usize) -> Result<()> {
    let of_variant = |variant| (0..seeds).map(|seed| job.json(&numbered(DEV_ACCURACY, &[variant, seed]))).try_collect();
    let chosen = choice::best_variant(&(0..variants).map(of_variant).collect::<Result<Vec<_>>>()?);
    job.report.choice = Some(chosen);
    for seed in 0..seeds {
        job.output(numbered(PREFIX, &[seed]), job.bytes(&numbered(PREFIX, &[chosen, seed]))?);
    }
    Ok(())
}
