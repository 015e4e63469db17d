use super::*;
use crate::attacks::textbugger;
use crate::text::substitutes::Substitutes;
use prefixlab_data::vectors::WordVectors;

#[test]
fn the_one_word_that_matters_is_changed_first_and_alone() {
    let (rows, victim) = run(
        Kind::TextBugger,
        &["Café life ,  a truly superb film !"],
        |text| if text.contains("superb") { 0.9 } else { 0.1 },
        None,
    );
    let found = outcome(&rows[0]);
    assert_eq!((found.status, found.edits.len()), (Status::Success, 1));
    assert_eq!((found.edits[0].at, found.edits[0].from.as_str()), (21, "superb"));
    assert_eq!(found.text, format!("Café life ,  a truly {} film !", found.edits[0].to));
    assert_eq!(found.queries as usize, 1 + victim.texts);
    assert_eq!(rows[0].predicted(), 1);
}

#[test]
fn a_bug_that_fools_the_victim_counts_even_if_the_gold_label_gains() {
    struct ThreeClasses;
    impl Scorer for ThreeClasses {
        fn score(&self, queries: Vec<Query>, _: Progress) -> Result<Vec<Answer>> {
            Ok(vec![Answer { probabilities: vec![0.42, 0.5, 0.08], ..Answer::default() }; queries.len()])
        }
    }
    let clean = [Scored { probabilities: vec![0.4, 0.3, 0.3], ..mock::examples(&["superb"]).remove(0).into() }];
    let (synonyms, target) =
        (Synonyms::load(), Target { scorer: &ThreeClasses, max_queries: None, seed: 1, progress: &|_| Ok(()) });
    let search = async |oracle: &Oracle| textbugger::by_importance(oracle, &synonyms).await;
    let rows = attack(Pool::new(&clean, vec!["superb"], target), search).unwrap();
    assert_eq!(outcome(&rows[0]).status, Status::Success);
}

#[test]
fn rows_share_the_victims_calls_and_repeats_are_scored_once() {
    let (rows, victim) = run(Kind::TextBugger, &["the quick brown foxes jumped"; 40], |_| 0.9, None);
    assert_eq!(victim.calls, 1 + 5);
    assert!(rows.iter().map(|row| outcome(row).queries as usize).sum::<usize>() > 3 * victim.texts);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn textbugger_keeps_its_promises_on_any_text(text in "(\\PC{0,6} |[a-z]{1,9} |e\u{301}|好){0,12}", neighbour in "[a-z ]{0,30}") {
        let (rows, _) = run(Kind::TextBugger, &[&text], erratic, None);
        let found = outcome(&rows[0]);
        prop_assert_eq!(&run(Kind::TextBugger, &[&text, &neighbour], erratic, None).0[0], &rows[0]);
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
        let mut bugs = textbugger::bugs(&word, &[], Profile::Standard, &mut stream(seed, "test", &[]));
        bugs.retain(|bug| *bug != word);
        prop_assert_eq!(bugs.is_empty(), word.chars().count() <= 2);
        prop_assert_eq!(bugs.iter().any(|bug| bug.contains(' ')), (3..=5).contains(&word.chars().count()));
        for bug in bugs {
            prop_assert_eq!(strsim::osa_distance(&bug, &word), 1);
            prop_assert_eq!((bug.chars().next(), bug.chars().last()), (word.chars().next(), word.chars().last()));
        }
    }
}

#[test]
fn word_vectors_give_the_one_nearest_word_within_reach() {
    let vectors = WordVectors::parse("good 1 0\nfine 1 0.3\nnice 1 0.2\nbad -1 0\n").unwrap();
    assert_eq!(vectors.candidates(&["good"], 0), ["nice"]);
    assert!(vectors.candidates(&["bad"], 0).is_empty() && vectors.candidates(&["Good"], 0).is_empty());
}

#[test]
fn rebuilding_changes_spacing_and_case() {
    let rebuilt = |text| Draft::new(text, Layout::Rebuilt { lower_case: false }).text();
    assert_eq!(rebuilt("it 's just filler ."), "It ' s just filler.");
    assert_eq!(rebuilt("NASA wins!  so, DO we ?! dogs '. end"), "Nasa wins! So , DO we?! Dogs'. end");
}

#[test]
fn the_papers_search_edits_every_occurrence_and_keeps_a_bug_that_helps_the_victim() {
    // Every bug of `weird` raises the gold label's probability, and `weird` always has all five.
    let p = |text: &str| match (text.contains("weird"), text.contains("superb")) {
        (_, false) => 0.1,
        (true, _) => 0.6,
        (false, _) => 0.9,
    };
    let (rows, _) = run(Kind::PaperTextBugger, &["a weird superb , weird superb ."; 20], p, None);
    let edited = |row, word| outcome(row).edits.iter().filter(|edit| edit.from == word).count();
    assert!(rows.iter().all(|row| edited(row, "superb") == 2));
    assert_eq!(
        rows.iter().map(|row| edited(row, "weird")).collect::<BTreeSet<_>>(),
        BTreeSet::from([0, 2]),
        "the order is random"
    );
}

#[test]
fn a_text_that_rebuilding_alone_gets_wrong_is_marked() {
    for kind in [Kind::PaperTextBugger, Kind::PaperPwws] {
        let (rows, _) = run(kind, &["a fine film ."], |text| if text.ends_with(" .") { 0.9 } else { 0.1 }, None);
        let found = outcome(&rows[0]);
        assert_eq!(
            (found.text.as_str(), found.status, found.remark, found.queries),
            ("A fine film.", Status::Success, Some(Remark::FormatOnly), 2)
        );
    }
}
