use super::*;
use prefixlab_core::digest::Digest;
use prefixlab_core::records::TrainingRecord;
use prefixlab_core::training::{Ball, Keep, Loss, Member, Parameters, Pgd, PrefixStart, Training};
use prefixlab_engine::classifier::Classifier;
use prefixlab_engine::layout::Sequence;
use prefixlab_engine::training::{Trainer, TrainingSetup};
use std::cell::Cell;

pub fn settings() -> Training {
    Training {
        length: 4,
        answer: Answer::Marker,
        parameters: Parameters::Direct,
        start: PrefixStart::Random,
        loss: Loss::Labels,
        lr: 0.1,
        epsilon: 1e-8,
        warmup: 0.05,
        clip: 1.0,
        batch: 8,
        epochs: None,
        max_steps: Some(12),
        eval_every: 5,
        dropout: false,
        keep: Keep::Last,
        snapshots: Vec::new(),
        adversary: None,
    }
}

pub fn paper_recipe() -> Training {
    Training {
        parameters: Parameters::Network,
        loss: Loss::Vocabulary,
        dropout: true,
        clip: 0.0,
        epsilon: 1e-4,
        lr: 0.003,
        ..settings()
    }
}

pub fn with_trainer<T>(world: &World, members: &[Member], run: impl FnOnce(&mut Trainer) -> T) -> T {
    let (train, dev) = (world.rows(60, 1), world.rows(40, 2));
    let classifier = Classifier::new(&world.model, &world.encoder().labels);
    run(&mut Trainer::new(
        &classifier,
        members.iter().map(|member| TrainingSetup { member, train: &train, dev: &dev }).collect(),
    ))
}

pub fn finish(trainer: &mut Trainer) -> anyhow::Result<Vec<(Prefix, TrainingRecord)>> {
    while !trainer.is_finished() {
        trainer.advance(&|| false, &quiet)?;
    }
    Ok(trainer.results())
}

fn train(world: &World, seed: u64, training: Training) -> (Prefix, TrainingRecord) {
    with_trainer(world, &[Member { seed, training }], finish).unwrap().remove(0)
}

fn dev_logits(world: &World, prefix: &Prefix) -> Tensor {
    let classifier = Classifier::new(&world.model, &world.encoder().labels);
    classifier.logits(&prefix.keys_values, &prefix.sequences(ids(&world.rows(40, 2))), &quiet).unwrap()
}

#[test]
fn both_recipes_learn_the_task_and_leave_the_model_as_it_was() {
    let world = World::tiny(&Cpu, Precision::F32);
    let before = dev_logits(&world, &world.random_prefix(4, 1));
    for training in [settings(), paper_recipe()] {
        let (prefix, record) =
            train(&world, 1, Training { max_steps: Some(240), eval_every: 100, keep: Keep::Best, ..training });
        assert_eq!(record.curve.iter().map(|evaluation| evaluation.step).collect::<Vec<_>>(), [100, 200, 240]);
        let best = record.curve.iter().map(|evaluation| evaluation.dev_accuracy).fold(0.0, f64::max);
        assert!(best >= 0.8, "{record:?}");
        let gold = Tensor::arange(40, tch::kind::INT64_CPU).remainder(2);
        let correct = dev_logits(&world, &prefix).argmax(1, false).eq_tensor(&gold).sum(Kind::Double).double_value(&[]);
        assert_eq!(correct / 40.0, best);
        assert_eq!(record.dev_accuracy, Some(best));
    }
    assert!(dev_logits(&world, &world.random_prefix(4, 1)).equal(&before));
}

#[test]
fn a_prefix_that_starts_from_the_prompt_first_acts_as_that_text() {
    for world in World::of_each_family(&Cpu, Precision::F32) {
        let end = world.model.config.end_of_text;
        let start = (world.model.config.family != prefixlab_models::Family::Gpt2).then_some(end);
        let words = world.tokenizer.encode(" is this negative or positive ? negative positive").unwrap();
        let once: Vec<u32> = start.into_iter().chain(words).collect();
        let text = [&[end], &once[..], &once[..2]].concat();
        let training =
            Training { start: PrefixStart::Prompt, length: text.len(), lr: 1e-12, max_steps: Some(1), ..settings() };
        let (prefix, _) = train(&world, 1, training);

        let (rows, classifier) = (world.rows(40, 2), Classifier::new(&world.model, &world.encoder().labels));
        let joined: Vec<Vec<u32>> = ids(&rows).iter().map(|ids| [&text, *ids].concat()).collect();
        let bare: Vec<_> = joined.iter().map(|tokens| Sequence { tokens, past: 0..0, reads: 1 }).collect();
        assert_close(
            &dev_logits(&world, &prefix),
            &classifier.logits(&prefix.keys_values, &bare, &quiet).unwrap(),
            1e-5,
        );
    }
}

