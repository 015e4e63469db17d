//! Projected gradient ascent on the embeddings of the text (Madry et al., 2018), the inner loop of adversarial training.

use crate::pack::{Asking, Pack};
use crate::tensors::{gradient, upload};
use prefixlab_experiment::methods::{Ball, Pgd};
use prefixlab_experiment::random::stream;
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::{Kind, Tensor};

const INITIAL_SPREAD: f32 = 0.001;
const SMALLEST_NORM: f64 = 1e-12;

/// The perturbation η, `[rows, width]`, for a pack whose sequences share nothing. It is zero off the text.
///
/// `row` gives a sequence's seed, and which of its tokens are text. `loss` takes η and the number of the round, from 1.
pub fn perturbation<'a>(
    pgd: Pgd,
    pack: &Pack,
    width: usize,
    row: impl Fn(usize) -> (u64, &'a [bool]),
    loss: impl Fn(&Tensor, usize) -> Tensor,
) -> Tensor {
    let rows = pack.rows(Asking::All);
    let (mut noise, mut is_text, mut owners) = (vec![0f32; rows * width], vec![0f32; rows], vec![0i64; rows]);
    for (owner, span) in pack.spans.iter().enumerate() {
        let (seed, text) = row(span.sequence);
        let mut random = stream(seed, "pgd", &[]);
        for (row, _) in span.own.clone().zip(text).filter(|(_, is_text)| **is_text) {
            noise[row * width..][..width].fill_with(|| INITIAL_SPREAD * random.sample::<f32, _>(StandardNormal));
            (is_text[row], owners[row]) = (1.0, owner as i64);
        }
    }
    let column = |values: &[f32]| upload(values, pack.device).view([rows as i64, -1]);
    let is_text = column(&is_text);
    let sentences = upload(&owners, pack.device).one_hot(pack.spans.len() as i64).to_kind(Kind::Float);
    let norm = |x: &Tensor| {
        let squares = x.square().sum_dim_intlist(1, true, Kind::Float);
        let squares = match pgd.ball {
            Ball::Word => squares,
            Ball::Sentence => sentences.matmul(&sentences.tr().matmul(&squares)),
        };
        squares.sqrt().clamp_min(SMALLEST_NORM)
    };

    let mut eta = column(&noise);
    for round in 1..=pgd.pgd_steps {
        let probe = eta.detach().set_requires_grad(true);
        let g = gradient(&loss(&probe, round), &probe) * &is_text;
        eta += &g * (pgd.pgd_step_size / norm(&g));
        eta = &eta * (pgd.radius / norm(&eta)).clamp_max(1.0);
    }
    eta
}
