//! Which letters look like which, for attacks that disguise a text and for the defence that undoes it.

use itertools::Itertools;

pub(crate) fn skeleton(letter: char) -> String {
    unicode_security::skeleton(&letter.to_string()).collect()
}

/// For `LATIN SMALL LETTER A WITH DOT ABOVE`, the letter `a` and the two words that set it apart.
pub(crate) fn by_name(other: char) -> Option<(char, usize)> {
    let name = unicode_names2::name(other)?.to_string();
    let (case, rest) = name.strip_prefix("LATIN ")?.split_once(" LETTER ")?;
    let (letter, mark) = rest.split_once(" WITH ").filter(|(_, mark)| !mark.contains("LETTER"))?;
    let letter = letter.chars().exactly_one().ok()?;
    let letter = match case {
        "SMALL" => letter.to_ascii_lowercase(),
        "CAPITAL" => letter,
        _ => return None,
    };
    Some((letter, mark.split(' ').count()))
}
