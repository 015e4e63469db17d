//! Writes the synonym table from a folder of WordNet 3.0's files, such as Debian's `wordnet-base` installs:
//!
//!     cargo run --release --example wordnet_table /usr/share/wordnet | gzip -9n > crates/methods/data/wordnet.txt.gz

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).context("give the folder that holds data.noun")?;
    print!("{}", prefixlab_methods::text::wordnet::derive::table(folder.as_ref())?);
    Ok(())
}
