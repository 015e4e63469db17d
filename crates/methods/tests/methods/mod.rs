//! What every search must do. Each module holds what is particular to one.

mod characters;
mod defences;
mod jobs;
mod mock;
mod pwws;
mod rewrite;
mod textbugger;
mod uat;

use crate::Progress;
use crate::attacks::{self, AnyAttack};
use crate::job::{Context, Worker};
use crate::scorer::{Answer, Query, Scorer};
use crate::search::driver::{Oracle, attack};
use crate::search::pool::{Outcome, Pool, Target};
use crate::text::words::{Draft, Layout, tokens};
use crate::text::{Profile, substitutes::Synonyms};
use anyhow::Result;
use prefixlab_core::digest::Digest;
use prefixlab_core::random::stream;
use prefixlab_core::rows::{Attacked, Example, Remark, Scored, Status};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use std::{cell::RefCell, collections::BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Pwws,
    PaperPwws,
    TextBugger,
    PaperTextBugger,
    Viper,
    Rewrite,
    DropWords,
}

const KINDS: [Kind; 7] =
    [Kind::Pwws, Kind::PaperPwws, Kind::TextBugger, Kind::PaperTextBugger, Kind::Viper, Kind::Rewrite, Kind::DropWords];

/// What a victim was asked.
#[derive(Default)]
struct Asked {
    calls: usize,
    texts: usize,
    /// What the search said of its progress.
    shares: Vec<f64>,
}

/// Gives class 0 the probability that a function of the text says.
struct Counting<F>(F, RefCell<Asked>);

impl<F: Fn(&str) -> f32> Scorer for Counting<F> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        self.1.borrow_mut().calls += 1;
        self.1.borrow_mut().texts += queries.len();
        progress(0.5)?;
        let all = queries.iter().map(|query| self.0(&query.texts[0]));
        Ok(all.map(|p| Answer { probabilities: vec![p, 1.0 - p], ..Answer::default() }).collect())
    }
}

fn with_pool(
    texts: &[&str],
    p: impl Fn(&str) -> f32,
    max_queries: Option<usize>,
    attacker: impl Fn(Pool) -> Result<Vec<Scored>>,
) -> (Vec<Scored>, Asked) {
    let clean = mock::examples(texts)
        .into_iter()
        .map(|it| Scored { probabilities: vec![p(&it.text), 1.0 - p(&it.text)], ..it.into() });
    let (clean, victim) = (Vec::from_iter(clean), Counting(p, RefCell::default()));
    let progress = |share| {
        victim.1.borrow_mut().shares.push(share);
        Ok(())
    };
    let rows = attacker(Pool::new(
        &clean,
        texts.into(),
        Target { scorer: &victim, max_queries, seed: 1, progress: &progress },
    ));
    (rows.unwrap(), victim.1.take())
}

fn search(
    texts: &[&str],
    p: impl Fn(&str) -> f32,
    max_queries: Option<usize>,
    search: impl AsyncFn(&Oracle) -> Outcome,
) -> (Vec<Scored>, Asked) {
    with_pool(texts, p, max_queries, |pool| attack(pool, &search))
}

fn run(kind: Kind, texts: &[&str], p: impl Fn(&str) -> f32, max_queries: Option<usize>) -> (Vec<Scored>, Asked) {
    let worker = mock::MockWorker::new(|_| 0.0);
    let settings = match kind {
        Kind::Pwws => json!({ "method": "pwws" }),
        Kind::PaperPwws => json!({ "method": "pwws", "profile": "paper" }),
        Kind::TextBugger => json!({ "method": "textbugger" }),
        Kind::PaperTextBugger => json!({ "method": "textbugger", "profile": "paper" }),
        Kind::Viper => json!({ "method": "viper" }),
        Kind::DropWords => json!({ "method": "drop-words", "most_words": 3 }),
        Kind::Rewrite => {
            let rules = json!({ "source": "rules", "filters": false });
            let rows = worker.put(&mock::examples(texts));
            let job = attacks::rewrite::candidates::WriteCandidates {
                rewriting: serde_json::from_value(rules).unwrap(),
                seed: 1,
                rows,
                given: None,
            };
            json!({ "method": "rewrite", "source": "rules", "filters": false, "candidates": [worker.run::<()>(&job).unwrap().0] })
        }
    };
    let (attack, stack) = (serde_json::from_value::<AnyAttack>(settings).unwrap(), worker.stack(json!([])));
    let (cx, victim) = (Context::new(&worker), worker.victim(&stack.victim).unwrap());
    with_pool(texts, p, max_queries, attack.load(&cx, &victim).unwrap())
}

