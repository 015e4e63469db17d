//! How large a pack is, and how much of a GPU's memory it takes. The engine cuts packs by this and the planner states a
//! job's need by it, so the two cannot drift apart.

use crate::precision::Precision;

/// The tokens at which a pack is closed, in a pass with no gradient, which keeps nothing from block to block.
pub const CPU_PACK_TOKENS: usize = 1024;
pub const GPU_PACK_TOKENS: usize = 8192;
pub const CPU_GRADIENT_PACK_TOKENS: usize = 512;
/// A GPU's pack has at most so many keys for each token that it may have.
pub const KEYS_PER_TOKEN: usize = 8;
/// Up to so many tokens, a GPU takes a pack for one sequence under a mask.
pub const MASKED_TOKENS: usize = 1024;
/// The logits of the whole vocabulary are formed for so many rows at a time.
pub const VOCABULARY_ROWS: usize = 1024;
/// A worker checks its GPU with a pack of so many tokens, through so many blocks.
pub const CHECKED_TOKENS: usize = 1400;
pub const CHECKED_BLOCKS: usize = 3;
/// What one pack may keep for its backward pass, unless it is a single text.
const KEPT_BYTES: usize = 3 << 30;
/// Below this a GPU's products are too small to be fast.
const LEAST_PACK_TOKENS: usize = 512;
const F32: usize = 4;

/// The sizes of a model that its time and memory follow from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    /// The width inside the MLP.
    pub inner: usize,
    pub heads: usize,
    /// Of one token's queries in one layer, and of its keys.
    pub query_width: usize,
    pub key_width: usize,
    pub vocabulary: usize,
    /// Whether the MLP has a gate, and so three matrices.
    pub is_gated: bool,
    /// Whether the output layer is the token embeddings.
    pub is_tied: bool,
    pub has_head_norms: bool,
    pub has_dropout: bool,
}

pub fn bytes_of(precision: Precision) -> usize {
    if precision == Precision::Bf16 { 2 } else { F32 }
}

impl Shape {
    /// In the matrices of one block.
    pub fn block_weights(&self) -> usize {
        self.width * (2 * self.query_width + 2 * self.key_width + (2 + usize::from(self.is_gated)) * self.inner)
    }

    pub fn block_bytes(&self, precision: Precision) -> usize {
        self.block_weights() * bytes_of(precision)
    }

    /// The blocks, and in f32 the embeddings and the output layer.
    pub fn model_bytes(&self, precision: Precision) -> usize {
        self.layers * self.block_bytes(precision) + (2 - usize::from(self.is_tied)) * self.vocabulary * self.width * F32
    }

    /// Of one position of a prefix: a key and a value for every layer.
    pub fn prefix_row_bytes(&self) -> usize {
        self.layers * 2 * self.key_width * F32
    }

    /// The output layer once more, and the logits of `rows` rows with their softmax and its gradient.
    pub fn vocabulary_bytes(&self, precision: Precision, rows: usize) -> usize {
        self.vocabulary * (self.width * bytes_of(precision) + 3 * rows * F32)
    }

    /// What one block keeps of a token for the backward pass: the inputs of its norms, attention and activation.
    pub fn kept_bytes(&self, precision: Precision) -> usize {
        let (mlp, projected) = if self.is_gated { (3, 0) } else { (1, 2 * self.key_width) };
        let head_norms = usize::from(self.has_head_norms) * (self.query_width + self.key_width);
        (2 * self.width + head_norms) * F32
            + (2 * self.query_width + 5 * self.key_width / 2 + projected + mlp * self.inner) * bytes_of(precision)
    }

    /// What dropout adds to that, where a query has weights on `keys` keys.
    pub fn dropout_bytes(&self, keys: usize) -> usize {
        usize::from(self.has_dropout) * (2 * self.width + 3 * self.heads * keys) * F32
    }

    /// What a block needs for a token while it computes.
    pub fn working_bytes(&self, precision: Precision) -> usize {
        let mlp = if self.is_gated { 4 } else { 1 };
        5 * self.width * F32 + (3 * self.query_width + 8 * self.key_width + mlp * self.inner) * bytes_of(precision)
    }

    /// The tokens at which a GPU's pack is closed, if it is to be differentiated.
    pub fn gradient_pack_tokens(&self, precision: Precision) -> usize {
        let fitting = KEPT_BYTES / (self.layers * self.kept_bytes(precision));
        (fitting / LEAST_PACK_TOKENS * LEAST_PACK_TOKENS).clamp(LEAST_PACK_TOKENS, GPU_PACK_TOKENS)
    }
}

/// Whether a pass that keeps so much for its gradient is replayed. A graph has memory of its own beside that of its first
/// run, and a pass that keeps more than a pack's worth is long enough to hide its launches anyway.
pub fn is_worth_a_graph(kept_bytes: usize) -> bool {
    kept_bytes <= KEPT_BYTES
}
