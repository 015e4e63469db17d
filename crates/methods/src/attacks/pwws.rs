//! Probability-weighted word saliency (Ren et al., 2019).

use super::{AnyAttack, Attack, Attacker, rebuilt::Rebuilt, search};
use crate::prelude::*;
use crate::text::substitutes::Synonyms;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pwws {
    pub profile: Profile,
    /// Stands in for a word while its saliency is measured.
    pub placeholder: String,
}

impl Default for Pwws {
    fn default() -> Pwws {
        Pwws { profile: Profile::Standard, placeholder: "[UNK]".into() }
    }
}

impl Attack for Pwws {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, lengths: &Lengths) -> Effort {
        Effort::edits(lengths.words * if self.profile == Profile::Paper { 5.0 } else { 3.0 })
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let synonyms = Synonyms::load();
        search(async move |oracle| substitute(oracle, &synonyms, self).await)
    }

    fn control(&self) -> Option<AnyAttack> {
        (self.profile == Profile::Paper).then(|| Rebuilt { lower_case: true }.into())
    }

    fn is_seeded(&self) -> bool {
        false
    }
}

/// Swaps words for their best synonyms, in the order of saliency times effect, until the victim errs.
pub async fn substitute(oracle: &Oracle<'_, '_>, synonyms: &Synonyms, settings: &Pwws) -> Outcome {
    let layout =
        if settings.profile == Profile::Paper { Layout::Rebuilt { lower_case: true } } else { Layout::Original };
    let mut draft = Draft::new(oracle.text, layout);
    let p = match draft.start(oracle).await {
        Ok(verdict) => verdict.p,
        Err(outcome) => return outcome,
    };
    let candidates = match settings.profile {
        Profile::Standard => synonyms.of_text(oracle.text),
        Profile::Paper => synonyms.of_each(&draft.tokens(), Profile::Paper),
    };
    let positions = candidates.iter().positions(|words| !words.is_empty()).collect_vec();
    if positions.is_empty() {
        return Outcome::NoCandidates;
    }

    // One question, so that a position's texts share their start in a pack: its placeholder, then its candidates.
    let tried = positions
        .iter()
        .flat_map(|&i| [&settings.placeholder].into_iter().chain(&candidates[i]).map(move |word| (i, word)));
    let verdicts = oracle.ask(tried.clone().map(|(i, word)| draft.with(&[i], word))).await;
    let answered = tried.zip(verdicts).collect_vec();
    // The budget may end the search before it has used what it has seen.
    let mut one_word = draft.clone();
    let seen = answered.iter().find(|((_, word), verdict)| verdict.fooled && **word != settings.placeholder);
    let at_least = seen.map_or(Outcome::Failed, |((i, word), _)| {
        one_word.replace(&[*i], word);
        one_word.fooled()
    });

    let ranked = answered.chunk_by(|a, b| a.0.0 == b.0.0).filter_map(|position| {
        let ((_, masked), substituted) = position.split_first()?;
        let (best, verdict) = substituted.iter().min_by(|a, b| a.1.p.total_cmp(&b.1.p))?;
        // The softmax's denominator is the same for all, and would not change the order.
        let (saliency, effect) = (f64::from(p - masked.p), f64::from(p - verdict.p));
        Some((saliency.exp() * effect, best))
    });
    for (_, &(i, word)) in ranked.sorted_by(|a, b| b.0.total_cmp(&a.0)) {
        draft.replace(&[i], word);
        match oracle.ask_one(&draft.text()).await {
            Some(verdict) if verdict.fooled => return draft.fooled(),
            Some(_) => {}
            None => return at_least,
        }
    }
    Outcome::Failed
}
