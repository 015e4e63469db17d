//! What an experiment is, apart from where and how it runs.
//!
//! A [`sweep::Sweep`] is read from the user's file, and the [`planner`] turns it into a [`plan::Plan`]: a graph of
//! [`job::Spec`]s over content-addressed [`artifacts`], and the labels under which their results are shown.

/// `eprintln!` that does not panic when standard error is a closed pipe or a file on a full disk.
#[macro_export]
macro_rules! note {
    ($($part:tt)*) => {{
        let _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($part)*) + "\n").as_bytes());
    }};
}

pub mod artifacts;
pub mod behaviour;
pub mod candidates;
pub mod choice;
pub mod data;
pub mod digest;
pub mod guard;
pub mod job;
pub mod memory;
pub mod methods;
pub mod plan;
pub mod planner;
pub mod prediction;
pub mod program;
pub mod random;
pub mod report;
pub mod rows;
pub mod stats;
pub mod sweep;
pub mod template;
pub mod values;
pub mod vectors;
pub mod word_list;
