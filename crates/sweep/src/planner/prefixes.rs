//! Where a setting's prefixes come from: a training, a choice among trainings, or a file.

use super::timing::Timing;
use crate::sweep::prefix::{FileKeys, PrefixKeys, PrefixTable};
use crate::sweep::{Only, Sweep};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use prefixlab_core::plan::{Description, Origin, PlannedTraining};
use prefixlab_core::spec::{Artifact, Input};
use prefixlab_core::training::{Loss, Member, Training};
use prefixlab_methods::jobs::select::Select;
use prefixlab_methods::jobs::train::{self, Train};
use prefixlab_methods::planning::{Site, cost, graph::Graph, job_name, setting::Setting};
use prefixlab_methods::{defences::Setup, job::Output, model::Prefix};
use serde_json::json;

/// A prefix, as something to attack and defend.
pub struct PlannedPrefix<'a> {
    pub origin: Origin,
    /// Of its own table, and of its task's.
    pub only: [&'a Only; 2],
    pub prefix: Artifact<Prefix>,
    pub length: usize,
    pub description: Description,
    pub selection: Option<usize>,
    pub trainings: Vec<usize>,
    pub snapshot: Option<usize>,
    /// How it was trained, where that is known before the sweep runs.
    pub training: Option<Training>,
}

/// One variant of a table under one seed, on its way to a training job.
struct Candidate {
    variant: usize,
    origin: Origin,
    description: Description,
    training: Training,
}

pub fn plan<'a>(
    graph: &mut Graph,
    sweep: &'a Sweep,
    setting: &Setting,
    of_task: &'a Only,
    timing: &Timing,
) -> Result<Vec<PlannedPrefix<'a>>> {
    let first_training = graph.plan.trainings.len();
    let (mut prefixes, mut trainings) = (Vec::new(), Vec::new());
    for prefix in &sweep.prefixes {
        let planned = plan_table(graph, setting, &sweep.seeds, prefix, [&prefix.table.only, of_task], &mut trainings);
        prefixes.extend(planned.with_context(|| prefix.table.place.clone())?);
    }
    timing.plan(graph, setting, &sweep.time_on, first_training, &trainings)?;
    Ok(prefixes)
}

fn plan_table<'a>(
    graph: &mut Graph,
    setting: &Setting,
    seeds: &[u64],
    prefix: &PrefixTable,
    only: [&'a Only; 2],
    trainings: &mut Vec<Training>,
) -> Result<Vec<PlannedPrefix<'a>>> {
    let (table, data) = (&prefix.table, setting.data);
    let origins = seeds.iter().map(|&seed| Origin {
        model: setting.facts().name.clone(),
        task: data.name.into(),
        seed,
        prefix: table.name.clone(),
    });
    let origins: Vec<_> = origins.filter(|origin| only.iter().all(|only| only.admits(origin))).collect();

    let (mut prefixes, mut candidates) = (Vec::new(), Vec::new());
    for ((index, variant), origin) in iproduct!(table.variants.iter().enumerate(), &origins) {
        match &variant.keys {
            PrefixKeys::File(keys) => prefixes.push(from_file(graph, setting, only, origin, &variant.label, keys)?),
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
                let mut settings = json!(training);
                (settings["method"], settings["recipe"]) = (method.into(), json!(keys.recipe));
                let description = data.description.with_part("prefix", &variant.label, &settings);
                candidates.push(Candidate { variant: index, origin: origin.clone(), description, training });
            }
        }
    }

    let trained = train(graph, setting, &candidates, prefix.together)?;
    trainings.extend(candidates.iter().map(|candidate| candidate.training.clone()));
    let planned = graph.plan.trainings[trained..].to_vec();
    let of_candidate = |index: usize, prefix| PlannedPrefix {
        origin: candidates[index].origin.clone(),
        only,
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
            prefixes.extend(training.snapshots.iter().map(|&step| PlannedPrefix {
                description: description.with_part("snapshot", &format!("{}.step={step}", table.name), &step),
                snapshot: Some(step),
                ..of_candidate(index, output(&planned[index], |member| train::snapshot(member, step)))
            }));
            prefixes.push(of_candidate(index, output(&planned[index], train::prefix)));
        }
        return Ok(prefixes);
    }

    let seeds = origins.len();
    let outputs = planned.iter().map(|it| (output(it, train::prefix), output(it, train::dev_accuracy))).collect_vec();
    let job = Select { variants: outputs.chunks(seeds).map(Vec::from).collect() };
    let select =
        graph.add(job_name("select", &origins[0], &[], &data.description.variant), setting, vec![(job, 0.0)])?;
    let options = candidates.iter().step_by(seeds).map(|candidate| Description {
        variant: table.variants[candidate.variant].label.clone(),
        settings: json!({ "prefix": candidate.description.settings["prefix"] }),
    });
    graph.plan.nodes[select.nodes.start].options = options.collect();
    let longest = candidates.iter().map(|candidate| candidate.training.length).max().unwrap_or(0);
    let winners = (0..seeds).map(|seed| PlannedPrefix {
        length: longest,
        description: data.description.with_part("prefix", "", &json!({ "select": "best" })),
        selection: Some(select.nodes.start),
        training: None,
        trainings: (trained + seed..trained + candidates.len()).step_by(seeds).collect(),
        ..of_candidate(seed, select.output(train::prefix(seed)))
    });
    Ok(winners.collect())
}

