//! The queries of many rows: counted against each row's budget, scored together, and never scored twice.

use crate::Progress;
use crate::scorer::{Query, Scorer};
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::json;
use prefixlab_core::rows::{Attacked, Edit, Remark, Scored, Status};
use std::collections::HashMap;

/// A row with no budget counts as half done after this many queries. Only the progress bar depends on it.
const TYPICAL_QUERIES: usize = 100;

/// What is attacked, and on what terms.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// It gives a text the same answer every time.
    pub scorer: &'a dyn Scorer,
    /// For each row, the clean text included.
    pub max_queries: Option<usize>,
    pub seed: u64,
    pub progress: Progress<'a>,
}

/// How the search on one row ended.
pub enum Outcome {
    /// With a text that the victim has been seen to misclassify.
    Fooled {
        text: String,
        edits: Vec<Edit>,
    },
    /// The same, where no word was changed.
    FooledByFormat(String),
    Failed,
    NoCandidates,
    Undecided,
}

struct Account {
    queries: usize,
    was_refused: bool,
    outcome: Option<Outcome>,
}

pub struct Pool<'a> {
    /// With the victim's verdicts on their clean texts, which are each row's first query.
    pub rows: &'a [Scored],
    /// The part of each one's text that the victim reads.
    pub texts: Vec<&'a str>,
    pub target: Target<'a>,
    accounts: Vec<Account>,
    waiting: Vec<(Digest, Query)>,
    pub waiting_bytes: usize,
    known: HashMap<Digest, Vec<f32>>,
    reported_share: f64,
}

impl<'a> Pool<'a> {
    pub fn new(rows: &'a [Scored], texts: Vec<&'a str>, target: Target<'a>) -> Pool<'a> {
        let account = |row: &Scored| Account {
            queries: 1,
            was_refused: false,
            outcome: (!row.is_correct()).then_some(Outcome::Failed),
        };
        let (accounts, known) = (rows.iter().map(account).collect(), HashMap::new());
        Pool { rows, texts, target, accounts, waiting: Vec::new(), waiting_bytes: 0, known, reported_share: 0.0 }
    }

    /// Charges each row for the queries of its earlier searches.
    pub fn having_spent(mut self, queries: impl IntoIterator<Item = usize>) -> Pool<'a> {
        let most = self.target.max_queries.unwrap_or(usize::MAX);
        self.accounts.iter_mut().zip(queries).for_each(|(account, spent)| account.queries = most.min(1 + spent));
        self
    }

    /// The rows that are still being searched.
    pub fn open_rows(&self) -> Vec<usize> {
        self.accounts.iter().positions(|account| account.outcome.is_none()).collect()
    }

    /// Queues a query and gives the ticket for its answer, unless the row's budget is spent.
    pub fn ask(&mut self, row: usize, text: String) -> Option<Digest> {
        let account = &mut self.accounts[row];
        account.was_refused = self.target.max_queries.is_some_and(|most| account.queries >= most);
        if account.was_refused {
            return None;
        }
        account.queries += 1;
        let ticket = self.ticket(row, &text);
        self.waiting_bytes += text.len();
        self.waiting.push((ticket, Query::with_text(&self.rows[row], text)));
        Some(ticket)
    }

    pub fn was_refused(&self, row: usize) -> bool {
        self.accounts[row].was_refused
    }

    pub fn known_texts(&self) -> usize {
        self.known.len()
    }

    pub fn answer(&self, ticket: Digest) -> Option<&[f32]> {
        self.known.get(&ticket).map(Vec::as_slice)
    }

    /// The answer that a text has had, at no cost.
    pub fn recall(&self, row: usize, text: &str) -> Option<&[f32]> {
        self.answer(self.ticket(row, text))
    }

