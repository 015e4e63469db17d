use super::searcher::Searcher;
use super::victim::{Queried, Victim};
use super::{Job, triggers::allowed_tokens};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::records::Trigger;
use prefixlab_core::rows::{Attacked, Edit, Position, Scored, Status};
use prefixlab_core::task::PromptFormat;
use prefixlab_methods::words::{Draft, Layout};
use prefixlab_methods::{typos, uat};
use prefixlab_sweep::job::{Attack, SCORED, TEXTS, TRIGGER, numbered};

pub fn attack(job: &mut Job, task: &PromptFormat, attack: &Attack) -> Result<()> {
    let (victim, clean): (_, Vec<Scored>) = (Victim::of(job, task)?, job.json(SCORED)?);
    let texts: Vec<_> = clean.iter().map(|row| victim.read_part(&row.example.text, row)).try_collect()?;
    let classes = 0..task.labels.len();
    let changes = match attack {
        Attack::Search { search, max_queries } => {
            let searcher = Searcher::load(job, &victim, search, *max_queries)?;
            job.start_computing();
            let rows = searcher.run(job, &mut Queried(&victim, job), &clean, &|share| job.attempt.advance(share))?;
            return victim.deliver(&rows, job);
        }
        Attack::Typos { seed, rate } => {
            let drafts =
                clean.iter().zip(&texts).map(|(row, text)| typos::mistype(text, *rate, *seed, row.example.row));
            drafts.map(|draft| changed(draft.text(), draft.edits())).collect()
        }
        Attack::Rebuilt { lower_case } => texts
            .iter()
            .map(|text| changed(Draft::new(text, Layout::Rebuilt { lower_case: *lower_case }).text(), Vec::new()))
            .collect(),
        Attack::Triggers(position) => {
            let triggers = classes.map(|class| job.json(&numbered(TRIGGER, &[class]))).try_collect()?;
            triggered(job, &victim, &clean, triggers, *position)?
        }
        Attack::RandomTriggers { seed, search, position } => {
            let allowed = allowed_tokens(&victim, search)?;
            let triggers = classes.map(|class| uat::random_trigger(&allowed, search.length, *seed, class)).collect();
            triggered(job, &victim, &clean, triggers, *position)?
        }
        Attack::Texts => job.json::<Vec<String>>(TEXTS)?.into_iter().map(|text| changed(text, Vec::new())).collect(),
    };
    let rows = replay(job, &victim, &clean, changes)?;
    victim.deliver(&rows, job)
}

fn changed(text: String, edits: Vec<Edit>) -> Attacked {
    Attacked {
        text,
        trigger: Vec::new(),
        position: Position::Start,
        status: Status::Failed,
        queries: 1,
        edits,
        remark: None,
    }
}

fn triggered(
    job: &mut Job,
    victim: &Victim,
    clean: &[Scored],
    triggers: Vec<Vec<u32>>,
    position: Position,
) -> Result<Vec<Attacked>> {
    for (label, ids) in victim.task.labels.iter().zip(&triggers) {
        job.report.triggers.push(Trigger {
            label: label.clone(),
            ids: ids.clone(),
            text: victim.loaded.tokenizer.decode(ids)?,
        });
    }
    let examples = clean.iter().map(|row| &row.example);
    Ok(examples
        .map(|it| Attacked { trigger: triggers[it.label].clone(), position, ..changed(it.text.clone(), Vec::new()) })
        .collect())
}

/// Gives every row its change, with no search, and scores those that differ.
fn replay(job: &mut Job, victim: &Victim, clean: &[Scored], changes: Vec<Attacked>) -> Result<Vec<Scored>> {
    ensure!(changes.len() == clean.len(), "{} texts were given for {} rows", changes.len(), clean.len());
    job.start_computing();
    let differs = |row: &Scored| row.text().trim() != row.example.text.trim() || !row.trigger().is_empty();
    let mut rows =
        clean.iter().zip(changes).map(|(row, attack)| Scored { attack: Some(attack), ..row.clone() }).collect_vec();
    victim.score(rows.iter_mut().filter(|row| differs(row)).collect(), job)?;
    for (row, clean) in rows.iter_mut().zip(clean) {
        let (status, queries) = (Status::of(clean.is_correct(), row.is_correct()), 1 + u32::from(differs(row)));
        row.attack.iter_mut().for_each(|attack| (attack.status, attack.queries) = (status, queries));
    }
    Ok(rows)
}
