//! The CUDA back end on the computing stand-in, against the CPU.

use super::gradients::loss_and_gradient;
use super::robust::with_defence;
use super::training::{finish, paper_recipe, settings, with_trainer};
use super::*;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use prefixlab_core::training::{Ball, Loss, Member, Pgd, Training};
use prefixlab_core::tuning::Centre;
use prefixlab_devices::{Device, Slot};
use prefixlab_engine::backend::Cuda;
use prefixlab_engine::layout::{Purpose, Queries, Sequence, Sharing};
use prefixlab_engine::model::Pass;
use prefixlab_engine::robust::Batch;
use prefixlab_engine::tensors::{gradient, upload};
use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed, TestRunner};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

pub fn load_stand_in() {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        let program = std::env::current_exe().unwrap();
        let path = program.parent().unwrap().with_file_name("stand-ins/computing/libtorch_cuda.so");
        // SAFETY: it is the tests' own library, and it stays loaded.
        let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) };
        std::mem::forget(library.expect("the stand-ins are missing; run the tests with `make test`"));
    });
}

/// The stand-in, which serves one test at a time.
pub struct Gpu {
    pub runtime: Runtime,
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    pub fn take() -> Gpu {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        load_stand_in();
        let device = Device { slot: Slot::Cuda(0), name: String::new(), memory_bytes: 0, precision: Precision::Bf16 };
        let runtime = Runtime::start(&device, 1).unwrap();
        runtime.backend.start(runtime.device);
        Gpu { runtime, _turn }
    }

    fn without_graphs(&self) -> Runtime {
        Runtime { backend: &Cuda { graphs: false }, ..self.runtime }
    }
}

/// The last has heads that the fused kernels do not take.
fn families() -> [Tiny; 4] {
    [("gpt2", 24), ("qwen2", 16), ("qwen3", 8), ("llama", 20)].map(|(architecture, head_width)| Tiny {
        architecture,
        head_width,
        ..Tiny::default()
    })
}

#[test]
fn any_pack_gives_the_cpus_states_and_gradients() {
    let gpu = Gpu::take();
    let worlds = families().map(|tiny| [Runtime::cpu(), gpu.runtime].map(|it| World::on(tiny, it, Precision::F32)));
    // With so few different tokens, many sequences share a start or are equal.
    let sequence = (prop::collection::vec(0..3u32, 1..40), 0..3usize, 1..4usize);
    let packs = (0..worlds.len(), prop::collection::vec(sequence, 1..90), any::<bool>());
    let cases = Cases { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() };
    let checked = TestRunner::new(cases).run(&packs, |(family, given, shares)| {
        let sequences = given.iter().map(|(tokens, past, reads)| Sequence {
            tokens,
            past: [0..0, 0..3, 3..5][*past].clone(),
            reads: tokens.len().min(*reads),
        });
        let sequences: Vec<_> = sequences.collect();
        let sharing = if shares { Sharing::Starts } else { Sharing::Nothing };
        let [expected, found] = worlds[family].each_ref().map(|world| states_and_gradients(world, &sequences, sharing));
        found.iter().zip(&expected).for_each(|(found, expected)| {
            let off = (found.to_device(tch::Device::Cpu) - expected).abs().max().double_value(&[]);
            assert!(off <= 1e-4 * expected.abs().max().double_value(&[]), "off by {off}");
        });
        Ok(())
    });
    checked.unwrap();
}

/// The states at every read in the sequences' own order, scored and differentiated, and the gradients of a loss on them
/// at the pasts and at an offset to every embedding.
fn states_and_gradients(world: &World, sequences: &[Sequence], sharing: Sharing) -> [Tensor; 4] {
    let (model, width) = (&world.model, world.model.config.hidden_size as i64);
    let past_kv = world.random_prefix(5, 1).keys_values.set_requires_grad(true);
    let offset = upload(&vec![0f32; width as usize], model.runtime.device).set_requires_grad(true);
    let states = |purpose| {
        let mut each = Vec::new();
        for pack in model.packs(sequences, sharing, purpose) {
            let offsets = offset.expand([pack.layout.rows(Queries::All) as i64, -1], false);
            let last = model.forward(&pack, &past_kv, Pass { offsets: Some(&offsets), ..model.whole() }).last;
            let own = |reads: &std::ops::Range<usize>| last.narrow(0, reads.start as i64, reads.len() as i64);
            each.extend(pack.layout.spans.iter().map(|span| (span.sequence, own(&span.reads))));
        }
        each.sort_by_key(|(sequence, _)| *sequence);
        Tensor::cat(&each.into_iter().map(|(_, states)| states).collect::<Vec<_>>(), 0)
    };
    let loss = || states(Purpose::Gradient).sin().sum(Kind::Float);
    let scored = tch::no_grad(|| states(Purpose::Scoring));
    [scored, states(Purpose::Gradient).detach(), gradient(&loss(), &past_kv), gradient(&loss(), &offset)]
}

