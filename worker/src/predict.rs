//! Classifies the rows that `prefixlab predict` sends.

use crate::defended::Defended;
use crate::fronts::vocabulary;
use crate::jobs::victim::Victim;
use crate::loaded::Loaded;
use crate::program::Supervisor;
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_core::artifacts::Artifacts;
use prefixlab_devices::Device;
use prefixlab_engine::runtime::Runtime;
use prefixlab_sweep::job::PREFIX;
use prefixlab_sweep::prediction::{Request, Texts};
use std::io::Write;

struct Terminal;

impl Supervisor for Terminal {
    fn go_on(&self) -> Result<()> {
        Ok(())
    }

    fn logger(&self) -> Box<dyn Fn(String) + Send> {
        Box::new(|line| prefixlab_core::note!("{line}"))
    }
}

pub fn serve(request: &str) -> Result<()> {
    let Request { task, guard, inputs, artifacts, precision, device, threads } = serde_json::from_str(request)?;
    let (artifacts, runtime) = (Artifacts::at(artifacts), Runtime::start(&Device::at(device.parse()?)?, threads)?);
    let files = Loaded::files_in(&inputs).context("the request names no model")?;
    let mut loaded = Loaded::read(files, |digest| artifacts.verified_path(digest), precision, runtime)?;
    loaded.prove()?.inspect(|failure| prefixlab_core::note!("warning: {failure:#}"));
    let read = |name: &str| artifacts.read(*inputs.get(name).with_context(|| format!("the request lacks its {name}"))?);
    let victim = Victim::new(&loaded, &task, &read(PREFIX)?)?;
    let vocabulary = vocabulary(&guard, &read)?;
    let defended = Defended::new(&victim, &guard, &vocabulary, &read, &Terminal)?;

    for line in std::io::stdin().lines() {
        let inputs = defended.encode_texts(serde_json::from_str::<Vec<Texts>>(&line?)?)?;
        let batches = defended.batches(&inputs);
        let by_length = batches.iter().flatten().zip(defended.classify(&inputs, &batches, &|_| Ok(()))?);
        let probabilities =
            by_length.sorted_by_key(|(place, _)| **place).map(|(_, probabilities)| probabilities).collect_vec();
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&probabilities)?)?;
    }
    Ok(())
}
