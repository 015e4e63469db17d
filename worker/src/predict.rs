//! Classifies the rows that `prefixlab predict` sends.

use crate::jobs::victim::Victim;
use crate::loaded::Loaded;
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_devices::Device;
use prefixlab_engine::{manifold::Manifold, robust::RobustPrefix, runtime::Runtime};
use prefixlab_experiment::artifacts::Artifacts;
use prefixlab_experiment::job::{MANIFOLD, PREFIX};
use prefixlab_experiment::prediction::{Request, Texts};
use std::io::Write;

pub fn serve(request: &str) -> Result<()> {
    let Request { task, defence, inputs, artifacts, precision, device, threads } = serde_json::from_str(request)?;
    let (artifacts, runtime) = (Artifacts::at(artifacts), Runtime::start(&Device::at(device.parse()?)?, threads)?);
    let files = Loaded::files_in(&inputs).context("the request names no model")?;
    let loaded = Loaded::read(files, |digest| artifacts.verified_path(digest), precision, runtime)?;
    let read = |name: &str| artifacts.read(*inputs.get(name).with_context(|| format!("the request lacks its {name}"))?);
    let victim = Victim::new(&loaded, &task, &read(PREFIX)?)?;
    let robust = defence.map(|(tuning, lr)| {
        let manifold = Manifold::parse(&read(MANIFOLD)?, &loaded.model, loaded.weights())?;
        anyhow::Ok((tuning, RobustPrefix::new(&victim.classifier, &victim.prefix, &manifold, tuning, lr)?))
    });
    let robust = robust.transpose()?;

    for line in std::io::stdin().lines() {
        let rows: Vec<Texts> = serde_json::from_str(&line?)?;
        let inputs: Vec<_> =
            rows.iter().map(|texts| victim.encoder.encode(&texts[0], &texts[1..], &[])).try_collect()?;
        let probabilities = match &robust {
            None => victim.classifier.probabilities(&victim.prefix, &inputs, &|_| Ok(()))?,
            Some((tuning, robust)) => {
                let order = (0..inputs.len()).sorted_by_key(|&row| inputs[row].ids.len()).collect_vec();
                let batch = |rows: std::ops::Range<usize>| {
                    order[rows].iter().map(|&row: &usize| &inputs[row].ids[..]).collect()
                };
                let batches = tuning.batches(order.len()).into_iter().map(batch).collect_vec();
                let by_length = robust.classify(&batches, &|_| Ok(()))?;
                order
                    .iter()
                    .zip(by_length)
                    .sorted_by_key(|(row, _)| **row)
                    .map(|(_, probabilities)| probabilities)
                    .collect()
            }
        };
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&probabilities)?)?;
    }
    Ok(())
}
