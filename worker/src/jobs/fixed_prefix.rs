use super::Job;
use super::victim::{Victim, labelled};
use crate::defended::Defended;
use crate::fronts::vocabulary;
use anyhow::Result;
use prefixlab_core::rows::Example;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::tuning::Tuning;
use prefixlab_engine::prefix::Prefix;
use prefixlab_sweep::guard::{Back, Guard};
use prefixlab_sweep::job::{PREFIX, ROWS};

/// Tunes the robust prefix once, on clean training rows, and keeps the result as a prefix.
pub fn tune_once(job: &mut Job, task: &PromptFormat, tuning: Tuning, lr: Option<f64>) -> Result<()> {
    let (victim, examples): (_, Vec<Example>) = (Victim::of(job, task)?, job.json(ROWS)?);
    let guard = Guard { fronts: Vec::new(), back: Back::Tuned { tuning, lr, control: None } };
    let vocabulary = vocabulary(&guard, &|name| job.bytes(name))?;
    let defended = Defended::new(&victim, &guard, &vocabulary, &|name| job.bytes(name), job.attempt)?;
    job.start_computing();
    let rows = labelled(&victim.encoder, &examples, &[])?;
    let batch = [rows.iter().map(|row| &row.input.ids[..]).collect()];
    let tuned =
        defended.robust.as_ref().map(|robust| robust.tune(&batch, &|share| job.attempt.advance(share))).transpose()?;
    let prefix = Prefix {
        keys_values: tuned.map_or_else(|| victim.prefix.keys_values.shallow_clone(), |it| it.past_kv),
        ..victim.prefix
    };
    job.output(PREFIX, prefix.to_file().to_bytes(victim.loaded.weights())?);
    Ok(())
}
