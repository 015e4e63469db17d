use super::*;
use crate::attacks::rewrite::{self, filters, prompts, rules};
use prefixlab_core::records::Rejection;

#[test]
fn each_rule_gives_the_sentence_that_a_grammar_would() {
    let tagger = Synonyms::load();
    for (text, expected) in [
        ("If the plot fails, the actors save it.", "The actors save it, if the plot fails."),
        ("it is fun because the cast is good .", "because the cast is good , it is fun ."),
        ("In the end, I was bored.", "I was bored, in the end."),
        ("The film drags during its second hour.", "During its second hour, the film drags."),
        ("the plot is thin , and the jokes are old .", "the jokes are old , and the plot is thin ."),
        ("Go now. It is slow, but it rewards patience!", "Go now. Although it is slow, it rewards patience!"),
        ("Sadly, Paris is dull.", "Paris is dull, sadly."),
        ("the film is ultimately empty .", "ultimately , the film is empty ."),
        ("it 's fun and does n't drag , i ca n't lie", "it is fun and does not drag , i cannot lie"),
        ("It is not what it is.", "It isn't what it is."),
        ("The film is fine.", "The fact is that the film is fine."),
        ("a triumph .", "simply put , a triumph ."),
    ] {
        let rewrites = rules::rewrites(text, &tagger);
        assert!(rewrites.iter().any(|rewrite| rewrite == expected), "{text}: {rewrites:#?}");
        assert!(rewrites.iter().all(|rewrite| filters::by_words(text, rewrite).is_none()), "{rewrites:#?}");
    }
    for text in ["cats and the dogs", "funny , but thin .", "why watch it if it seems dull ?"] {
        assert!(
            rules::rewrites(text, &tagger).iter().all(|rewrite| rewrite.ends_with(text)),
            "{text} has no clause to move"
        );
    }
}

#[test]
fn rewrites_that_change_the_meaning_are_rejected() {
    for (clean, candidate, expected) in [
        ("it is good", "it is not good", Some(Rejection::Negation)),
        ("it is n't good", "It’s never good", None),
        ("it isn’t good", "it is good", Some(Rejection::Negation)),
        ("it is good", "it is bad", Some(Rejection::Antonym)),
        ("she loves it", "she hated it", Some(Rejection::Antonym)),
        ("a nonvegan meal", "a vegan meal", Some(Rejection::Antonym)),
        ("good and bad", "bad and good", None),
        ("3 of 10", "3 of 100", Some(Rejection::Number)),
        ("a knot in 3 nights", "3 nights with a knot", None),
    ] {
        assert_eq!(filters::by_words(clean, candidate), expected, "{clean} / {candidate}");
    }
    let candidates = ["It is good!", "", "fine", "it seems good", "It seems,good", "it is a very very very good one"];
    let (repeat, length) = (Some(Rejection::Repeat), Some(Rejection::Length));
    let judged = |check_length| {
        filters::by_form("it is good .", candidates.map(String::from).into(), check_length).into_iter().map(|it| it.1)
    };
    assert!(judged(true).eq([repeat, repeat, length, None, repeat, length]));
    assert!(judged(false).eq([repeat, repeat, None, None, repeat, None]));
}

#[test]
fn the_first_rewrite_that_fools_wins() {
    let rewrites = ["1", "2", "3", "4", "5", "6", "7"];
    let p = |text: &str| if ["3", "7"].contains(&text) { 0.1 } else { 0.9 };
    let (rows, _) = search(&["clean"], p, None, async |oracle| rewrite::first_to_fool(oracle, &rewrites).await);
    assert_eq!((rows[0].text(), outcome(&rows[0]).queries), ("3", 4));
}

#[test]
fn a_reply_is_cut_to_its_sentence() {
    for (reply, expected) in [
        ("\n  “A \"fine\" film.” \nI hope this helps", "A \"fine\" film."),
        ("Sure! Here is the rewritten sentence:\n\nA fine film.", "A fine film."),
        ("Sure!\nHere's a shorter version: \"A fine film.\"", "A fine film."),
        ("In the passive voice:\nA fine film.", "A fine film."),
        ("<think>\nIt is short.\n</think>\n\nA fine film.", "A fine film."),
        ("<think>\nIt is short, so", ""),
        ("Sure, the film is fine.", "Sure, the film is fine."),
        ("One verdict: fine.", "One verdict: fine."),
        ("", ""),
        ("\"", "\""),
        ("'tis so", "'tis so"),
    ] {
        assert_eq!(prompts::sentence_in(reply, "The film is fine."), expected, "{reply}");
    }
    assert_eq!(
        prompts::sentence_in("Here is my verdict: bad.", "Here's what I think: awful."),
        "Here is my verdict: bad."
    );
}
