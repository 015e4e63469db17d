//! Which letters look like which, for VIPER and for the defence that undoes it.

use itertools::Itertools;
use prefixlab_sweep::methods::LookAlikes;
use std::collections::HashMap;

const NEIGHBOURS: usize = 12;
const LAST_NAMED: char = '\u{7530}';
const ECES_LOWER: &str = "âḃĉḑêḟǵĥîĵǩᶅḿňôṕʠřŝẗǔṽẘẍŷẑ";
const ECES_UPPER: &str = "ÂḂĈĎÊḞĜĤÎĴǨĹḾŇÔṔQŘŜŤÛṼŴẌŶẐ";

/// Each letter's neighbours.
pub type Table = HashMap<char, Vec<char>>;

pub fn table(kind: LookAlikes) -> Table {
    let letters = ('a'..='z').chain('A'..='Z');
    let pairs = match kind {
        LookAlikes::Eces => letters.zip(ECES_LOWER.chars().chain(ECES_UPPER.chars())).collect_vec(),
        LookAlikes::Names => {
            let marked = ('\u{80}'..=LAST_NAMED).filter_map(|other| Some((by_name(other)?, other)));
            marked.sorted().map(|((letter, _), other)| (letter, other)).collect()
        }
        LookAlikes::Confusables => {
            let by_skeleton = letters.into_group_map_by(|&letter| skeleton(letter));
            let others = ('\u{80}'..='\u{ffff}').filter(|other| other.is_alphabetic());
            let alike =
                |other| by_skeleton.get(&skeleton(other)).into_iter().flatten().map(move |&letter| (letter, other));
            others.flat_map(alike).collect()
        }
    };
    let mut table = pairs.into_iter().into_group_map();
    table.values_mut().for_each(|neighbours| neighbours.truncate(NEIGHBOURS));
    table
}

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
