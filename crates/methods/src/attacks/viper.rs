//! VIPER (Eger et al., 2019): letters swapped at random for ones that look alike.

use super::{Attack, Attacker, search};
use crate::prelude::*;
use crate::text::look_alikes::{by_name, skeleton};
use crate::text::spared::addresses_and_names;
use crate::text::words::{letters, tokens};
use prefixlab_core::random::Stream;
use rand::{RngExt, seq::IndexedRandom};
use std::collections::HashMap;

/// The tokens that accents add for each token of a text.
const ADDED_TOKENS: f64 = 2.3;
const NEIGHBOURS: usize = 12;
const LAST_NAMED: char = '\u{7530}';
const ECES_LOWER: &str = "âḃĉḑêḟǵĥîĵǩᶅḿňôṕʠřŝẗǔṽẘẍŷẑ";
const ECES_UPPER: &str = "ÂḂĈĎÊḞĜĤÎĴǨĹḾŇÔṔQŘŜŤÛṼŴẌŶẐ";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Viper {
    table: LookAlikes,
    /// With which each letter is replaced.
    probability: Share,
    /// The most draws for one row.
    generations: Count,
    /// The paper's also disguises addresses and names.
    profile: Profile,
}

impl Default for Viper {
    fn default() -> Viper {
        Viper { table: LookAlikes::Eces, probability: Share(0.3), generations: Count(120), profile: Profile::Standard }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LookAlikes {
    /// One for each letter, as in the paper.
    Eces,
    /// The same letter with a mark, by Unicode's names.
    Names,
    /// By Unicode's security data.
    Confusables,
}

impl Attack for Viper {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, lengths: &Lengths) -> Effort {
        Effort { growth: 1.0 + ADDED_TOKENS * lengths.attacked / lengths.prompt, ..Effort::whole_texts(10.0) }
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let table = table(self.table);
        search(async move |oracle| draw(oracle, &table, self).await)
    }
}

/// Draws new disguises of the clean text until one fools the victim.
async fn draw(oracle: &Oracle<'_, '_>, table: &Table, settings: &Viper) -> Outcome {
    let (text, spared) = (oracle.text, addresses_and_names(oracle.text));
    let is_open = |index: usize| settings.profile == Profile::Paper || !spared[index];
    let mut open = tokens(text).into_iter().enumerate().filter(|(index, _)| is_open(*index));
    if !open.any(|(_, token)| letters(token).into_iter().any(|letter| neighbours(table, letter).is_some())) {
        return Outcome::NoCandidates;
    }
    let mut random = oracle.random("viper");
    for _ in 0..settings.generations.0 {
        let draft = Draft::replacing_at(text, |index, token| {
            is_open(index).then(|| disguise(token, table, settings.probability.0, &mut random))
        });
        match oracle.ask_one(&draft.text()).await {
            Some(verdict) if verdict.fooled => return draft.fooled(),
            Some(_) => {}
            None => break,
        }
    }
    Outcome::Failed
}

pub fn disguise(text: &str, table: &Table, probability: f64, random: &mut Stream) -> String {
    let mut other = |letter| neighbours(table, letter).filter(|_| random.random_bool(probability))?.choose(random);
    letters(text).into_iter().map(|letter| other(letter).map_or(letter.into(), char::to_string)).collect()
}

/// A letter that has a mark already has none.
fn neighbours<'t>(table: &'t Table, letter: &str) -> Option<&'t Vec<char>> {
    table.get(&letter.chars().exactly_one().ok()?)
}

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
