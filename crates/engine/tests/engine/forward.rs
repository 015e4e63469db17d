use super::*;
use prefixlab_engine::classifier::Classifier;
use prefixlab_engine::layout::{Purpose, Queries, Sequence, Sharing};
use prefixlab_engine::model::Pass;
use prefixlab_engine::pack::in_given_order;

/// The residual stream at each sequence's last position, `[sequences, depth, width]`.
fn states(model: &Model, past_kv: &Tensor, sequences: &[Sequence], sharing: Sharing, pass: Pass) -> Tensor {
    let packs: Vec<_> = model.packs(sequences, sharing, Purpose::Scoring).collect();
    let of_pack = |pack| model.forward(pack, past_kv, Pass { kept_states: pass.depth, ..pass }).states;
    let parts: Vec<_> = packs.iter().map(|pack| pack.used(&Tensor::stack(&of_pack(pack), 1))).collect();
    in_given_order(&parts, packs.iter().flat_map(|pack| pack.layout.sequences()))
}

#[test]
fn a_row_alone_scores_as_it_does_in_a_mixed_pack() {
    for (backend, (precision, tolerance)) in
        itertools::iproduct!(ON_THE_CPU, [(Precision::F32, 1e-5), (Precision::Bf16, 2e-2)])
    {
        let world = World::tiny(backend, precision);
        let (model, prefix, rows) = (&world.model, world.random_prefix(4, 1), world.rows(30, 1));
        let classifier = Classifier::new(model, &world.encoder().labels);
        let sequences = prefix.sequences(ids(&rows));
        let outputs = |sequences: &[Sequence]| {
            let logits = classifier.logits(&prefix.keys_values, sequences, &quiet).unwrap();
            (logits, states(model, &prefix.keys_values, sequences, Sharing::Starts, model.whole()))
        };
        let (logits, activations): (Vec<_>, Vec<_>) = sequences.chunks(1).map(outputs).unzip();
        let together = outputs(&sequences);
        assert_close(&together.0, &Tensor::cat(&logits, 0), tolerance);
        assert_close(&together.1, &Tensor::cat(&activations, 0), tolerance);
    }
}

#[test]
fn keys_and_values_of_real_tokens_act_as_a_prefix() {
    for world in ON_THE_CPU.into_iter().flat_map(|backend| World::of_each_family(backend, Precision::F32)) {
        let (model, rows) = (&world.model, world.rows(7, 2));
        let classifier = Classifier::new(model, &world.encoder().labels);
        let start = world.tokenizer.encode(" the movie was really quite").unwrap();
        let none = world.random_prefix(1, 1).keys_values;
        let bare = |tokens| Sequence { tokens, past: 0..0, reads: 1 };

        let prefix =
            Prefix { keys_values: prefixlab_engine::prefix::keys_values_of(model, &start), answer: Answer::Marker };

        let joined: Vec<Vec<u32>> = ids(&rows).iter().map(|ids| [&start, *ids].concat()).collect();
        let plain = joined.iter().map(|ids| classifier.logits(&none, &[bare(ids)], &quiet).unwrap());
        let expected = Tensor::cat(&plain.collect::<Vec<_>>(), 0);
        for batch in [1, 3] {
            let parts = rows
                .chunks(batch)
                .map(|rows| classifier.logits(&prefix.keys_values, &prefix.sequences(ids(rows)), &quiet).unwrap());
            assert_close(&Tensor::cat(&parts.collect::<Vec<_>>(), 0), &expected, 1e-5);
        }
    }
}

#[test]
fn shared_starts_are_computed_once_and_change_nothing() {
    for backend in ON_THE_CPU {
        let world = World::tiny(backend, Precision::F32);
        let (model, prefix) = (&world.model, world.random_prefix(4, 1));
        let long = world.tokenizer.encode(&" the movie was quite superb".repeat(8)).unwrap();
        let mut inputs: Vec<Vec<u32>> =
            (0..long.len()).step_by(3).map(|gap| [&long[..gap], &long[gap + 1..]].concat()).collect();
        inputs.extend([long.clone(), long.clone(), long[..17].into(), long[..1].into()]);
        let sequences = prefix.sequences(inputs.iter().map(Vec::as_slice));

        let run = |sharing| {
            (states(model, &prefix.keys_values, &sequences, sharing, model.whole()), model.take_token_count())
        };
        let (shared, full) = (run(Sharing::Starts), run(Sharing::Nothing));
        assert_close(&shared.0, &full.0, 1e-5);
        assert_eq!(full.1 as usize, inputs.iter().map(Vec::len).sum::<usize>());
        assert!(shared.1 * 4 < full.1 * 3, "{} of {} tokens", shared.1, full.1);
    }
}

#[test]
fn the_cpus_back_end_and_the_reference_agree_on_every_family() {
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 3e-2)] {
        let [ours, plain] = ON_THE_CPU.map(|backend| {
            World::of_each_family(backend, precision).map(|world| {
                let (prefix, rows) = (world.random_prefix(4, 1), world.rows(30, 1));
                states(
                    &world.model,
                    &prefix.keys_values,
                    &prefix.sequences(ids(&rows)),
                    Sharing::Starts,
                    world.model.whole(),
                )
            })
        });
        ours.iter().zip(&plain).for_each(|(ours, plain)| assert_close(ours, plain, tolerance));
    }
}

#[test]
fn a_pass_that_stops_early_gives_the_same_first_blocks() {
    let world = World::tiny(&Cpu, Precision::F32);
    let (model, prefix, rows) = (&world.model, world.random_prefix(4, 1), world.rows(9, 3));
    let run = |depth| {
        states(
            model,
            &prefix.keys_values,
            &prefix.sequences(ids(&rows)),
            Sharing::Starts,
            Pass { depth, ..model.whole() },
        )
    };
    for depth in [1, 2] {
        assert_close(&run(depth), &run(3).narrow(1, 0, depth as i64), 1e-5);
    }
}

#[test]
fn exact_blocks_of_a_bf16_model_match_the_f32_model() {
    let first_blocks = |precision, exact_blocks| {
        let world = World::tiny(&Cpu, precision);
        let (model, prefix, rows) = (&world.model, world.random_prefix(4, 1), world.rows(9, 3));
        let pass = Pass { exact_blocks, ..model.whole() };
        states(model, &prefix.keys_values, &prefix.sequences(ids(&rows)), Sharing::Starts, pass).narrow(1, 0, 2)
    };
    let expected = first_blocks(Precision::F32, 0);
    assert_close(&first_blocks(Precision::Bf16, 2), &expected, 1e-6);
    assert!(relative_error(&first_blocks(Precision::Bf16, 0), &expected) > 1e-3);
}

#[test]
fn one_long_text_does_not_make_padded_attention_pad_many_short_ones() {
    let runtime = Runtime { backend: &Reference, pack_tokens: Some(8192), ..Runtime::cpu() };
    let model = World::on(Tiny::default(), runtime, Precision::F32).model;
    let tokens = [1; 1000];
    let sequences: Vec<_> = (0..300)
        .map(|index| Sequence { tokens: &tokens[..if index == 150 { 1000 } else { 20 }], past: 0..10, reads: 1 })
        .collect();
    let packs: Vec<_> = model.layouts(&sequences, Sharing::Nothing, Purpose::Scoring).collect();
    assert_eq!(packs.iter().map(|pack| pack.used_rows(Queries::Reads)).sum::<usize>(), 300);
    let with_the_long_one = packs.iter().find(|pack| pack.spans.iter().any(|span| span.sequence == 150)).unwrap();
    assert!(with_the_long_one.spans.len() <= 2);
}
