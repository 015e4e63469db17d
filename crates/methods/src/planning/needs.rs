//! The memory that a job needs. A worker that offers less is not given the job.

use super::setting::{Setting, Tokens};
use crate::job::Workload;
use itertools::Itertools;
use prefixlab_core::memory::{
    CHECKED_BLOCKS, CHECKED_TOKENS, GPU_PACK_TOKENS, MASKED_TOKENS, Shape, VOCABULARY_ROWS, bytes_of, is_worth_a_graph,
};
use prefixlab_core::plan::Needs;
use prefixlab_core::precision::Precision;
use prefixlab_core::training::{DEFAULT_LENGTH, Loss, NETWORK_WIDTH, Parameters, Training};

/// cuBLAS's workspaces, the staged inputs, and what the allocator rounds up.
const OVERHEAD_BYTES: usize = 128 << 20;

impl Tokens {
    /// In the largest pack that `rows` rows make, where packs are closed at `limit`.
    fn in_a_pack(self, rows: usize, limit: usize) -> usize {
        self.in_a_batch(rows).min(limit.max(self.longest))
    }

    fn rows_in(self, tokens: usize) -> usize {
        tokens.div_ceil(self.mean.max(1))
    }

    /// In a batch that holds the longest row.
    fn in_a_batch(self, rows: usize) -> usize {
        self.longest + self.mean * rows.min(self.rows).saturating_sub(1)
    }
}

pub fn of(setting: &Setting, workload: &Workload) -> Needs {
    let shape = setting.facts().shape;
    let on_a_gpu = |precision| Estimate { setting, shape, precision }.job(workload) as u64;
    Needs {
        model: setting.facts().weights.first().copied(),
        memory_bytes: shape.model_bytes(Precision::Bf16) as u64,
        gpu_bytes: [Precision::F32, Precision::Bf16].map(on_a_gpu),
        device: if let Workload::Timing(_, device) = workload { Some(device.to_string()) } else { None },
        commands: false,
    }
}

struct Estimate<'a> {
    setting: &'a Setting<'a>,
    shape: Shape,
    precision: Precision,
}

