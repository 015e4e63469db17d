//! Runs many rows' searches side by side, and pools their queries into few calls of the victim.
//!
//! A search is an `async` function that awaits [`Oracle::ask`]. Nothing runs concurrently: the driver advances every
//! search to its next question, scores all the questions at once, and repeats.

use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_experiment::rows::{Attacked, Edit, Example, Scored, Status, argmax};
use prefixlab_experiment::{digest::Digest, plan::json};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::task::{Context, Poll, Waker};

/// Once a round's questions come to this, the other searches wait for the next. It bounds memory on long texts.
const ROUND_BYTES: usize = 4 << 20;

/// What is attacked: anything that gives class probabilities for texts, the same ones every time.
pub trait Victim {
    fn probabilities(&mut self, queries: &[Query]) -> Result<Vec<Vec<f32>>>;
}

#[derive(Debug)]
pub struct Query<'a> {
    pub text: String,
    /// The row's fields that attacks leave alone.
    pub others: &'a [String],
}

/// A misclassified text that a search has found.
pub struct Found {
    pub text: String,
    pub edits: Vec<Edit>,
}

#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The probability of the gold label.
    pub p: f32,
    pub fooled: bool,
}

#[derive(Default)]
struct Pool<'a> {
    asked: Vec<(Digest, Query<'a>)>,
    asked_bytes: usize,
    known: HashMap<Digest, Vec<f32>>,
}

impl Query<'_> {
    fn digest(&self) -> Digest {
        Digest::of(&json(&(&self.text, self.others)))
    }
}

/// One row's line to the victim.
pub struct Oracle<'p, 'a> {
    pub example: &'a Example,
    /// The verdict on the clean text, which is the row's first query.
    pub clean: Verdict,
    pool: &'p RefCell<Pool<'a>>,
    queries: Cell<usize>,
    max_queries: usize,
}

impl<'a> Oracle<'_, 'a> {
    /// The verdicts on `texts`, or on as many of the first ones as the query budget allows.
    pub async fn ask(&self, texts: impl IntoIterator<Item = String>) -> Vec<Verdict> {
        let mut queries = Vec::new();
        for query in texts.into_iter().take(self.remaining()).map(|text| self.query(text)) {
            let (digest, mut pool) = (query.digest(), self.pool.borrow_mut());
            pool.asked_bytes += query.text.len();
            pool.asked.push((digest, query));
            queries.push(digest);
        }
        self.queries.set(self.queries.get() + queries.len());
        std::future::poll_fn(|_| {
            let pool = self.pool.borrow();
            let verdicts = queries.iter().map(|query| Some(verdict(pool.known.get(query)?, self.example)));
            verdicts.collect::<Option<_>>().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub fn remaining(&self) -> usize {
        self.max_queries.saturating_sub(self.queries.get())
    }

    fn query(&self, text: String) -> Query<'a> {
        Query { text, others: &self.example.others }
    }

    /// The row as the search leaves it. Without a success it keeps the clean text.
    fn outcome(&self, clean: &Scored, found: Option<Found>) -> Scored {
        let status = match found {
            Some(_) => Status::Success,
            None if self.clean.fooled => Status::Skipped,
            None => Status::Failed,
        };
        let known = found
            .as_ref()
            .and_then(|found| self.pool.borrow().known.get(&self.query(found.text.clone()).digest()).cloned());
        let Found { text, edits } = found.unwrap_or(Found { text: clean.example.text.clone(), edits: Vec::new() });
        let attack = Attacked { text, trigger: Vec::new(), status, queries: self.queries.get() as u32, edits };
        Scored { attack: Some(attack), probabilities: known.unwrap_or(clean.probabilities.clone()), ..clean.clone() }
    }
}

fn verdict(probabilities: &[f32], example: &Example) -> Verdict {
    Verdict { p: probabilities[example.label], fooled: argmax(probabilities) != example.label }
}

/// Runs `search` on every row that the victim got right. `progress` hears how many rows are done.
pub fn attack(
    victim: &mut dyn Victim,
    rows: &[Scored],
    max_queries: Option<usize>,
    search: impl AsyncFn(&Oracle) -> Option<Found>,
    mut progress: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<Scored>> {
    let pool = RefCell::new(Pool::default());
    let oracles = rows.iter().map(|row| Oracle {
        example: &row.example,
        clean: verdict(&row.probabilities, &row.example),
        pool: &pool,
        queries: Cell::new(1),
        max_queries: max_queries.unwrap_or(usize::MAX),
    });
    let oracles = oracles.collect_vec();
    let attacked = oracles.iter().enumerate().filter(|(_, oracle)| !oracle.clean.fooled);
    let mut searches = attacked.map(|(index, oracle)| (index, Box::pin(search(oracle)))).collect_vec();
    let mut found = rows.iter().map(|_| None).collect_vec();

    while !searches.is_empty() {
        searches.retain_mut(|(index, search)| {
            if pool.borrow().asked_bytes > ROUND_BYTES {
                return true;
            }
            let poll = search.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            poll.map(|result| found[*index] = result).is_pending()
        });
        progress(rows.len() - searches.len())?;
        let Pool { asked, asked_bytes, known } = &mut *pool.borrow_mut();
        let new = asked.drain(..).filter(|(digest, _)| !known.contains_key(digest)).unique_by(|(digest, _)| *digest);
        let (digests, new): (Vec<_>, Vec<_>) = new.unzip();
        *asked_bytes = 0;
        if !new.is_empty() {
            let answers = victim.probabilities(&new)?;
            ensure!(answers.len() == new.len(), "the victim answered {} of {} queries", answers.len(), new.len());
            known.extend(digests.into_iter().zip(answers));
        }
    }
    Ok(oracles.iter().zip(rows).zip(found).map(|((oracle, row), found)| oracle.outcome(row, found)).collect())
}
