//! The robust prefix (Yang & Liu, 2022). For each test batch, an offset ψ to the prefix P is tuned from zero to bring
//! the batch's activations back to the canonical manifold, and the batch is classified with P + ψ.

use crate::Progress;
use crate::adam::{Step, Trained};
use crate::classifier::{Classifier, probabilities};
use crate::kernels::linear::Linear;
use crate::manifold::Manifold;
use crate::model::Pass;
use crate::pack::{Pack, Sequence, Sharing, in_given_order};
use crate::prefix::Prefix;
use crate::tensors::{gaussian_like, gradient, upload};
use anyhow::{Context, Result};
use itertools::Itertools;
use prefixlab_experiment::methods::{Centre, Tuning};
use prefixlab_experiment::random::stream;
use tch::{Kind, Tensor};

const ADAM_EPSILON: f64 = 1e-8;

/// The token ids of each row.
pub type Batch<'a> = Vec<&'a [u32]>;

pub struct RobustPrefix<'a> {
    classifier: &'a Classifier<'a>,
    prefix: &'a Prefix,
    tuning: Tuning,
    lr: f64,
    /// The loss reads only the first blocks, so the pass stops there.
    pass: Pass<'static>,
    /// For each block, I − Q, where Q = V Vᵀ projects onto the manifold.
    off_manifold: Vec<Linear>,
    /// For each block, the mean training activation, if that is what batches are centred on.
    training_means: Option<Vec<Tensor>>,
    /// A control: with a seed, ψ gives way to noise of its size in each layer.
    pub noise_seed: Option<u64>,
}

/// What tuning made of some batches.
pub struct Tuned {
    /// P + ψ of each batch, one after another.
    pub contexts: Tensor,
    /// The loss before each step, summed over the batches.
    pub losses: Vec<Tensor>,
}

impl<'a> RobustPrefix<'a> {
    pub fn new(
        classifier: &'a Classifier,
        prefix: &'a Prefix,
        manifold: &Manifold,
        tuning: Tuning,
        lr: f64,
    ) -> Result<Self> {
        let pass = Pass { depth: manifold.0.len(), ..classifier.model.whole() };
        classifier.model.prepare(pass, true);
        let identity =
            Tensor::eye(classifier.model.config.width as i64, (Kind::Float, classifier.model.runtime.device));
        let off_manifold = manifold.0.iter().map(|block| &identity - block.basis.matmul(&block.basis.tr()));
        let off_manifold =
            off_manifold.map(|matrix| Linear::new(matrix, None, classifier.model.runtime.kernels)).collect_vec();
        off_manifold.iter().for_each(Linear::prepare_backward);
        let means = manifold.0.iter().map(|block| block.mean.as_ref().map(Tensor::shallow_clone));
        let means = (tuning.centre == Centre::Training)
            .then(|| means.collect::<Option<_>>().context("the manifold has no means"));
        Ok(RobustPrefix {
            classifier,
            prefix,
            tuning,
            lr,
            pass,
            off_manifold,
            training_means: means.transpose()?,
            noise_seed: None,
        })
    }

    /// The class probabilities of every row, batch after batch. Batches that fit one pack tune side by side, each with
    /// a ψ of its own. With `slots`, only the row in that slot of each batch is classified.
    pub fn classify(&self, batches: &[Batch], slots: Option<&[usize]>, progress: Progress) -> Result<Vec<Vec<f32>>> {
        let (mut all, mut done) = (Vec::new(), 0);
        while done < batches.len() {
            let mut tokens = 0;
            let fitting = batches[done..].iter().take_while(|batch| {
                tokens += batch.iter().map(|row| row.len()).sum::<usize>();
                tokens <= self.classifier.model.runtime.pack_tokens
            });
            let group = &batches[done..][..fitting.count().max(1)];
            let within = |share: f64| progress((done as f64 + share * group.len() as f64) / batches.len() as f64);
            let tuned = self.tune(group, &|share| within(share / 2.0))?;
            let in_slots = slots
                .map(|slots| group.iter().zip(&slots[done..]).map(|(batch, &slot)| vec![batch[slot]]).collect_vec());
            let logits = self.classifier.logits(
                &tuned.contexts,
                &self.sequences(in_slots.as_deref().unwrap_or(group)),
                &|share| within(0.5 + share / 2.0),
            )?;
            all.extend(probabilities(&logits)?);
            done += group.len();
        }
        Ok(all)
    }

