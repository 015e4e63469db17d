use super::*;
use crate::defences::encodings::{Clusters, clusters, typo_ball};
use crate::defences::normalise::{without_accents, without_look_alikes};
use crate::defences::spellcheck::{Backoff, Corrector};
use crate::defences::{simplify::simplified, verify};
use crate::text::vocabulary::{Vocabulary, count_words};

const TRAINING: &str = "the movie , the Movie is a good film , good from form farm . a bad bad bed";

fn vocabulary(text: &str) -> Vocabulary {
    Vocabulary::new(count_words([text].into_iter(), Vec::new()))
}

fn encodings(text: &str) -> Clusters {
    Clusters::new(vocabulary(text), clusters(&vocabulary(text).counts))
}

#[test]
fn typo_balls_have_the_sizes_of_the_original() {
    assert_eq!(["a", "at", "cat", "film"].map(|word| typo_ball(word).len()), [1, 27, 78, 130]);
}

#[test]
fn a_cluster_is_known_by_its_commonest_word() {
    assert_eq!(encodings(TRAINING).encode("The bed mvoie, zebra!"), "the bad movie, _!");
}

#[test]
fn the_corrector_mends_typos_splits_and_accents_and_leaves_known_words() {
    let [pass, neutral] =
        [Backoff::Pass, Backoff::Neutral].map(|backoff| Corrector::new(vocabulary(TRAINING), backoff));
    for typo in ["mvoie", "mov ie", "môvîe", "movi", "m0vie"] {
        assert_eq!(pass.correct(&without_accents(typo)), "movie");
    }
    assert_eq!(pass.correct(TRAINING), TRAINING);
    let seen = vocabulary("and and care care 2nd café");
    assert_eq!(Corrector::new(seen, Backoff::Pass).correct("2nd cafe"), "2nd cafe");
    assert_eq!(pass.correct("M0vie of 1999: zxqra"), "Movie of 1999: zxqra");
    assert_eq!(neutral.correct("M0vie of 1999: zxqra"), "Movie of 1999: a");
}

#[test]
fn only_latin_letters_lose_their_marks() {
    assert_eq!(without_accents("naïve cafe\u{301}\u{323} ﬁlm"), "naive cafe film");
    for text in ["किताब अच्छी है", "ガイド", "хороший", "좋은 영화"] {
        assert_eq!(without_accents(text), text);
    }
}

#[test]
fn look_alikes_turn_latin_and_other_scripts_stay() {
    assert_eq!(without_look_alikes("a g\u{43e}\u{43e}d ƒílm, 很好"), "a good film, 很好");
    assert_eq!(without_look_alikes("ĝŕéáţ"), "great");
    assert_eq!(without_look_alikes("оса"), "оса");
}

#[test]
fn a_rare_word_gives_way_to_a_common_synonym() {
    let (vocabulary, synonyms) = (vocabulary(&format!("{TRAINING} better better ever ever")), Synonyms::load());
    assert_eq!(simplified("the flick is a good film", &vocabulary, &synonyms, 2), "the movie is a good movie");
    for text in ["it was broken", "Flick was never there"] {
        assert_eq!(simplified(text, &vocabulary, &synonyms, 2), text);
    }
}

#[test]
fn verification_asks_about_every_text_or_none() {
    assert_eq!([0, 1, 2, usize::MAX].map(|radius| verify::count([2, 0, 3], radius)), [1, 6, 12, 12]);
    let verdict = |p: fn(&str) -> f32, sizes: [usize; 2], radius| {
        let alternatives = sizes.map(|size| (0..size).map(|word| format!("w{word}")).collect::<Vec<_>>());
        let (rows, victim) =
            search(&["a b"], p, None, async |oracle| verify::try_all(oracle, alternatives.to_vec(), radius).await);
        (rows[0].text().to_string(), outcome(&rows[0]).remark, victim.texts)
    };
    let fooled_by_both = |text: &str| if text == "w1 w2" { 0.1 } else { 0.9 };
    assert_eq!(verdict(fooled_by_both, [2, 3], 1), ("a b".into(), None, 5));
    assert_eq!(verdict(fooled_by_both, [2, 3], 2), ("w1 w2".into(), None, 11));
    assert_eq!(verdict(fooled_by_both, [100, 100], 2), ("a b".into(), Some(Remark::Undecided), 0));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..seeded() })]

    #[test]
    fn no_typo_of_a_known_word_changes_its_encoding(training in "([a-c]{1,5} ){1,12}", other in "\\PC{0,20}") {
        let encodings = encodings(&training);
        for word in training.split_whitespace() {
            prop_assert!(typo_ball(word).iter().all(|typo| encodings.word(typo) == encodings.word(word)), "{}", word);
        }
        let once = encodings.encode(&format!("{training}{other}"));
        prop_assert_eq!(encodings.encode(&once), once);
    }
}
