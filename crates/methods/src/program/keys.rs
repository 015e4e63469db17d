//! The keys of `method = "command"`.

use super::Program;
use crate::planning::graph::Graph;
use anyhow::{Context, Result};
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
    #[schemars(skip)]
    program: Option<Program>,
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
    /// Uploads the program's files, which go on record as `kind`.
    pub fn gather(&mut self, kind: &str, graph: &mut Graph) -> Result<()> {
        self.program = Some(Program::gather(self, kind, graph)?);
        Ok(())
    }

    pub fn program(&self) -> Result<&Program> {
        self.program.as_ref().context("the job lacks its program")
    }

    pub(super) fn files(&self) -> Vec<String> {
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
