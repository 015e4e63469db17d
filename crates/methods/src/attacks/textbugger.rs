//! TextBugger in its black-box mode (Li et al., 2019).

use super::{AnyAttack, Attack, Attacker, Request, rebuilt::Rebuilt, search};
use crate::model::Bytes;
use crate::prelude::*;
use crate::search::driver::Verdict;
use crate::text::substitutes::{Substitutes, Synonyms};
use crate::text::{spared::open_words, words::letters};
use prefixlab_core::random::Stream;
use prefixlab_data::{vectors, vectors::WordVectors};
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

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TextBugger {
    profile: Profile,
    /// A file of word vectors to take substitutes from, in place of WordNet.
    vectors: Option<String>,
    #[schemars(skip)]
    vectors_file: Option<Artifact<Bytes>>,
}

impl Attack for TextBugger {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, lengths: &Lengths) -> Effort {
        Effort::edits(1.3 * lengths.words)
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let substitutes: Box<dyn Substitutes> = match &self.vectors_file {
            Some(file) => Box::new(WordVectors::parse(&String::from_utf8(cx.bytes(file)?)?)?),
            None => Box::new(Synonyms::load()),
        };
        search(async move |oracle| match self.profile {
            Profile::Standard => by_importance(oracle, &*substitutes).await,
            Profile::Paper => as_in_the_paper(oracle, &*substitutes).await,
        })
    }

    fn prepare(&mut self, site: &mut Site, _: &Request) -> Result<bool> {
        if let Some(path) = self.vectors.take() {
            self.vectors_file = Some(site.file("attack", &path, |graph, path| {
                graph.once(path, |graph| Ok(graph.upload_bytes(vectors::read(path)?)))
            })?);
        }
        Ok(true)
    }

    fn control(&self) -> Option<AnyAttack> {
        (self.profile == Profile::Paper).then(|| Rebuilt { lower_case: false }.into())
    }
}

/// Visits the words from most to least important, and keeps the best bug of each while the gold label's probability
/// falls.
pub async fn by_importance(oracle: &Oracle<'_, '_>, substitutes: &dyn Substitutes) -> Outcome {
    let mut random = oracle.random("textbugger");
    let clean = Draft::new(oracle.text, Layout::Original);
    let (tokens, mut draft) = (clean.tokens(), clean.clone());
    let words = open_words(oracle.text, SHORTEST_WORD);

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
pub async fn as_in_the_paper(oracle: &Oracle<'_, '_>, substitutes: &dyn Substitutes) -> Outcome {
    let mut random = oracle.random("textbugger");
    let clean = Draft::new(oracle.text, Layout::Rebuilt { lower_case: false });
    let (tokens, mut draft) = (clean.tokens(), clean.clone());
    let mut current = match draft.start(oracle).await {
        Ok(verdict) => verdict,
        Err(outcome) => return outcome,
    };
    let mut order = tokens.iter().copied().filter(|token| letters(token).len() >= SHORTEST_WORD).unique().collect_vec();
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
    let letters = letters(word);
    if letters.len() < SHORTEST_WORD {
        return vec![word.into()];
    }
    let swap = if profile == Profile::Paper { swap_any } else { swap_adjacent };
    let misspellings =
        [insert_space, delete, swap, substitute_letter].map(|kind| String::from_iter(kind(letters.clone(), random)));
    let substitute = substitutes.choose(random).map_or(word, String::as_str);
    misspellings.into_iter().chain([substitute.into()]).unique().collect()
}

fn insert_space<'w>(mut letters: Vec<&'w str>, random: &mut Stream) -> Vec<&'w str> {
    if letters.len() <= 5 {
        letters.insert(random.random_range(1..letters.len()), " ");
    }
    letters
}

fn delete<'w>(mut letters: Vec<&'w str>, random: &mut Stream) -> Vec<&'w str> {
    letters.remove(random.random_range(1..letters.len() - 1));
    letters
}

fn swap_adjacent<'w>(mut letters: Vec<&'w str>, random: &mut Stream) -> Vec<&'w str> {
    if letters.len() >= 5 {
        let first = random.random_range(1..letters.len() - 2);
        letters.swap(first, first + 1);
    }
    letters
}

fn swap_any<'w>(mut letters: Vec<&'w str>, random: &mut Stream) -> Vec<&'w str> {
    if letters.len() >= 5 {
        let inner = rand::seq::index::sample(random, letters.len() - 2, 2);
        letters.swap(1 + inner.index(0), 1 + inner.index(1));
    }
    letters
}

fn substitute_letter<'w>(mut letters: Vec<&'w str>, random: &mut Stream) -> Vec<&'w str> {
    let index = random.random_range(0..letters.len());
    if let &[letter @ b'a'..=b'z'] = letters[index].as_bytes() {
        let neighbours = NEIGHBOURS[usize::from(letter - b'a')];
        letters[index] = &neighbours[random.random_range(0..neighbours.len())..][..1];
    }
    letters
}
