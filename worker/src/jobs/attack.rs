use super::victim::{Queried, Victim};
use super::{Job, search::allowed_tokens};
use crate::program::Running;
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_attacks::command::{self, Conversation};
use prefixlab_attacks::driver::{self, Oracle};
use prefixlab_attacks::pool::{Outcome, Pool};
use prefixlab_attacks::substitutes::{Substitutes, Synonyms};
use prefixlab_attacks::words::{Draft, Layout};
use prefixlab_attacks::{pwws, rewrite, textbugger, typos, uat, viper};
use prefixlab_experiment::candidates::Candidates;
use prefixlab_experiment::job::{Attack, CANDIDATES, SCORED, Search, TEXTS, TRIGGER, VECTORS, numbered};
use prefixlab_experiment::methods::{Profile, Task};
use prefixlab_experiment::report::Trigger;
use prefixlab_experiment::rows::{Attacked, Edit, Scored, Status};
use prefixlab_experiment::vectors::WordVectors;

pub fn attack(job: &mut Job, task: &Task, attack: &Attack) -> Result<()> {
    let (victim, clean): (_, Vec<Scored>) = (Victim::of(job, task)?, job.json(SCORED)?);
    let texts: Vec<_> = clean.iter().map(|row| victim.read_part(&row.example.text, row)).try_collect()?;
    let (shard, classes) = (Shard { victim: &victim, clean: &clean, texts: &texts }, 0..task.labels.len());
    let rows = match attack {
        Attack::Search { search, max_queries } => {
            let mut rows = shard.search(job, search, *max_queries)?;
            for row in rows.iter_mut().filter(|row| !row.cut && row.text() != row.example.text) {
                row.cut = victim.encode(row)?.cut;
            }
            rows
        }
        Attack::Typos { seed, rate } => {
            let drafts =
                clean.iter().zip(&texts).map(|(row, text)| typos::mistype(text, *rate, *seed, row.example.row));
            shard.replay(job, drafts.map(|draft| (draft.text(), Vec::new(), draft.edits())))?
        }
        Attack::Rebuilt { lower_case } => {
            let drafts = texts.iter().map(|text| Draft::new(text, Layout::Rebuilt { lower_case: *lower_case }));
            shard.replay(job, drafts.map(|draft| (draft.text(), Vec::new(), Vec::new())))?
        }
        Attack::Triggers => {
            let triggers = classes.map(|class| job.json(&numbered(TRIGGER, &[class]))).try_collect()?;
            shard.trigger(job, triggers)?
        }
        Attack::RandomTriggers { seed, search } => {
            let allowed = allowed_tokens(&victim, search)?;
            shard.trigger(
                job,
                classes.map(|class| uat::random_trigger(&allowed, search.length, *seed, class)).collect(),
            )?
        }
        Attack::Texts => {
            let texts: Vec<String> = job.json(TEXTS)?;
            ensure!(texts.len() == clean.len(), "{} texts were given for {} rows", texts.len(), clean.len());
            shard.replay(job, texts.into_iter().map(|text| (text, Vec::new(), Vec::new())))?
        }
    };
    victim.deliver(&rows, job)
}

struct Shard<'a> {
    victim: &'a Victim<'a>,
    clean: &'a [Scored],
    /// The part of each row's text that the victim reads.
    texts: &'a [&'a str],
}

impl Shard<'_> {
    fn search(&self, job: &mut Job, search: &Search, max_queries: Option<usize>) -> Result<Vec<Scored>> {
        let pool = Pool::new(self.clean, max_queries);
        match search {
            Search::Pwws(settings) => {
                let synonyms = Synonyms::load();
                self.drive(job, pool, async |oracle, text| pwws::search(oracle, text, &synonyms, settings).await)
            }
            Search::TextBugger { seed, profile } => {
                let words: Box<dyn Substitutes> = match job.has(VECTORS) {
                    true => Box::new(WordVectors::parse(&String::from_utf8(job.bytes(VECTORS)?)?)?),
                    false => Box::new(Synonyms::load()),
                };
                self.drive(job, pool, async |oracle, text| match profile {
                    Profile::Standard => textbugger::search(oracle, text, &*words, *seed).await,
                    Profile::Paper => textbugger::search_as_in_the_paper(oracle, text, &*words, *seed).await,
                })
            }
            Search::Viper { seed, viper } => {
                let table = viper::table(viper.table);
                self.drive(job, pool, async |oracle, text| viper::search(oracle, text, &table, *viper, *seed).await)
            }
            Search::Rewrite => {
                let all: Vec<Candidates> = job.json(CANDIDATES)?;
                ensure!(all.len() == self.clean.len(), "the rewrites are not those of these rows");
                self.drive(job, pool, async |oracle, _| rewrite::search(oracle, &all[oracle.index].survivors()).await)
            }
            Search::Command { .. } if pool.open_rows().is_empty() => Ok(pool.into_rows()),
            Search::Command { seed, program } => {
                let files = job.program_files(program)?;
                job.start_computing();
                let mut running = Running::start(program, &files, job.task)?;
                running.say(command::briefing(&pool, self.texts, self.victim.task, *seed, max_queries).to_string());
                let progress = |share| job.task.advance(share);
                let rows = command::attack(&mut Queried(self.victim, job), pool, &mut running, &progress);
                running.finish(rows)
            }
        }
    }

    fn drive(&self, job: &mut Job, pool: Pool, search: impl AsyncFn(&Oracle, &str) -> Outcome) -> Result<Vec<Scored>> {
        job.start_computing();
        let search = async |oracle: &Oracle| search(oracle, self.texts[oracle.index]).await;
        driver::attack(&mut Queried(self.victim, job), pool, search, &|share| job.task.advance(share))
    }

    fn trigger(&self, job: &mut Job, triggers: Vec<Vec<u32>>) -> Result<Vec<Scored>> {
        for (label, ids) in self.victim.task.labels.iter().zip(&triggers) {
            let text = self.victim.loaded.tokenizer.decode(ids)?;
            job.report.triggers.push(Trigger { label: label.clone(), ids: ids.clone(), text });
        }
        let examples = self.clean.iter().map(|row| &row.example);
        self.replay(job, examples.map(|it| (it.text.clone(), triggers[it.label].clone(), Vec::new())))
    }

    /// Gives every row its text, trigger and edits, with no search, and scores those that this changes.
    fn replay(
        &self,
        job: &mut Job,
        changes: impl Iterator<Item = (String, Vec<u32>, Vec<Edit>)>,
    ) -> Result<Vec<Scored>> {
        job.start_computing();
        let changed = |(row, (text, trigger, edits)): (&Scored, (String, Vec<u32>, _))| {
            let is_changed = text.trim() != row.example.text.trim() || !trigger.is_empty();
            let queries = 1 + u32::from(is_changed);
            let attack = Attacked { text, trigger, status: Status::Failed, queries, edits, remark: None };
            (Scored { attack: Some(attack), ..row.clone() }, is_changed)
        };
        let (mut rows, is_changed): (Vec<_>, Vec<_>) = self.clean.iter().zip(changes).map(changed).unzip();
        let changed = rows.iter_mut().zip(is_changed).filter_map(|(row, is_changed)| is_changed.then_some(row));
        self.victim.score(changed.collect(), job)?;
        for (row, clean) in rows.iter_mut().zip(self.clean).filter(|(row, _)| !row.is_correct()) {
            let status = if clean.is_correct() { Status::Success } else { Status::Skipped };
            row.attack.iter_mut().for_each(|attack| attack.status = status);
        }
        Ok(rows)
    }
}
