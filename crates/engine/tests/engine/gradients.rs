use super::training::settings;
use super::*;
use prefixlab_core::training::{Ball, Loss, Pgd, Training};
use prefixlab_engine::attention_maps;
use prefixlab_engine::classifier::{Classifier, cross_entropy};
use prefixlab_engine::layout::{Purpose, Queries, Sequence, Sharing};
use prefixlab_engine::model::Pass;
use prefixlab_engine::pack::Pack;
use prefixlab_engine::stage::Stage;
use prefixlab_engine::tensors::gradient;
use prefixlab_engine::training::objective::{BatchRow, Objective, Sums};
use prefixlab_engine::training::pgd::Adversary;
use prefixlab_engine::triggers;

const PGD: Pgd = Pgd { pgd_steps: 10, pgd_step_size: 0.25, radius: 1.0, ball: Ball::Word };

/// Compares `gradient` with central differences of `loss`, along itself and along random directions.
#[track_caller]
fn assert_is_gradient(gradient: &Tensor, at: &Tensor, loss: impl Fn(&Tensor) -> f64) {
    const STEP: f64 = 0.005;
    let steepest = gradient.norm().double_value(&[]);
    assert!(steepest > 1e-3);
    let random = (0..4).map(|seed| Tensor::from_slice(&noise(at.numel(), 100 + seed)).view_as(at));
    for direction in random.chain([gradient.copy()]) {
        let direction = &direction / direction.norm();
        let measured = (loss(&(at + &direction * STEP)) - loss(&(at - &direction * STEP))) / (2.0 * STEP);
        let claimed = (gradient * direction).sum(Kind::Double).double_value(&[]);
        assert!(
            (measured - claimed).abs() < 2e-3 * steepest,
            "measured {measured}, claimed {claimed}, steepest {steepest}"
        );
    }
}

pub fn loss_and_gradient(world: &World, training: &Training, rows: &[Labelled], past_kv: &Tensor) -> (f64, Tensor) {
    let classifier = Classifier::new(&world.model, &world.encoder().labels);
    let weight = (rows.len() as f32).recip();
    let row = |(example, seed)| BatchRow { example, prefix: 0, past: 0..past_kv.size()[0] as usize, weight, seed };
    let rows: Vec<_> = rows.iter().zip((0..).step_by(100)).map(row).collect();
    let mut sums = Sums::new(&world.model, &[past_kv.shallow_clone()]);
    Objective { classifier: &classifier, training, rows: &rows }.add_to(&mut sums, &|| Ok(())).unwrap();
    (sums.losses.double_value(&[0]), sums.gradient)
}

/// Short rows that share their starts, and one longer than a tile of queries.
fn mixed_rows(world: &World) -> Vec<Labelled> {
    let long =
        Labelled { input: world.encoder().encode(&"the story was lovely ".repeat(9), &[], &[]).unwrap(), label: 0 };
    world.rows(12, 4).into_iter().chain([long]).collect()
}

#[test]
fn the_prefix_gradient_matches_finite_differences() {
    let worlds = ON_THE_CPU.map(|backend| World::of_each_family(backend, Precision::F32));
    for (world, loss, dropout) in
        itertools::iproduct!(worlds.as_flattened(), [Loss::Labels, Loss::Vocabulary], [false, true])
    {
        let (training, rows, prefix) =
            (Training { loss, dropout, ..settings() }, mixed_rows(world), world.random_prefix(3, 1).keys_values);
        let gradient = loss_and_gradient(world, &training, &rows, &prefix).1;
        assert_is_gradient(&gradient, &prefix, |prefix| loss_and_gradient(world, &training, &rows, prefix).0);
    }
}

