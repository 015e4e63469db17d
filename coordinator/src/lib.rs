//! Schedules jobs onto workers and keeps their results. It knows a job's inputs, needs and cost, and never what the
//! job does.
//!
//! The gRPC [`service`] turns calls into commands for the one task in [`dispatcher`]. That task feeds the pure
//! [`scheduler`], has the [`store`] commit its effects, and only then sends any message or reply.

mod dispatcher;
pub mod gc;
mod identity;
pub mod reader;
pub mod scheduler;
pub mod server;
mod service;
pub mod store;
