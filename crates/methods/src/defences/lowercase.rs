//! Puts every text in lower case.

use super::{Defence, Part, layer};
use crate::prelude::*;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lowercase {}

impl Defence for Lowercase {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        layer(str::to_lowercase)
    }
}
