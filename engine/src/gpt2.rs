//! GPT-2 (Radford et al., 2019), frozen, over packs. Names are the checkpoint's own.

use crate::dropout::{Dropout, Site, Tables};
use crate::kernels::attention::{Attention, Tap};
use crate::kernels::linear::Linear;
use crate::kernels::norm::{LayerNorm, Update};
use crate::pack::{Pack, Queries};
use crate::runtime::{Runtime, kind, pick};
use prefixlab_devices::Precision;
use prefixlab_models::{Checkpoint, Config, Format};
use std::cell::{Cell, OnceCell};
use tch::{Kind, Tensor};

/// What one forward pass computes.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The block after which it stops.
    pub depth: usize,
    /// How many of the first blocks run in f32, whatever the model's precision.
    pub exact_blocks: usize,
    /// `[rows, width]`, added to the token embeddings.
    pub offsets: Option<&'a Tensor>,
    pub dropout: Option<&'a Dropout<'a>>,
    pub keep_keys_values: bool,
    /// On the attention of the last block.
    pub tap: Option<&'a Tap<'a>>,
}

pub struct Output {
    /// After each block, the residual stream at the positions that are read: `[reads, width]` in f32.
    pub states: Vec<Tensor>,
    /// For each block, `[rows, 2 * width]`, if they were asked for.
    pub keys_values: Vec<Tensor>,
}

impl Output {
    pub fn last(&self) -> &Tensor {
        &self.states[self.states.len() - 1]
    }
}

/// A block's work up to its attention. That of the first block is the same under every context.
pub struct Projected {
    residual: Tensor,
    queries: Tensor,
    keys_values: Tensor,
}

struct Block {
    kind: Kind,
    ln_1: LayerNorm,
    /// `c_attn`, in two parts, since the last block needs queries only where it is read.
    queries: Linear,
    keys_values: Linear,
    attn_proj: Linear,
    ln_2: LayerNorm,
    mlp_fc: Linear,
    mlp_proj: Linear,
}

pub struct Gpt2 {
    pub config: Config,
    pub precision: Precision,
    pub runtime: Runtime,
    checkpoint: Checkpoint,
    /// In f32, with the marker's zeros as a last row.
    wte: Tensor,
    wpe: Tensor,
    ln_f: LayerNorm,
    /// For each layer, its block in each precision that has been used.
    blocks: Vec<[OnceCell<Block>; 2]>,
    head: OnceCell<Linear>,
    dropout: OnceCell<Tables>,
    tokens: Cell<u64>,
}

impl Gpt2 {
    pub fn load(config: Config, checkpoint: Checkpoint, precision: Precision, runtime: Runtime) -> Gpt2 {
        let weights = Weights { checkpoint: &checkpoint, config: &config, precision: Precision::F32, runtime };
        let wte = weights.tensor("wte.weight").constant_pad_nd([0, 0, 0, 1]);
        let (wpe, ln_f) = (weights.tensor("wpe.weight"), weights.layer_norm("ln_f"));
        let blocks = (0..config.layers).map(|_| Default::default()).collect();
        let (head, dropout, tokens) = Default::default();
        let model = Gpt2 { config, precision, runtime, checkpoint, wte, wpe, ln_f, blocks, head, dropout, tokens };
        model.prepare(model.whole(), false);
        model
    }

