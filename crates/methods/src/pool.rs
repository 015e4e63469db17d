//! The queries of many rows: counted against each row's budget, scored together, and never scored twice.

use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::json;
use prefixlab_core::rows::{Attacked, Edit, Remark, Scored, Status};
use std::collections::HashMap;

/// A row with no budget counts as half done after this many queries. Only the progress bar depends on it.
const TYPICAL_QUERIES: usize = 100;

/// Hears the share of some work that is done. An error stops the work.
pub type Progress<'a> = &'a dyn Fn(f64) -> Result<()>;

/// What is attacked: anything that gives class probabilities for texts, the same ones every time.
pub trait Victim {
    fn probabilities(&mut self, queries: &[Query], progress: Progress) -> Result<Vec<Vec<f32>>>;

    /// Whether the same text may get another answer in another row.
    fn depends_on_row(&self) -> bool {
        false
    }
}

#[derive(Debug)]
pub struct Query<'a> {
    /// The row that asks. It is 0 for a victim to which that makes no difference.
    pub row: u32,
    pub text: String,
    /// The row's fields that attacks leave alone.
    pub others: &'a [String],
}

impl Query<'_> {
    fn digest(&self) -> Digest {
        Digest::of(&json(&(self.row, &self.text, self.others)))
    }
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
    accounts: Vec<Account>,
    max_queries: Option<usize>,
    depends_on_row: bool,
    waiting: Vec<(Digest, Query<'a>)>,
    pub waiting_bytes: usize,
    known: HashMap<Digest, Vec<f32>>,
    reported_share: f64,
}

impl<'a> Pool<'a> {
    pub fn new(rows: &'a [Scored], max_queries: Option<usize>, depends_on_row: bool) -> Pool<'a> {
        let account = |row: &Scored| Account {
            queries: 1,
            was_refused: false,
            outcome: (!row.is_correct()).then_some(Outcome::Failed),
        };
        let (accounts, known) = (rows.iter().map(account).collect(), HashMap::new());
        Pool {
            rows,
            accounts,
            max_queries,
            depends_on_row,
            waiting: Vec::new(),
            waiting_bytes: 0,
            known,
            reported_share: 0.0,
        }
    }

    /// The rows that are still being searched.
    pub fn open_rows(&self) -> Vec<usize> {
        self.accounts.iter().positions(|account| account.outcome.is_none()).collect()
    }

    /// Queues a query and gives the ticket for its answer, unless the row's budget is spent.
    pub fn ask(&mut self, row: usize, text: String) -> Option<Digest> {
        let (query, account) = (self.query(row, text), &mut self.accounts[row]);
        account.was_refused = self.max_queries.is_some_and(|most| account.queries >= most);
        if account.was_refused {
            return None;
        }
        account.queries += 1;
        let ticket = query.digest();
        self.waiting_bytes += query.text.len();
        self.waiting.push((ticket, query));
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
        self.answer(self.query(row, text.into()).digest())
    }

    /// Scores what is queued, in one call of the victim.
    pub fn score(&mut self, victim: &mut dyn Victim, progress: Progress) -> Result<()> {
        let (before, after) = (self.reported_share, self.share_done());
        let new = self.waiting.drain(..).filter(|(ticket, _)| !self.known.contains_key(ticket));
        let (tickets, queries): (Vec<_>, Vec<_>) = new.unique_by(|(ticket, _)| *ticket).unzip();
        if !queries.is_empty() {
            let answers = victim.probabilities(&queries, &|part| progress(before + part * (after - before)))?;
            ensure!(
                answers.len() == queries.len(),
                "the victim answered {} of {} queries",
                answers.len(),
                queries.len()
            );
            self.known.extend(tickets.into_iter().zip(answers));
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
            let attack = Attacked {
                text,
                trigger: Vec::new(),
                position: Default::default(),
                status,
                queries: queries as u32,
                edits,
                remark,
            };
            Scored { attack: Some(attack), probabilities, ..clean.clone() }
        });
        rows.collect()
    }

    fn query(&self, row: usize, text: String) -> Query<'a> {
        let example = &self.rows[row].example;
        Query { row: if self.depends_on_row { example.row } else { 0 }, text, others: &example.others }
    }

    /// It rises with every query, so that one long search does not look like a hang.
    fn share_done(&self) -> f64 {
        let share = |account: &Account| match (&account.outcome, self.max_queries) {
            (Some(_), _) => 1.0,
            (None, Some(most)) => account.queries as f64 / (most + 1) as f64,
            (None, None) => account.queries as f64 / (account.queries + TYPICAL_QUERIES) as f64,
        };
        self.accounts.iter().map(share).sum::<f64>() / self.accounts.len() as f64
    }
}
