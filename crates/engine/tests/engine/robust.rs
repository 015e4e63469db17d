use super::*;
use prefixlab_core::digest::Digest;
use prefixlab_core::tuning::{Centre, Collection, Tuning};
use prefixlab_core::values::{Count, Share};
use prefixlab_engine::classifier::Classifier;
use prefixlab_engine::layout::{Purpose, Sharing};
use prefixlab_engine::manifold::{Collector, Manifold};
use prefixlab_engine::model::Pass;
use prefixlab_engine::robust::{Batch, RobustPrefix};

const COLLECTION: Collection = Collection { blocks: Count(2), share: Share(0.8) };

fn manifold(world: &World, prefix: &Prefix) -> (Manifold, usize) {
    let classifier = Classifier::new(&world.model, &world.encoder().labels);
    let mut collector = Collector::new(&classifier, prefix, COLLECTION);
    world.rows(200, 1).chunks(70).for_each(|rows| collector.add(rows, &quiet).unwrap());
    collector.finish().unwrap()
}

pub fn with_defence<T>(world: &World, centre: Centre, lr: f64, run: impl FnOnce(&RobustPrefix) -> T) -> T {
    let (classifier, prefix) = (Classifier::new(&world.model, &world.encoder().labels), world.random_prefix(4, 1));
    let tuning = Tuning { steps: Count(10), batch: Count(64), centre };
    run(&RobustPrefix::new(&classifier, &prefix, &manifold(world, &prefix).0, tuning, lr))
}

#[test]
fn collection_matches_a_singular_value_decomposition_of_the_correct_rows() {
    let world = World::tiny(&Cpu, Precision::F32);
    let (model, prefix) = (&world.model, world.random_prefix(4, 1));
    let classifier = Classifier::new(model, &world.encoder().labels);
    let correct = world.rows(200, 1).into_iter().filter_map(|row| {
        let pack =
            model.packs(&prefix.sequences([&row.input.ids[..]]), Sharing::Nothing, Purpose::Scoring).next().unwrap();
        let output = model.forward(&pack, &prefix.keys_values, Pass { kept_states: 2, ..model.whole() });
        let predicted = classifier.logits_at(&pack.used(&output.last)).argmax(1, false).int64_value(&[0]);
        (predicted as usize == row.label).then(|| Tensor::stack(&output.states, 0).select(1, 0))
    });
    let states = Tensor::stack(&correct.collect::<Vec<_>>(), 1).to_kind(Kind::Double); // [blocks, rows, width]

    let (found, count) = manifold(&world, &prefix);
    assert!(count as i64 == states.size()[1] && count < 200);
    for (subspace, h) in found.0.iter().zip(states.unbind(0)) {
        let (_, singular, v) = (&h - h.mean_dim(0, true, Kind::Double)).svd(true, true);
        let rank = singular
            .cumsum(0, Kind::Double)
            .le_tensor(&(singular.sum(Kind::Double) * 0.8))
            .sum(Kind::Int64)
            .int64_value(&[])
            + 1;
        let v = v.narrow(1, 0, rank);
        assert_eq!(subspace.basis.size(), v.size());
        assert_close(&subspace.basis.matmul(&subspace.basis.tr()), &v.matmul(&v.tr()), 1e-3);
    }
}

#[test]
fn nothing_carries_over_between_batches() {
    for backend in ON_THE_CPU {
        let world = World::tiny(backend, Precision::F32);
        let rows = world.rows(19, 2);
        let batches: Vec<Batch> = [&rows[..2], &rows[2..3], &rows[3..6], &rows[6..]].map(ids).into();
        let run = |lr, batches: &[Batch]| {
            Tensor::from_slice2(&with_defence(&world, Centre::Batch, lr, |it| {
                it.classify(batches, None, &quiet).unwrap()
            }))
        };
        let together = run(0.05, &batches);
        let alone: Vec<_> = batches.chunks(1).map(|batch| run(0.05, batch)).collect();
        assert_close(&together, &Tensor::cat(&alone, 0), 1e-3);

        let reversed = run(0.05, &batches.iter().rev().cloned().collect::<Vec<_>>());
        assert_close(&reversed, &Tensor::cat(&alone.into_iter().rev().collect::<Vec<_>>(), 0), 1e-3);
        assert!(relative_error(&together, &run(0.0, &batches)) > 1e-2);
    }
}

#[test]
fn a_lone_row_is_not_centred_to_zero_and_only_the_first_layers_move() {
    let world = World::tiny(&Cpu, Precision::F32);
    let rows = world.rows(1, 2);
    for centre in [Centre::Batch, Centre::Training] {
        let tuned = with_defence(&world, centre, 0.02, |it| it.tune(&[ids(&rows)], &quiet).unwrap());
        let (first, last) = (tuned.losses[0].double_value(&[]), tuned.losses[9].double_value(&[]));
        assert!(0.0 < last && last < first, "{centre:?}: from {first} to {last}");
        let moved = (tuned.past_kv - world.random_prefix(4, 1).keys_values).abs().amax([0, 2], false);
        assert!(moved.double_value(&[0]) > 0.1 && moved.double_value(&[1]) > 0.1 && moved.double_value(&[2]) == 0.0);
    }
}

#[test]
fn a_manifold_of_another_model_is_refused_with_expected_and_found() {
    let world = World::tiny(&Cpu, Precision::F32);
    let wider = World::of(Tiny { width: 64, ..Tiny::default() }, &Cpu, Precision::F32);
    let (own, other) = (Digest::of(b"own"), Digest::of(b"other"));
    let bytes = manifold(&world, &world.random_prefix(4, 1)).0.to_bytes(own).unwrap();
    assert!(Manifold::parse(&bytes, &world.model, own).is_ok());
    let refusal =
        |world: &World, weights| format!("{:#}", Manifold::parse(&bytes, &world.model, weights).err().unwrap());
    assert!(refusal(&wider, own).contains("expected [64, rank], found [48, "));
    assert!(refusal(&world, other).contains(&format!("expected {other:.12}, found {own:.12}")));
}

#[test]
fn the_random_offset_has_the_tuned_ones_size_in_each_layer_and_another_direction() {
    let world = World::tiny(&Cpu, Precision::F32);
    let (classifier, prefix) = (Classifier::new(&world.model, &world.encoder().labels), world.random_prefix(4, 1));
    let (rows, tuning) = (world.rows(8, 2), Tuning { steps: Count(10), batch: Count(64), centre: Centre::Batch });
    let mut robust = RobustPrefix::new(&classifier, &prefix, &manifold(&world, &prefix).0, tuning, 0.05);
    let [tuned, noise] = [None, Some(1)].map(|seed| {
        robust.noise_seed = seed;
        robust.tune(&[ids(&rows)], &quiet).unwrap().past_kv - &prefix.keys_values
    });
    let norms = |offset: &Tensor| offset.norm_scalaropt_dim(2, [0, 2], false);
    assert_close(&norms(&noise), &norms(&tuned), 1e-5);
    assert!((&noise - &tuned).norm().double_value(&[]) > tuned.norm().double_value(&[]));
}
