//! How attacks put their queries: a pool that counts and batches them, and a driver for searches on single rows.

pub mod driver;
pub mod pool;
