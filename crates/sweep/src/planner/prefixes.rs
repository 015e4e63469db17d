//! Where a setting's prefixes come from: a training, a choice among trainings, or a file.

use super::graph::{Graph, Job, Shard};
use super::setting::{Setting, Victim, job_name, method_settings};
use super::{Timing, cost};
use crate::job;
use crate::job::{Spec, numbered};
use crate::sweep::prefix::{FileKeys, PrefixKeys, PrefixTable};
use anyhow::{Context, Result, ensure};
use itertools::iproduct;
use prefixlab_core::plan::{Description, Input, Origin, PlannedTraining};
use prefixlab_core::training::{Loss, Member, Training};
use serde_json::json;

/// One variant of a table under one seed, on its way to a training job.
struct Candidate {
    variant: usize,
    origin: Origin,
    description: Description,
    training: Training,
}

pub fn plan<'a>(graph: &mut Graph, setting: &Setting<'a>, timing: &Timing) -> Result<Vec<Victim<'a>>> {
    let first_training = graph.plan.trainings.len();
    let (mut victims, mut trainings) = (Vec::new(), Vec::new());
    for prefix in &setting.sweep.prefixes {
        let planned = plan_table(graph, setting, prefix, &mut trainings);
        victims.extend(planned.with_context(|| prefix.table.place.clone())?);
    }
    timing.plan(graph, setting, first_training, &trainings)?;
    Ok(victims)
}

fn plan_table<'a>(
    graph: &mut Graph,
    setting: &Setting<'a>,
    prefix: &'a PrefixTable,
    trainings: &mut Vec<Training>,
) -> Result<Vec<Victim<'a>>> {
    let (table, data) = (&prefix.table, setting.data);
    let origins = setting.sweep.seeds.iter().map(|&seed| Origin {
        model: setting.facts().name.clone(),
        task: data.table.name.clone(),
        seed,
        prefix: table.name.clone(),
    });
    let origins: Vec<_> =
        origins.filter(|origin| table.only.admits(origin) && data.table.only.admits(origin)).collect();

    let (mut victims, mut candidates) = (Vec::new(), Vec::new());
    for ((index, variant), origin) in iproduct!(table.variants.iter().enumerate(), &origins) {
        match &variant.keys {
            PrefixKeys::File(keys) => victims.push(from_file(graph, setting, prefix, origin, &variant.label, keys)?),
            PrefixKeys::Trained(keys) => {
                let mut training = keys.resolve(data.train()?.examples.len());
                setting.model.check_task(&data.task, training.length)?;
                // A loss over such labels would need a pass through every one of them for each row.
                if setting.model.reads_whole_labels(&data.task)? {
                    training.loss = Loss::Vocabulary;
                }
                let steps = training.steps(data.train()?.examples.len());
                ensure!(
                    training.snapshots.iter().all(|&step| step <= steps),
                    "`snapshots` names a step past the last, which is {steps} on `{}`; remove it, or train longer",
                    origin.task
                );
                let method = if training.adversary.is_some() { "adversarial" } else { "standard" };
                let unstated = json!({ "recipe": keys.recipe, "start": training.start });
                let settings = method_settings(method, [unstated, json!(training)]);
                let description = data.description.with_part("prefix", &variant.label, &settings);
                candidates.push(Candidate { variant: index, origin: origin.clone(), description, training });
            }
        }
    }

    let trained = train(graph, setting, &candidates, prefix.together)?;
    trainings.extend(candidates.iter().map(|candidate| candidate.training.clone()));
    let output = |index: usize, name| {
        let PlannedTraining { node, member, .. } = graph.plan.trainings[trained + index];
        Input::Output { node, name: numbered(name, &[member]) }
    };
    let victim = |index: usize, prefix| Victim {
        origin: candidates[index].origin.clone(),
        only: &table.only,
        prefix,
        length: candidates[index].training.length,
        description: candidates[index].description.clone(),
        selection: None,
        trainings: vec![trained + index],
        training: Some(candidates[index].training.clone()),
        snapshot: None,
    };
    if !prefix.select_best || table.variants.len() == 1 || candidates.is_empty() {
        for (index, Candidate { description, training, .. }) in candidates.iter().enumerate() {
            let PlannedTraining { node, member, .. } = graph.plan.trainings[trained + index];
            victims.extend(training.snapshots.iter().map(|&step| Victim {
                description: description.with_part("snapshot", &format!("{}.step={step}", table.name), &step),
                snapshot: Some(step),
                ..victim(index, Input::Output { node, name: numbered(job::SNAPSHOT, &[member, step]) })
            }));
            victims.push(victim(index, output(index, job::PREFIX)));
        }
        return Ok(victims);
    }

    let seeds = origins.len();
    let inputs = iproduct!(candidates.iter().enumerate(), [job::PREFIX, job::DEV_ACCURACY])
        .map(|((index, candidate), name)| (numbered(name, &[candidate.variant, index % seeds]), output(index, name)));
    let shard = Shard::new(Spec::Select { variants: table.variants.len(), seeds }, 0.0).with_all(inputs);
    let select = graph.add(job_name("select", &origins[0], &[], &data.description.variant), None, vec![shard])?;
    let options = candidates.iter().step_by(seeds).map(|candidate| Description {
        variant: table.variants[candidate.variant].label.clone(),
        settings: json!({ "prefix": candidate.description.settings["prefix"] }),
    });
    graph.plan.nodes[select.nodes.start].options = options.collect();
    let longest = candidates.iter().map(|candidate| candidate.training.length).max().unwrap_or(0);
    let winners = (0..seeds).map(|seed| Victim {
        length: longest,
        description: data.description.with_part("prefix", "", &json!({ "select": "best" })),
        selection: Some(select.nodes.start),
        training: None,
        trainings: (trained + seed..trained + candidates.len()).step_by(seeds).collect(),
        ..victim(seed, select.output(numbered(job::PREFIX, &[seed])))
    });
    Ok(winners.collect())
}

