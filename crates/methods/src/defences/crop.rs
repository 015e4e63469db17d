//! The mean probabilities over views of a text that each lack some of its first tokens, where a trigger may stand.

use super::{Acts, Defence, Part, Setup, layer, word_list::WordList};
use crate::prelude::*;
use crate::text::vocabulary::{Vocabulary, is_english};
use crate::text::{spared::as_written, words::tokens};
use prefixlab_models::Tokenizer;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Crop {
    /// For each view of a text, how many of its first tokens are dropped.
    pub drop: Vec<usize>,
    /// Crops only where a dropped word is no English word or name, and the training rows have it fewer times. 0 always crops.
    pub rare: u64,
    #[serde(flatten)]
    pub words: WordList,
}

impl Default for Crop {
    fn default() -> Crop {
        Crop { drop: vec![3, 5], rare: 2, words: WordList::default() }
    }
}

impl Defence for Crop {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Vec<Part<'a>>> {
        let vocabulary = (self.rare > 0).then(|| self.words.load(cx)).transpose()?;
        layer(Cropper { settings: self, tokenizer: victim.tokenizer, vocabulary })
    }

    fn acts(&self) -> Acts<'_> {
        Acts::OnScores(if self.rare > 0 { 1.0 } else { self.drop.len() as f64 })
    }

    fn read(keys: Keys) -> Result<Crop> {
        let crop: Crop = keys.clone().last_group()?;
        anyhow::ensure!(
            (1..=16).contains(&crop.drop.len()),
            keys.error("drop", "`drop` must list 1 to 16 counts of tokens")
        );
        Ok(crop)
    }

    fn prepare(&mut self, site: &mut Site, _: &mut Setup) -> Result<()> {
        if self.rare > 0 { self.words.prepare(site).map(drop) } else { Ok(()) }
    }
}

struct Cropper<'a> {
    settings: &'a Crop,
    tokenizer: &'a Tokenizer,
    vocabulary: Option<Vocabulary>,
}

impl Cropper<'_> {
    /// One for each count of `drop`, or none if the text starts with ordinary words. At least half of it always stays.
    fn views(&self, text: &str) -> Result<Vec<String>> {
        let (Crop { drop, rare, .. }, text) = (self.settings, format!(" {}", text.trim()));
        let starts = self.tokenizer.token_starts(&text)?;
        let after = |count: usize| text.floor_char_boundary(starts.get(count).copied().unwrap_or(text.len()));
        let least = drop.iter().copied().filter(|&count| count > 0).min().unwrap_or(0);
        let starts_oddly = self.vocabulary.as_ref().is_none_or(|vocabulary| {
            let is_odd = |word: String| {
                word.contains(char::is_alphabetic) && vocabulary.count(&word) < *rare && !is_english(&word)
            };
            let first = tokens(&text).into_iter().zip(as_written(&text)).take(tokens(&text[..after(least)]).len());
            first.into_iter().any(|(word, is_kept)| !is_kept && is_odd(word.to_lowercase()))
        });
        Ok(drop
            .iter()
            .filter(|_| starts_oddly)
            .map(|&count| text[after(count.min(starts.len() / 2))..].into())
            .collect())
    }
}

impl Layer for Cropper<'_> {
    fn score(&self, queries: Vec<Query>, inner: &dyn Scorer, progress: Progress) -> Result<Vec<Answer>> {
        let (mut views, mut counts) = (Vec::new(), Vec::new());
        for query in &queries {
            let each: Vec<_> = query.texts.iter().map(|text| self.views(text)).try_collect()?;
            let count = each.iter().map(Vec::len).max().unwrap_or(0);
            let texts = |view: usize| {
                each.iter().zip(&query.texts).map(|(own, whole)| own.get(view).unwrap_or(whole).clone()).collect()
            };
            views.extend((0..count.max(1)).map(|view| Query { texts: texts(view), ..query.clone() }));
            counts.push(count);
        }
        let mut answers = inner.score(views, progress)?.into_iter();
        let answer = |(query, count): (Query, usize)| match count {
            0 => answers.next(),
            _ => Some(Answer::mean(query.texts, &answers.by_ref().take(count).collect_vec())),
        };
        Ok(queries.into_iter().zip(counts).filter_map(answer).collect())
    }
}
