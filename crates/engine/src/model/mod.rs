//! A frozen decoder over packs: the one forward pass, for every family of models.

mod packing;

use crate::backend::attention::{Tap, Weighting};
use crate::backend::{Backend, Heads};
use crate::blocks::{Block, EmbeddingsAndHead, Loader};
use crate::dropout::{Dropout, Site, Tables};
use crate::layers::{Linear, Norm, Rotation, Update};
use crate::layout::{Layout, Purpose, Queries};
use crate::pack::Pack;
use crate::runtime::Runtime;
use crate::stage::Stage;
use crate::tensors::{kind, upload};
use prefixlab_core::memory;
use prefixlab_core::precision::Precision;
use prefixlab_models::{Config, Weights};
use std::cell::{Cell, OnceCell};
use tch::{Kind, Tensor};

/// What one forward pass computes.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The block after which it stops.
    pub depth: usize,
    /// How many of the first blocks run in f32, whatever the model's precision.
    pub exact_blocks: usize,
    /// After how many of the first blocks the stream is kept.
    pub kept_states: usize,
    /// `[rows, width]`, added to the token embeddings.
    pub offsets: Option<&'a Tensor>,
    pub dropout: Option<&'a Dropout<'a>>,
    pub keep_keys_values: bool,
    /// On the attention of the last block.
    pub tap: Option<&'a Tap<'a>>,
}

/// States are the residual stream at the positions that are read: `[reads, width]` in f32, with the pack's padding.
pub struct Output {
    /// After the last block.
    pub last: Tensor,
    /// After each block that the pass keeps.
    pub states: Vec<Tensor>,
    /// For each block, `[rows, 2 * key width]`, if they were asked for.
    pub keys_values: Vec<Tensor>,
}

/// A block's work up to its attention.
struct Projected {
    residual: Tensor,
    queries: Tensor,
    keys_values: Tensor,
}

/// The part of a pass that no past touches.
pub struct FirstLayer {
    first: Projected,
    /// Where positions are rotary: the rotation for each kind of [`Queries`].
    rotations: Option<[Rotation; 2]>,
}

impl FirstLayer {
    /// The same, where the graph of a step that starts from it will find it.
    pub fn held(self, stage: &mut Stage) -> FirstLayer {
        let Projected { residual, queries, keys_values } = self.first;
        let [residual, queries, keys_values] = [residual, queries, keys_values].map(|it| stage.hold(it));
        let rotations = self.rotations.map(|both| both.map(|rotation| Rotation(stage.hold(rotation.0))));
        FirstLayer { first: Projected { residual, queries, keys_values }, rotations }
    }
}

pub struct Model {
    pub config: Config,
    pub precision: Precision,
    pub runtime: Runtime,
    weights: Weights,
    outer: EmbeddingsAndHead,
    rotary_rates: Option<Tensor>,
    /// For each layer, its block in each precision that has been used.
    blocks: Vec<[OnceCell<Block>; 2]>,
    head: OnceCell<Linear>,
    dropout: OnceCell<Tables>,
    tokens: Cell<u64>,
}

impl Model {
    pub fn load(config: Config, weights: Weights, precision: Precision, runtime: Runtime) -> Model {
        let outer = Loader { weights: &weights, config: &config, precision: Precision::F32, runtime }.outer();
        let rotary_rates = (!config.rotary_rates.is_empty()).then(|| upload(&config.rotary_rates, runtime.device));
        let blocks = (0..config.layers).map(|_| Default::default()).collect();
        let (head, dropout, tokens) = Default::default();
        let model = Model { config, precision, runtime, weights, outer, rotary_rates, blocks, head, dropout, tokens };
        model.prepare(model.whole(), false);
        model
    }

