//! A fast back end is held to the reference, on the same device and the same weights, before any result rests on it.
//!
//! No test on another machine can vouch for this GPU's kernels, or for its replay of a graph. Every block runs the same
//! kernels, so a few blocks stand for all: that is quick, and rounding has no depth to grow in.

use crate::adam::{AdamStep, Parameter};
use crate::backend::Reference;
use crate::backend::attention::Weighting;
use crate::dropout::{self, Dropout};
use crate::layout::{Purpose, Queries, Sequence, Sharing};
use crate::model::{Model, Pass};
use crate::pack::Pack;
use crate::prefix::keys_values_of;
use crate::runtime::Runtime;
use crate::stage::Stage;
use crate::tensors::{download, gaussian_like, gradient, upload};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::memory::{CHECKED_BLOCKS, CHECKED_TOKENS};
use prefixlab_core::precision::Precision;
use prefixlab_core::random::stream;
use rand::RngExt;
use tch::{Kind, Tensor};

const PAST_LENGTH: usize = 5;
/// The tokens whose logits are compared.
const SCORED_TOKENS: i64 = 64;
/// The tokens in a pack that is one masked sequence. [`CHECKED_TOKENS`] are too many for that.
const SMALL: usize = 150;
/// Longer than a kernel's tile of keys.
const LONGEST: usize = 140;

/// Some numbers, and what they are.
type Results = Vec<(&'static str, Vec<f32>)>;

/// What rounding alone may cause.
fn tolerance(precision: Precision) -> f64 {
    if precision == Precision::F32 { 0.002 } else { 0.05 }
}

/// Fails, or panics as libtorch does, unless the model's back end agrees with the reference. Returns their largest
/// [`relative_difference`].
pub fn check(model: &mut Model) -> Result<f64> {
    ensure!(model.config.max_position_embeddings > PAST_LENGTH, "the model has too few positions to be checked");
    let runtime = model.runtime;
    runtime.backend.start(runtime.device);
    // The reference pads, and would take far more memory than a job does in packs of the same size.
    model.runtime = Runtime { backend: &Reference, pack_tokens: Some(CHECKED_TOKENS / 3), ..runtime };
    let past_kv = some_past_kv(model);
    let expected = results(model, &past_kv);
    model.runtime = Runtime { pack_tokens: Some(2 * CHECKED_TOKENS), ..runtime };
    let found = results(model, &past_kv);
    model.runtime = runtime;

    found.into_iter().zip(expected).try_fold(0f64, |largest, ((what, found), (_, expected))| {
        let difference = relative_difference(&found, &expected);
        let (allowed, per_cent) = (tolerance(model.precision), |share: f64| 100.0 * share);
        ensure!(
            difference <= allowed,
            "it is {:.1}% off the reference in {what}, where rounding allows {}%",
            per_cent(difference),
            per_cent(allowed)
        );
        Ok(largest.max(difference))
    })
}

/// The norm of the difference, over that of the expected numbers.
fn relative_difference(found: &[f32], expected: &[f32]) -> f64 {
    let off: f64 = found.iter().zip(expected).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|&b| f64::from(b).powi(2)).sum();
    if off == 0.0 { 0.0 } else { (off / size).sqrt() }
}