impl Estimate<'_> {
    fn job(&self, workload: &Workload) -> usize {
        let Estimate { setting, shape, precision } = *self;
        let [train, dev, test] = setting.tokens;
        let evaluation = self.scoring(dev).max(self.scoring(test));
        // A search makes many texts of each row.
        let search = self.scoring(Tokens { rows: GPU_PACK_TOKENS, ..test }).max(evaluation);
        let work = match *workload {
            Workload::Scoring { searches, tuning } => {
                let scoring = if searches { search } else { evaluation };
                tuning.map_or(scoring, |(tuning, blocks)| self.tuning(test, tuning.batch.0, blocks, scoring))
            }
            Workload::Tuning(tuning, blocks) => self.tuning(train, tuning.batch.0, blocks, 0),
            Workload::Collection { blocks } => {
                let exact = if precision == Precision::F32 { 0 } else { shape.block_bytes(Precision::F32) };
                let moments = shape.width * shape.width * size_of::<f64>();
                blocks * (exact + moments) + Estimate { precision: Precision::F32, ..*self }.scoring(train)
            }
            Workload::Gradients { batch } => {
                search.max(self.gradient(train.in_a_pack(batch, self.gradient_pack()), shape.layers))
            }
            Workload::Training(members) => {
                self.training(&members.iter().map(|member| &member.training).collect_vec(), self.scoring(dev))
            }
            Workload::Timing(trainings, _) => trainings.iter().map(|it| self.training(&[it], 0)).max().unwrap_or(0),
        };
        let labels = if setting.reads_whole_labels { shape.vocabulary_bytes(precision, VOCABULARY_ROWS) } else { 0 };
        shape.model_bytes(precision) + labels + work.max(self.gradient(CHECKED_TOKENS, CHECKED_BLOCKS)) + OVERHEAD_BYTES
    }

    fn scoring(&self, tokens: Tokens) -> usize {
        let limit = self.setting.pack_tokens.unwrap_or(GPU_PACK_TOKENS);
        tokens.in_a_pack(tokens.rows, limit) * self.shape.working_bytes(self.precision)
    }

    fn gradient_pack(&self) -> usize {
        self.setting.pack_tokens.unwrap_or_else(|| self.shape.gradient_pack_tokens(self.precision))
    }

    fn gradient(&self, tokens: usize, blocks: usize) -> usize {
        tokens * (blocks * self.shape.kept_bytes(self.precision) + self.shape.working_bytes(self.precision))
    }

    /// The copies of a prefix that `rows` rows attend to, beyond those that [`Shape::kept_bytes`] allows for.
    fn long_prefix(&self, rows: usize, length: usize, blocks: usize) -> usize {
        rows * length.saturating_sub(DEFAULT_LENGTH) * blocks * 2 * self.shape.key_width * bytes_of(self.precision)
    }

    /// `trainings` share their passes. `evaluation` is what scoring the dev rows takes.
    fn training(&self, trainings: &[&Training], evaluation: usize) -> usize {
        let Estimate { setting, shape, precision } = *self;
        let tokens = setting.tokens[0];
        let rows = trainings.iter().map(|training| training.batch.min(tokens.rows)).sum();
        let in_pack = Tokens { rows, ..tokens }.in_a_pack(rows, self.gradient_pack());
        let length = trainings.iter().map(|training| training.length).max().unwrap_or(0);
        let mut step =
            self.gradient(in_pack, shape.layers) + self.long_prefix(tokens.rows_in(in_pack), length, shape.layers);
        if trainings.iter().any(|training| training.dropout) {
            // A small pack is one sequence, whose weights are in half the bytes.
            let keys = if in_pack <= MASKED_TOKENS { in_pack / 2 } else { tokens.longest + length };
            step += in_pack * shape.layers * shape.dropout_bytes(keys);
        }
        let needs_head = !setting.reads_whole_labels && trainings.iter().any(|it| it.loss == Loss::Vocabulary);
        let head = if needs_head { shape.vocabulary_bytes(precision, 2 * tokens.rows_in(in_pack)) } else { 0 };
        // The network's last layer, Adam's two moments of it, and its gradient.
        let networks = trainings.iter().filter(|training| training.parameters == Parameters::Network).count();
        let optimisers = if networks > 0 { (3 * networks + 2) * NETWORK_WIDTH * shape.prefix_row_bytes() } else { 0 };
        head + optimisers + with_graphs(step, evaluation)
    }

    /// All the packs of a batch are differentiated at once, and small batches tune side by side.
    fn tuning(&self, tokens: Tokens, batch: usize, blocks: usize, scoring: usize) -> usize {
        let length = self.setting.longest_prefix;
        let in_step = tokens.in_a_batch(batch).max(tokens.in_a_pack(tokens.rows, self.gradient_pack()));
        let rows = tokens.rows_in(in_step);
        // The last block keeps little but its keys and values.
        let kept = in_step * (2 * blocks).saturating_sub(1) * self.shape.kept_bytes(self.precision) / 2;
        let step = kept
            + self.long_prefix(rows, length, blocks)
            + self.gradient(tokens.in_a_pack(batch, self.gradient_pack()), 0);
        // Each batch has a whole prefix of its own, and a rounded copy of that while it is classified.
        rows.div_ceil(batch) * length * self.shape.prefix_row_bytes() * 3 / 2 + with_graphs(step, scoring)
    }
}

/// The memory of graphs, whose many shapes leave gaps in it, stands beside that of all other work. Without graphs a step
/// and the other work take turns.
fn with_graphs(step: usize, other: usize) -> usize {
    step.max(other) + if is_worth_a_graph(step) { step * 3 / 2 } else { 0 }
}
