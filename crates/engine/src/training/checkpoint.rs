//! A training's whole state as one safetensors file.

use super::{History, Learner, Trainer};
use crate::tensors::{from_array, to_array};
use anyhow::{Context, Result, ensure};
use prefixlab_models::tensor_file;
use tch::Tensor;

impl Trainer<'_> {
    pub fn checkpoint(&self) -> Result<Vec<u8>> {
        let arrays = self.state().map(|(name, tensor)| (name, to_array(tensor))).collect();
        tensor_file::write(&arrays, &self.learners.iter().map(|learner| &learner.history).collect::<Vec<_>>())
    }

    /// Carries on from a checkpoint of the same trainees.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<()> {
        let (arrays, histories) = tensor_file::read::<Vec<History>>(bytes)?;
        let histories = histories.filter(|histories| histories.len() == self.learners.len());
        let histories = histories.context("the checkpoint is of another training")?;
        for (name, tensor) in self.state() {
            let saved =
                from_array(arrays.get(&name).with_context(|| format!("the checkpoint lacks {name}"))?, tensor.device());
            ensure!(saved.size() == tensor.size(), "the checkpoint's {name} has another shape");
            tensor.detach().copy_(&saved);
        }
        for (learner, history) in self.learners.iter_mut().zip(histories) {
            learner.history = history;
            learner.own(&self.sums.contexts).copy_(&learner.trainable.prefix());
        }
        Ok(())
    }

    fn state(&self) -> impl Iterator<Item = (String, &Tensor)> {
        fn tensors<'a>(learner: &'a Learner) -> impl Iterator<Item = &'a Tensor> {
            learner
                .trainable
                .tensors
                .iter()
                .flat_map(|tensor| tensor.state())
                .chain([&learner.recent_loss, &learner.kept])
                .chain(&learner.snapshots)
        }
        self.learners.iter().flat_map(tensors).enumerate().map(|(index, tensor)| (format!("state.{index}"), tensor))
    }
}
