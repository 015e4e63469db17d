//! TextBugger in its black-box mode (Li et al., 2019).

use crate::driver::{Oracle, Verdict};
use crate::pool::Outcome;
use crate::substitutes::Substitutes;
use crate::words::{Draft, Layout, is_word};
use itertools::Itertools;
use prefixlab_core::random::{Stream, stream};
use prefixlab_sweep::methods::Profile;
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

const SHORTEST_WORD: usize = 3;
/// OpenAttack tells no smaller probabilities apart.
const PAPER_FLOOR: f32 = 0.001;

/// For each letter from a to z, its neighbours on the keyboard and the digits that look like it.
const NEIGHBOURS: [&str; 26] = [
    "qwszx4",
    "ghvn8",
    "dfxv",
    "wersfxc",
    "wrsdf3",
    "ertdgcv",
    "rtyfhvb69",
    "tyugjbn",
    "uojkl1",
    "yuihknm",
    "uiojlm",
    "opk1",
    "jkn",
    "hjbm",
    "ipkl0",
    "ol",
    "was9",
    "etdfg",
    "qweadzx5",
    "ryfgh",
    "yihjk",
    "fgcb",
    "qeasd",
    "sdzc",
    "tughj",
    "asx2",
];

/// Visits the words from most to least important, and keeps the best bug of each while the gold label's probability
/// falls. `text` is the part of the row's text that the victim reads.
pub async fn search(oracle: &Oracle<'_, '_>, text: &str, substitutes: &dyn Substitutes, seed: u64) -> Outcome {
    let mut random = stream(seed, "textbugger", &[oracle.example.row.into()]);
    let clean = Draft::new(text, Layout::Original);
    let (tokens, mut draft) = (clean.tokens(), clean.clone());
    let words = tokens.iter().positions(|token| is_word(token) && token.chars().count() >= SHORTEST_WORD).collect_vec();

    let without = oracle.ask(words.iter().map(|&word| draft.without(word))).await;
    let by_importance = words.iter().zip(without).sorted_by(|a, b| a.1.p.total_cmp(&b.1.p));

    let mut p = oracle.clean.p;
    for (&word, _) in by_importance.take_while(|_| !oracle.is_out_of_queries()) {
        let bugs = bugs(tokens[word], &substitutes.candidates(&tokens, word), Profile::Standard, &mut random);
        let bugs = bugs.into_iter().filter(|bug| bug != tokens[word]).collect_vec();
        let verdicts = oracle.ask(bugs.iter().map(|bug| draft.with(&[word], bug))).await;
        // With three or more classes, a bug may fool the victim though it does not lower that probability.
        let helpful = bugs.iter().zip(verdicts).filter(|(_, verdict)| verdict.fooled || verdict.p < p);
        if let Some((bug, verdict)) = helpful.min_by(|a, b| b.1.fooled.cmp(&a.1.fooled).then(a.1.p.total_cmp(&b.1.p))) {
            draft.replace(&[word], bug);
            if verdict.fooled {
                return draft.fooled();
            }
            p = verdict.p;
        }
    }
    if words.is_empty() { Outcome::NoCandidates } else { Outcome::Failed }
}

/// As the paper ran it: the distinct tokens in a random order, each edited wherever it occurs, and the best of its
/// bugs kept even if that helps the victim.
pub async fn search_as_in_the_paper(
    oracle: &Oracle<'_, '_>,
    text: &str,
    substitutes: &dyn Substitutes,
    seed: u64,
) -> Outcome {
    let mut random = stream(seed, "textbugger", &[oracle.example.row.into()]);
    let clean = Draft::new(text, Layout::Rebuilt { lower_case: false });
    let (tokens, mut draft) = (clean.tokens(), clean.clone());
    let mut current = match draft.start(oracle).await {
        Ok(verdict) => verdict,
        Err(outcome) => return outcome,
    };
    let mut order =
        tokens.iter().copied().filter(|token| token.chars().count() >= SHORTEST_WORD).unique().collect_vec();
    order.shuffle(&mut random);

    for &token in order.iter().take_while(|_| !oracle.is_out_of_queries()) {
        let places = tokens.iter().positions(|other| *other == token).collect_vec();
        let bugs = bugs(token, &substitutes.candidates(&tokens, places[0]), Profile::Paper, &mut random);
        let changed = bugs.iter().filter(|bug| *bug != token).map(|bug| draft.with(&places, bug));
        let mut verdicts = oracle.ask(changed).await.into_iter();
        let scored = bugs.iter().filter_map(|bug| Some((bug, if bug == token { current } else { verdicts.next()? })));
        let floored = |verdict: &Verdict| verdict.p.max(PAPER_FLOOR);
        let best = scored.min_by(|a, b| floored(&a.1).total_cmp(&floored(&b.1)));
        if let Some((bug, verdict)) = best.filter(|(bug, _)| *bug != token) {
            draft.replace(&places, bug);
            if verdict.fooled {
                return draft.fooled();
            }
            current = verdict;
        }
    }
    if order.is_empty() { Outcome::NoCandidates } else { Outcome::Failed }
}

/// One draw of each kind of bug, in the order that breaks ties, without repeats. A kind that does not apply gives the
/// word itself.
pub fn bugs(word: &str, substitutes: &[String], profile: Profile, random: &mut Stream) -> Vec<String> {
    let letters = word.chars().collect_vec();
    if letters.len() < SHORTEST_WORD {
        return vec![word.into()];
    }
    let swap = if profile == Profile::Paper { swap_any } else { swap_adjacent };
    let misspellings =
        [insert_space, delete, swap, substitute_letter].map(|kind| String::from_iter(kind(letters.clone(), random)));
    let substitute = substitutes.choose(random).map_or(word, String::as_str);
    misspellings.into_iter().chain([substitute.into()]).unique().collect()
}

fn insert_space(mut letters: Vec<char>, random: &mut Stream) -> Vec<char> {
    if letters.len() <= 5 {
        letters.insert(random.random_range(1..letters.len()), ' ');
    }
    letters
}

fn delete(mut letters: Vec<char>, random: &mut Stream) -> Vec<char> {
    letters.remove(random.random_range(1..letters.len() - 1));
    letters
}

fn swap_adjacent(mut letters: Vec<char>, random: &mut Stream) -> Vec<char> {
    if letters.len() >= 5 {
        let first = random.random_range(1..letters.len() - 2);
        letters.swap(first, first + 1);
    }
    letters
}

fn swap_any(mut letters: Vec<char>, random: &mut Stream) -> Vec<char> {
    if letters.len() >= 5 {
        let inner = rand::seq::index::sample(random, letters.len() - 2, 2);
        letters.swap(1 + inner.index(0), 1 + inner.index(1));
    }
    letters
}

fn substitute_letter(mut letters: Vec<char>, random: &mut Stream) -> Vec<char> {
    let index = random.random_range(0..letters.len());
    if letters[index].is_ascii_lowercase() {
        let neighbours = NEIGHBOURS[letters[index] as usize - 'a' as usize].as_bytes();
        letters[index] = neighbours[random.random_range(0..neighbours.len())].into();
    }
    letters
}
