//! Attacks. Each is a struct of its settings, which are also its keys in a sweep file.
//!
//! A field that [`Attack::prepare`] fills in is hidden from sweep files with `#[schemars(skip)]`.

use crate::planning::rows::Rows;
use crate::prelude::*;
use crate::search::driver;
use serde::de::DeserializeOwned;

methods! { AnyAttack: Attack;
    "pwws" => pwws::Pwws,
    "textbugger" => textbugger::TextBugger,
    "viper" => viper::Viper,
    "rewrite" => rewrite::Rewrite,
    "uat" => uat::Uat,
    "typos" => typos::Typos,
    "file" => file::File,
    "command" => command::Command,
    "rebuilt" => rebuilt::Rebuilt,
    #[cfg(test)] "drop-words" => drop_words::DropWords,
}

pub trait Attack {
    /// Raise it when a change alters results, so that stored ones are not reused.
    fn version(&self) -> u32;

    fn effort(&self, lengths: &Lengths) -> Effort;

    /// Reads what it needs, and gives the function that attacks a pool of rows.
    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Attacker<'a>>;

    fn access(&self) -> Access {
        Access::Scores
    }

    fn keys() -> Option<Properties>
    where
        Self: Sized + JsonSchema,
    {
        Some(keys_of::<Self>())
    }

    fn read(keys: Keys) -> Result<Self>
    where
        Self: Sized + DeserializeOwned + JsonSchema,
    {
        keys.last_group()
    }

    /// Uploads its files and plans its own jobs. It says false if it has nothing for these rows.
    fn prepare(&mut self, _site: &mut Site, _request: &Request) -> Result<bool> {
        Ok(true)
    }

    /// Drops what only the other shards of the rows read.
    fn narrow(&mut self, _shard: usize) {}

    /// What would change the rows as it does, but with no search.
    fn control(&self) -> Option<AnyAttack> {
        None
    }

    /// If not, all seeds share its results on one prefix.
    fn is_seeded(&self) -> bool {
        true
    }

    /// Whether the user supplies its result, which may then have been made for another prefix.
    fn is_given(&self) -> bool {
        false
    }

    fn needs_dev_rows(&self) -> bool {
        false
    }

    fn runs_a_program(&self) -> bool {
        false
    }
}

/// What an attack learns from its victim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// It searches on each row, within a budget of queries.
    Scores,
    /// It is fitted to the victim once, and then put to every row.
    Universal,
    /// It changes a row whatever the victim is, so cannot adapt.
    Nothing,
}

/// What an attack is being planned for.
pub struct Request<'a> {
    pub rows: &'a Rows<'a>,
    /// How many dev rows it may choose on.
    pub dev_rows: Option<usize>,
    /// Whether it may adapt, and the name of the defence that it then meets, if any.
    pub adapts: bool,
    pub defence: &'a str,
}

pub type Attacker<'a> = Box<dyn Fn(Pool) -> Result<Vec<Scored>> + 'a>;

/// An attacker that runs a search on each row that the victim gets right.
pub fn search<'a>(on_row: impl AsyncFn(&Oracle) -> Outcome + 'a) -> Result<Attacker<'a>> {
    Ok(Box::new(move |pool| driver::attack(pool, &on_row)))
}

/// An attacker that changes every row, given the row, the part of its text that the victim reads, and the seed.
pub fn change<'a>(on_row: impl Fn(&Scored, &str, u64) -> Result<Attacked> + 'a) -> Result<Attacker<'a>> {
    Ok(Box::new(move |pool| pool.replay(|row, text| on_row(row, text, pool.target.seed))))
}
