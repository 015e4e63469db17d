use super::{Job, search::allowed_tokens, victim::Victim};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_attacks::driver::{self, Oracle, Query};
use prefixlab_attacks::substitutes::{Substitutes, Synonyms};
use prefixlab_attacks::{textbugger, uat};
use prefixlab_experiment::job::{Attack, SCORED, TEXTS, TRIGGER, VECTORS, numbered};
use prefixlab_experiment::methods::Task;
use prefixlab_experiment::report::Trigger;
use prefixlab_experiment::rows::{Attacked, Scored, Status};
use prefixlab_experiment::vectors::WordVectors;
use std::collections::HashMap;

pub fn attack(job: &mut Job, task: &Task, attack: &Attack) -> Result<()> {
    let (victim, clean): (_, Vec<Scored>) = (Victim::of(job, task)?, job.json(SCORED)?);
    let classes = 0..task.labels.len();
    let rows = match attack {
        Attack::TextBugger { seed, max_queries } => bug(job, &victim, &clean, *seed, *max_queries)?,
        Attack::Triggers => {
            let triggers = classes.map(|class| job.json(&numbered(TRIGGER, &[class]))).try_collect()?;
            trigger(job, &victim, &clean, triggers)?
        }
        Attack::RandomTriggers { seed, search } => {
            let allowed = allowed_tokens(&victim, search)?;
            trigger(
                job,
                &victim,
                &clean,
                classes.map(|class| uat::random_trigger(&allowed, search.length, *seed, class)).collect(),
            )?
        }
        Attack::Texts => {
            let texts: Vec<String> = job.json(TEXTS)?;
            ensure!(texts.len() == clean.len(), "{} texts were given for {} rows", texts.len(), clean.len());
            replay(job, &victim, &clean, texts.into_iter().map(|text| (text, Vec::new())))?
        }
    };
    victim.deliver(&rows, job)
}

/// The victim as a search sees it.
struct Queried<'a>(&'a Victim<'a>, &'a crate::task::Task);

impl driver::Victim for Queried<'_> {
    fn probabilities(&mut self, queries: &[Query]) -> Result<Vec<Vec<f32>>> {
        let Queried(victim, task) = self;
        let inputs: Vec<_> =
            queries.iter().map(|query| victim.encoder.encode(&query.text, query.others, &[])).try_collect()?;
        victim.classifier.probabilities(&victim.prefix, &inputs, &|_| task.advance(task.progress()))
    }
}

fn bug(job: &mut Job, victim: &Victim, clean: &[Scored], seed: u64, max_queries: Option<usize>) -> Result<Vec<Scored>> {
    let substitutes: Box<dyn Substitutes> = match job.has(VECTORS) {
        true => Box::new(WordVectors::parse(&String::from_utf8(job.bytes(VECTORS)?)?)?),
        false => Box::new(Synonyms::load()),
    };
    job.start_computing();

    // Words past the cut cannot move the victim, so they are not searched.
    let mut read_parts = HashMap::new();
    for row in clean.iter().filter(|row| row.cut) {
        let text = &row.example.text;
        read_parts
            .insert(row.example.row, &text[..text.len() - text.trim_start().len() + victim.encode(row)?.kept_bytes]);
    }
    let search = async |oracle: &Oracle| {
        let text = read_parts.get(&oracle.example.row).copied().unwrap_or(&oracle.example.text);
        textbugger::search(oracle, text, &*substitutes, seed).await
    };
    let progress = |done: usize| job.task.advance(done as f64 / clean.len() as f64);
    let mut rows = driver::attack(&mut Queried(victim, job.task), clean, max_queries, search, progress)?;
    for row in rows.iter_mut().filter(|row| !row.cut && row.text() != row.example.text) {
        row.cut = victim.encode(row)?.cut;
    }
    Ok(rows)
}

fn trigger(job: &mut Job, victim: &Victim, clean: &[Scored], triggers: Vec<Vec<u32>>) -> Result<Vec<Scored>> {
    for (label, ids) in victim.task.labels.iter().zip(&triggers) {
        job.report.triggers.push(Trigger {
            label: label.clone(),
            ids: ids.clone(),
            text: victim.loaded.tokenizer.decode(ids)?,
        });
    }
    replay(job, victim, clean, clean.iter().map(|row| (row.example.text.clone(), triggers[row.example.label].clone())))
}

/// Gives every row its text and trigger, with no search, and scores those that this changes.
fn replay(
    job: &mut Job,
    victim: &Victim,
    clean: &[Scored],
    changes: impl Iterator<Item = (String, Vec<u32>)>,
) -> Result<Vec<Scored>> {
    job.start_computing();
    let changed = |(row, (text, trigger)): (&Scored, (String, Vec<u32>))| {
        let is_changed = text.trim() != row.example.text.trim() || !trigger.is_empty();
        let attack =
            Attacked { text, trigger, status: Status::Failed, queries: 1 + u32::from(is_changed), edits: Vec::new() };
        (Scored { attack: Some(attack), ..row.clone() }, is_changed)
    };
    let (mut rows, is_changed): (Vec<_>, Vec<_>) = clean.iter().zip(changes).map(changed).unzip();
    victim.score(
        rows.iter_mut().zip(is_changed).filter_map(|(row, is_changed)| is_changed.then_some(row)).collect_vec(),
        job,
    )?;
    for (row, clean) in rows.iter_mut().zip(clean).filter(|(row, _)| !row.is_correct()) {
        let status = if clean.is_correct() { Status::Success } else { Status::Skipped };
        row.attack.iter_mut().for_each(|attack| attack.status = status);
    }
    Ok(rows)
}
