//! What every search must do. Each module holds what is particular to one.

mod characters;
mod defences;
mod pwws;
mod rewrite;
mod textbugger;
mod uat;

use anyhow::Result;
use prefixlab_core::digest::Digest;
use prefixlab_core::random::stream;
use prefixlab_core::rows::{Attacked, Example, Remark, Scored, Status};
use prefixlab_core::values::{Count, Share};
use prefixlab_methods as attacks;
use prefixlab_methods::driver::{Oracle, attack};
use prefixlab_methods::pool::{Pool, Progress, Query, Victim};
use prefixlab_methods::substitutes::Synonyms;
use prefixlab_methods::words::{Draft, Layout, tokens};
use prefixlab_sweep::methods::{LookAlikes, Profile, Pwws, Viper};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::{cell::RefCell, collections::BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Pwws,
    PaperPwws,
    TextBugger,
    PaperTextBugger,
    Viper,
    Rewrite,
}

const KINDS: [Kind; 6] =
    [Kind::Pwws, Kind::PaperPwws, Kind::TextBugger, Kind::PaperTextBugger, Kind::Viper, Kind::Rewrite];

/// Gives class 0 the probability that a function of the text says, and counts what it is asked.
struct Mock<F> {
    p: F,
    calls: usize,
    texts: usize,
    /// What the search said of its progress.
    shares: Vec<f64>,
}

impl<F: Fn(&str) -> f32> Victim for Mock<F> {
    fn probabilities(&mut self, queries: &[Query], progress: Progress) -> Result<Vec<Vec<f32>>> {
        (self.calls, self.texts) = (self.calls + 1, self.texts + queries.len());
        progress(0.5)?;
        Ok(queries.iter().map(|query| (self.p)(&query.text)).map(|p| vec![p, 1.0 - p]).collect())
    }
}

fn search<F: Fn(&str) -> f32>(
    texts: &[&str],
    p: F,
    max_queries: Option<usize>,
    search: impl AsyncFn(&Oracle) -> attacks::pool::Outcome,
) -> (Vec<Scored>, Mock<F>) {
    let clean = texts.iter().zip(1..).map(|(text, row)| Scored {
        example: Example { row, label: 0, text: text.to_string(), others: Vec::new() },
        attack: None,
        probabilities: vec![p(text), 1.0 - p(text)],
        cut: false,
    });
    let (clean, shares) = (clean.collect::<Vec<_>>(), RefCell::new(Vec::new()));
    let mut victim = Mock { p, calls: 0, texts: 0, shares: Vec::new() };
    let progress = |share| {
        shares.borrow_mut().push(share);
        Ok(())
    };
    let rows = attack(&mut victim, Pool::new(&clean, max_queries, false), search, &progress).unwrap();
    (rows, Mock { shares: shares.into_inner(), ..victim })
}

fn run<F: Fn(&str) -> f32>(kind: Kind, texts: &[&str], p: F, max_queries: Option<usize>) -> (Vec<Scored>, Mock<F>) {
    let (synonyms, table) = (Synonyms::load(), attacks::look_alikes::table(LookAlikes::Eces));
    let pwws = |profile| Pwws { profile, placeholder: "[UNK]".into() };
    let viper = Viper { table: LookAlikes::Eces, probability: Share(0.3), generations: Count(120) };
    search(texts, p, max_queries, async |oracle| {
        let text = &oracle.example.text;
        match kind {
            Kind::Pwws => attacks::pwws::search(oracle, text, &synonyms, &pwws(Profile::Standard)).await,
            Kind::PaperPwws => attacks::pwws::search(oracle, text, &synonyms, &pwws(Profile::Paper)).await,
            Kind::TextBugger => attacks::textbugger::search(oracle, text, &synonyms, 1).await,
            Kind::PaperTextBugger => attacks::textbugger::search_as_in_the_paper(oracle, text, &synonyms, 1).await,
            Kind::Viper => attacks::viper::search(oracle, text, &table, viper, 1).await,
            Kind::Rewrite => {
                let rewrites = attacks::rewrite::rules::rewrites(text, &synonyms);
                attacks::rewrite::search(oracle, &rewrites.iter().map(String::as_str).collect::<Vec<_>>()).await
            }
        }
    })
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
    let distance = attacks::distance::between("a café is good .", " a cafe i s good .", Some(2));
    assert_eq!(
        (distance.words_changed, distance.edit_distance, distance.characters_changed),
        (2.0 / 5.0, 2, 2.0 / 16.0)
    );
    assert_eq!(attacks::distance::between("it is good .", "so it is fine .", None).words_changed, 2.0 / 4.0);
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
            prop_assert!(!edit.to.trim().is_empty(), "no word vanishes");
        }
    }
}
