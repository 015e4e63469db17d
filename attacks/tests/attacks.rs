use anyhow::Result;
use prefixlab_attacks::driver::{Query, Victim, attack};
use prefixlab_attacks::substitutes::{Substitutes, Synonyms};
use prefixlab_attacks::textbugger;
use prefixlab_attacks::uat::{DevScore, Search, Trigger, WhiteBox};
use prefixlab_attacks::wordnet::{PartOfSpeech, WordNet};
use prefixlab_experiment::methods::TriggerSearch;
use prefixlab_experiment::rows::{Attacked, Example, Scored, Status};
use prefixlab_experiment::vectors::WordVectors;
use prefixlab_experiment::{digest::Digest, random::stream};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Gives class 0 the probability that a function of the text says, and counts what it is asked.
struct Mock<F> {
    p: F,
    calls: usize,
    texts: usize,
}

impl<F: Fn(&str) -> f32> Victim for Mock<F> {
    fn probabilities(&mut self, queries: &[Query]) -> Result<Vec<Vec<f32>>> {
        self.calls += 1;
        self.texts += queries.len();
        Ok(queries.iter().map(|query| (self.p)(&query.text)).map(|p| vec![p, 1.0 - p]).collect())
    }
}

fn bug<F: Fn(&str) -> f32>(texts: &[&str], p: F, max_queries: Option<usize>) -> (Vec<Scored>, Mock<F>) {
    let clean = texts.iter().zip(1..).map(|(text, row)| Scored {
        example: Example { row, label: 0, text: text.to_string(), others: Vec::new() },
        attack: None,
        probabilities: vec![p(text), 1.0 - p(text)],
        cut: false,
    });
    let (clean, mut victim) = (clean.collect::<Vec<_>>(), Mock { p, calls: 0, texts: 0 });
    let rows = attack(
        &mut victim,
        &clean,
        max_queries,
        async |oracle| textbugger::search(oracle, &oracle.example.text, &Synonyms::load(), 1).await,
        |_| Ok(()),
    );
    (rows.unwrap(), victim)
}

fn outcome(row: &Scored) -> &Attacked {
    row.attack.as_ref().unwrap()
}

fn erratic(text: &str) -> f32 {
    0.45 + f32::from(Digest::of(text.as_bytes()).bytes()[0]) / 500.0
}

#[test]
fn the_one_word_that_matters_is_changed_first_and_alone() {
    let (rows, victim) =
        bug(&["Café life ,  a truly superb film !"], |text| if text.contains("superb") { 0.9 } else { 0.1 }, None);
    let found = outcome(&rows[0]);
    assert_eq!((found.status, found.edits.len()), (Status::Success, 1));
    assert_eq!((found.edits[0].at, found.edits[0].from.as_str()), (21, "superb"));
    assert_eq!(found.text, format!("Café life ,  a truly {} film !", found.edits[0].to));
    assert_eq!(found.queries as usize, 1 + victim.texts);
    assert_eq!(rows[0].predicted(), 1);
}

#[test]
fn a_constant_victim_only_fails_or_skips_and_every_row_stays() {
    let texts = ["", "a", "?!...", "🙂🙂🙂", "word", "a long and winding story"];
    for (p, status) in [(0.9, Status::Failed), (0.2, Status::Skipped)] {
        let (rows, victim) = bug(&texts, |_| p, None);
        assert_eq!(
            rows.iter().map(|row| (row.text(), outcome(row).status)).collect::<Vec<_>>(),
            texts.map(|text| (text, status))
        );
        assert_eq!(rows.iter().map(|row| outcome(row).queries as usize).sum::<usize>(), texts.len() + victim.texts);
    }
}

#[test]
fn rows_share_the_victims_calls_and_repeats_are_scored_once() {
    let (rows, victim) = bug(&["the quick brown foxes jumped"; 40], |_| 0.9, None);
    assert_eq!(victim.calls, 1 + 5);
    assert!(rows.iter().map(|row| outcome(row).queries as usize).sum::<usize>() > 3 * victim.texts);
}

