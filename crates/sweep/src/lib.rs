//! The sweep file, and the planner that turns it into a graph of jobs. It names no attack and no defence.

pub mod planner;
pub mod sweep;
