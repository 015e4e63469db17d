//! The keys of `method = "command"`.

use super::source::Keys;
use crate::values::Positive;
use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize)]
pub struct CommandKeys {
    pub command: Vec<String>,
    pub files: Vec<String>,
    pub timeout: f64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Words {
    Line(String),
    List(Vec<String>),
}

pub(super) fn take(keys: &mut Keys) -> Result<CommandKeys> {
    let whole = keys.clone();
    let command = match keys.take("command")? {
        Some(Words::Line(line)) => shlex::split(&line),
        Some(Words::List(words)) => Some(words),
        None => None,
    };
    let remedy = r#"`command` must name a program; write `command = ["python3", "attack.py"]`"#;
    Ok(CommandKeys {
        command: command.filter(|words| !words.is_empty()).ok_or_else(|| whole.error("command", remedy))?,
        files: match keys.take("files")? {
            Some(Words::Line(file)) => vec![file],
            Some(Words::List(files)) => files,
            None => Vec::new(),
        },
        timeout: keys.take("timeout")?.unwrap_or(Positive(600.0)).0,
    })
}
