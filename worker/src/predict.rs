//! Classifies the rows that `prefixlab predict` sends.

use crate::host::{Employer, Host};
use crate::loaded::Loaded;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::artifacts::Artifacts;
use prefixlab_devices::Device;
use prefixlab_engine::runtime::Runtime;
use prefixlab_methods::job::{Context, Worker};
use prefixlab_methods::predict::{Request, Texts};
use prefixlab_methods::scorer::{Query, Scorer};
use std::io::Write;

pub fn serve(request: &str) -> Result<()> {
    let Request { stack, artifacts, precision, device, threads } = serde_json::from_str(request)?;
    let (artifacts, runtime) = (Artifacts::at(artifacts), Runtime::start(&Device::at(device.parse()?)?, threads)?);
    let mut loaded =
        Loaded::read(stack.victim.model.clone(), |digest| artifacts.verified_path(digest), precision, runtime)?;
    loaded.prove()?.inspect(|failure| prefixlab_core::note!("warning: {failure:#}"));
    loaded.set_for(&stack.victim.model);
    let host = Host::new(Employer::Terminal(&artifacts), std::slice::from_ref(&loaded));
    let (cx, victim) = (Context::new(&host), host.victim(&stack.victim)?);
    let defended = stack.load(&cx, &victim)?;

    for line in std::io::stdin().lines() {
        let queries =
            serde_json::from_str::<Vec<Texts>>(&line?)?.into_iter().map(|texts| Query { texts, ..Query::default() });
        let probabilities =
            defended.score(queries.collect(), &|_| Ok(()))?.into_iter().map(|answer| answer.probabilities);
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&probabilities.collect_vec())?)?;
    }
    Ok(())
}