    /// Scores what is queued, in one call of the victim.
    pub fn score(&mut self) -> Result<()> {
        let Target { scorer, progress, .. } = self.target;
        let (before, after) = (self.reported_share, self.share_done());
        let new = self.waiting.drain(..).filter(|(ticket, _)| !self.known.contains_key(ticket));
        let (tickets, queries): (Vec<_>, Vec<_>) = new.unique_by(|(ticket, _)| *ticket).unzip();
        if !queries.is_empty() {
            let answers = scorer.score(queries, &|part| progress(before + part * (after - before)))?;
            ensure!(answers.len() == tickets.len(), "{} of {} queries were answered", answers.len(), tickets.len());
            self.known.extend(tickets.into_iter().zip(answers.into_iter().map(|answer| answer.probabilities)));
        }
        (self.waiting_bytes, self.reported_share) = (0, after);
        progress(after)
    }

    pub fn close(&mut self, row: usize, outcome: Outcome) {
        self.accounts[row].outcome = Some(outcome);
    }

    /// Every row, as its search left it. Without a success a row keeps its clean text.
    pub fn into_rows(mut self) -> Vec<Scored> {
        let accounts = std::mem::take(&mut self.accounts).into_iter().zip(self.rows).enumerate();
        let rows = accounts.map(|(index, (Account { queries, was_refused, outcome }, clean))| {
            let unchanged = |status, remark| (clean.example.text.clone(), Vec::new(), status, remark);
            let (text, edits, status, remark) = match outcome {
                Some(Outcome::Fooled { text, edits }) => (text, edits, Status::Success, None),
                Some(Outcome::FooledByFormat(text)) => (text, Vec::new(), Status::Success, Some(Remark::FormatOnly)),
                Some(Outcome::NoCandidates) => unchanged(Status::Failed, Some(Remark::NoCandidates)),
                Some(Outcome::Undecided) => unchanged(Status::Failed, Some(Remark::Undecided)),
                _ if clean.is_correct() => unchanged(Status::Failed, was_refused.then_some(Remark::OutOfQueries)),
                _ => unchanged(Status::Skipped, None),
            };
            let seen = self.recall(index, &text).filter(|_| status == Status::Success);
            let probabilities = seen.unwrap_or(&clean.probabilities).into();
            let attack = Attacked { text, status, queries: queries as u32, edits, remark, ..Attacked::default() };
            Scored { attack: Some(attack), probabilities, ..clean.clone() }
        });
        rows.collect()
    }

    /// For an attack with no search: gives every row its change, and scores those that differ.
    pub fn replay(&self, change: impl Fn(&Scored, &str) -> Result<Attacked>) -> Result<Vec<Scored>> {
        let changed = |(row, text)| Ok(Scored { attack: Some(change(row, text)?), ..Scored::clone(row) });
        let mut rows = self.rows.iter().zip(self.texts.iter().copied()).map(changed).collect::<Result<Vec<_>>>()?;
        let differs = |row: &Scored| row.text().trim() != row.example.text.trim() || !row.trigger().is_empty();
        let queries = rows.iter().filter(|row| differs(row)).map(Query::of).collect();
        let answers = self.target.scorer.score(queries, self.target.progress)?;
        rows.iter_mut().filter(|row| differs(row)).zip(answers).for_each(|(row, answer)| answer.put(row));
        for (row, clean) in rows.iter_mut().zip(self.rows) {
            let (status, queries) = (Status::of(clean.is_correct(), row.is_correct()), 1 + u32::from(differs(row)));
            row.attack.iter_mut().for_each(|attack| (attack.status, attack.queries) = (status, queries));
        }
        Ok(rows)
    }

    fn ticket(&self, row: usize, text: &str) -> Digest {
        let example = &self.rows[row].example;
        Digest::of(&json(&(self.target.scorer.depends_on_row().then_some(example.row), text, &example.others)))
    }

    /// It rises with every query, so that one long search does not look like a hang.
    fn share_done(&self) -> f64 {
        let share = |account: &Account| match (&account.outcome, self.target.max_queries) {
            (Some(_), _) => 1.0,
            (None, Some(most)) => account.queries as f64 / (most + 1) as f64,
            (None, None) => account.queries as f64 / (account.queries + TYPICAL_QUERIES) as f64,
        };
        self.accounts.iter().map(share).sum::<f64>() / self.accounts.len() as f64
    }
}
