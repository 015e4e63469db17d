//! Each family's weights, as the parts that the one forward pass takes. Names are the checkpoints' own.

use crate::layers::{Activation, Linear, Norm, Projection};
use crate::runtime::Runtime;
use crate::tensors::kind;
use prefixlab_core::precision::Precision;
use prefixlab_models::{Config, Family, FloatType, Weights};
use tch::{Kind, Tensor};

pub struct Block {
    pub kind: Kind,
    pub attention_norm: Norm,
    pub projection: Projection,
    /// On each head of the queries, and of the keys.
    pub head_norms: Option<[Norm; 2]>,
    pub attention_output: Linear,
    pub mlp_norm: Norm,
    pub mlp_input: Linear,
    pub activation: Activation,
    pub mlp_output: Linear,
}

impl Block {
    pub fn linears(&self) -> [&Linear; 5] {
        let Projection { queries, keys_values, .. } = &self.projection;
        [queries, keys_values, &self.attention_output, &self.mlp_input, &self.mlp_output]
    }
}

/// What lies before the first block and after the last, in f32.
pub struct EmbeddingsAndHead {
    /// With the marker's zeros as a last row.
    pub tokens: Tensor,
    pub positions: Option<Tensor>,
    pub norm: Norm,
    /// `[vocabulary, width]`
    pub outputs: Tensor,
}

/// Reads the checkpoint onto the device, in one precision. Tensors take their form on the host, so that a GPU's memory
/// never holds one twice.
pub struct Loader<'a> {
    pub weights: &'a Weights,
    pub config: &'a Config,
    pub precision: Precision,
    pub runtime: Runtime,
}

impl Loader<'_> {
    pub fn outer(&self) -> EmbeddingsAndHead {
        let (tokens, norm) = match self.config.family {
            Family::Gpt2 => ("wte.weight", "ln_f"),
            Family::Llama(_) => ("embed_tokens.weight", "norm"),
        };
        let tokens = self.placed(self.tensor(tokens).constant_pad_nd([0, 0, 0, 1]));
        let [outputs, positions] = ["lm_head.weight", "wpe.weight"].map(|name| Some(self.placed(self.optional(name)?)));
        let outputs = outputs.unwrap_or_else(|| tokens.narrow(0, 0, self.config.vocabulary as i64));
        EmbeddingsAndHead { tokens, positions, norm: self.norm(norm), outputs }
    }

    pub fn block(&self, layer: usize) -> Block {
        match self.config.family {
            Family::Gpt2 => self.gpt2_block(layer),
            Family::Llama(extras) => self.llama_block(layer, extras.head_norms),
        }
    }

    fn gpt2_block(&self, layer: usize) -> Block {
        // The checkpoint stores each matrix as [inputs, outputs].
        let part = |name: &str| {
            let [weight, bias] = ["weight", "bias"].map(|part| self.tensor(&format!("h.{layer}.{name}.{part}")));
            (weight.tr(), Some(bias))
        };
        Block {
            kind: kind(self.precision),
            attention_norm: self.norm(&format!("h.{layer}.ln_1")),
            projection: self.projection(part("attn.c_attn")),
            head_norms: None,
            attention_output: self.linear(part("attn.c_proj")),
            mlp_norm: self.norm(&format!("h.{layer}.ln_2")),
            mlp_input: self.linear(part("mlp.c_fc")),
            activation: Activation::Gelu,
            mlp_output: self.linear(part("mlp.c_proj")),
        }
    }

    fn llama_block(&self, layer: usize, has_head_norms: bool) -> Block {
        let norm = |name: &str| self.norm(&format!("layers.{layer}.{name}"));
        // Layers that read the same input become one product.
        let joined = |names: &[&str]| {
            let all = |part| names.iter().map(move |name| format!("layers.{layer}.{name}.{part}"));
            let biases: Option<Vec<_>> = all("bias").map(|name| self.optional(&name)).collect();
            let weights: Vec<_> = all("weight").map(|name| self.tensor(&name)).collect();
            (Tensor::cat(&weights, 0), biases.map(|biases| Tensor::cat(&biases, 0)))
        };
        Block {
            kind: kind(self.precision),
            attention_norm: norm("input_layernorm"),
            projection: self.projection(joined(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])),
            head_norms: has_head_norms.then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(norm)),
            attention_output: self.linear(joined(&["self_attn.o_proj"])),
            mlp_norm: norm("post_attention_layernorm"),
            mlp_input: self.linear(joined(&["mlp.gate_proj", "mlp.up_proj"])),
            activation: Activation::GatedSilu,
            mlp_output: self.linear(joined(&["mlp.down_proj"])),
        }
    }

    fn linear(&self, (weight, bias): (Tensor, Option<Tensor>)) -> Linear {
        self.runtime.backend.lay_out(self.placed(weight), bias.map(|bias| self.placed(bias)))
    }

    fn projection(&self, (weight, bias): (Tensor, Option<Tensor>)) -> Projection {
        let query_width = (self.config.heads * self.config.head_dim) as i64;
        self.runtime.backend.lay_out_projection(self.placed(weight), bias.map(|bias| self.placed(bias)), query_width)
    }

    /// A layer norm where the checkpoint has a bias, and an RMS norm where it has none.
    fn norm(&self, name: &str) -> Norm {
        let exact = Loader { precision: Precision::F32, ..*self };
        let (weight, bias) = (exact.tensor(&format!("{name}.weight")), exact.optional(&format!("{name}.bias")));
        Norm {
            weight: self.placed(weight),
            bias: bias.map(|bias| self.placed(bias)),
            epsilon: self.config.norm_epsilon,
        }
    }

    fn placed(&self, tensor: Tensor) -> Tensor {
        tensor.to_device(self.runtime.device)
    }

    fn optional(&self, name: &str) -> Option<Tensor> {
        self.weights.has(name).then(|| self.tensor(name))
    }

    fn tensor(&self, name: &str) -> Tensor {
        self.weights.with(name, |stored| {
            let format = match stored.format {
                FloatType::F32 => Kind::Float,
                FloatType::F16 => Kind::Half,
                FloatType::Bf16 => Kind::BFloat16,
            };
            let shape: Vec<i64> = stored.shape.iter().map(|&size| size as i64).collect();
            Tensor::from_data_size(stored.bytes, &shape, format).to_kind(kind(self.precision))
        })
    }
}