fn results(model: &Model, past_kv: &Tensor) -> Results {
    let (small, large) = (texts(model, SMALL, 1), texts(model, CHECKED_TOKENS, 2));
    let (with_dropout, once) = (dropout::purpose(&model.config), || Stage::once(model.runtime.device));
    let gradient_of = |texts: &[Vec<u32>], drops_out: bool| {
        let purpose = if drops_out { with_dropout } else { Purpose::Gradient };
        let (mut stage, sharing) = (once(), if drops_out { Sharing::Nothing } else { Sharing::Starts });
        let gradients = packs(model, texts, sharing, purpose, &mut stage).into_iter().map(|pack| {
            let dropouts =
                drops_out.then(|| Dropout::stage(model.dropout_tables(), &pack, 1, |it| it as u64, &mut stage));
            past_gradient(model, &pack, past_kv, dropouts.as_ref().map(|each| &each[0]))
        });
        gradients.sum::<Tensor>()
    };
    let [small_keys, small_values] = halves(&gradient_of(&small, false));
    let [large_keys, large_values] = halves(&gradient_of(&large, false));
    let [[small_replay, small_again], [large_replay, large_again]] =
        [SMALL, 3 * SMALL].map(|tokens| repeated_steps(model, past_kv, tokens));
    vec![
        ("the scores of a small pack", scores(model, &small, past_kv)),
        ("the scores of a large pack", scores(model, &large, past_kv)),
        ("a small pack's gradient at the keys", small_keys),
        ("a small pack's gradient at the values", small_values),
        ("a large pack's gradient at the keys", large_keys),
        ("a large pack's gradient at the values", large_values),
        ("a small pack's gradient under dropout", download(&gradient_of(&small, true))),
        ("a large pack's gradient under dropout", download(&gradient_of(&large[..large.len() - 1], true))),
        ("attention in f32", attention_in_f32(model, &large)),
        ("a small pack's replayed step", small_replay),
        ("a small pack's step, replayed on another input", small_again),
        ("a larger pack's replayed step", large_replay),
        ("a larger pack's step, replayed on another input", large_again),
    ]
}

/// Texts of random tokens, about `tokens` in all, whose lengths do not depend on the seed. Every third starts as the one
/// before it does, and the last is the longest.
fn texts(model: &Model, tokens: usize, seed: u64) -> Vec<Vec<u32>> {
    let (mut random, mut texts) = (stream(seed, "self-check", &[]), Vec::<Vec<u32>>::new());
    let longest = (tokens / 6).min(LONGEST).min(model.config.max_position_embeddings - PAST_LENGTH);
    let mut left = tokens - longest;
    while left > 0 {
        let length = (2 + 7 * texts.len() % 19).min(longest).min(left);
        left -= length;
        texts.push((0..length).map(|_| random.random_range(0..model.config.vocabulary as u32)).collect());
    }
    texts.push((0..longest).map(|_| random.random_range(0..model.config.vocabulary as u32)).collect());
    for next in (2..texts.len()).step_by(3) {
        let start = texts[next - 2].iter().copied().take(texts[next].len() / 2).collect_vec();
        texts[next][..start.len()].copy_from_slice(&start);
    }
    texts
}

/// Two, made by the model itself so that they have the scale of its own keys and values.
fn some_past_kv(model: &Model) -> Tensor {
    let tokens = texts(model, SMALL, 0).concat();
    Tensor::cat(&tokens.chunks(PAST_LENGTH).take(2).map(|it| keys_values_of(model, it)).collect_vec(), 0)
}

/// The texts take the two pasts in turn.
fn packs(model: &Model, texts: &[Vec<u32>], sharing: Sharing, purpose: Purpose, stage: &mut Stage) -> Vec<Pack> {
    let past_kv = [0..PAST_LENGTH, PAST_LENGTH..2 * PAST_LENGTH].into_iter().cycle();
    let sequences = texts.iter().zip(past_kv).map(|(tokens, past)| Sequence { tokens, past, reads: 1 });
    let layouts = model.layouts(&sequences.collect_vec(), sharing, purpose).collect_vec();
    layouts.into_iter().map(|layout| model.stage_pack(layout, 0, stage)).collect()
}

/// `[reads, tokens]`
fn logits(model: &Model, pack: &Pack, past_kv: &Tensor, dropout: Option<&Dropout>) -> Tensor {
    let pass = Pass { depth: CHECKED_BLOCKS.min(model.config.layers), dropout, ..model.whole() };
    let head = model.output_embeddings().slice(0, 0, SCORED_TOKENS, 1);
    model.logits(&pack.used(&model.forward(pack, past_kv, pass).last), &(&head - head.mean_dim(0, true, Kind::Float)))
}