fn output<T>(training: &PlannedTraining, of_member: impl Fn(usize) -> Output<T>) -> Artifact<T> {
    Input::Output { node: training.node, name: of_member(training.member).name }.into()
}

fn from_file<'a>(
    graph: &mut Graph,
    setting: &Setting,
    only: [&'a Only; 2],
    origin: &Origin,
    variant: &str,
    keys: &FileKeys,
) -> Result<PlannedPrefix<'a>> {
    let path = graph.locate(&keys.path, origin);
    let file = setting.model.import_prefix(&path, keys.answer)?;
    graph.read_from("prefix", &file.path)?;
    setting.model.check_task(&setting.data.task, file.length)?;
    let settings = json!({ "method": "file", "path": keys.path, "length": file.length, "answer": file.answer });
    Ok(PlannedPrefix {
        origin: origin.clone(),
        only,
        prefix: graph.upload_bytes(file.bytes),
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
        let (model, task) = (setting.model_input(), setting.data.task.clone());
        let job = Train { model, task, members, train: train.whole.clone(), dev: dev.whole.clone() };
        let node = graph.add(name, setting, vec![(job, cost)])?.nodes.start;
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

/// Gives a defence a prefix of its own: the undefended one's training from scratch, with as many steps, on its rows.
pub fn train_again(site: &mut Site, prefix: &PlannedPrefix, setup: &mut Setup) -> Result<()> {
    let training = prefix.training.as_ref().context(
        "it trains the prefix again, so needs one that this sweep trains with no `select`; narrow it with `only`",
    )?;
    let (setting, data) = (site.setting, site.setting.data);
    let max_steps = Some(training.steps(data.train()?.examples.len()));
    let training = Training { epochs: None, max_steps, snapshots: Vec::new(), ..training.clone() };
    let cost = cost::training(setting.facts(), data.train()?, data.dev()?, &training);
    let (train, dev) =
        (setup.recoded(site, setup.train(site)?, "train")?, setup.recoded(site, data.dev()?.whole.clone(), "dev")?);
    let members = vec![Member { seed: prefix.origin.seed, training }];
    let job = Train { model: setting.model_input(), task: data.task.clone(), members, train: train.clone(), dev };
    let (node, job) = (site.graph.plan.nodes.len(), site.add_once("train", "", job, cost)?);
    if job.nodes.start == node {
        let origin = Origin { prefix: format!("{} + {}", prefix.origin.prefix, site.name), ..prefix.origin.clone() };
        let description = prefix.description.with_part("defence", site.label, &json!({ "name": site.name }));
        let baseline = prefix.trainings.first().and_then(|&own| site.graph.plan.trainings[own].baseline);
        site.graph.plan.trainings.push(PlannedTraining {
            node,
            member: 0,
            origin,
            description,
            baseline,
            timers: Vec::new(),
        });
    }
    (setup.stack.victim.prefix, setup.train) = (job.output(train::prefix(0)), Some(train));
    setup.jobs.push(job.name);
    Ok(())
}