#[test]
fn a_query_budget_ends_the_search() {
    for budget in [1, 4, 9] {
        let (rows, victim) = bug(&["the quick brown foxes jumped"], |_| 0.9, Some(budget));
        assert_eq!(
            (outcome(&rows[0]).status, outcome(&rows[0]).queries as usize, victim.texts),
            (Status::Failed, budget, budget - 1)
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn textbugger_keeps_its_promises_on_any_text(text in "(\\PC{0,6} |[a-z]{1,9} |e\u{301}|好){0,12}", neighbour in "[a-z ]{0,30}") {
        let (rows, _) = bug(&[&text], erratic, None);
        let found = outcome(&rows[0]);
        prop_assert_eq!(&bug(&[&text, &neighbour], erratic, None).0[0], &rows[0]);
        prop_assert_eq!(found.status == Status::Failed, erratic(&found.text) >= 0.5);

        // Replaying the edits gives the kept text, and the probability falls with each.
        let (mut letters, mut p): (Vec<String>, _) = (text.chars().map(String::from).collect(), erratic(&text));
        for edit in &found.edits {
            let word = &mut letters[edit.at..][..edit.from.chars().count()];
            prop_assert!(word.concat() == edit.from && word.len() >= 3);
            word.fill(String::new());
            word[0] = edit.to.clone();
            prop_assert!(erratic(&letters.concat()) < p);
            p = erratic(&letters.concat());
        }
        prop_assert_eq!(&letters.concat(), &found.text);
    }

    #[test]
    fn misspellings_are_one_edit_away_and_keep_both_ends(word in "[A-Zé]{1,9}", seed in 0u64..1000) {
        let bugs = textbugger::bugs(&word, &[], &mut stream(seed, "test", &[]));
        prop_assert_eq!(bugs.is_empty(), word.chars().count() <= 2);
        prop_assert_eq!(bugs.iter().any(|bug| bug.contains(' ')), (3..=5).contains(&word.chars().count()));
        for bug in bugs {
            prop_assert_eq!(strsim::osa_distance(&bug, &word), 1);
            prop_assert_eq!((bug.chars().next(), bug.chars().last()), (word.chars().next(), word.chars().last()));
        }
    }
}

#[test]
fn synonyms_follow_part_of_speech_base_form_and_capital() {
    assert_eq!(Synonyms::load().candidates(&["a", "movie"], 1), ["film", "flick", "pic", "picture"]);
    assert_eq!(Synonyms::load().candidates(&["Movies", "are", "fun"], 0), ["Film", "Flick", "Movie", "Pic", "Picture"]);
    assert!(Synonyms::load().candidates(&["it", "is", "just", "fine"], 2).is_empty());
    assert!(WordNet::embedded().synonyms("ran", PartOfSpeech::Verb).contains("operate"));
    assert!(WordNet::embedded().synonyms("movie", PartOfSpeech::Verb).is_empty());
}

#[test]
fn word_vectors_give_the_one_nearest_word_within_reach() {
    let vectors = WordVectors::parse("good 1 0\nfine 1 0.3\nnice 1 0.2\nbad -1 0\n").unwrap();
    assert_eq!(vectors.candidates(&["good"], 0), ["nice"]);
    assert!(vectors.candidates(&["bad"], 0).is_empty() && vectors.candidates(&["Good"], 0).is_empty());
}

/// A victim whose loss is a sum over positions, and whose gradient may mislead.
struct Linear {
    weights: Vec<Vec<f32>>,
    honest: bool,
}

impl Linear {
    fn new(honest: bool) -> Linear {
        let weight =
            |position: u8, token: u8| f32::from(Digest::of(&[position, token]).bytes()[0]) + f32::from(token) / 100.0;
        Linear {
            weights: (0..3).map(|position| (0..50).map(|token| weight(position, token)).collect()).collect(),
            honest,
        }
    }

    fn loss(&self, trigger: &[u32]) -> f32 {
        trigger.iter().zip(&self.weights).map(|(&token, weights)| weights[token as usize]).sum()
    }
}

impl WhiteBox for Linear {
    fn losses(&mut self, triggers: &[Trigger], _: &[usize]) -> Result<Vec<f32>> {
        Ok(triggers.iter().map(|trigger| self.loss(trigger)).collect())
    }

    fn gains(&mut self, _: &[u32], _: &[usize]) -> Result<Vec<Vec<f32>>> {
        Ok(self
            .weights
            .iter()
            .map(|row| row.iter().map(|&weight| if self.honest { weight } else { -weight }).collect())
            .collect())
    }

    fn on_dev(&mut self, triggers: &[Trigger]) -> Result<Vec<DevScore>> {
        Ok(triggers.iter().map(|trigger| DevScore { accuracy: 0.5, loss: self.loss(trigger) }).collect())
    }
}

fn search_settings() -> TriggerSearch {
    TriggerSearch { length: 3, candidates: 1, beam: 2, epochs: 5, batch: 32, rows: 64, ban: Vec::new() }
}

#[test]
fn hotflip_finds_the_best_allowed_trigger_of_a_linear_victim() {
    let mut victim = Linear::new(true);
    let brute_force = |victim: &Linear, allowed: &[u32]| -> Trigger {
        let all = itertools::iproduct!(allowed, allowed, allowed).map(|(a, b, c)| vec![*a, *b, *c]);
        all.max_by(|a, b| victim.loss(a).total_cmp(&victim.loss(b))).unwrap()
    };
    let banned = brute_force(&victim, &Vec::from_iter(0..50));
    let allowed: Vec<u32> = (0..50).filter(|token| !banned.contains(token)).collect();
    let mut last_progress = 0.0;
    let search = Search { settings: &search_settings(), initial_token: banned[0], allowed: &allowed, seed: 1 };
    let found = search.run(&mut victim, 64, |share| {
        last_progress = share;
        Ok(())
    });
    assert_eq!(found.unwrap(), brute_force(&victim, &allowed));
    assert_eq!(last_progress, 2.0 / 5.0, "the second epoch brings no gain and is the last");
}

#[test]
fn the_best_loss_never_falls_even_when_the_gradient_misleads() {
    let (mut victim, allowed) = (Linear::new(false), Vec::from_iter(0..50));
    let search = Search { settings: &search_settings(), initial_token: 7, allowed: &allowed, seed: 1 };
    assert_eq!(search.improve(&mut victim, vec![vec![7; 3]], &[0]).unwrap()[0], [7; 3]);
}
