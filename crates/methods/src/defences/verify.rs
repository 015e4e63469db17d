//! Verification by enumeration: a row is certified if the victim is right on every text within the threat.

use super::encodings::{Encodings, typo_ball};
use super::{Acts, AnyDefence, Certificate, Defence, Part, Stack};
use crate::planning::{graph::Added, job_name};
use crate::prelude::*;
use crate::search::driver;
use crate::text::substitutes::Synonyms;
use crate::text::words::{is_word, tokens};
use crate::verdicts::deliver;
use serde_json::{Value, json};

pub const MOST_TEXTS: u64 = 10_000;
const TEXTS_AT_A_TIME: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Verify {
    /// The default is "typos" behind robust encodings, and "synonyms" otherwise.
    changes: Option<Changes>,
    /// The most words that change at once. The default is 1, or for typos behind robust encodings all.
    radius: Option<Count>,
    /// Certifies a seeded sample of so many test rows.
    test_rows: Option<Count>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Changes {
    /// PWWS's, in its standard profile.
    Synonyms,
    /// One inner edit of a word.
    Typos,
}

impl Defence for Verify {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        Ok(Vec::new())
    }

    fn acts(&self) -> Acts<'_> {
        Acts::Beforehand
    }

    fn certificate(&self) -> Option<&dyn Certificate> {
        Some(self)
    }
}

impl Certificate for Verify {
    fn test_rows(&self) -> Option<Count> {
        self.test_rows
    }

    fn plan(&self, site: &mut Site, stack: &Stack, clean: ScoredShards, rows: usize) -> Result<(Added, String, Value)> {
        let (is_encoded, split) = (encodings_alone(stack).is_some(), &site.setting.data.test);
        let changes = self.changes.unwrap_or(if is_encoded { Changes::Typos } else { Changes::Synonyms });
        let radius = self.radius.map(|it| it.0).or((!is_encoded || changes != Changes::Typos).then_some(1));
        let (noun, for_each_word) = match changes {
            Changes::Synonyms => ("synonym", 2.0),
            Changes::Typos => ("typo", if is_encoded { 0.6 } else { 60.0 }),
        };
        let passes = Effort::edits(for_each_word * split.lengths.words).passes(&split.lengths, None);
        let cost = passes * stack.cost(site.setting.facts(), split) * rows as f64 / clean.len() as f64;
        let shards = clean
            .into_iter()
            .map(|clean| (Certify { stack: stack.clone(), changes, radius, clean: vec![clean] }, cost));
        let name = job_name("attack", site.origin, &["certified", &site.name], &site.whole_variant());

        let count = radius.map_or("any".into(), |radius| radius.to_string());
        let sample = self.test_rows.map_or(String::new(), |rows| format!(" of {}", rows.0));
        let column = format!("certified ({count} {noun}{}){sample}", if radius == Some(1) { "" } else { "s" });
        Ok((
            site.graph.add(name, site.setting, shards.collect())?,
            column,
            json!({ "changes": changes, "radius": radius }),
        ))
    }
}

/// Then typos that encode alike are one text to the model, and need one query between them.
fn encodings_alone(stack: &Stack) -> Option<&Encodings> {
    if let [AnyDefence::Encodings(encodings)] = &stack.defences[..] { Some(encodings) } else { None }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Certify {
    stack: Stack,
    changes: Changes,
    /// The most words that change at once, or all of them.
    radius: Option<usize>,
    clean: ScoredShards,
}

impl Job for Certify {
    fn outline(&self) -> Outline<'_> {
        self.stack.outline("attack", Verify::default().version(), true)
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, clean, synonyms) =
            (cx.worker.victim(&self.stack.victim)?, cx.rows(&self.clean)?, Synonyms::load());
        let (defended, go_on) = (self.stack.load(cx, &victim)?, |_| cx.worker.go_on());
        let clusters = encodings_alone(&self.stack).map(|encodings| encodings.clusters(cx)).transpose()?;
        cx.worker.start_computing();
        ensure!(
            !defended.is_random(&clean, &go_on)?,
            "the defence answers at random, so trying every text proves nothing; remove `verify`"
        );

        let typos = |token: &str| match &clusters {
            _ if !is_word(token) => Vec::new(),
            Some(clusters) => clusters.escapes(token),
            None => typo_ball(token).into_iter().filter(|typo| typo != token).collect(),
        };
        let on_row = async |oracle: &Oracle| {
            let words = tokens(oracle.text);
            let alternatives = match self.changes {
                Changes::Synonyms => synonyms.of_text(oracle.text),
                Changes::Typos => words.iter().copied().map(typos).collect(),
            };
            // Typos that all encode alike are covered with no query. Otherwise a row with no change proves nothing.
            let is_covered =
                self.changes == Changes::Typos && clusters.is_some() && words.iter().any(|word| is_word(word));
            if !is_covered && alternatives.iter().all(Vec::is_empty) {
                return Outcome::NoCandidates;
            }
            try_all(oracle, alternatives, self.radius.unwrap_or(usize::MAX)).await
        };
        // A shorter word can bring text from past the cut into view, so the whole of each text is covered.
        let texts = clean.iter().map(|row| &row.example.text[..]).collect();
        let target =
            Target { scorer: &defended, max_queries: None, seed: 0, progress: &|share| cx.worker.advance(share) };
        let mut rows = driver::attack(Pool::new(&clean, texts, target), on_row)?;
        defended.trace(&mut rows, &go_on)?;
        deliver(cx, &victim, rows)
    }
}

/// The texts with at most `radius` changes, the clean one included: the first coefficients of Π(1 + cᵢ z), summed.
pub fn count(alternatives: impl IntoIterator<Item = usize>, radius: usize) -> u64 {
    let mut coefficients = vec![1u64];
    for choices in alternatives.into_iter().filter(|&choices| choices > 0) {
        coefficients.resize((coefficients.len() + 1).min(radius.saturating_add(1)), 0);
        for power in (1..coefficients.len()).rev() {
            coefficients[power] =
                coefficients[power].saturating_add(coefficients[power - 1].saturating_mul(choices as u64));
        }
    }
    coefficients.into_iter().fold(0, u64::saturating_add)
}

/// `alternatives` are those of each token. Failing to find a counterexample is the certificate.
pub async fn try_all(oracle: &Oracle<'_, '_>, alternatives: Vec<Vec<String>>, radius: usize) -> Outcome {
    if count(alternatives.iter().map(Vec::len), radius) > MOST_TEXTS {
        return Outcome::Undecided;
    }
    let (clean, places) = (
        Draft::new(oracle.text, Layout::Original),
        alternatives.iter().positions(|words| !words.is_empty()).collect_vec(),
    );
    let chosen = (1..=radius.min(places.len())).flat_map(|changes| places.iter().copied().combinations(changes));
    let picks = chosen.flat_map(|places| {
        places
            .into_iter()
            .map(|place| alternatives[place].iter().map(move |word| (place, word)))
            .multi_cartesian_product()
    });
    let drafts = picks.map(|picks| {
        let mut draft = clean.clone();
        picks.into_iter().for_each(|(place, word)| draft.replace(&[place], word));
        draft
    });
    for drafts in &drafts.chunks(TEXTS_AT_A_TIME) {
        let drafts = drafts.collect_vec();
        if let Some(place) = oracle.ask(drafts.iter().map(Draft::text)).await.iter().position(|verdict| verdict.fooled)
        {
            return drafts[place].fooled();
        }
    }
    Outcome::Failed
}
