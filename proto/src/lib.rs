//! The gRPC protocol, and the client's side of it.

mod access;
mod client;
pub mod supervision;

use prefixlab_core::digest::NotADigest;
use prefixlab_core::plan::Named;
use std::collections::HashMap;

pub use access::{Access, SERVER_NAME, write_private};
pub use client::{Client, describe, is_refusal};

tonic::include_proto!("prefixlab");

/// Raised by a change that an older peer would misread.
pub const PROTOCOL: u32 = 3;
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// Anything that may pass gRPC's limit of 4 MiB travels in pieces of this size.
pub const CHUNK_BYTES: usize = 1 << 20;

pub fn named_to_wire(named: &Named) -> HashMap<String, String> {
    named.iter().map(|(name, digest)| (name.clone(), digest.to_string())).collect()
}

pub fn named_from_wire(wire: &HashMap<String, String>) -> Result<Named, NotADigest> {
    wire.iter().map(|(name, digest)| Ok((name.clone(), digest.parse()?))).collect()
}

impl From<from_worker::Message> for FromWorker {
    fn from(message: from_worker::Message) -> FromWorker {
        FromWorker { message: Some(message) }
    }
}
