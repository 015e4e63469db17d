//! Text attacks, and the defences that work on text alone. An attack is a search that asks a victim for scores, and knows no tensor.

pub mod command;
pub mod defences;
pub mod distance;
pub mod driver;
pub mod look_alikes;
pub mod pool;
pub mod pwws;
pub mod rewrite;
pub mod substitutes;
pub mod textbugger;
pub mod typos;
pub mod uat;
pub mod verify;
pub mod viper;
pub mod wordnet;
pub mod words;
