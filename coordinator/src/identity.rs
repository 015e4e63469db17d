//! A coordinator's certificate, key and token.

use anyhow::Result;
use prefixlab_core::digest::Digest;
use prefixlab_core::lab::{Lab, ServerMode};
use prefixlab_proto::{Access, SERVER_NAME, write_private};
use std::fs;

pub struct Identity {
    pub certificate: String,
    pub key: String,
    pub token: String,
}

impl Identity {
    /// A lasting coordinator keeps the one that it had, so that its workers can come back after a restart.
    /// Deleting `access.toml` makes a new one.
    pub fn of(lab: &Lab, mode: ServerMode, earlier: Option<&Access>) -> Result<Identity> {
        let key_file = lab.folder.join("server.key");
        if let (Some(access), Ok(key)) = (earlier, fs::read_to_string(&key_file)) {
            return Ok(Identity { certificate: access.certificate.clone(), key, token: access.token.clone() });
        }
        // It is valid for thousands of years either way, so a worker's wrong clock does not matter.
        let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_string()])?;
        let token = Digest::of(&rand::random::<[u8; 32]>()).to_string();
        let identity = Identity { certificate: made.cert.pem(), key: made.signing_key.serialize_pem(), token };
        if mode == ServerMode::Serve {
            write_private(&key_file, &identity.key)?;
        }
        Ok(identity)
    }
}
