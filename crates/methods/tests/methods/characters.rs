use super::*;
use crate::attacks::typos::mistype;
use crate::attacks::viper::{LookAlikes, disguise, table};
use crate::text::words::letters;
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

#[test]
fn a_text_is_attacked_alike_however_its_marks_are_encoded() {
    for text in ["Nhạc này khủng khiếp tuyệt vời", "किताब बहुत अच्छाई कहानियाँ", "정말로 재미있는 영화였다"]
    {
        let (composed, decomposed) = (String::from_iter(text.nfc()), String::from_iter(text.nfd()));
        let [first, second] =
            [&composed, &decomposed].map(|text| String::from_iter(mistype(text, 1.0, 1, 1).text().nfc()));
        assert!(first == second && first != composed, "{first} / {second}");
        for kind in [Kind::TextBugger, Kind::Viper] {
            let p = |other: &str| if other.nfc().eq(composed.chars()) { 0.9 } else { 0.1 };
            let [first, second] =
                [&composed, &decomposed].map(|text| String::from_iter(run(kind, &[text], p, None).0[0].text().nfc()));
            assert!(first == second && (first != composed || kind == Kind::Viper), "{kind:?}: {first} / {second}");
        }
    }
}

#[test]
fn a_script_without_spaces_has_words_of_its_own_and_an_attack_says_when_none_will_do() {
    assert_eq!(tokens("这家good吃。"), ["这", "家", "good", "吃", "。"]);
    for kind in [Kind::Pwws, Kind::TextBugger, Kind::Viper] {
        assert_eq!(outcome(&run(kind, &["这家的包子非常好吃"], |_| 0.9, None).0[0]).remark, Some(Remark::NoCandidates));
    }
}

#[test]
fn addresses_and_names_are_left_alone_outside_the_papers_profile() {
    for (text, kept) in [
        ("See https://example.com/great/deal for more.", "https://example.com/great/deal"),
        ("Write to awful@example.com about it.", "awful@example.com"),
        ("A good movie by Jack Smith and @Rose.", "Jack Smith"),
        ("a good movie by @Rose", "@Rose"),
        ("Bob Brown sent it late.", "Bob Brown"),
    ] {
        let p = |other: &str| if other.contains(kept) { 0.9 } else { 0.1 };
        for kind in [Kind::Pwws, Kind::TextBugger, Kind::Viper] {
            let (rows, asked) = run(kind, &[text], p, None);
            assert!(rows[0].is_correct() && asked.texts > 0, "{kind:?}: {}", rows[0].text());
        }
        assert!(mistype(text, 1.0, 1, 1).text().contains(kept));
    }
    assert!(
        !run(Kind::PaperTextBugger, &["Thanks to Jack Smith"], |it| if it.contains("Smith") { 0.9 } else { 0.1 }, None)
            .0[0]
            .is_correct()
    );
    assert_eq!(mistype("Stocks Fall After Weak Earnings", 1.0, 1, 1).edits().len(), 5, "a headline is no name");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_typo_is_one_inner_edit(text in "([abé好A]{1,7} |e\u{301}|🙂| ){0,12}", row in 0u32..100) {
        prop_assert_eq!(&mistype(&text, 0.0, 1, row).text(), &text);
        for edit in mistype(&text, 1.0, 1, row).edits() {
            prop_assert_eq!(strsim::generic_damerau_levenshtein(&letters(&edit.from), &letters(&edit.to)), 1);
            let ends = |word: &str| (word.chars().next(), word.chars().last());
            prop_assert_eq!(ends(&edit.from), ends(&edit.to));
        }
    }
}
