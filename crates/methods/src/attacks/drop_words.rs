//! Deletes the words that matter most, one after another.

use super::{Attack, Attacker, search};
use crate::prelude::*;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DropWords {
    /// The most words that it deletes from a text.
    most_words: Count,
}

impl Attack for DropWords {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, lengths: &Lengths) -> Effort {
        Effort::edits(lengths.words)
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        search(async |oracle| self.search(oracle).await)
    }
}

impl DropWords {
    async fn search(&self, oracle: &Oracle<'_, '_>) -> Outcome {
        let mut draft = Draft::new(oracle.text, Layout::Original);
        let words = 0..draft.tokens().len();
        if words.is_empty() {
            return Outcome::NoCandidates;
        }
        let without = oracle.ask(words.map(|word| draft.without(word))).await;
        let by_importance = without.iter().enumerate().sorted_by(|a, b| a.1.p.total_cmp(&b.1.p));
        for (word, _) in by_importance.take(self.most_words.0) {
            draft.replace(&[word], "");
            if oracle.ask_one(&draft.text()).await.is_some_and(|verdict| verdict.fooled) {
                return draft.fooled();
            }
        }
        Outcome::Failed
    }
}
