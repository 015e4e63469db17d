//! The operations that a model is made of, each in the fastest form that the device has.

pub mod activation;
pub mod attention;
pub mod bridge;
mod cpu_attention;
mod lanes;
pub mod linear;
pub mod norm;
pub mod plain_attention;
pub mod rotary;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    /// libtorch's tensor operations alone. They run on any device.
    Plain,
    /// Weights laid out for oneDNN, and attention over each sequence's real length.
    Cpu,
}
