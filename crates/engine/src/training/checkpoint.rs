//! A training's whole state as one safetensors file.

use super::{History, Trainer, TrainingRun};
use crate::tensors::{from_array, to_array};
use anyhow::{Context, Result, ensure};
use prefixlab_models::tensor_file;
use tch::Tensor;

impl Trainer<'_> {
    pub fn checkpoint(&self) -> Result<Vec<u8>> {
        let arrays = self.state().map(|(name, tensor)| (name, to_array(tensor))).collect();
        tensor_file::write(&arrays, &self.runs.iter().map(|run| &run.history).collect::<Vec<_>>())
    }

    /// Carries on from a checkpoint of the same runs.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<()> {
        let (arrays, histories) = tensor_file::read::<Vec<History>>(bytes)?;
        let histories = histories.filter(|histories| histories.len() == self.runs.len());
        let histories = histories.context("the checkpoint is of another training")?;
        for (name, tensor) in self.state() {
            let saved =
                from_array(arrays.get(&name).with_context(|| format!("the checkpoint lacks {name}"))?, tensor.device());
            ensure!(saved.size() == tensor.size(), "the checkpoint's {name} has another shape");
            tensor.detach().copy_(&saved);
        }
        for (run, history) in self.runs.iter_mut().zip(histories) {
            run.history = history;
            run.own(&self.sums.past_kv).copy_(&run.parameters.prefix());
        }
        Ok(())
    }

    fn state(&self) -> impl Iterator<Item = (String, &Tensor)> {
        fn tensors<'a>(run: &'a TrainingRun) -> impl Iterator<Item = &'a Tensor> {
            run.parameters
                .tensors
                .iter()
                .flat_map(|tensor| tensor.state())
                .chain([&run.recent_loss, &run.kept])
                .chain(&run.snapshots)
        }
        self.runs.iter().flat_map(tensors).enumerate().map(|(index, tensor)| (format!("state.{index}"), tensor))
    }
}