#[test]
fn packs_of_every_form_train_as_on_the_cpu_in_both_precisions() {
    let gpu = Gpu::take();
    let adversary = Some(Pgd { pgd_steps: 1, pgd_step_size: 0.1, radius: 0.2, ball: Ball::Sentence });
    let trainings = [settings(), Training { dropout: true, loss: Loss::Vocabulary, adversary, ..settings() }];
    for (tiny, training, rows) in itertools::iproduct!(families(), &trainings, [5, 130]) {
        let run = |runtime, precision| {
            let world = World::on(tiny, runtime, precision);
            loss_and_gradient(&world, training, &world.rows(rows, 1), &world.random_prefix(3, 1).keys_values)
        };
        let expected = run(Runtime::cpu(), Precision::F32);
        for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, 5e-2)] {
            let found = run(gpu.runtime, precision);
            assert!((found.0 / expected.0 - 1.0).abs() < tolerance, "{}, {precision}, {rows} rows", tiny.architecture);
            assert_close(&found.1, &expected.1, tolerance);
        }
    }
}

#[test]
fn replayed_steps_train_to_the_same_bits_as_launched_ones_also_after_a_checkpoint() {
    let gpu = Gpu::take();
    let adversary = Some(Pgd { pgd_steps: 2, pgd_step_size: 0.2, radius: 0.3, ball: Ball::Sentence });
    for (tiny, base) in families().into_iter().zip([Training { adversary, ..paper_recipe() }, settings()]) {
        // The first makes packs too large to be one masked sequence, until it ends.
        let members = [(1, 60, 7), (2, 40, 9), (3, 3, 24)].map(|(seed, batch, steps)| Member {
            seed,
            training: Training { batch, max_steps: Some(steps), length: 2 + seed as usize, ..base.clone() },
        });
        let prefixes = |results: Vec<(Prefix, _)>| {
            Tensor::cat(&results.into_iter().map(|(prefix, _)| prefix.keys_values).collect::<Vec<_>>(), 0)
        };
        let [on_the_cpu, launched, replayed] =
            [Runtime::cpu(), gpu.without_graphs(), gpu.runtime].map(|it| World::on(tiny, it, Precision::F32));
        let expected = prefixes(with_trainer(&launched, &members, finish).unwrap());
        assert_close(&expected, &prefixes(with_trainer(&on_the_cpu, &members, finish).unwrap()), 5e-3);
        assert!(prefixes(with_trainer(&replayed, &members, finish).unwrap()).equal(&expected));
        assert_eq!(replayed.model.take_token_count(), launched.model.take_token_count());

        let checkpoint = with_trainer(&replayed, &members, |trainer| {
            trainer.advance(&|| false, &quiet).unwrap();
            trainer.checkpoint().unwrap()
        });
        let resumed = with_trainer(&replayed, &members, |it| it.restore(&checkpoint).and_then(|()| finish(it)));
        assert!(prefixes(resumed.unwrap()).equal(&expected));
    }
}

#[test]
fn a_graph_of_robust_tuning_serves_later_batches_of_its_shape() {
    let gpu = Gpu::take();
    for (tiny, size) in families().into_iter().zip([30, 4]) {
        let [launched, replayed] = [gpu.without_graphs(), gpu.runtime].map(|runtime| {
            let world = World::on(tiny, runtime, Precision::F32);
            let rows = world.rows(8 * size, 2);
            let batches: Vec<Batch> = rows.chunks(size).map(ids).collect();
            with_defence(&world, Centre::Batch, 0.05, |robust| {
                let each = batches.chunks(1).map(|batch| robust.classify(batch, None, &quiet).unwrap());
                each.collect::<Vec<_>>()
            })
        });
        assert_eq!(replayed, launched);
    }
}
