//! The sweep file, and the planner that turns it into a graph of jobs.

pub mod choice;
pub mod guard;
pub mod job;
pub mod methods;
pub mod planner;
pub mod prediction;
pub mod program;
pub mod sweep;
