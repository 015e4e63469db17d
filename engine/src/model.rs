//! A frozen decoder over packs: the one forward pass, for every family of models.

use crate::blocks::{Block, Ends, Weights};
use crate::dropout::{Dropout, Site, Tables};
use crate::kernels::attention::{Attention, Tap};
use crate::kernels::linear::Linear;
use crate::kernels::norm::{Norm, Update};
use crate::kernels::rotary::Turns;
use crate::pack::{Asking, Pack};
use crate::runtime::Runtime;
use crate::tensors::{kind, pick, upload};
use prefixlab_devices::Precision;
use prefixlab_models::{Checkpoint, Config};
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
    /// For each block, `[rows, 2 * key width]`, if they were asked for.
    pub keys_values: Vec<Tensor>,
}

impl Output {
    pub fn last(&self) -> &Tensor {
        &self.states[self.states.len() - 1]
    }
}

/// A block's work up to its attention.
struct Projected {
    residual: Tensor,
    queries: Tensor,
    keys_values: Tensor,
}

/// The part of a pass that no context touches.
pub struct Start {
    first: Projected,
    /// Where positions are rotary: the turns of all the rows, and of those that are read.
    turns: Option<[Turns; 2]>,
}

pub struct Model {
    pub config: Config,
    pub precision: Precision,
    pub runtime: Runtime,
    checkpoint: Checkpoint,
    ends: Ends,
    rotary_rates: Option<Tensor>,
    /// For each layer, its block in each precision that has been used.
    blocks: Vec<[OnceCell<Block>; 2]>,
    head: OnceCell<Linear>,
    dropout: OnceCell<Tables>,
    tokens: Cell<u64>,
}

