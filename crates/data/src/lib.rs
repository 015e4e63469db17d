//! Users' data, from files as they save them to a task's examples.
//!
//! [`table`] reads any format as rows of cells, [`columns`] finds the wanted cells in them, and [`labels`] turns one of
//! those into a class. [`splits`] does that for all of a task's files.

pub mod attacked;
pub mod candidates;
pub mod columns;
mod dataset;
pub mod guess;
pub mod keys;
pub mod labels;
mod read;
pub mod siblings;
pub mod splits;
pub mod table;
pub mod text;
pub mod vectors;
pub mod word_list;

pub use read::for_each_example;

/// The field that holds a row's class.
pub const LABEL: &str = "label";
const MULTI_LABEL: &str = "a row has several labels, and multi-label data is not supported; give each row one class, or make a task for each label";
const REGRESSION: &str = "the labels are scores, and regression is not supported; cut them into classes";
