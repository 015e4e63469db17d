//! The user's own program, as a sweep names it and a job carries it.

mod keys;
mod running;

pub use keys::CommandKeys;
pub use running::Running;

use crate::model::Bytes;
use crate::planning::graph::Graph;
use anyhow::{Context, Result, ensure};
use prefixlab_core::artifacts::stays_inside;
use prefixlab_core::digest::Digest;
use prefixlab_core::{lab::Lab, spec::Artifact};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf, absolute};
use std::{fs, iter::once};

const MAX_BYTES: u64 = 256 << 20;
const SCRIPTS: [&str; 7] = ["py", "sh", "js", "rb", "pl", "jl", "R"];
const MAX_FILES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    /// What is copied into the folder in which it runs.
    pub files: Vec<ProgramFile>,
    /// Of the files that it names but that stay where they are, such as an interpreter. They only enter the job's key.
    pub hashes: Vec<Digest>,
    /// Seconds for which it may make no progress.
    pub timeout: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramFile {
    pub path: PathBuf,
    pub executable: bool,
    pub content: Artifact<Bytes>,
}

impl Program {
    /// The files beside the sweep that the command names travel with the job, as do those that `files` names. They go on
    /// record as `kind`.
    fn gather(keys: &CommandKeys, kind: &str, graph: &mut Graph) -> Result<Program> {
        let (command, extra, timeout) = (&keys.command.0, &keys.files(), keys.timeout.0);
        let folder = absolute(graph.folder.join("."))?;
        let real_folder = folder.canonicalize()?;
        let (mut program, mut travelling) =
            (Program { command: Vec::new(), files: Vec::new(), hashes: Vec::new(), timeout }, BTreeSet::new());
        for (index, word) in command.iter().enumerate() {
            let (option, name) = match word.split_once('=') {
                Some((option, name)) if option.starts_with('-') => (&word[..=option.len()], name),
                _ => ("", word.as_str()),
            };
            let (path, mut word) = (folder.join(name), word.clone());
            // A virtual environment's interpreter is a link out of the folder, and works only where it stands.
            let is_inside = || path.canonicalize().is_ok_and(|real| real.starts_with(&real_folder));
            if path.is_file() && stays_inside(Path::new(name)) && is_inside() {
                travelling.insert(path);
                word = if index == 0 { Path::new(".").join(name).display().to_string() } else { word };
            } else if path.is_file() {
                program.hashes.push(hash(&path)?);
                word = format!("{option}{}", path.display());
            } else if index == 0 {
                ensure!(
                    !word.contains('/'),
                    "there is no program {} (paths are relative to the sweep file)",
                    path.display()
                );
                program.hashes.extend(which::which(&word).ok().map(|path| hash(&path)).transpose()?);
            } else {
                // The program runs in a folder that holds only what travels, so it could not find such a script.
                let is_script = Path::new(name).extension().is_some_and(|end| SCRIPTS.iter().any(|it| end == *it));
                let is_first = command[1..index].iter().all(|word| word.starts_with('-') || word == "run");
                ensure!(
                    !(is_script && is_first && option.is_empty() && !name.contains(' ') && !name.starts_with('/')),
                    "there is no script {} (paths are relative to the sweep file)",
                    path.display()
                );
            }
            program.command.push(word);
        }
        for name in extra {
            ensure!(
                stays_inside(Path::new(name)),
                "`files` may name only what lies under the sweep's folder; move {name} there"
            );
            let entries = walkdir::WalkDir::new(folder.join(name)).follow_links(true).into_iter();
            // These change by themselves, which would run the attack again, and a lab holds its token.
            let is_left = |path: &Path| {
                path.ends_with("__pycache__")
                    || path.ends_with(".git")
                    || Lab { folder: path.into() }.database().exists()
            };
            for entry in entries.filter_entry(|entry| !is_left(entry.path())) {
                let entry = entry.with_context(|| format!("cannot read {name}, which `files` names"))?;
                travelling.extend(once(entry.into_path()).filter(|path| path.is_file()));
                ensure!(
                    travelling.len() <= MAX_FILES,
                    "`files` names more than {MAX_FILES} files; install libraries on the workers"
                );
            }
        }
        let mut bytes = 0;
        for path in travelling {
            let metadata = path.metadata().with_context(|| cannot_read(&path))?;
            bytes += metadata.len();
            ensure!(
                bytes <= MAX_BYTES,
                "with {}, the program's files pass the limit of 256 MiB; name a large one by its absolute path",
                path.display()
            );
            let content = graph.upload_bytes(fs::read(&path).with_context(|| cannot_read(&path))?);
            let executable = metadata.permissions().mode() & 0o100 != 0;
            let path = path.strip_prefix(&folder)?;
            graph.read_from(kind, &graph.folder.join(path))?;
            program.files.push(ProgramFile { path: path.into(), executable, content });
        }
        Ok(program)
    }
}

fn hash(path: &Path) -> Result<Digest> {
    Digest::of_file(path).with_context(|| cannot_read(path))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
