use crate::{Process, wait_until};
use prefixlab_models::tiny::{self, LABELS, TEMPLATE, Tiny};
use prefixlab_proto::Access;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{cell::Cell, fs};

/// One of the built programs, which `make test` builds first.
pub fn binary(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name(name);
    assert!(path.is_file(), "{} is missing; run the tests with `make test`", path.display());
    path
}

pub struct Printed {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

/// A user's folder: a model, three data files, and the lab `lab`.
pub struct Project {
    folder: tempfile::TempDir,
    pub variables: Vec<(&'static str, String)>,
    processes: Cell<usize>,
}

impl Default for Project {
    fn default() -> Project {
        let project = Project { folder: tempfile::tempdir().unwrap(), variables: Vec::new(), processes: Cell::new(0) };
        Tiny::default().write(&project.path("model")).unwrap();
        for (file, count, seed) in [("train.jsonl", 200, 1), ("dev.jsonl", 60, 2), ("test.jsonl", 150, 3)] {
            project.write_rows(file, &tiny::reviews(count, seed));
        }
        project
    }
}

impl Project {
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from));
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    pub fn write_rows(&self, name: &str, rows: &[(String, usize)]) {
        self.write(
            name,
            rows.iter()
                .map(|(text, label)| json!({ "text": text, "label": LABELS[*label] }).to_string() + "\n")
                .collect::<String>(),
        );
    }

    /// Writes `s.toml`, the sweep `s`: the toy task, and then `tables`.
    pub fn sweep(&self, tables: &str) {
        let task = format!(
            "train = 'train.jsonl'\ndev = 'dev.jsonl'\ntest = 'test.jsonl'\ntemplate = {TEMPLATE:?}\nlabels = {LABELS:?}"
        );
        self.write("s.toml", format!("model = 'model'\nseed = 1\n[tasks.toy]\n{task}\n{tables}\n"));
    }

    /// Any program, in the project's folder and cut off from the user's own caches and GPUs.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).env("PREFIXLAB_DIR", "lab").env("PREFIXLAB_CACHE", "cache");
        command
            .env("HF_HOME", "hub")
            .env("HF_HUB_OFFLINE", "1")
            .env_remove("HF_HUB_CACHE")
            .env("CUDA_VISIBLE_DEVICES", "");
        command.envs(self.variables.iter().cloned());
        command
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(binary("prefixlab"));
        command.args(line.split_whitespace());
        command
    }

    pub fn output(command: &mut Command) -> Printed {
        let output = command.output().unwrap();
        Printed {
            status: output.status.code(),
            out: String::from_utf8(output.stdout).unwrap(),
            err: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn expect(&self, status: i32, line: &str) -> Printed {
        let printed = Project::output(&mut self.command(line));
        assert_eq!(printed.status, Some(status), "prefixlab {line}\n{}{}", printed.out, printed.err);
        printed
    }

    #[track_caller]
    pub fn run(&self) -> Printed {
        self.expect(0, "run s.toml --threads 1")
    }

    /// The rows as arrays, or none while the lab cannot be read.
    pub fn try_query(&self, sql: &str) -> Result<Value, String> {
        let printed = Project::output(self.command("query --format json").arg(sql));
        let rows: Vec<serde_json::Map<String, Value>> = serde_json::from_str(&printed.out).map_err(|_| printed.err)?;
        Ok(rows.into_iter().map(|row| Value::from_iter(row.into_values())).collect())
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> Value {
        self.try_query(sql).unwrap()
    }

    #[track_caller]
    pub fn value(&self, sql: &str) -> Value {
        self.query(sql)[0][0].clone()
    }

    /// Waits until `sql` gives a row.
    #[track_caller]
    pub fn wait_for_row(&self, sql: &str) {
        wait_until(sql, || self.try_query(sql).is_ok_and(|rows| rows != json!([])));
    }

    /// Everything that must not depend on the fleet.
    pub fn findings(&self) -> Value {
        let queries = [
            "SELECT job, row, predicted, confidence, text, trigger_text, status, queries FROM predictions ORDER BY job, row",
            "SELECT job, seed, variant, steps, prefix_file FROM costs ORDER BY 1, 2, 3",
            "SELECT job, seed, variant, step, train_loss, dev_loss FROM curves ORDER BY 1, 2, 3, 4",
        ];
        queries.iter().map(|sql| self.query(sql)).inspect(|rows| assert_ne!(*rows, json!([]))).collect()
    }

    pub fn spawn(&self, command: &mut Command) -> Process {
        let number = self.processes.replace(self.processes.get() + 1);
        Process::start(command, self.path(format!("process-{number}.log"))).unwrap()
    }

    pub fn start(&self, line: &str) -> Process {
        self.spawn(&mut self.command(line))
    }

    pub fn serve(&self, options: &str) -> Process {
        let server = self.start(&format!("serve {options}"));
        server.wait_for("listening on");
        server
    }

    pub fn access(&self) -> Access {
        Access::read(&self.path("lab/access.toml")).unwrap()
    }

    /// A worker as on another machine: with a copy of the access file, and a cache of its own.
    pub fn remote_worker(&self, access: &Access) -> Process {
        let home = format!("node-{}", self.processes.get());
        fs::create_dir_all(self.path(&home)).unwrap();
        access.write(&self.path(&home).join("access.toml")).unwrap();
        self.start(&format!("worker --threads 1 --access {home}/access.toml --cache {home}/cache"))
    }

    pub fn worker(&self) -> Process {
        self.remote_worker(&self.access())
    }

    /// Compiles a stand-in library from `tests/c`.
    pub fn library(&self, source: &str, name: &str) -> PathBuf {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("c").join(source);
        assert!(self.program("cc").args(["-shared", "-fPIC", "-o", name]).arg(source).status().unwrap().success());
        self.path(name)
    }
}
