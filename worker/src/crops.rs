//! The `crop` defence: views of an input that lack its first tokens.

use anyhow::Result;
use itertools::Itertools;
use prefixlab_methods::{defences::Vocabulary, words::tokens};
use prefixlab_models::{Encoded, Tokenizer};
use prefixlab_sweep::guard::Crops;

/// A trigger counts as text here, as it would to a defender. At least half of the text always stays.
pub fn views(input: &Encoded, crops: &Crops, tokenizer: &Tokenizer, vocabulary: &Vocabulary) -> Result<Vec<Encoded>> {
    let own = (0..input.ids.len()).filter(|place| input.is_text[*place] || input.trigger.contains(place)).collect_vec();
    if let Some(rare) = crops.if_rarer_than {
        let least = crops.drop.iter().copied().filter(|&count| count > 0).min().unwrap_or(0);
        // One token more completes a word that the crop would cut.
        let ids = own.iter().take(least + 1).map(|&place| input.ids[place]).collect_vec();
        let (start, dropped) = (tokenizer.decode(&ids)?, tokenizer.decode(&ids[..least.min(ids.len())])?);
        let is_rare = |word: &str| word.contains(char::is_alphabetic) && vocabulary.count(&word.to_lowercase()) < rare;
        if !tokens(&start).into_iter().take(tokens(&dropped).len()).any(is_rare) {
            return Ok(vec![input.clone()]);
        }
    }
    let view = |&count: &usize| {
        let dropped = &own[..count.min(own.len() / 2)];
        let kept = input.ids.iter().enumerate().filter(|(place, _)| !dropped.contains(place));
        Encoded { ids: kept.map(|(_, &id)| id).collect(), ..input.clone() }
    };
    Ok(crops.drop.iter().map(view).collect())
}

/// Each input's mean over its views. `probabilities` has a row for each view, in order.
pub fn means(views: &[Vec<Encoded>], probabilities: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    let mut rows = probabilities.into_iter();
    let mean = |views: &Vec<Encoded>| {
        let sum =
            rows.by_ref().take(views.len()).reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect());
        sum.into_iter().flatten().map(|p| p / views.len() as f32).collect()
    };
    views.iter().map(mean).collect()
}
