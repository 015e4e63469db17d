//! Frozen language models on libtorch, and everything that is done to a prefix.
//!
//! There is one forward pass, [`model::Model::forward`]. It takes a [`pack::Pack`]: sequences laid end to end, each
//! naming the keys and values that it attends to first. Scoring, training, collection, robust tuning and trigger
//! gradients differ only in what they put in the pack, how deep they go, and what they differentiate. A
//! [`backend::Backend`] supplies the operations of the pass.

mod adam;
pub mod attention_maps;
pub mod backend;
mod blocks;
mod bridge;
pub mod classifier;
pub mod dropout;
pub mod layers;
pub mod layout;
pub mod manifold;
pub mod model;
pub mod pack;
pub mod prefix;
pub mod robust;
pub mod runtime;
pub mod self_check;
pub mod stage;
pub mod tensors;
pub mod thrown;
pub mod training;
pub mod triggers;
mod whole_labels;

pub use bridge::libtorch_version;

/// Hears the share of a job that is done. An error stops the job.
pub type Progress<'a> = &'a dyn Fn(f64) -> anyhow::Result<()>;
