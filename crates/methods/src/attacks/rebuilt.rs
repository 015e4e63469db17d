//! The control for the `paper` profile: each text rebuilt from its tokens, with no edit.

use super::{Access, Attack, Attacker, change};
use crate::prelude::*;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rebuilt {
    pub lower_case: bool,
}

impl Attack for Rebuilt {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, _: &Lengths) -> Effort {
        Effort::whole_texts(1.0)
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let layout = Layout::Rebuilt { lower_case: self.lower_case };
        change(move |_, text, _| Ok(Attacked { text: Draft::new(text, layout).text(), ..Attacked::default() }))
    }

    fn access(&self) -> Access {
        Access::Nothing
    }

    fn keys() -> Option<Properties> {
        None
    }
}