fn from_file<'a>(
    graph: &mut Graph,
    setting: &Setting,
    prefix: &'a PrefixTable,
    origin: &Origin,
    variant: &str,
    keys: &FileKeys,
) -> Result<Victim<'a>> {
    let path = setting.locate(&keys.path, origin);
    let file = setting.model.import_prefix(&path, keys.answer)?;
    graph.read_from("prefix", &file.path)?;
    setting.model.check_task(&setting.data.task, file.length)?;
    let settings =
        method_settings("file", [json!({ "path": keys.path, "length": file.length, "answer": file.answer })]);
    Ok(Victim {
        origin: origin.clone(),
        only: &prefix.table.only,
        prefix: graph.upload(file.bytes),
        length: file.length,
        description: setting.data.description.with_part("prefix", variant, &settings),
        selection: None,
        trainings: Vec::new(),
        training: None,
        snapshot: None,
    })
}

/// Adds the candidates to the plan's trainings, in their order, and returns the index of the first.
fn train(graph: &mut Graph, setting: &Setting, candidates: &[Candidate], together: bool) -> Result<usize> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        let fits = |group: &&mut Vec<usize>| candidates[group[0]].training.packs_with(&candidate.training);
        match together.then(|| groups.iter_mut().find(fits)).flatten() {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    let mut places = vec![(0, 0); candidates.len()];
    for group in groups {
        let (train, dev) = (setting.data.train()?, setting.data.dev()?);
        let members = group.iter().map(|&index| &candidates[index]);
        let members: Vec<_> =
            members.map(|it| Member { seed: it.origin.seed, training: it.training.clone() }).collect();
        let cost = members.iter().map(|member| cost::training(setting.facts(), train, dev, &member.training)).sum();
        let first = &candidates[group[0]];
        let name = match group.len() {
            1 => job_name("train", &first.origin, &[], &first.description.variant),
            count => {
                job_name("train", &first.origin, &[&format!("{count}-together")], &setting.data.description.variant)
            }
        };
        let shard = Shard::new(Spec::Train { task: setting.task(), members }, cost);
        let shard = shard.with(job::TRAIN, train.whole.clone()).with(job::DEV, dev.whole.clone());
        let node = graph.add(name, Some(setting), vec![shard])?.nodes.start;
        group.iter().enumerate().for_each(|(member, &index)| places[index] = (node, member));
    }
    let first = graph.plan.trainings.len();
    graph.plan.trainings.extend(candidates.iter().zip(places).map(|(candidate, (node, member))| PlannedTraining {
        node,
        member,
        origin: candidate.origin.clone(),
        description: candidate.description.clone(),
        baseline: None,
        timers: Vec::new(),
    }));
    Ok(first)
}

/// A victim's training from scratch, with as many steps, on a defence's training and dev rows.
pub fn train_again(
    graph: &mut Graph,
    setting: &Setting,
    (victim, training): (&Victim, &Training),
    (defence, variant): (&str, &str),
    [train, dev]: [Input; 2],
) -> Result<Job> {
    let rows = setting.data.train()?;
    let training = Training {
        epochs: None,
        max_steps: Some(training.steps(rows.examples.len())),
        snapshots: Vec::new(),
        ..training.clone()
    };
    let cost = cost::training(setting.facts(), rows, setting.data.dev()?, &training);
    let description = victim.description.with_part("defence", variant, &json!({ "name": defence }));
    let spec = Spec::Train { task: setting.task(), members: vec![Member { seed: victim.origin.seed, training }] };
    let shard = Shard::new(spec, cost).with(job::TRAIN, train).with(job::DEV, dev);
    let (before, name) = (graph.plan.nodes.len(), job_name("train", &victim.origin, &[defence], &description.variant));
    let job = graph.add_once(name, Some(setting), shard)?;
    if job.nodes.start == before {
        let origin = Origin { prefix: format!("{} + {defence}", victim.origin.prefix), ..victim.origin.clone() };
        let baseline = victim.trainings.first().and_then(|&own| graph.plan.trainings[own].baseline);
        graph.plan.trainings.push(PlannedTraining {
            node: before,
            member: 0,
            origin,
            description,
            baseline,
            timers: Vec::new(),
        });
    }
    Ok(job)
}
