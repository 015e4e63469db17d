//! Text attacks. An attack is a search that asks a victim for scores, and knows no tensor.

pub mod driver;
pub mod substitutes;
pub mod textbugger;
pub mod uat;
pub mod wordnet;
pub mod words;