#[test]
fn both_back_ends_and_both_precisions_agree() {
    for (dropout, loss) in [(false, Loss::Labels), (true, Loss::Vocabulary)] {
        let run = |backend: &'static dyn Backend, precision| {
            let world = World::tiny(backend, precision);
            loss_and_gradient(
                &world,
                &Training { dropout, loss, ..settings() },
                &mixed_rows(&world),
                &world.random_prefix(3, 1).keys_values,
            )
        };
        let expected = run(&Reference, Precision::F32);
        for (backend, precision, tolerance) in
            [(ON_THE_CPU[0], Precision::F32, 1e-5), (&Cpu, Precision::Bf16, 5e-2), (&Reference, Precision::Bf16, 5e-2)]
        {
            let found = run(backend, precision);
            assert!((found.0 / expected.0 - 1.0).abs() < tolerance);
            assert_close(&found.1, &expected.1, tolerance);
        }
    }
}

#[test]
fn dropout_changes_the_loss() {
    let world = World::tiny(&Cpu, Precision::F32);
    let loss = |dropout| {
        loss_and_gradient(
            &world,
            &Training { dropout, ..settings() },
            &world.rows(4, 1),
            &world.random_prefix(3, 1).keys_values,
        )
        .0
    };
    assert!((loss(true) / loss(false) - 1.0).abs() > 1e-2);
}

/// One pack of rows that share nothing, and its loss under offsets to the embeddings.
fn with_offset_loss(world: &World, rows: &[Labelled], test: impl FnOnce(&Pack, &dyn Fn(&Tensor) -> Tensor, Tensor)) {
    let runtime = Runtime { pack_tokens: Some(4096), ..world.model.runtime };
    let world = World::on(Tiny::default(), runtime, world.model.precision);
    let (model, prefix) = (&world.model, world.random_prefix(3, 1));
    let classifier = Classifier::new(model, &world.encoder().labels);
    let pack = model.packs(&prefix.sequences(ids(rows)), Sharing::Nothing, Purpose::Gradient).next().unwrap();
    assert_eq!(pack.layout.spans.len(), rows.len());
    let gold = classifier.classes(rows.iter().map(|row| row.label));
    let loss = |offsets: &Tensor| {
        let output = model.forward(&pack, &prefix.keys_values, Pass { offsets: Some(offsets), ..model.whole() });
        cross_entropy(&classifier.logits_at(&pack.used(&output.last)), &gold).mean(Kind::Float)
    };
    let zeros =
        Tensor::zeros([pack.layout.rows(Queries::All) as i64, model.config.hidden_size as i64], tch::kind::FLOAT_CPU);
    test(&pack, &loss, zeros.set_requires_grad(true));
}

#[test]
fn the_embedding_gradient_matches_finite_differences() {
    for backend in ON_THE_CPU {
        let world = World::tiny(backend, Precision::F32);
        with_offset_loss(&world, &mixed_rows(&world), |_, loss, zeros| {
            assert_is_gradient(&gradient(&loss(&zeros), &zeros), &zeros, |offsets| loss(offsets).double_value(&[]));
        });
    }
}

#[test]
fn a_shared_trigger_collects_the_gradient_of_every_row() {
    let world = World::tiny(&Cpu, Precision::F32);
    let triggered = |(text, label): (String, usize)| Labelled {
        input: world.encoder().encode(&text, &[], &[70, 80, 90]).unwrap(),
        label,
    };
    let rows: Vec<_> = tiny::reviews(20, 5).into_iter().map(triggered).collect();
    let classifier = Classifier::new(&world.model, &world.encoder().labels);
    let shared = triggers::embedding_gradient(&classifier, &world.random_prefix(3, 1), &rows, Loss::Labels);
    with_offset_loss(&world, &rows, |pack, loss, zeros| {
        let all = gradient(&loss(&zeros), &zeros);
        assert_close(
            &shared,
            &pack.layout.spans.iter().map(|span| all.narrow(0, span.own.start as i64, 3)).sum(),
            1e-5,
        );
    });
}