impl Model {
    pub fn load(config: Config, checkpoint: Checkpoint, precision: Precision, runtime: Runtime) -> Model {
        let ends = Weights { checkpoint: &checkpoint, config: &config, precision: Precision::F32, runtime }.ends();
        let rotary_rates = (!config.rotary_rates.is_empty()).then(|| upload(&config.rotary_rates, runtime.device));
        let blocks = (0..config.layers).map(|_| Default::default()).collect();
        let (head, dropout, tokens) = Default::default();
        let model = Model { config, precision, runtime, checkpoint, ends, rotary_rates, blocks, head, dropout, tokens };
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
            let Block { queries, keys_values, attention_output, mlp_input, mlp_output, .. } = self.block(layer, pass);
            if backward {
                [queries, keys_values, attention_output, mlp_input, mlp_output]
                    .into_iter()
                    .for_each(Linear::prepare_backward);
            }
        }
    }

    /// `contexts` is `[rows, layers, 2 * key width]` in f32: keys and values for the pack's sequences to attend to.
    pub fn forward(&self, pack: &Pack, contexts: &Tensor, pass: Pass) -> Output {
        self.resume(pack, &self.start(pack, pass), contexts, pass)
    }

    pub fn start(&self, pack: &Pack, pass: Pass) -> Start {
        let mut x = pick(&self.ends.tokens, &pack.tokens);
        if let Some(positions) = &self.ends.positions {
            x += positions.index_select(0, &pack.positions);
        }
        if let Some(offsets) = pass.offsets {
            x += offsets;
        }
        if let Some(dropout) = pass.dropout {
            x *= dropout.embeddings();
        }
        let first = self.block(0, pass);
        let normed = first.attention_norm.apply(&x).to_kind(first.kind);
        let turns = self.rotary_rates.as_ref().map(|rates| Turns::new(&pack.positions, rates));
        let turns = turns.map(|all| (all.of_rows(&pack.reads), all)).map(|(reads, all)| [all, reads]);
        Start { first: self.project(0, [x, normed], &turns, pack, pass), turns }
    }

    /// The rest of the pass.
    pub fn resume(&self, pack: &Pack, start: &Start, contexts: &Tensor, pass: Pass) -> Output {
        self.tokens.set(self.tokens.get() + pack.used_rows(Asking::All) as u64);
        let mut output = Output { states: Vec::new(), keys_values: Vec::new() };
        let mut next = None;
        for (layer, contexts) in contexts.unbind(1).iter().enumerate().take(pass.depth) {
            let projected = next.as_ref().unwrap_or(&start.first);
            output.keys_values.extend(pass.keep_keys_values.then(|| projected.keys_values.shallow_clone()));
            let (x, update) = self.attend_and_feed_forward(layer, projected, contexts, pack, pass);
            let reads = if layer + 1 == pass.depth {
                update.add_to(&x)
            } else {
                let block = self.block(layer + 1, pass);
                let projected = next.insert(self.project(
                    layer + 1,
                    block.attention_norm.after(&x, update, block.kind),
                    &start.turns,
                    pack,
                    pass,
                ));
                match asking(layer + 1, pass) {
                    Asking::All => projected.residual.index_select(0, &pack.reads),
                    Asking::Reads => projected.residual.shallow_clone(),
                }
            };
            output.states.push(reads.narrow(0, 0, pack.used_rows(Asking::Reads) as i64));
        }
        output
    }

    fn project(
        &self,
        layer: usize,
        [x, normed]: [Tensor; 2],
        turns: &Option<[Turns; 2]>,
        pack: &Pack,
        pass: Pass,
    ) -> Projected {
        let block = self.block(layer, pass);
        let mut keys_values = block.keys_values.apply(&normed);
        let [residual, normed] = match asking(layer, pass) {
            Asking::All => [x, normed],
            Asking::Reads => [x, normed].map(|all| all.index_select(0, &pack.reads)),
        };
        let mut queries = block.queries.apply(&normed);
        if let Some([of_queries, of_keys]) = &block.head_norms {
            let by_head = |norm: &Norm, x: &Tensor| {
                norm.apply(&x.unflatten(1, [-1, self.config.head_width as i64]).to_kind(Kind::Float))
                    .flatten(1, -1)
                    .to_kind(block.kind)
            };
            let halves = keys_values.chunk(2, 1);
            (queries, keys_values) =
                (by_head(of_queries, &queries), Tensor::cat(&[&by_head(of_keys, &halves[0]), &halves[1]], 1));
        }
        if let Some(turns) = turns {
            let (kernels, width) = (self.runtime.kernels, queries.size()[1] as usize);
            queries = turns[asking(layer, pass) as usize].apply(kernels, &queries, width);
            keys_values = turns[Asking::All as usize].apply(kernels, &keys_values, self.config.key_width());
        }
        Projected { residual, queries, keys_values }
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
            tap: pass.tap.filter(|_| asking == Asking::Reads),
        };
        let mixed = attention.apply(self.runtime.kernels, &input.queries, &input.keys_values, contexts);
        let attended = update(block.attention_output.apply(&mixed), Site::AttentionOutput);
        let [x, normed] = block.mlp_norm.after(&input.residual, attended, block.kind);
        let inner = block.activation.apply(self.runtime.kernels, &block.mlp_input.apply(&normed));
        (x, update(block.mlp_output.apply(&inner), Site::MlpOutput))
    }

    /// `[vocabulary, width]`
    pub fn embeddings(&self) -> Tensor {
        self.ends.tokens.narrow(0, 0, self.config.vocabulary as i64)
    }

    /// The same for the output layer, which many models tie to those.
    pub fn output_embeddings(&self) -> &Tensor {
        &self.ends.outputs
    }

    pub fn mean_embedding_norm(&self) -> f64 {
        self.embeddings().norm_scalaropt_dim(2, [1], false).mean(Kind::Double).double_value(&[])
    }

    /// The logits of the tokens whose embeddings are `head`. They are near ±100, too coarse in bf16, so this is f32.
    pub fn logits(&self, last_state: &Tensor, head: &Tensor) -> Tensor {
        self.ends.norm.apply(last_state).matmul(&head.tr())
    }

    /// The logits of every token, less their mean. That leaves the softmax as it is, and makes bf16 fine enough.
    pub fn centred_vocabulary_logits(&self, last_state: &Tensor) -> Tensor {
        self.head().apply(&self.ends.norm.apply(last_state).to_kind(kind(self.precision))).to_kind(Kind::Float)
    }

    pub(crate) fn head(&self) -> &Linear {
        self.head.get_or_init(|| {
            let centred = &self.ends.outputs - self.ends.outputs.mean_dim(0, true, Kind::Float);
            // A softmax's gradient sums to zero, so going backward the mean makes no difference.
            Linear::new(centred.to_kind(kind(self.precision)), None, self.runtime.linear_kernels(self.precision))
                .with_gradient_through(&self.ends.outputs)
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

fn asking(layer: usize, pass: Pass) -> Asking {
    if layer + 1 == pass.depth { Asking::Reads } else { Asking::All }
}
