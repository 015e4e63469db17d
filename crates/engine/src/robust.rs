//! The robust prefix (Yang & Liu, 2022). For each test batch, an offset ψ to the prefix P is tuned from zero to bring
//! the batch's activations back to the canonical manifold, and the batch is classified with P + ψ.

use crate::Progress;
use crate::adam::{AdamStep, Parameter};
use crate::backend::gather::Gather;
use crate::classifier::{Classifier, probabilities};
use crate::layers::Linear;
use crate::layout::{Layout, Purpose, Queries, Sequence, Sharing, given_order};
use crate::manifold::Manifold;
use crate::model::{Model, Pass};
use crate::prefix::Prefix;
use crate::stage::{Graphs, Stage};
use crate::tensors::{gaussian_like, gradient};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::random::stream;
use prefixlab_core::tuning::{Centre, Tuning};
use std::cell::RefCell;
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
    graphs: RefCell<Graphs>,
    /// A control: with a seed, ψ gives way to noise of its size in each layer.
    pub noise_seed: Option<u64>,
}

/// What tuning made of some batches.
pub struct Tuned {
    /// P + ψ of each batch, one after another.
    pub past_kv: Tensor,
    /// The loss before each step, summed over the batches.
    pub losses: Vec<Tensor>,
}

impl<'a> RobustPrefix<'a> {
    pub fn new(classifier: &'a Classifier, prefix: &'a Prefix, manifold: &Manifold, tuning: Tuning, lr: f64) -> Self {
        let (model, backend) = (classifier.model, classifier.model.runtime.backend);
        let pass = Pass { depth: manifold.0.len(), kept_states: manifold.0.len(), ..model.whole() };
        model.prepare(pass, true);
        let identity = Tensor::eye(model.config.hidden_size as i64, (Kind::Float, model.runtime.device));
        let off_manifold = manifold.0.iter().map(|block| &identity - block.basis.matmul(&block.basis.tr()));
        let off_manifold = off_manifold.map(|matrix| backend.lay_out(matrix, None)).collect_vec();
        off_manifold.iter().for_each(|layer| backend.prepare_backward(layer));
        let means = manifold.0.iter().map(|block| block.mean.shallow_clone());
        RobustPrefix {
            classifier,
            prefix,
            tuning,
            lr,
            pass,
            off_manifold,
            training_means: (tuning.centre == Centre::Training).then(|| means.collect()),
            graphs: model.runtime.graphs().into(),
            noise_seed: None,
        }
    }

    /// The class probabilities of every row, batch after batch. Batches that fit one pack tune side by side, each with
    /// a ψ of its own. With `slots`, only the row in that slot of each batch is classified.
    pub fn classify(&self, batches: &[Batch], slots: Option<&[usize]>, progress: Progress) -> Result<Vec<Vec<f32>>> {
        let (mut all, mut done) = (Vec::new(), 0);
        while done < batches.len() {
            let mut tokens = 0;
            let fitting = batches[done..].iter().take_while(|batch| {
                tokens += batch.iter().map(|row| row.len()).sum::<usize>();
                tokens <= self.classifier.model.pack_tokens(Purpose::Gradient)
            });
            let group = &batches[done..][..fitting.count().max(1)];
            let within = |share: f64| progress((done as f64 + share * group.len() as f64) / batches.len() as f64);
            let tuned = self.tune(group, &|share| within(share / 2.0))?;
            let in_slots = slots
                .map(|slots| group.iter().zip(&slots[done..]).map(|(batch, &slot)| vec![batch[slot]]).collect_vec());
            let logits = self.classifier.logits(
                &tuned.past_kv,
                &self.sequences(in_slots.as_deref().unwrap_or(group)),
                &|share| within(0.5 + share / 2.0),
            )?;
            all.extend(probabilities(&logits)?);
            done += group.len();
        }
        Ok(all)
    }

