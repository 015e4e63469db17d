use super::*;
use crate::text::substitutes::Substitutes;
use crate::text::wordnet::{PartOfSpeech, WordNet};

#[test]
fn synonyms_follow_part_of_speech_base_form_and_capital() {
    assert_eq!(Synonyms::load().candidates(&["a", "movie"], 1), ["film", "flick", "pic", "picture"]);
    assert_eq!(Synonyms::load().candidates(&["Movies", "are", "fun"], 0), ["Film", "Flick", "Movie", "Pic", "Picture"]);
    assert!(Synonyms::load().candidates(&["it", "is", "just", "fine"], 2).is_empty());
    assert!(WordNet::embedded().synonyms("ran", PartOfSpeech::Verb).contains("operate"));
    assert!(WordNet::embedded().synonyms("movie", PartOfSpeech::Verb).is_empty());
}

#[test]
fn the_papers_candidates_hold_cut_phrases_and_first_letters() {
    let candidates = Synonyms::load().of_each(&["the", "movie", "is", "a", "."], Profile::Paper);
    let movie = ["film", "flick", "motion", "motion-picture", "moving", "moving-picture", "pic", "picture"];
    assert_eq!(candidates, [&["t"][..], &movie, &[], &[], &[]]);
}

#[test]
fn the_one_word_that_matters_is_changed_first_and_alone() {
    let (rows, _) =
        run(Kind::Pwws, &["The  movie was a movie ?"], |text| if text.contains("  movie") { 0.9 } else { 0.1 }, None);
    // The clean text, two placeholders, four candidates for each, and one step.
    assert_eq!((rows[0].text(), outcome(&rows[0]).queries), ("The  film was a movie ?", 1 + 2 + 8 + 1));
}

#[test]
fn saliency_weighs_on_the_order() {
    // Changing the first word does a little more, but the second is far more salient: e^0.8 × 0.25 against 0.3.
    let p = |text: &str| match (text.starts_with("a movie"), text.ends_with("a movie"), text.ends_with("[UNK]")) {
        (_, _, true) => 0.1,
        (true, true, _) => 0.9,
        (false, true, _) => {
            if text.contains("[UNK]") {
                0.9
            } else {
                0.6
            }
        }
        (true, false, _) => 0.65,
        (false, false, _) => 0.2,
    };
    let (rows, _) = run(Kind::Pwws, &["a movie or a movie"], p, None);
    assert_eq!(outcome(&rows[0]).edits.iter().map(|edit| edit.at).collect::<Vec<_>>(), [13, 2]);
}

#[test]
fn a_success_seen_before_the_budget_ends_counts() {
    let (rows, _) =
        run(Kind::Pwws, &["a movie or a movie"], |text| if text.contains("flick") { 0.1 } else { 0.9 }, Some(5));
    assert_eq!((rows[0].text(), outcome(&rows[0]).queries), ("a flick or a movie", 5));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_edit_is_a_candidate_and_the_last_is_needed(text in "((movie|Great|ran|the|quickly|é|,) ){0,9}") {
        let found = outcome(&run(Kind::Pwws, &[&text], erratic, None).0[0]).clone();
        let mut letters = text.chars().map(String::from).collect::<Vec<_>>();
        let candidates = Synonyms::load().of_text(&text);
        for edit in &found.edits {
            prop_assert!(erratic(&letters.concat()) >= 0.5);
            let position = text.chars().take(edit.at).filter(|&c| c == ' ').count();
            prop_assert!(candidates[position].contains(&edit.to));
            letters[edit.at..][..edit.from.chars().count()].fill(String::new());
            letters[edit.at] = edit.to.clone();
        }
        prop_assert_eq!(letters.concat(), found.text);
    }
}
