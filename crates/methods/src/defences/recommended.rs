//! Three defences that need no training and leave correct text as it is: against accents, typos and triggers.

use super::{
    Acts, AnyDefence, Defence, Part, Setup, crop::Crop, normalise::Normalise, spellcheck::Spellcheck,
    word_list::WordList,
};
use crate::prelude::*;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recommended {
    #[schemars(skip)]
    parts: Vec<AnyDefence>,
}

impl Defence for Recommended {
    fn version(&self) -> u32 {
        self.parts.iter().map(|part| part.version()).sum()
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Vec<Part<'a>>> {
        self.parts.iter().map(|part| part.load(cx, victim)).flatten_ok().collect()
    }

    fn acts(&self) -> Acts<'_> {
        Acts::OnScores(1.0)
    }

    fn keys() -> Option<Properties> {
        Some(keys_of::<WordList>())
    }

    fn read(keys: Keys) -> Result<Recommended> {
        let words: WordList = keys.last_group()?;
        let parts = vec![
            Normalise { look_alikes: true }.into(),
            Spellcheck { words: words.clone(), ..Spellcheck::default() }.into(),
            Crop { words, ..Crop::default() }.into(),
        ];
        Ok(Recommended { parts })
    }

    fn prepare(&mut self, site: &mut Site, setup: &mut Setup) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.prepare(site, setup))
    }
}
