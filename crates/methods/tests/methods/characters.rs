use super::*;
use crate::attacks::typos::mistype;
use crate::attacks::viper::{LookAlikes, disguise, table};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

#[test]
fn viper_changes_the_share_of_letters_that_it_is_told_to() {
    let (text, table) = ("abcdefghijklmnopqrstuvwxy".repeat(400), table(LookAlikes::Eces));
    let changed = |probability| {
        let disguised = disguise(&text, &table, probability, &mut stream(1, "test", &[]));
        assert_eq!(disguised.chars().count(), 10_000);
        disguised.chars().filter(|letter| !letter.is_ascii()).count()
    };
    assert_eq!((changed(0.0), changed(1.0)), (0, 10_000));
    assert!((2800..3200).contains(&changed(0.3)));
}

#[test]
fn the_tables_hold_what_unicode_says() {
    let undone = |other: char| other.nfkd().filter(|&part| !is_combining_mark(part)).collect::<String>();
    let lasting =
        table(LookAlikes::Eces).into_iter().filter(|(letter, others)| undone(others[0]) != letter.to_string());
    assert_eq!(lasting.map(|(letter, _)| letter).collect::<BTreeSet<_>>(), BTreeSet::from(['l', 'q']));
    assert_eq!(String::from_iter(&table(LookAlikes::Names)[&'a']), "àáâãäāăąǎⱥåȁ");
    let confusables = table(LookAlikes::Confusables);
    // Cyrillic а and І. The skeleton of `I` is `l`, so comparing with the letter itself would find nothing.
    assert!(confusables[&'a'].contains(&'\u{430}') && confusables[&'I'].contains(&'\u{406}'));
    assert!(confusables.values().all(|others| others.len() <= 12 && others.is_sorted()));
}

#[test]
fn typos_go_to_a_share_of_the_long_words_and_at_most_thirty() {
    let count = |words: usize, rate| mistype(&"the word ".repeat(words), rate, 1, 1).edits().len();
    assert_eq!(
        [count(15, 0.0), count(15, 0.2), count(16, 0.2), count(1, 0.2), count(0, 1.0), count(99, 1.0)],
        [0, 3, 4, 1, 0, 30]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_typo_is_one_inner_edit(text in "([abé好A]{1,7} |e\u{301}|🙂| ){0,12}", row in 0u32..100) {
        prop_assert_eq!(&mistype(&text, 0.0, 1, row).text(), &text);
        for edit in mistype(&text, 1.0, 1, row).edits() {
            prop_assert_eq!(strsim::osa_distance(&edit.from, &edit.to), 1);
            let ends = |word: &str| (word.chars().next(), word.chars().last());
            prop_assert_eq!(ends(&edit.from), ends(&edit.to));
        }
    }
}
