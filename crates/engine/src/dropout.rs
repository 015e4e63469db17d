//! Dropout whose masks depend on a sequence's own seed, and not on its pack or its device.
//!
//! Drawing a fresh number for each activation would cost a tenth of a training step on the CPU. Instead each mask is
//! a window, at a random place, into one long table of draws.

use crate::backend::attention::WeightDropout;
use crate::layers::Mask;
use crate::layout::{Purpose, Queries};
use crate::pack::Pack;
use crate::stage::Stage;
use crate::tensors::upload;
use prefixlab_core::random::stream;
use prefixlab_models::Config;
use rand::RngExt;
use tch::{Device, Kind, Tensor};

/// The places at which a window may start.
const WINDOWS: usize = 1 << 18;

/// Zeros, and the reciprocal of the share that is kept. A rate of zero has no table.
pub struct Tables {
    embeddings: Option<Tensor>,
    residuals: Option<Tensor>,
    attention: Option<Tensor>,
    layers: usize,
    positions: usize,
}

impl Tables {
    /// `kind` is that of the model's products, in which a GPU has its attention weights.
    pub fn new(config: &Config, device: Device, kind: Kind) -> Tables {
        let table = |rate: f64, window: usize| {
            let mut random = stream(0, "dropout table", &[]);
            let rows =
                (0..WINDOWS + window).map(|_| if random.random_bool(rate) { 0.0 } else { (1.0 - rate).recip() as f32 });
            (rate > 0.0).then(|| upload(&rows.collect::<Vec<_>>(), device))
        };
        let windows = |table: Option<Tensor>| table.map(|table| table.unfold(0, config.hidden_size as i64, 1));
        let attention = table(config.dropout.attention, config.heads * config.max_position_embeddings);
        Tables {
            embeddings: windows(table(config.dropout.embeddings, config.hidden_size)),
            residuals: windows(table(config.dropout.residuals, config.hidden_size)),
            attention: attention.map(|table| if device.is_cuda() { table.to_kind(kind) } else { table }),
            layers: config.layers,
            positions: config.max_position_embeddings,
        }
    }
}

/// What a pack is for, if it is to be differentiated with dropout.
pub fn purpose(config: &Config) -> Purpose {
    if config.dropout.attention > 0.0 { Purpose::Dropout } else { Purpose::Gradient }
}

/// Where in a block a mask applies.
#[derive(Clone, Copy)]
pub enum Site {
    AttentionWeights,
    AttentionOutput,
    MlpOutput,
}

/// The masks of one pass over a pack whose sequences share nothing.
pub struct Dropout<'a> {
    tables: &'a Tables,
    pack: &'a Pack,
    /// `[1 + 3 * layers, rows]`: where each window starts.
    starts: Tensor,
}

impl<'a> Dropout<'a> {
    /// The masks of each of several passes. `seed` gives the seed of a sequence from its index.
    pub fn stage(
        tables: &'a Tables,
        pack: &'a Pack,
        passes: usize,
        seed: impl Fn(usize) -> u64,
        stage: &mut Stage,
    ) -> Vec<Dropout<'a>> {
        let (sites, rows) = (1 + 3 * tables.layers, pack.layout.rows(Queries::All));
        let mut starts = vec![0i64; passes * sites * rows];
        for (pass, starts) in starts.chunks_mut(sites * rows).enumerate() {
            for span in pack.layout.spans.iter() {
                let mut random = stream(seed(span.sequence).wrapping_add(pass as u64), "dropout", &[]);
                for (row, site) in itertools::iproduct!(span.own.clone(), 0..sites) {
                    starts[site * rows + row] = random.random_range(0..WINDOWS as u32).into();
                }
            }
        }
        let each = stage.put(&starts, &[passes, sites, rows]).unbind(0);
        each.into_iter().map(|starts| Dropout { tables, pack, starts }).collect()
    }

    pub(crate) fn embeddings(&self) -> Option<Mask> {
        Some(Mask { windows: self.tables.embeddings.as_ref()?.shallow_clone(), starts: self.starts.get(0) })
    }

    pub(crate) fn output(&self, layer: usize, site: Site, queried: Queries) -> Option<Mask> {
        Some(Mask {
            windows: self.tables.residuals.as_ref()?.shallow_clone(),
            starts: self.starts(layer, site, queried),
        })
    }

    pub(crate) fn weights(&self, layer: usize, queried: Queries) -> Option<WeightDropout> {
        let table = self.tables.attention.as_ref()?.shallow_clone();
        let starts = self.starts(layer, Site::AttentionWeights, queried);
        Some(WeightDropout { table, starts, stride: self.tables.positions })
    }

    fn starts(&self, layer: usize, site: Site, queried: Queries) -> Tensor {
        let all = self.starts.get((1 + 3 * layer + site as usize) as i64);
        if queried == Queries::All { all } else { self.pack.reads.apply(&all) }
    }
}
