//! Users' data, from files as they save them to a task's examples.
//!
//! [`table`] reads any format as rows of cells, [`columns`] finds the wanted cells in them, and [`labels`] turns one of
//! those into a class. [`splits`] does that for all of a task's files.

pub mod candidates;
pub mod columns;
pub mod guess;
pub mod keys;
pub mod labels;
mod read;
pub mod splits;
pub mod table;
pub mod text;
pub mod vectors;
pub mod word_list;

pub use read::{SplitRows, read};

/// The field that holds a row's class.
pub const LABEL: &str = "label";
