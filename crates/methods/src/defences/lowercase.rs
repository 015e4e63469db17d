//! Puts every text in lower case.

use super::{Defence, Part, layer};
use crate::job::Context;
use crate::model::Victim;
use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
