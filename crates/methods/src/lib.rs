//! Every attack, defence and job, each in a file of its own and listed once in its folder's `mod.rs`.
//!
//! A method knows no tensor. It reaches a model through the traits of [`model`] and [`job`], which a worker implements
//! on the engine and the tests on a mock.

#[macro_use]
pub mod list;

pub mod attacks;
pub mod defences;
pub mod job;
pub mod jobs;
pub mod keys;
pub mod model;
pub mod planning;
pub mod predict;
mod prelude;
pub mod program;
pub mod scorer;
pub mod search;
pub mod text;
mod verdicts;

// Inside the crate, so that they also meet the methods that are listed only for tests.
#[cfg(test)]
#[path = "../tests/methods/mod.rs"]
mod tests;

/// Hears the share of some work that is done. An error stops the work.
pub type Progress<'a> = &'a dyn Fn(f64) -> anyhow::Result<()>;
