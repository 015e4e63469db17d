//! The keys of `method = "command"`.

use prefixlab_core::values::Positive;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CommandKeys {
    /// The program and its arguments, as a list or as one line. No shell runs it.
    #[schemars(with = "Words")]
    pub command: CommandLine,
    /// Other files and folders that it reads, which travel with it.
    #[serde(default)]
    files: Option<Words>,
    /// Seconds for which it may make no progress.
    #[serde(default = "ten_minutes")]
    pub timeout: Positive,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Words {
    Line(String),
    List(Vec<String>),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "Words")]
pub struct CommandLine(pub Vec<String>);

impl TryFrom<Words> for CommandLine {
    type Error = &'static str;

    fn try_from(words: Words) -> Result<CommandLine, &'static str> {
        let words = match words {
            Words::Line(line) => shlex::split(&line),
            Words::List(words) => Some(words),
        };
        words
            .filter(|words| !words.is_empty())
            .map(CommandLine)
            .ok_or(r#"`command` must name a program, as in ["python3", "attack.py"]"#)
    }
}

impl CommandKeys {
    pub fn files(&self) -> Vec<String> {
        match self.files.clone() {
            Some(Words::Line(file)) => vec![file],
            Some(Words::List(files)) => files,
            None => Vec::new(),
        }
    }
}

fn ten_minutes() -> Positive {
    Positive(600.0)
}