    pub fn tune(&self, batches: &[Batch], progress: Progress) -> Result<Tuned> {
        let (model, pass) = (self.classifier.model, self.pass);
        let sequences = self.sequences(batches);
        let packs = Pack::all(&sequences, Sharing::Starts, model.runtime).collect_vec();
        let starts = packs.iter().map(|pack| model.start(pack, pass)).collect_vec();
        let laid = packs.iter().flat_map(|pack| pack.spans.iter().map(|span| span.sequence)).collect_vec();
        let means = BatchMeans::new(batches, model.runtime.device);

        let contexts = self.prefix.keys_values.repeat([batches.len() as i64, 1, 1]);
        let mut tuned_layers = contexts.narrow(1, 0, pass.depth as i64);
        let psi = Trained::new(tuned_layers.contiguous().zeros_like());
        let mut losses = Vec::new();
        for number in 1..=self.tuning.steps.0 {
            let moved = &tuned_layers + &psi.value;
            let outputs =
                packs.iter().zip(&starts).map(|(pack, start)| model.resume(pack, start, &moved, pass)).collect_vec();
            let terms = (0..pass.depth).map(|block| {
                let parts = outputs.iter().map(|output| output.states[block].shallow_clone()).collect_vec();
                self.loss(block, &in_given_order(&parts, laid.iter().copied()), &means)
            });
            let loss: Tensor = terms.sum();
            psi.step(&gradient(&loss, &psi.value), Step { number, lr: self.lr, epsilon: ADAM_EPSILON });
            losses.push(loss.detach());
            progress(number as f64 / self.tuning.steps.0 as f64)?;
        }
        tuned_layers +=
            self.noise_seed.map_or_else(|| psi.value.detach(), |seed| noise_like(&psi.value.detach(), batches, seed));
        Ok(Tuned { contexts, losses })
    }

    /// One block's term: mean((C − C Q)²) for each batch, where C is its centred activations `h`. The loss is near
    /// 1e-5, so against Adam's ε it matters that this is a mean.
    fn loss(&self, block: usize, h: &Tensor, means: &BatchMeans) -> Tensor {
        let centred = match &self.training_means {
            Some(training_means) => h - &training_means[block],
            None => h - means.to_rows.matmul(&means.of_rows.matmul(h)),
        };
        let squares = self.off_manifold[block].apply(&centred).square().mean_dim(1, true, Kind::Float);
        means.of_rows.matmul(&squares).sum(Kind::Float)
    }

    fn sequences<'b>(&self, batches: &[Batch<'b>]) -> Vec<Sequence<'b>> {
        let length = self.prefix.length();
        let rows =
            batches.iter().enumerate().flat_map(|(index, batch)| batch.iter().map(move |&tokens| (index, tokens)));
        rows.map(|(index, tokens)| Sequence { tokens, context: index * length..(index + 1) * length, reads: 1 })
            .collect()
    }
}

/// Gaussian noise with the norm that `psi` has in each batch and layer. A batch's own tokens pick its stream.
fn noise_like(psi: &Tensor, batches: &[Batch], seed: u64) -> Tensor {
    let norms = |x: &Tensor| x.norm_scalaropt_dim(2, [0, 2], true);
    let each = psi.chunk(batches.len() as i64, 0).into_iter().zip(batches).map(|(psi, batch)| {
        let noise = gaussian_like(
            &psi,
            &mut stream(seed, "random offset", &batch.concat().into_iter().map(u64::from).collect_vec()),
        );
        &noise * (norms(&psi) / norms(&noise))
    });
    Tensor::cat(&each.collect_vec(), 0)
}

/// Matrices that take each batch's mean, and hand it back to its rows.
struct BatchMeans {
    /// `[batches, rows]`
    of_rows: Tensor,
    /// `[rows, batches]`. It is zero for a row that is alone, which centring would erase.
    to_rows: Tensor,
}

impl BatchMeans {
    fn new(batches: &[Batch], device: tch::Device) -> BatchMeans {
        let owners =
            batches.iter().enumerate().flat_map(|(index, batch)| std::iter::repeat_n(index as i64, batch.len()));
        let membership = upload(&owners.collect_vec(), device).one_hot(batches.len() as i64).to_kind(Kind::Float);
        let sizes = membership.sum_dim_intlist(0, true, Kind::Float);
        BatchMeans { of_rows: (&membership / &sizes).tr(), to_rows: membership * sizes.gt(1.0) }
    }
}
