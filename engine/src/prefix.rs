use crate::model::Model;
use crate::pack::Sequence;
use crate::runtime::{download, upload};
use prefixlab_experiment::methods::Answer;
use prefixlab_models::PrefixFile;
use tch::Tensor;

/// Extra keys and values in every layer, which every token attends to.
pub struct Prefix {
    /// `[length, layers, 2 * width]` in f32: a context.
    pub keys_values: Tensor,
    pub answer: Answer,
}

impl Prefix {
    pub fn new(file: &PrefixFile, model: &Model) -> Prefix {
        let shape = [file.length as i64, model.config.layers as i64, -1];
        Prefix { keys_values: upload(&file.values, model.runtime.device).view(shape), answer: file.answer }
    }

    pub fn to_file(&self) -> PrefixFile {
        PrefixFile { length: self.length(), values: download(&self.keys_values), answer: self.answer }
    }

    pub fn length(&self) -> usize {
        self.keys_values.size()[0] as usize
    }

    /// Inputs under this prefix alone, each read at its last position.
    pub fn sequences<'a>(&self, inputs: impl IntoIterator<Item = &'a [u32]>) -> Vec<Sequence<'a>> {
        let context = 0..self.length();
        inputs.into_iter().map(|tokens| Sequence { tokens, context: context.clone(), reads: 1 }).collect()
    }
}
