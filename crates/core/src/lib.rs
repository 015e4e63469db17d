//! What all the other crates share: content-addressed files, rows of data, the job graph, and what jobs record.

/// `eprintln!` that does not panic when standard error is a closed pipe or a file on a full disk.
#[macro_export]
macro_rules! note {
    ($($part:tt)*) => {{
        let _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($part)*) + "\n").as_bytes());
    }};
}

pub mod artifacts;
pub mod behaviour;
pub mod digest;
pub mod hub;
pub mod lab;
pub mod log;
pub mod memory;
pub mod plan;
pub mod precision;
pub mod random;
pub mod records;
pub mod rows;
pub mod sample;
pub mod spec;
pub mod stats;
pub mod task;
pub mod template;
pub mod training;
pub mod tuning;
pub mod values;