    /// A pass through every block, with nothing added.
    pub fn whole(&self) -> Pass<'static> {
        Pass {
            depth: self.config.layers,
            exact_blocks: 0,
            kept_states: 0,
            offsets: None,
            dropout: None,
            keep_keys_values: false,
            tap: None,
        }
    }

    /// Lays out the weights that `pass` needs, which its first run would otherwise do.
    pub fn prepare(&self, pass: Pass, backward: bool) {
        for layer in 0..pass.depth {
            let linears = self.block(layer, pass).linears();
            linears.into_iter().filter(|_| backward).for_each(|linear| self.backend().prepare_backward(linear));
        }
    }

    /// Drops the copies of weights that only some jobs need: blocks in f32, and on a GPU, which makes it again in no time,
    /// the centred output layer.
    pub fn drop_copies(&mut self) {
        if self.runtime.device.is_cuda() {
            self.head.take();
        }
        if self.precision != Precision::F32 {
            self.blocks.iter_mut().for_each(|both| drop(both[Precision::F32 as usize].take()));
        }
    }

    /// `past_kv` is `[rows, layers, 2 * key width]` in f32: keys and values for the pack's sequences to attend to.
    pub fn forward(&self, pack: &Pack, past_kv: &Tensor, pass: Pass) -> Output {
        self.forward_from(pack, &self.first_layer(pack, pass), past_kv, pass)
    }

    pub fn first_layer(&self, pack: &Pack, pass: Pass) -> FirstLayer {
        let mut x = self.outer.tokens.index_select(0, &pack.tokens);
        if let Some(positions) = &self.outer.positions {
            x += positions.index_select(0, &pack.positions);
        }
        if let Some(offsets) = pass.offsets {
            x += offsets;
        }
        if let Some(mask) = pass.dropout.and_then(Dropout::embeddings) {
            x *= mask.factors();
        }
        let first = self.block(0, pass);
        let normed = first.attention_norm.apply(&x).to_kind(first.kind);
        let rotations = self.rotary_rates.as_ref().map(|rates| {
            let all = Rotation::new(&pack.positions, rates);
            let reads = Rotation(pack.reads.apply(&all.0));
            [all, reads]
        });
        FirstLayer { first: self.project(0, [x, normed], &rotations, pack, pass), rotations }
    }

    /// The rest of the pass.
    pub fn forward_from(&self, pack: &Pack, cached: &FirstLayer, past_kv: &Tensor, pass: Pass) -> Output {
        let finest = if pass.exact_blocks > 0 { Precision::F32 } else { self.precision };
        let past_kv = past_kv.narrow(0, 0, pack.layout.past_rows as i64).narrow(1, 0, pass.depth as i64);
        let past_kv = past_kv.to_kind(self.backend().past_kind(kind(finest))).unbind(1);

        let (mut states, mut keys_values, mut next) = (Vec::new(), Vec::new(), None);
        let mut run_block = |layer: usize, input: &Projected| {
            keys_values.extend(pass.keep_keys_values.then(|| input.keys_values.shallow_clone()));
            self.attend_and_feed_forward(layer, input, &past_kv[layer], pack, pass)
        };
        // A block's last sum happens inside the next one's first norm.
        for layer in 1..pass.depth {
            let ((x, update), block) =
                (run_block(layer - 1, next.as_ref().unwrap_or(&cached.first)), self.block(layer, pass));
            let inputs = self.backend().add_norm(&x, update, &block.attention_norm, block.kind);
            let residual = &next.insert(self.project(layer, inputs, &cached.rotations, pack, pass)).residual;
            states.extend((layer <= pass.kept_states).then(|| match queried(layer, pass) {
                Queries::All => pack.reads.apply(residual),
                Queries::Reads => residual.shallow_clone(),
            }));
        }
        let (x, update) = run_block(pass.depth - 1, next.as_ref().unwrap_or(&cached.first));
        let last = self.backend().add(&x, &update);
        states.extend((pass.depth <= pass.kept_states).then(|| last.shallow_clone()));
        Output { last, states, keys_values }
    }

    fn project(
        &self,
        layer: usize,
        [x, normed]: [Tensor; 2],
        rotations: &Option<[Rotation; 2]>,
        pack: &Pack,
        pass: Pass,
    ) -> Projected {
        let (backend, block, queried) = (self.backend(), self.block(layer, pass), queried(layer, pass));
        let (projection, key_width) = (&block.projection, self.config.key_width() as i64);
        let query_width = (self.config.heads * self.config.head_dim) as i64;
        let asked = |all: &Tensor| if queried == Queries::All { all.shallow_clone() } else { pack.reads.apply(all) };
        let [mut queries, mut keys_values] = match projection.joined.as_ref().filter(|_| queried == Queries::All) {
            Some(joined) => {
                let parts = backend.linear(joined, &normed).split_with_sizes([query_width, 2 * key_width], 1);
                parts.try_into().expect("two sizes")
            }
            None => {
                let keys_values = backend.linear(&projection.keys_values, &normed);
                [backend.linear(&projection.queries, &asked(&normed)), keys_values]
            }
        };
        if let Some([of_queries, of_keys]) = &block.head_norms {
            let by_head = |norm: &Norm, x: &Tensor| {
                norm.apply(&x.unflatten(1, [-1, self.config.head_dim as i64]).to_kind(Kind::Float))
                    .flatten(1, -1)
                    .to_kind(block.kind)
            };
            let halves = keys_values.chunk(2, 1);
            (queries, keys_values) =
                (by_head(of_queries, &queries), Tensor::cat(&[&by_head(of_keys, &halves[0]), &halves[1]], 1));
        }
        if let Some(rotations) = rotations {
            queries = backend.rotate(&rotations[queried as usize], &queries, query_width);
            keys_values = backend.rotate(&rotations[Queries::All as usize], &keys_values, key_width);
        }
        Projected { residual: asked(&x), queries, keys_values }
    }

    /// The stream after attention, and the MLP's output, which the next norm adds to it.
    fn attend_and_feed_forward(
        &self,
        layer: usize,
        input: &Projected,
        past_kv: &Tensor,
        pack: &Pack,
        pass: Pass,
    ) -> (Tensor, Update) {
        let (backend, block, queried) = (self.backend(), self.block(layer, pass), queried(layer, pass));
        let update = |values, site| Update {
            values,
            mask: pass.dropout.and_then(|dropout| dropout.output(layer, site, queried)),
        };
        let weighting = Weighting {
            dropout: pass.dropout.and_then(|dropout| dropout.weights(layer, queried)),
            tap: pass.tap.filter(|_| queried == Queries::Reads),
        };
        let mixed = pack.attention[queried as usize].apply(&input.queries, &input.keys_values, past_kv, weighting);
        let attended = update(backend.linear(&block.attention_output, &mixed), Site::AttentionOutput);
        let [x, normed] = backend.add_norm(&input.residual, attended, &block.mlp_norm, block.kind);
        let inner = backend.activated_linear(&block.mlp_input, block.activation, &normed);
        (x, update(backend.linear(&block.mlp_output, &inner), Site::MlpOutput))
    }

    /// `[vocabulary, width]`
    pub fn embeddings(&self) -> Tensor {
        self.outer.tokens.narrow(0, 0, self.config.vocabulary as i64)
    }

    /// The same for the output layer, which many models tie to those.
    pub fn output_embeddings(&self) -> &Tensor {
        &self.outer.outputs
    }

    pub fn mean_embedding_norm(&self) -> f64 {
        self.embeddings().norm_scalaropt_dim(2, [1], false).mean(Kind::Double).double_value(&[])
    }

    /// The logits of the tokens whose embeddings are `head`. They are near ±100, too coarse in bf16, so this is f32.
    pub fn logits(&self, last_state: &Tensor, head: &Tensor) -> Tensor {
        self.outer.norm.apply(last_state).matmul(&head.tr())
    }

    /// The logits of every token, less their mean. That leaves the softmax as it is, and makes bf16 fine enough.
    pub fn centred_vocabulary_logits(&self, last_state: &Tensor) -> Tensor {
        let normed = self.outer.norm.apply(last_state).to_kind(kind(self.precision));
        self.backend().linear(self.head(), &normed).to_kind(Kind::Float)
    }

    pub(crate) fn head(&self) -> &Linear {
        self.head.get_or_init(|| {
            let outputs = &self.outer.outputs;
            let mut centred = Tensor::empty(outputs.size(), (kind(self.precision), outputs.device()));
            centred = outputs.sub_out(&centred, &outputs.mean_dim(0, true, Kind::Float));
            // A softmax's gradient sums to zero, so going backward the mean makes no difference, and the f32 matrix that
            // is in memory anyway serves in place of a second layout.
            Linear { transpose: outputs.tr().into(), ..self.backend().lay_out(centred, None) }
        })
    }

    pub fn dropout_tables(&self) -> &Tables {
        self.dropout.get_or_init(|| Tables::new(&self.config, self.runtime.device, kind(self.precision)))
    }

    /// The tokens at which a pack is closed. They follow from the model and the kind of device, since they change results
    /// by rounding.
    pub fn pack_tokens(&self, purpose: Purpose) -> usize {
        self.runtime.pack_tokens.unwrap_or_else(|| match (self.runtime.device.is_cuda(), purpose == Purpose::Scoring) {
            (false, true) => memory::CPU_PACK_TOKENS,
            (false, false) => memory::CPU_GRADIENT_PACK_TOKENS,
            (true, true) => memory::GPU_PACK_TOKENS,
            (true, false) => self.config.shape().gradient_pack_tokens(self.precision),
        })
    }

    /// Whether a gradient of these packs through so many blocks is worth replaying as a graph.
    pub fn is_worth_a_graph(&self, layouts: &[Layout], depth: usize) -> bool {
        let shape = self.config.shape();
        let kept = layouts.iter().map(|layout| {
            let dropout = if layout.purpose == Purpose::Dropout { shape.dropout_bytes(layout.most_keys()) } else { 0 };
            layout.rows(Queries::All) * (shape.kept_bytes(self.precision) + dropout)
        });
        memory::is_worth_a_graph(depth * kept.sum::<usize>())
    }

    pub fn heads(&self) -> Heads {
        Heads { count: self.config.heads, width: self.config.head_dim }
    }

    /// The tokens that have gone through the model since the last call.
    pub fn take_token_count(&self) -> u64 {
        self.tokens.take()
    }

    fn backend(&self) -> &'static dyn Backend {
        self.runtime.backend
    }

    fn block(&self, layer: usize, pass: Pass) -> &Block {
        let precision = if layer < pass.exact_blocks { Precision::F32 } else { self.precision };
        let loader = Loader { weights: &self.weights, config: &self.config, precision, runtime: self.runtime };
        self.blocks[layer][precision as usize].get_or_init(|| loader.block(layer))
    }
}

fn queried(layer: usize, pass: Pass) -> Queries {
    if layer + 1 == pass.depth { Queries::Reads } else { Queries::All }
}