#[test]
fn trainable_parameters_are_counted() {
    let world = World::tiny(&Cpu, Precision::F32);
    assert_eq!(train(&world, 1, settings()).1.trainable_parameters, 4 * 3 * 2 * 48);
    assert_eq!(train(&world, 1, paper_recipe()).1.trainable_parameters, 4 * 48 + (48 + 1) * 512 + (512 + 1) * 288);
}

#[test]
fn prefixes_trained_together_match_those_trained_alone() {
    let adversary = Some(Pgd { pgd_steps: 2, pgd_step_size: 0.2, radius: 0.3, ball: Ball::Sentence });
    for base in [settings(), Training { adversary, ..paper_recipe() }] {
        let world = World::tiny(&Cpu, Precision::F32);
        let members = [
            Member { seed: 1, training: base.clone() },
            Member { seed: 2, training: base.clone() },
            Member {
                seed: 1,
                training: Training { length: 7, batch: 3, lr: base.lr / 2.0, max_steps: Some(7), ..base.clone() },
            },
        ];
        let together = with_trainer(&world, &members, finish).unwrap();
        for (member, (prefix, record)) in members.iter().zip(&together) {
            let alone = train(&world, member.seed, member.training.clone());
            assert_close(&prefix.keys_values, &alone.0.keys_values, 2e-3);
            assert!((record.curve[0].train_loss / alone.1.curve[0].train_loss - 1.0).abs() < 1e-4);
            assert!(record.shared && !alone.1.shared && record.steps == alone.1.steps);
        }
        assert!(relative_error(&together[0].0.keys_values, &together[1].0.keys_values) > 0.1);
    }
}

#[test]
fn a_resumed_training_ends_where_an_unbroken_one_does() {
    let world = World::tiny(&Cpu, Precision::F32);
    let members = [Member { seed: 3, training: Training { keep: Keep::Best, ..paper_recipe() } }];
    let unbroken = train(&world, 3, members[0].training.clone());
    let checkpoint = with_trainer(&world, &members, |trainer| {
        trainer.advance(&|| false, &quiet).unwrap();
        let steps = Cell::new(0);
        trainer.advance(&|| steps.replace(steps.get() + 1) == 1, &quiet).unwrap();
        assert_eq!(trainer.results()[0].1.steps, 7);
        trainer.checkpoint().unwrap()
    });
    let resumed = with_trainer(&world, &members, |trainer| trainer.restore(&checkpoint).and_then(|()| finish(trainer)))
        .unwrap()
        .remove(0);
    assert!(resumed.0.keys_values.equal(&unbroken.0.keys_values));
    let losses = |record: &TrainingRecord| {
        record
            .curve
            .iter()
            .map(|evaluation| (evaluation.step, evaluation.train_loss, evaluation.dev_loss))
            .collect::<Vec<_>>()
    };
    assert_eq!(losses(&resumed.1), losses(&unbroken.1));
}

#[test]
fn a_training_that_diverges_fails() {
    let world = World::tiny(&Cpu, Precision::F32);
    let members = [Member { seed: 1, training: Training { lr: 1e38, ..paper_recipe() } }];
    assert!(with_trainer(&world, &members, finish).err().unwrap().to_string().contains("diverged"));
}

#[test]
fn a_prefix_of_another_model_is_refused_with_expected_and_found() {
    let world = World::tiny(&Cpu, Precision::F32);
    let deeper = World::of(Tiny { layers: 4, ..Tiny::default() }, &Cpu, Precision::F32);
    let (own, other) = (Digest::of(b"own"), Digest::of(b"other"));
    let bytes = world.random_prefix(4, 1).to_file().to_bytes(own).unwrap();
    let refusal =
        |world: &World, weights| PrefixFile::parse(&bytes, &world.model.config, weights).err().unwrap().to_string();
    assert!(refusal(&deeper, own).contains("expected [length, 384] (4 layers x 2 x 48), found [4, 288]"));
    assert!(refusal(&world, other).contains(&format!("expected {other:.12}, found {own:.12}")));
}