fn outcome(row: &Scored) -> &Attacked {
    row.attack.as_ref().unwrap()
}

fn erratic(text: &str) -> f32 {
    0.45 + f32::from(Digest::of(text.as_bytes()).bytes()[0]) / 500.0
}

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

const SENTENCE: &str = "although the plot is thin , the quick brown foxes jumped over many sleepy watchdogs .";

#[test]
fn a_constant_victim_only_fails_or_skips_and_every_row_stays() {
    let texts = ["", " ", "a", "?!...", "🙂🙂🙂", "word", "zzyzx qwfp", SENTENCE];
    for (kind, (p, status)) in itertools::iproduct!(KINDS, [(0.9, Status::Failed), (0.2, Status::Skipped)]) {
        let (rows, _) = run(kind, &texts, |_| p, None);
        let kept = rows.iter().map(|row| (row.text(), outcome(row).status));
        assert_eq!(kept.collect::<Vec<_>>(), texts.map(|text| (text, status)), "{kind:?}");
        let nothing_to_change = (status == Status::Failed).then_some(Remark::NoCandidates);
        assert_eq!(outcome(&rows[1]).remark, nothing_to_change, "{kind:?}");
        assert_eq!(outcome(&rows[7]).remark, None);
    }
}

#[test]
fn the_queries_reported_are_those_that_the_victim_counts() {
    for kind in KINDS {
        let (rows, victim) = run(kind, &[SENTENCE], |_| 0.9, None);
        // PWWS's first step repeats a text that it has scored, which the pool remembers.
        let repeats = usize::from(matches!(kind, Kind::Pwws | Kind::PaperPwws));
        assert_eq!(outcome(&rows[0]).queries as usize, 1 + victim.texts + repeats, "{kind:?}");
    }
    assert_eq!(outcome(&run(Kind::Viper, &[SENTENCE], |_| 0.9, None).0[0]).queries, 121);
}

#[test]
fn a_query_budget_ends_the_search_and_is_recorded() {
    for (kind, budget) in itertools::iproduct!(KINDS, [1, 2, 4]) {
        let (rows, victim) = run(kind, &[SENTENCE], |_| 0.9, Some(budget));
        let Attacked { status, queries, remark, .. } = *outcome(&rows[0]);
        assert_eq!(
            (status, queries as usize, victim.texts, remark),
            (Status::Failed, budget, budget - 1, Some(Remark::OutOfQueries)),
            "{kind:?}"
        );
    }
}

#[test]
fn progress_moves_throughout_one_huge_search() {
    let (rows, victim) = run(Kind::Pwws, &[&"good run , ".repeat(150)], |_| 0.9, Some(3000));
    assert_eq!(outcome(&rows[0]).remark, Some(Remark::OutOfQueries));
    assert!(victim.shares.is_sorted() && (0.1..0.9).contains(&victim.shares[0]), "{:?}", victim.shares);
    assert_eq!((victim.calls, victim.shares.last()), (1, Some(&1.0)));
}

#[test]
fn distances_count_characters_and_tokens() {
    let distance = crate::text::distance::between("a café is good .", " a cafe i s good .", Some(2));
    assert_eq!(
        (distance.words_changed, distance.edit_distance, distance.characters_changed),
        (2.0 / 5.0, 2, 2.0 / 16.0)
    );
    assert_eq!(crate::text::distance::between("it is good .", "so it is fine .", None).words_changed, 2.0 / 4.0);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_search_keeps_its_promises_on_any_text(
        kind in proptest::sample::select(&KINDS[..]),
        text in "(\\PC{0,6} |[a-z]{1,9} |e\u{301}|好|İ|(good|It|is|but|if|,|n't) ){0,12}",
        neighbour in "[a-z ]{0,30}",
    ) {
        let (rows, _) = run(kind, &[&text], erratic, None);
        let found = outcome(&rows[0]);
        prop_assert_eq!(&run(kind, &[&text, &neighbour], erratic, None).0[0], &rows[0]);
        prop_assert_eq!(found.status == Status::Failed, erratic(&found.text) >= 0.5);
        prop_assert_eq!(rows[0].probabilities[0], erratic(&found.text));
        prop_assert!(found.status == Status::Success || found.text == text);
        for edit in &found.edits {
            prop_assert!(text.chars().skip(edit.at).collect::<String>().starts_with(&edit.from));
            prop_assert_eq!(edit.to.trim().is_empty(), kind == Kind::DropWords, "no word vanishes unless that is the attack");
        }
    }
}
