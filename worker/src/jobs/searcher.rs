//! Runs any search against any victim.

use super::Job;
use super::victim::Victim;
use crate::defended::Defended;
use crate::program::Running;
use anyhow::{Context, Result};
use prefixlab_core::records::Candidates;
use prefixlab_core::rows::Scored;
use prefixlab_data::vectors::WordVectors;
use prefixlab_methods::command::{self, Conversation};
use prefixlab_methods::defences::encodings::{Clusters, typo_ball};
use prefixlab_methods::driver::{self, Oracle};
use prefixlab_methods::pool::{self, Pool, Progress};
use prefixlab_methods::substitutes::{Substitutes, Synonyms};
use prefixlab_methods::words::{is_word, tokens};
use prefixlab_methods::{look_alikes, pwws, rewrite, textbugger, verify, viper};
use prefixlab_sweep::guard::Changes;
use prefixlab_sweep::job::{CANDIDATES, Search, VECTORS};
use prefixlab_sweep::methods::Profile;
use std::collections::HashMap;

/// A search with all that it reads loaded.
pub struct Searcher<'a> {
    victim: &'a Victim<'a>,
    search: &'a Search,
    max_queries: Option<usize>,
    synonyms: Synonyms,
    vectors: Option<WordVectors>,
    table: look_alikes::Table,
    candidates: HashMap<u32, Candidates>,
    files: Vec<Vec<u8>>,
    /// Behind robust encodings alone, typos that encode alike need one query between them.
    clusters: Option<Clusters<'a>>,
    /// A front end or a shorter word can bring text past the cut into view, which a certificate must cover.
    takes_whole_texts: bool,
}

impl<'a> Searcher<'a> {
    pub fn load(job: &Job, victim: &'a Victim, search: &'a Search, max_queries: Option<usize>) -> Result<Searcher<'a>> {
        let candidates: Vec<Candidates> =
            if job.has(CANDIDATES) { job.json(CANDIDATES)? } else { job.shards(CANDIDATES)? };
        Ok(Searcher {
            victim,
            search,
            max_queries,
            synonyms: Synonyms::load(),
            vectors: job
                .has(VECTORS)
                .then(|| WordVectors::parse(&String::from_utf8(job.bytes(VECTORS)?)?))
                .transpose()?,
            table: if let Search::Viper { viper, .. } = search {
                look_alikes::table(viper.table)
            } else {
                look_alikes::Table::new()
            },
            candidates: candidates.into_iter().map(|own| (own.row, own)).collect(),
            files: if let Search::Command { program, .. } = search { job.program_files(program)? } else { Vec::new() },
            clusters: None,
            takes_whole_texts: matches!(search, Search::Verify(_)),
        })
    }

    pub fn through(self, defended: &Defended<'a>) -> Searcher<'a> {
        Searcher {
            clusters: defended.guard.is_encodings_alone().then(|| Clusters::new(defended.vocabulary)),
            takes_whole_texts: self.takes_whole_texts || !defended.guard.fronts.is_empty(),
            ..self
        }
    }

    /// `clean` has the verdicts of `queried` on the rows.
    pub fn run(
        &self,
        job: &Job,
        queried: &mut dyn pool::Victim,
        clean: &[Scored],
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        let mut texts = Vec::new();
        for row in clean {
            texts.push(if self.takes_whole_texts {
                &row.example.text[..]
            } else {
                self.victim.read_part(&row.example.text, row)?
            });
        }
        let pool = Pool::new(clean, self.max_queries, queried.depends_on_row());
        let mut rows = match self.search {
            Search::Command { seed, program } if !pool.open_rows().is_empty() => {
                let mut running = Running::start(program, &self.files, job.attempt)?;
                running.say(command::briefing(&pool, &texts, self.victim.task, *seed, self.max_queries).to_string());
                let rows = command::attack(queried, pool, &mut running, progress);
                running.finish(rows)?
            }
            _ => {
                driver::attack(queried, pool, async |oracle| self.on_row(oracle, texts[oracle.index]).await, progress)?
            }
        };
        for row in rows.iter_mut().filter(|row| !row.cut && row.text() != row.example.text) {
            row.cut = self.victim.encode(row).context("cannot encode an attacked text")?.cut;
        }
        Ok(rows)
    }

    async fn on_row(&self, oracle: &Oracle<'_, '_>, text: &str) -> pool::Outcome {
        let substitutes = self.vectors.as_ref().map_or(&self.synonyms as &dyn Substitutes, |vectors| vectors);
        match *self.search {
            Search::Pwws(ref settings) => pwws::search(oracle, text, &self.synonyms, settings).await,
            Search::TextBugger { seed, profile: Profile::Standard } => {
                textbugger::search(oracle, text, substitutes, seed).await
            }
            Search::TextBugger { seed, profile: Profile::Paper } => {
                textbugger::search_as_in_the_paper(oracle, text, substitutes, seed).await
            }
            Search::Viper { seed, viper } => viper::search(oracle, text, &self.table, viper, seed).await,
            Search::Rewrite => {
                rewrite::search(
                    oracle,
                    &self.candidates.get(&oracle.example.row).map_or(Vec::new(), Candidates::survivors),
                )
                .await
            }
            Search::Verify(threats) => {
                let typos = |token: &str| match &self.clusters {
                    _ if !is_word(token) => Vec::new(),
                    Some(clusters) => clusters.escapes(token),
                    None => typo_ball(token).into_iter().filter(|typo| typo != token).collect(),
                };
                let alternatives = match threats.changes {
                    Changes::Synonyms => self.synonyms.of_each(&tokens(text), Profile::Standard),
                    Changes::Typos => tokens(text).into_iter().map(typos).collect(),
                };
                verify::search(oracle, text, alternatives, threats.radius.unwrap_or(usize::MAX)).await
            }
            Search::Command { .. } => pool::Outcome::Failed,
        }
    }
}
