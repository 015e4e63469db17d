//! Projected gradient ascent on the embeddings of the text (Madry et al., 2018), the inner loop of adversarial training.

use crate::layout::{Layout, Queries};
use crate::stage::Stage;
use crate::tensors::gradient;
use prefixlab_core::random::stream;
use prefixlab_core::training::{Ball, Pgd};
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::{Kind, Tensor};

const INITIAL_SPREAD: f32 = 0.001;
const SMALLEST_NORM: f64 = 1e-12;

/// The search for a perturbation η of one pack, whose sequences share nothing.
pub struct Adversary {
    pgd: Pgd,
    /// `[rows, width]`: where η starts.
    noise: Tensor,
    /// `[rows, 1]`
    is_text: Tensor,
    /// `[rows]`: the sequence that each row belongs to.
    owners: Tensor,
    most_sequences: i64,
}

impl Adversary {
    /// `row` gives a sequence's seed, and which of its tokens are text.
    pub fn stage<'a>(
        pgd: Pgd,
        layout: &Layout,
        width: usize,
        row: impl Fn(usize) -> (u64, &'a [bool]),
        stage: &mut Stage,
    ) -> Adversary {
        let rows = layout.rows(Queries::All);
        let (mut noise, mut is_text, mut owners) = (vec![0f32; rows * width], vec![0f32; rows], vec![0i64; rows]);
        for (owner, span) in layout.spans.iter().enumerate() {
            let (seed, text) = row(span.sequence);
            let mut random = stream(seed, "pgd", &[]);
            for (row, _) in span.own.clone().zip(text).filter(|(_, is_text)| **is_text) {
                noise[row * width..][..width].fill_with(|| INITIAL_SPREAD * random.sample::<f32, _>(StandardNormal));
                (is_text[row], owners[row]) = (1.0, owner as i64);
            }
        }
        Adversary {
            pgd,
            noise: stage.put(&noise, &[rows, width]),
            is_text: stage.put(&is_text, &[rows, 1]),
            owners: stage.put(&owners, &[rows]),
            most_sequences: stage.constant(layout.rows(Queries::Reads)) as i64,
        }
    }

    /// η, `[rows, width]`, which is zero off the text. `loss` takes η and the number of the round, from 1.
    pub fn perturbation(&self, loss: impl Fn(&Tensor, usize) -> Tensor) -> Tensor {
        let pgd = self.pgd;
        let sentences = self.owners.one_hot(self.most_sequences).to_kind(Kind::Float);
        let norm = |x: &Tensor| {
            let squares = x.square().sum_dim_intlist(1, true, Kind::Float);
            let squares = match pgd.ball {
                Ball::Word => squares,
                Ball::Sentence => sentences.matmul(&sentences.tr().matmul(&squares)),
            };
            squares.sqrt().clamp_min(SMALLEST_NORM)
        };

        let mut eta = self.noise.shallow_clone();
        for round in 1..=pgd.pgd_steps {
            let probe = eta.detach().set_requires_grad(true);
            let g = gradient(&loss(&probe, round), &probe) * &self.is_text;
            eta = &eta + &g * (pgd.pgd_step_size / norm(&g));
            eta = &eta * (pgd.radius / norm(&eta)).clamp_max(1.0);
        }
        eta
    }
}
