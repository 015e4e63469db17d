//! Robust encodings (Jones et al., 2020), with connected components as clusters.

use super::{Defence, Part, Setup, layer, word_list::WordList};
use crate::planning::shared_job_name;
use crate::prelude::*;
use crate::text::vocabulary::{Counts, Vocabulary};
use crate::text::words::{ALPHABET, is_word, letters};
use std::collections::{BTreeSet, HashMap};

const MOST_WORDS: usize = 100_000;
/// No word is this long, and the ball of one grows with its square.
const LONGEST_WORD: usize = 40;
const PLACEHOLDER: &str = "_";

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Encodings {
    #[serde(flatten)]
    words: WordList,
    #[schemars(skip)]
    clusters: Option<Artifact<Vec<u32>>>,
}

impl Defence for Encodings {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        let clusters = self.clusters(cx)?;
        layer(move |text: &str| clusters.encode(text))
    }

    fn prepare(&mut self, site: &mut Site, setup: &mut Setup) -> Result<()> {
        let job = ClusterWords { counts: self.words.prepare(site)? };
        let name = shared_job_name("clusters", &[site.setting.data.name, &site.name], "");
        self.clusters = Some(site.graph.add_once(name, site.setting, job, 0.0)?.output(Output::named("clusters")));
        setup.recodes = true;
        Ok(())
    }

    fn retrains(&self) -> bool {
        true
    }
}

impl Encodings {
    pub fn clusters(&self, cx: &Context) -> Result<Clusters> {
        let (vocabulary, roots) =
            (self.words.load(cx)?, cx.read(self.clusters.as_ref().context("the job lacks its clusters")?)?);
        ensure!(
            roots.len() <= vocabulary.counts.len() && roots.iter().all(|&root| (root as usize) < roots.len()),
            "the clusters are of other words"
        );
        Ok(Clusters::new(vocabulary, roots))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterWords {
    counts: Artifact<Counts>,
}

impl Job for ClusterWords {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "prepare", version: Encodings::default().version(), reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let roots = clusters(&cx.read(&self.counts)?);
        cx.inform(format!("{} words, in {} clusters", roots.len(), roots.iter().unique().count()));
        cx.write(Output::named("clusters"), &roots);
        Ok(())
    }
}

/// The word, and every result of one insertion, deletion, substitution or adjacent swap that keeps both its ends.
pub fn typo_ball(word: &str) -> BTreeSet<String> {
    let letters = letters(word);
    let mut ball = BTreeSet::from([word.to_string()]);
    let mut add = |before: usize, middle: &[&str], after: usize| {
        ball.insert([&letters[..before], middle, &letters[after..]].concat().concat())
    };
    for at in (1..letters.len()).filter(|_| letters.len() <= LONGEST_WORD) {
        let is_inner = at + 1 < letters.len();
        for new in ALPHABET {
            add(at, &[new], at);
            add(at, &[if is_inner { new } else { letters[at] }], at + 1);
        }
        if is_inner {
            add(at, &[], at + 1);
        }
        if at + 2 < letters.len() {
            add(at, &[letters[at + 1], letters[at]], at + 2);
        }
    }
    ball
}

fn ends(word: &str) -> (Option<char>, Option<char>) {
    (word.chars().next(), word.chars().next_back())
}

/// For each of the commonest words, the commonest of those that a chain of overlapping balls links it to.
pub fn clusters(counts: &[(String, u64)]) -> Vec<u32> {
    fn root(parents: &[u32], word: u32) -> u32 {
        std::iter::successors(Some(word), |&it| Some(parents[it as usize]).filter(|&parent| parent != it))
            .last()
            .unwrap_or(word)
    }
    let words = &counts[..counts.len().min(MOST_WORDS)];
    let mut parents = (0..words.len() as u32).collect_vec();
    // A ball keeps both ends, so only words with the same ends can meet.
    for group in (0..words.len() as u32).into_group_map_by(|&rank| ends(&words[rank as usize].0)).into_values() {
        let mut owners = HashMap::new();
        for (rank, typo) in group
            .into_iter()
            .flat_map(|rank| typo_ball(&words[rank as usize].0).into_iter().map(move |typo| (rank, typo)))
        {
            let (a, b) = (root(&parents, rank), root(&parents, *owners.entry(typo).or_insert(rank)));
            (parents[a.max(b) as usize], parents[rank as usize]) = (a.min(b), a.min(b));
        }
    }
    (0..words.len() as u32).map(|rank| root(&parents, rank)).collect()
}

/// Gives any word the stand-in of its cluster.
pub struct Clusters {
    vocabulary: Vocabulary,
    /// For each of the commonest words, the rank of its cluster's commonest.
    roots: Vec<u32>,
    by_ends: HashMap<(Option<char>, Option<char>), Vec<usize>>,
}

impl Clusters {
    pub fn new(vocabulary: Vocabulary, roots: Vec<u32>) -> Clusters {
        let by_ends = (0..roots.len()).into_group_map_by(|&rank| ends(vocabulary.word(rank)));
        Clusters { vocabulary, roots, by_ends }
    }

    pub fn encode(&self, text: &str) -> String {
        Draft::replacing(&text.to_lowercase(), |token| is_word(token).then(|| self.word(token).into())).text()
    }

    /// What stands for a lower-cased word.
    pub fn word(&self, word: &str) -> &str {
        let (vocabulary, clusters) = (&self.vocabulary, &self.roots);
        let is_near = |other: &str| {
            // Only in ASCII is a character sure to be a whole letter.
            (!other.is_ascii() || (other.len().abs_diff(word.len()) <= 1 && strsim::osa_distance(other, word) == 1))
                && typo_ball(other).contains(word)
        };
        let near = || self.by_ends.get(&ends(word))?.iter().copied().find(|&rank| is_near(vocabulary.word(rank)));
        let rank = vocabulary.rank(word).filter(|&rank| rank < clusters.len()).or_else(near);
        rank.map_or(PLACEHOLDER, |rank| vocabulary.word(clusters[rank] as usize))
    }

    /// One typo of the word for each other encoding that its typos can reach.
    pub fn escapes(&self, word: &str) -> Vec<String> {
        let word = word.to_lowercase();
        if self.vocabulary.rank(&word).is_some_and(|rank| rank < self.roots.len()) {
            return Vec::new();
        }
        let own = self.word(&word);
        typo_ball(&word).into_iter().filter(|typo| self.word(typo) != own).unique_by(|typo| self.word(typo)).collect()
    }
}