#[test]
fn pgd_stays_in_its_ball_and_on_the_text_and_raises_the_loss() {
    let world = World::tiny(&Cpu, Precision::F32);
    let rows = world.rows(6, 6);
    for ball in [Ball::Word, Ball::Sentence] {
        with_offset_loss(&world, &rows, |pack, loss, zeros| {
            let row = |sequence: usize| (sequence as u64, &rows[sequence].input.is_text[..]);
            let (width, stage) = (world.model.config.hidden_size, &mut Stage::once(tch::Device::Cpu));
            let eta =
                Adversary::stage(Pgd { ball, ..PGD }, &pack.layout, width, row, stage).perturbation(|eta, _| loss(eta));
            for (span, row) in pack.layout.spans.iter().zip(&rows) {
                let norms: Vec<f64> =
                    span.own.clone().map(|token| eta.get(token as i64).norm().double_value(&[])).collect();
                assert_eq!(norms.iter().map(|&norm| norm > 0.0).collect::<Vec<_>>(), row.input.is_text);
                let size = match ball {
                    Ball::Word => norms.iter().copied().fold(0.0, f64::max),
                    Ball::Sentence => norms.iter().map(|norm| norm * norm).sum::<f64>().sqrt(),
                };
                assert!((size - PGD.radius).abs() < 1e-4, "{ball:?}: {size}");
            }
            let (clean, attacked) = (loss(&zeros).double_value(&[]), loss(&eta).double_value(&[]));
            assert!(attacked > 1.2 * clean, "{ball:?}: from {clean} to {attacked}");
        });
    }
}

#[test]
fn a_radius_of_zero_gives_the_standard_gradient_once() {
    let world = World::tiny(&Cpu, Precision::F32);
    let run = |adversary| {
        let training = Training { adversary, dropout: true, ..settings() };
        loss_and_gradient(&world, &training, &world.rows(8, 7), &world.random_prefix(3, 1).keys_values)
    };
    assert_close(&run(Some(Pgd { radius: 0.0, ..PGD })).1, &run(None).1, 1e-5);
    assert!(run(Some(PGD)).0 > 1.2 * run(None).0);
}

#[test]
fn importance_is_each_attention_weight_times_its_finite_difference() {
    for backend in ON_THE_CPU {
        let world = World::tiny(backend, Precision::F32);
        let (classifier, rows) = (Classifier::new(&world.model, &world.encoder().labels), world.rows(3, 1));
        let (prefix, tokens) = (world.random_prefix(3, 1), &rows[1].input.ids[..]);
        let maps = attention_maps::maps(&classifier, &prefix.keys_values, &ids(&rows)).unwrap().remove(1);

        let sequence = [Sequence { tokens, past: 0..3, reads: tokens.len() }];
        let pack = world.model.packs(&sequence, Sharing::Nothing, Purpose::Maps).next().unwrap();
        // Scaling one weight by 1 + ε moves the sum by ε times the weight times its gradient.
        let scaled = |head: i64, row: usize, column: usize, factor: f64| {
            let tap = |weights: Tensor| {
                let _ = weights.get(0).get(head).get(row as i64).get(3 + column as i64).g_mul_scalar_(factor);
                weights
            };
            let output =
                world.model.forward(&pack, &prefix.keys_values, Pass { tap: Some(&tap), ..world.model.whole() });
            attention_maps::certainty(&classifier, &pack, &pack.used(&output.last)).double_value(&[])
        };
        for (row, column) in [(0, 0), (2, 1), (3, 3), (tokens.len() - 1, 2)] {
            let of_head = |head| (scaled(head, row, column, 1.05) - scaled(head, row, column, 0.95)).abs() / 0.1;
            let (measured, claimed) = ((of_head(0) + of_head(1)) / 2.0, f64::from(maps.importance[row][column]));
            assert!(
                claimed > 1e-4 && (measured - claimed).abs() < 0.02 * claimed + 1e-5,
                "{measured} against {claimed}"
            );
        }
        assert!(maps.attention[1][2] == 0.0 && maps.importance[1][2] == 0.0);
    }
}