    pub fn tune(&self, batches: &[Batch], progress: Progress) -> Result<Tuned> {
        let (model, pass, steps) = (self.classifier.model, self.pass, self.tuning.steps.0);
        let sequences = self.sequences(batches);
        let layouts = model.layouts(&sequences, Sharing::Starts, Purpose::Gradient).collect_vec();
        let mut graphs = self.graphs.borrow_mut();
        let mut stage = graphs.stage(model.is_worth_a_graph(&layouts, pass.depth));

        let in_given_order = stage_given_order(model, &layouts, &mut stage);
        let packs = layouts.into_iter().map(|layout| model.stage_pack(layout, steps, &mut stage)).collect_vec();
        let firsts = packs.iter().map(|pack| model.first_layer(pack, pass).held(&mut stage)).collect_vec();
        let means = BatchMeans::stage(batches, &mut stage);
        let past_kv = self.prefix.keys_values.repeat([batches.len() as i64, 1, 1]);
        let mut tuned_layers = past_kv.narrow(1, 0, pass.depth as i64);
        let untuned = stage.hold(tuned_layers.contiguous());
        let psi = Parameter::new(untuned.zeros_like()).held(&mut stage);
        let mut step = AdamStep::stage(&[(0, self.lr, ADAM_EPSILON)], &mut stage).remove(0);
        let mut latest_loss = stage.put(&[0f32], &[]);

        let mut losses = Vec::new();
        for done in 1..=steps {
            stage.run(|| {
                let moved = &untuned + &psi.value;
                let outputs =
                    packs.iter().zip(&firsts).map(|(pack, first)| model.forward_from(pack, first, &moved, pass));
                let outputs = outputs.collect_vec();
                let terms = (0..pass.depth).map(|block| {
                    let states = Tensor::cat(&outputs.iter().map(|output| &output.states[block]).collect_vec(), 0);
                    self.loss(block, &in_given_order.apply(&states), &means)
                });
                let loss: Tensor = terms.sum();
                step.number += 1;
                psi.step(&gradient(&loss, &psi.value), &step);
                latest_loss.copy_(&loss.detach());
            });
            losses.push(latest_loss.copy());
            progress(done as f64 / steps as f64)?;
        }
        tuned_layers +=
            self.noise_seed.map_or_else(|| psi.value.detach(), |seed| noise_like(&psi.value.detach(), batches, seed));
        Ok(Tuned { past_kv, losses })
    }

    /// One block's term: mean((C − C Q)²) for each batch, where C is its centred activations `h`. The loss is near
    /// 1e-5, so against Adam's ε it matters that this is a mean.
    fn loss(&self, block: usize, h: &Tensor, means: &BatchMeans) -> Tensor {
        let centred = match &self.training_means {
            Some(training_means) => h - &training_means[block],
            None => h - means.to_rows.matmul(&means.of_rows.matmul(h)),
        };
        let off_manifold = self.classifier.model.runtime.backend.linear(&self.off_manifold[block], &centred);
        let squares = off_manifold.square().mean_dim(1, true, Kind::Float);
        means.of_rows.matmul(&squares).sum(Kind::Float)
    }

    fn sequences<'b>(&self, batches: &[Batch<'b>]) -> Vec<Sequence<'b>> {
        let length = self.prefix.length();
        let rows =
            batches.iter().enumerate().flat_map(|(index, batch)| batch.iter().map(move |&tokens| (index, tokens)));
        rows.map(|(index, tokens)| Sequence { tokens, past: index * length..(index + 1) * length, reads: 1 }).collect()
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
    fn stage(batches: &[Batch], stage: &mut Stage) -> BatchMeans {
        let owners = batches.iter().enumerate().flat_map(|(index, batch)| std::iter::repeat_n(index, batch.len()));
        let owners = owners.collect_vec();
        let mut matrix = |entry: fn(usize) -> f32| {
            let places = owners.iter().cartesian_product(batches.iter().enumerate());
            let values = places.map(|(&owner, (index, batch))| if owner == index { entry(batch.len()) } else { 0.0 });
            stage.put(&values.collect_vec(), &[owners.len(), batches.len()])
        };
        BatchMeans { of_rows: matrix(|size| (size as f32).recip()).tr(), to_rows: matrix(|size| f32::from(size > 1)) }
    }
}

/// Picks one row for each sequence, in the order in which they were given, out of the packs' padded reads end to end.
fn stage_given_order(model: &Model, layouts: &[Layout], stage: &mut Stage) -> Gather {
    let (mut reads, mut rows) = (Vec::new(), 0);
    for layout in layouts {
        reads.extend(layout.spans.iter().map(|span| rows + span.reads.start));
        rows += layout.rows(Queries::Reads);
    }
    let places = given_order(layouts.iter().flat_map(Layout::sequences)).map(|place| Some(reads[place]));
    model.runtime.backend.gather(&places.collect_vec(), rows, Purpose::Gradient, stage)
}
