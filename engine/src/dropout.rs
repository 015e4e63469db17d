//! Dropout whose masks depend on a sequence's own seed, and not on its pack or its device.
//!
//! Drawing a fresh number for each activation would cost a tenth of a training step on the CPU. Instead each mask is
//! a window, at a random place, into one long table of draws.

use crate::kernels::{attention::WeightDropout, norm::Mask};
use crate::pack::{Asking, Pack};
use crate::tensors::{pick, upload};
use prefixlab_experiment::random::stream;
use prefixlab_models::Config;
use rand::RngExt;
use tch::{Device, Tensor};

/// The places at which a window may start.
const WINDOWS: usize = 1 << 18;

/// Zeros, and the reciprocal of the share that is kept.
pub struct Tables {
    embeddings: Tensor,
    residuals: Tensor,
    attention: Tensor,
    layers: usize,
    positions: usize,
}

impl Tables {
    pub fn new(config: &Config, device: Device) -> Tables {
        let table = |rate: f64, window: usize| {
            let mut random = stream(0, "dropout table", &[]);
            let draws =
                (0..WINDOWS + window).map(|_| if random.random_bool(rate) { 0.0 } else { (1.0 - rate).recip() as f32 });
            upload(&draws.collect::<Vec<_>>(), device)
        };
        let windows = |table: Tensor| table.unfold(0, config.width as i64, 1);
        Tables {
            embeddings: windows(table(config.dropout.embeddings, config.width)),
            residuals: windows(table(config.dropout.residuals, config.width)),
            attention: table(config.dropout.attention, config.heads * config.positions),
            layers: config.layers,
            positions: config.positions,
        }
    }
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
    /// `seed` gives the seed of a sequence from its index.
    pub fn new(tables: &'a Tables, pack: &'a Pack, seed: impl Fn(usize) -> u64) -> Dropout<'a> {
        let (sites, rows) = (1 + 3 * tables.layers, pack.rows(Asking::All));
        let mut starts = vec![0; sites * rows];
        for span in pack.spans.iter() {
            let mut random = stream(seed(span.sequence), "dropout", &[]);
            for (row, site) in itertools::iproduct!(span.own.clone(), 0..sites) {
                starts[site * rows + row] = random.random_range(0..WINDOWS as u32).into();
            }
        }
        Dropout { tables, pack, starts: upload::<i64>(&starts, pack.device).view([sites as i64, -1]) }
    }

    pub(crate) fn embeddings(&self) -> Tensor {
        self.tables.embeddings.index_select(0, &self.starts.get(0))
    }

    pub(crate) fn output(&self, layer: usize, site: Site, asking: Asking) -> Mask {
        Mask { windows: self.tables.residuals.shallow_clone(), starts: self.starts(layer, site, asking) }
    }

    pub(crate) fn weights(&self, layer: usize, asking: Asking) -> WeightDropout {
        let starts = self.starts(layer, Site::AttentionWeights, asking);
        WeightDropout { table: self.tables.attention.shallow_clone(), starts, stride: self.tables.positions }
    }

    fn starts(&self, layer: usize, site: Site, asking: Asking) -> Tensor {
        let all = self.starts.get((1 + 3 * layer + site as usize) as i64);
        if asking == Asking::All { all } else { pick(&all, &self.pack.reads) }
    }
}
