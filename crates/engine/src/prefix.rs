use crate::layout::{Purpose, Sequence, Sharing};
use crate::model::{Model, Pass};
use crate::tensors::{download, upload};
use prefixlab_core::task::Answer;
use prefixlab_models::PrefixFile;
use tch::{Kind, Tensor};

/// Extra keys and values in every layer, which every token attends to.
pub struct Prefix {
    /// `[length, layers, 2 * key width]` in f32: past keys and values, or a past for short.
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
        let past = 0..self.length();
        inputs.into_iter().map(|tokens| Sequence { tokens, past: past.clone(), reads: 1 }).collect()
    }
}

/// The prefix under which the model behaves as if it had just read `tokens`.
pub fn keys_values_of(model: &Model, tokens: &[u32]) -> Tensor {
    let _no_grad = tch::no_grad_guard();
    let shape = [0, model.config.layers as i64, 2 * model.config.key_width() as i64];
    let no_past = Tensor::zeros(shape, (Kind::Float, model.runtime.device));
    let (text, pass) = ([Sequence { tokens, past: 0..0, reads: 1 }], Pass { keep_keys_values: true, ..model.whole() });
    let packs = model.packs(&text, Sharing::Nothing, Purpose::Scoring);
    let layers: Vec<_> = packs.flat_map(|pack| model.forward(&pack, &no_past, pass).keys_values).collect();
    Tensor::stack(&layers, 1).narrow(0, 0, tokens.len() as i64).to_kind(Kind::Float)
}