/// Less each token's mean over the rows, which would hide an error in what sets the rows apart.
fn scores(model: &Model, texts: &[Vec<u32>], past_kv: &Tensor) -> Vec<f32> {
    let _no_grad = tch::no_grad_guard();
    let packs = packs(model, texts, Sharing::Starts, Purpose::Scoring, &mut Stage::once(model.runtime.device));
    let all = Tensor::cat(&packs.iter().map(|pack| logits(model, pack, past_kv, None)).collect_vec(), 0);
    download(&(&all - all.mean_dim(0, true, Kind::Float)))
}

fn past_gradient(model: &Model, pack: &Pack, past_kv: &Tensor, dropout: Option<&Dropout>) -> Tensor {
    let past_kv = past_kv.detach().set_requires_grad(true);
    gradient(&logits(model, pack, &past_kv, dropout).select(1, 0).sum(Kind::Float), &past_kv)
}

/// The keys' gradient is far the smaller, so it is compared apart.
fn halves(gradient: &Tensor) -> [Vec<f32>; 2] {
    [0, 1].map(|half| download(&gradient.chunk(2, 2)[half]))
}

/// A collection runs its first blocks in f32, whatever the model's precision, and f32 has kernels of its own.
fn attention_in_f32(model: &Model, texts: &[Vec<u32>]) -> Vec<f32> {
    let (_no_grad, device, config) = (tch::no_grad_guard(), model.runtime.device, &model.config);
    let packs = packs(model, texts, Sharing::Starts, Purpose::Scoring, &mut Stage::once(device));
    let mut random = stream(0, "self-check attention", &[]);
    let table = gaussian_like(&upload(&[0f32; 1 << 16], device), &mut random);
    // A row's numbers follow from its token, so they do not depend on how the texts are packed.
    let rows = |tokens: &Tensor, width: usize, shift: i64| {
        let windows = table.repeat([width.div_ceil(1 << 16) as i64 + 1]).unfold(0, width as i64, 1);
        windows.index_select(0, &(tokens * 31 + shift).remainder(1 << 16))
    };
    let past_kv = rows(&Tensor::arange(2 * PAST_LENGTH as i64, (Kind::Int64, device)), 2 * config.key_width(), 0);
    let mixed = packs.iter().map(|pack| {
        let queries = rows(&pack.reads.apply(&pack.tokens), config.heads * config.head_dim, 1);
        let (keys_values, plain) =
            (rows(&pack.tokens, 2 * config.key_width(), 2), Weighting { dropout: None, tap: None });
        pack.used(&pack.attention[Queries::Reads as usize].apply(&queries, &keys_values, &past_kv, plain))
    });
    download(&Tensor::cat(&mixed.collect_vec(), 0))
}

/// Three steps of one shape on three inputs, as a training takes them: the first runs, and the others replay its graph.
/// This gives how far each of those moves Adam's parameter, with an ε so large that the move follows the gradient.
fn repeated_steps(model: &Model, past_kv: &Tensor, tokens: usize) -> [Vec<f32>; 2] {
    const EPSILON: f64 = 1e6;
    let (mut graphs, trained) = (model.runtime.graphs(), Parameter::new(past_kv.zeros_like()));
    let [_, first, second] = [1, 2, 3].map(|number| {
        let mut stage = graphs.stage(true);
        let mut texts = texts(model, tokens, 2 + number as u64);
        // In another order they have other masks and offsets.
        texts.rotate_left(number);
        let packs = packs(model, &texts, Sharing::Nothing, Purpose::Gradient, &mut stage);
        let step = AdamStep::stage(&[(number, EPSILON * number as f64, EPSILON)], &mut stage).remove(0);
        let before = trained.value.detach().copy();
        stage.run(|| trained.step(&packs.iter().map(|it| past_gradient(model, it, past_kv, None)).sum(), &step));
        download(&(trained.value.detach() - before))
    });
    [first, second]
}