    /// A pass through every block, with nothing added.
    pub fn whole(&self) -> Pass<'static> {
        Pass {
            depth: self.config.layers,
            exact_blocks: 0,
            offsets: None,
            dropout: None,
            keep_keys_values: false,
            tap: None,
        }
    }

    /// Lays out the weights that `pass` needs, which its first run would otherwise do.
    pub fn prepare(&self, pass: Pass, backward: bool) {
        for layer in 0..pass.depth {
            let Block { queries, keys_values, attn_proj, mlp_fc, mlp_proj, .. } = self.block(layer, pass);
            if backward {
                [queries, keys_values, attn_proj, mlp_fc, mlp_proj].into_iter().for_each(Linear::prepare_backward);
            }
        }
    }

    /// `contexts` is `[rows, layers, 2 * width]` in f32: keys and values for the pack's sequences to attend to.
    pub fn forward(&self, pack: &Pack, contexts: &Tensor, pass: Pass) -> Output {
        self.resume(pack, &self.start(pack, pass), contexts, pass)
    }

    /// The part of a pass that no context touches.
    pub fn start(&self, pack: &Pack, pass: Pass) -> Projected {
        let mut x = pick(&self.wte, &pack.tokens) + self.wpe.index_select(0, &pack.positions);
        if let Some(offsets) = pass.offsets {
            x += offsets;
        }
        if let Some(dropout) = pass.dropout {
            x *= dropout.embeddings();
        }
        let first = self.block(0, pass);
        let normed = first.ln_1.apply(&x).to_kind(first.kind);
        self.project(0, [x, normed], pack, pass)
    }

    /// The rest of the pass.
    pub fn resume(&self, pack: &Pack, start: &Projected, contexts: &Tensor, pass: Pass) -> Output {
        self.tokens.set(self.tokens.get() + pack.used_rows(Queries::All) as u64);
        let mut output = Output { states: Vec::new(), keys_values: Vec::new() };
        let mut next = None;
        for (layer, contexts) in contexts.unbind(1).iter().enumerate().take(pass.depth) {
            let projected = next.as_ref().unwrap_or(start);
            output.keys_values.extend(pass.keep_keys_values.then(|| projected.keys_values.shallow_clone()));
            let (x, update) = self.attend_and_feed_forward(layer, projected, contexts, pack, pass);
            let reads = if layer + 1 == pass.depth {
                update.add_to(&x)
            } else {
                let block = self.block(layer + 1, pass);
                let projected =
                    next.insert(self.project(layer + 1, block.ln_1.after(&x, update, block.kind), pack, pass));
                match asking(layer + 1, pass) {
                    Queries::All => projected.residual.index_select(0, &pack.reads),
                    Queries::Reads => projected.residual.shallow_clone(),
                }
            };
            output.states.push(reads.narrow(0, 0, pack.used_rows(Queries::Reads) as i64));
        }
        output
    }

    fn project(&self, layer: usize, [x, normed]: [Tensor; 2], pack: &Pack, pass: Pass) -> Projected {
        let block = self.block(layer, pass);
        let keys_values = block.keys_values.apply(&normed);
        let [residual, normed] = match asking(layer, pass) {
            Queries::All => [x, normed],
            Queries::Reads => [x, normed].map(|all| all.index_select(0, &pack.reads)),
        };
        Projected { residual, queries: block.queries.apply(&normed), keys_values }
    }

    /// The stream after attention, and the MLP's output, which the next norm adds to it.
    fn attend_and_feed_forward(
        &self,
        layer: usize,
        input: &Projected,
        contexts: &Tensor,
        pack: &Pack,
        pass: Pass,
    ) -> (Tensor, Update) {
        let (block, asking) = (self.block(layer, pass), asking(layer, pass));
        let update =
            |values, site| Update { values, mask: pass.dropout.map(|dropout| dropout.output(layer, site, asking)) };
        let dropout = pass.dropout.map(|dropout| dropout.weights(layer, asking));
        let attention = Attention {
            pack,
            asking,
            heads: self.config.heads,
            dropout,
            tap: pass.tap.filter(|_| asking == Queries::Reads),
        };
        let mixed = attention.apply(self.runtime.kernels, &input.queries, &input.keys_values, contexts);
        let attended = update(block.attn_proj.apply(&mixed), Site::AttentionOutput);
        let [x, normed] = block.ln_2.after(&input.residual, attended, block.kind);
        (x, update(block.mlp_proj.apply(&block.mlp_fc.apply_and_gelu(&normed)), Site::MlpOutput))
    }

    /// `[vocabulary, width]`
    pub fn embeddings(&self) -> Tensor {
        self.wte.narrow(0, 0, self.config.vocabulary as i64)
    }

    pub fn mean_embedding_norm(&self) -> f64 {
        self.embeddings().norm_scalaropt_dim(2, [1], false).mean(Kind::Double).double_value(&[])
    }

    /// The logits of the tokens whose embeddings are `head`. They are near ±100, too coarse in bf16, so this is f32.
    pub fn logits(&self, last_state: &Tensor, head: &Tensor) -> Tensor {
        self.ln_f.apply(last_state).matmul(&head.tr())
    }

    /// The logits of every token, less their mean. That leaves the softmax as it is, and makes bf16 fine enough.
    pub fn centred_vocabulary_logits(&self, last_state: &Tensor) -> Tensor {
        self.head().apply(&self.ln_f.apply(last_state).to_kind(kind(self.precision))).to_kind(Kind::Float)
    }

    pub(crate) fn head(&self) -> &Linear {
        self.head.get_or_init(|| {
            let centred = self.embeddings() - self.embeddings().mean_dim(0, true, Kind::Float);
            // A softmax's gradient sums to zero, so going backward the mean makes no difference.
            Linear::new(centred.to_kind(kind(self.precision)), None, self.runtime.linear_kernels(self.precision))
                .with_gradient_through(&self.embeddings())
        })
    }

    pub fn dropout_tables(&self) -> &Tables {
        self.dropout.get_or_init(|| Tables::new(&self.config, self.runtime.device))
    }

    /// The tokens that have gone through the model since the last call.
    pub fn take_token_count(&self) -> u64 {
        self.tokens.take()
    }

    fn block(&self, layer: usize, pass: Pass) -> &Block {
        let precision = if layer < pass.exact_blocks { Precision::F32 } else { self.precision };
        let weights = Weights { checkpoint: &self.checkpoint, config: &self.config, precision, runtime: self.runtime };
        self.blocks[layer][precision as usize].get_or_init(|| weights.block(layer))
    }
}

