//! The data readers give their remedies as keys of a sweep file. `init` and `predict` take options instead.

use anyhow::{Error, anyhow};

pub fn as_options(error: Error) -> Error {
    let message = format!("{error:#}")
        .replace(r#"as in `encoding = "windows-1252"`"#, "as in --encoding windows-1252")
        .replace(" (paths are relative to the sweep file)", "");
    anyhow!(message)
}

/// For a command that has `--column` too.
pub fn with_column_option(error: Error) -> Error {
    let message = as_options(error).to_string();
    anyhow!(
        message
            .split_once("as in `columns =")
            .map_or(message.clone(), |(start, _)| format!("{start}as in --column text=2"))
    )
}
