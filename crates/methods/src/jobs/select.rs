//! Takes the variant of a prefix with the best dev accuracy, averaged over its seeds. A tie goes to the earlier one.

use super::train::prefix;
use crate::defences::step_size::first_best;
use crate::model::Prefix;
use crate::prelude::*;
use prefixlab_core::stats::mean;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Select {
    /// For each variant and seed, the prefix and its dev accuracy.
    pub variants: Vec<Vec<(Artifact<Prefix>, Artifact<f64>)>>,
}

impl Job for Select {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "select", version: 1, reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let accuracies = self.variants.iter().map(|seeds| seeds.iter().map(|(_, it)| cx.read(it)).try_collect());
        let accuracies: Vec<Vec<f64>> = accuracies.try_collect()?;
        let choice = first_best(accuracies.iter().map(mean).enumerate());
        cx.records.borrow_mut().choice = Some(choice);
        for (seed, (chosen, _)) in self.variants.get(choice).into_iter().flatten().enumerate() {
            cx.write_bytes(prefix(seed), cx.bytes(chosen)?);
        }
        Ok(())
    }
}
