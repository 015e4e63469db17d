//! Runs many rows' searches side by side, so that their queries share calls of the victim.
//!
//! A search is an `async` function that awaits [`Oracle::ask`]. Nothing runs concurrently: the driver advances every
//! search to its next question, scores all the questions at once, and repeats.

use super::pool::{Outcome, Pool};
use crate::text::words::Draft;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::random::{Stream, stream};
use prefixlab_core::rows::{Example, Scored, argmax};
use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};

/// Once a round's questions come to this, the other searches wait for the next. It bounds memory on long texts.
const ROUND_BYTES: usize = 4 << 20;
/// A search that asks only what is known still pauses so often, or it could neither report nor be stopped.
const ASKS_BETWEEN_PAUSES: u64 = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The probability of the gold label.
    pub p: f32,
    pub fooled: bool,
}

/// One row's line to the victim.
pub struct Oracle<'p, 'a> {
    pub example: &'a Example,
    /// The part of its text that the victim reads.
    pub text: &'a str,
    /// The row's place among those attacked together.
    index: usize,
    /// The verdict on the clean text, which is the row's first query.
    pub clean: Verdict,
    pool: &'p RefCell<Pool<'a>>,
    asks: Cell<u64>,
}

impl Oracle<'_, '_> {
    /// The verdicts on `texts`, or on as many of the first ones as the query budget allows.
    pub async fn ask(&self, texts: impl IntoIterator<Item = String>) -> Vec<Verdict> {
        let tickets = texts.into_iter().map_while(|text| self.pool.borrow_mut().ask(self.index, text)).collect_vec();
        self.asks.update(|asks| asks + 1);
        let mut must_pause = self.asks.get().is_multiple_of(ASKS_BETWEEN_PAUSES);
        std::future::poll_fn(|_| {
            if std::mem::take(&mut must_pause) {
                return Poll::Pending;
            }
            let pool = self.pool.borrow();
            let verdicts = tickets.iter().map(|&ticket| Some(verdict(pool.answer(ticket)?, self.example)));
            verdicts.collect::<Option<_>>().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// `None` once the budget is spent.
    pub async fn ask_one(&self, text: &str) -> Option<Verdict> {
        self.ask([text.into()]).await.pop()
    }

    /// The row's own random numbers, under the sweep's seed.
    pub fn random(&self, purpose: &str) -> Stream {
        stream(self.pool.borrow().target.seed, purpose, &[self.example.row.into()])
    }

    /// Whether the budget has turned a query away.
    pub fn is_out_of_queries(&self) -> bool {
        self.pool.borrow().was_refused(self.index)
    }
}

fn verdict(probabilities: &[f32], example: &Example) -> Verdict {
    Verdict { p: probabilities[example.label], fooled: argmax(probabilities) != example.label }
}

/// Runs `search` on every row that the victim got right.
pub fn attack(pool: Pool, search: impl AsyncFn(&Oracle) -> Outcome) -> Result<Vec<Scored>> {
    let (rows, open, pool) = (pool.rows, pool.open_rows(), RefCell::new(pool));
    let oracles = open.into_iter().map(|index| {
        let Scored { example, probabilities, .. } = &rows[index];
        let text = pool.borrow().texts[index];
        Oracle { example, text, index, clean: verdict(probabilities, example), pool: &pool, asks: Cell::new(0) }
    });
    let oracles = oracles.collect_vec();
    let mut searches = oracles.iter().map(|oracle| (oracle.index, Box::pin(search(oracle)))).collect_vec();

    while !searches.is_empty() {
        searches.retain_mut(|(index, search)| {
            if pool.borrow().waiting_bytes > ROUND_BYTES {
                return true;
            }
            let poll = search.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            poll.map(|outcome| pool.borrow_mut().close(*index, outcome)).is_pending()
        });
        pool.borrow_mut().score()?;
    }
    drop(searches);
    Ok(pool.into_inner().into_rows())
}

/// What a search makes of its draft.
impl Draft<'_> {
    pub fn fooled(&self) -> Outcome {
        Outcome::Fooled { text: self.text(), edits: self.edits() }
    }

    /// The verdict from which a search starts, or its outcome if it need not. A rebuilt text costs one more query.
    pub async fn start(&self, oracle: &Oracle<'_, '_>) -> Result<Verdict, Outcome> {
        if !self.is_rebuilt() {
            return Ok(oracle.clean);
        }
        match oracle.ask_one(&self.text()).await {
            Some(verdict) if verdict.fooled => Err(Outcome::FooledByFormat(self.text())),
            verdict => verdict.ok_or(Outcome::Failed),
        }
    }
}