fn asking(layer: usize, pass: Pass) -> Queries {
    if layer + 1 == pass.depth { Queries::Reads } else { Queries::All }
}

/// Reads the checkpoint onto the device, in one precision.
struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    precision: Precision,
    runtime: Runtime,
}

impl Weights<'_> {
    fn tensor(&self, name: &str) -> Tensor {
        self.checkpoint.with(name, |stored| {
            let format = match stored.format {
                Format::F32 => Kind::Float,
                Format::F16 => Kind::Half,
                Format::Bf16 => Kind::BFloat16,
            };
            let shape: Vec<i64> = stored.shape.iter().map(|&size| size as i64).collect();
            Tensor::from_data_size(stored.bytes, &shape, format)
                .to_device(self.runtime.device)
                .to_kind(kind(self.precision))
        })
    }

    fn layer_norm(&self, name: &str) -> LayerNorm {
        let [weight, bias] = Weights { precision: Precision::F32, ..*self }.weight_and_bias(name);
        LayerNorm::new(weight, bias, self.config.layer_norm_epsilon, self.runtime.kernels)
    }

    fn weight_and_bias(&self, name: &str) -> [Tensor; 2] {
        ["weight", "bias"].map(|part| self.tensor(&format!("{name}.{part}")))
    }

    fn block(&self, layer: usize) -> Block {
        let kernels = self.runtime.linear_kernels(self.precision);
        // The checkpoint stores each matrix as [inputs, outputs].
        let linear = |[weight, bias]: [Tensor; 2]| Linear::new(weight.tr(), Some(bias), kernels);
        let part = |name: &str| self.weight_and_bias(&format!("h.{layer}.{name}"));
        let (c_attn, width) = (part("attn.c_attn"), self.config.width as i64);
        let columns = |start, count| c_attn.each_ref().map(|tensor| tensor.narrow(-1, start, count));
        Block {
            kind: kind(self.precision),
            ln_1: self.layer_norm(&format!("h.{layer}.ln_1")),
            queries: linear(columns(0, width)),
            keys_values: linear(columns(width, 2 * width)),
            attn_proj: linear(part("attn.c_proj")),
            ln_2: self.layer_norm(&format!("h.{layer}.ln_2")),
            mlp_fc: linear(part("mlp.c_fc")),
            mlp_proj: linear(part("mlp.c_proj")),
        }
    }
}
