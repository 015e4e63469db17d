//! The user's sweep file, read into typed tables with every list expanded into variants.

pub mod attack;
mod axes;
pub mod defence;
pub mod prefix;
pub mod schema;
pub mod task;

use anyhow::{Result, bail};
use prefixlab_core::plan::{CLEAN, UNDEFENDED};
use prefixlab_core::precision::Precision;
use prefixlab_core::training::DEFAULT_LENGTH;
use prefixlab_core::values::Count;
use prefixlab_methods::defences::step_size::StepSize;
use prefixlab_methods::keys::{self, Keys, Source};
use prefixlab_methods::planning::graph::MAX_NODES;
use schemars::JsonSchema;
use serde::Deserialize;
use std::path::{Path, PathBuf};

const MAX_VARIANTS: usize = 10_000;

#[derive(Debug)]
pub struct Sweep {
    pub name: String,
    /// The file as the user wrote it.
    pub text: String,
    pub path: PathBuf,
    pub models: Vec<String>,
    pub seeds: Vec<u64>,
    pub data_seeds: Vec<u64>,
    pub precision: Option<Precision>,
    pub pack_tokens: Option<usize>,
    pub time_on: Vec<String>,
    /// How many successes of each attack get attention maps.
    pub explain: usize,
    pub tasks: Vec<Table<prefixlab_data::keys::TaskKeys>>,
    pub prefixes: Vec<prefix::PrefixTable>,
    pub attacks: Vec<Table<attack::AttackKeys>>,
    pub defences: Vec<Table<defence::DefenceKeys>>,
}

/// One named table, such as `[prefixes.standard]`.
#[derive(Debug)]
pub struct Table<T> {
    pub name: String,
    /// File, line and heading, to start an error with.
    pub place: String,
    pub only: Only,
    pub variants: Vec<Variant<T>>,
}

#[derive(Clone, Debug)]
pub struct Variant<T> {
    /// The values taken from lists, such as `standard.lr=0.01`. Empty if the table has no list.
    pub label: String,
    pub keys: T,
}

/// Narrows a table to some of the sweep. An empty list admits everything.
#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Only {
    model: Vec<String>,
    task: Vec<String>,
    seed: Vec<u64>,
    prefix: Vec<String>,
    attack: Vec<String>,
    defence: Vec<String>,
}

impl Only {
    pub fn admits(&self, origin: &prefixlab_core::plan::Origin) -> bool {
        admits(&self.model, &origin.model)
            && admits(&self.task, &origin.task)
            && admits(&self.seed, &origin.seed)
            && admits(&self.prefix, &origin.prefix)
    }

    /// The clean rows and the undefended prefix are always in a sweep.
    pub fn admits_pair(&self, attack: &str, defence: &str) -> bool {
        (attack == CLEAN || admits(&self.attack, &attack.into()))
            && (defence == UNDEFENDED || admits(&self.defence, &defence.into()))
    }
}

fn admits<T: PartialEq>(list: &[T], value: &T) -> bool {
    list.is_empty() || list.contains(value)
}

#[derive(Deserialize, JsonSchema)]
struct TopKeys {
    /// In the results. The default is the file's.
    name: Option<String>,
    /// A folder, or a model on the Hugging Face hub as NAME or NAME@REVISION.
    model: Vec<String>,
    /// Drives training and attacks.
    seed: Option<Vec<u32>>,
    /// Drives samples and splits.
    data_seed: Option<Vec<u32>>,
    /// "bf16" or "f32". The default is the lab's.
    #[schemars(with = "Option<String>")]
    precision: Option<Precision>,
    /// The tokens that go through the model at a time. Fewer need less memory. The default follows from the model.
    pack_tokens: Option<Count>,
    /// Kinds of device to time every training on.
    #[serde(default)]
    time_on: Vec<String>,
    /// How many successes of each attack get attention maps.
    explain: Option<u8>,
}

impl Sweep {
    pub fn read(path: &Path) -> Result<Sweep> {
        Sweep::parse(path, &keys::read_text(path)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Sweep> {
        let source = Source { path, text };
        let mut root = source.root()?;
        root.make_lists(|key| ["model", "seed", "data_seed", "time_on"].contains(&key))?;
        let mut rest = root.clone();
        ["tasks", "prefixes", "attacks", "defences"]
            .into_iter()
            .try_for_each(|section| rest.take_table(section).map(drop))?;
        let top: TopKeys = rest.last_group()?;
        let seeds = |listed: Option<Vec<u32>>| listed.unwrap_or(vec![1]).into_iter().map(u64::from).collect();
        let mut sweep = Sweep {
            name: top.name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned()),
            text: text.into(),
            path: path.into(),
            models: top.model,
            seeds: seeds(top.seed),
            data_seeds: seeds(top.data_seed),
            precision: top.precision,
            pack_tokens: top.pack_tokens.map(|tokens| tokens.0),
            time_on: top.time_on,
            explain: top.explain.unwrap_or(1).into(),
            tasks: root.tables("tasks", |name, keys| read_table(name, keys, task::decode))?,
            prefixes: root.tables("prefixes", prefix::read)?,
            attacks: root.tables("attacks", |name, keys| read_table(name, keys, attack::decode))?,
            defences: root.tables("defences", |name, keys| read_table(name, keys, defence::decode))?,
        };
        defence::resolve_stacks(&mut sweep.defences, |method| {
            defence::decode(method, Source { path, text: "" }.root()?)
        })?;
        sweep.check()?;
        Ok(sweep)
    }

    /// Paths in the file are relative to it.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    /// Whether any of its jobs trains, searches or chooses on dev rows.
    pub fn needs_dev_rows(&self) -> bool {
        let mut prefixes = self.prefixes.iter().flat_map(|prefix| &prefix.table.variants);
        let mut attacks = self.attacks.iter().flat_map(|table| &table.variants);
        let mut defences = self.defences.iter().flat_map(|table| &table.variants);
        prefixes.any(|it| matches!(it.keys, prefix::PrefixKeys::Trained(_)))
            || attacks.any(|it| it.keys.method.needs_dev_rows())
            || defences.any(|it| matches!(it.keys.step_size(), Some(StepSize::Chosen { .. })))
    }

    pub fn longest_prefix(&self) -> usize {
        let prefixes = self.prefixes.iter().flat_map(|prefix| &prefix.table.variants);
        prefixes.map(|it| it.keys.length().unwrap_or(DEFAULT_LENGTH)).max().unwrap_or(0)
    }

    fn check(&self) -> Result<()> {
        let file = self.path.display();
        if self.name.is_empty() || self.name.contains('@') {
            bail!("{file}: the sweep's `name` may not be empty or hold `@`, which marks a revision");
        }
        if self.tasks.is_empty() {
            bail!("{file}: the sweep has no task; add a table such as [tasks.sst2]");
        }
        if self.prefixes.is_empty() {
            bail!("{file}: the sweep has no prefix; add a table such as [prefixes.standard]");
        }
        if let Some(table) = self.attacks.iter().find(|table| table.name == CLEAN) {
            bail!("{}: `{CLEAN}` is always in a sweep; remove or rename this table", table.place);
        }
        if let Some(table) = self.defences.iter().find(|table| table.name == UNDEFENDED) {
            bail!("{}: `{UNDEFENDED}` is always in a sweep; remove or rename this table", table.place);
        }
        if self.least_jobs() > MAX_NODES {
            bail!("{file}: the sweep has more than {MAX_NODES} jobs; shorten its lists, or split it into several");
        }
        self.tasks.iter().try_for_each(|table| self.check_only(table))?;
        self.prefixes.iter().try_for_each(|prefix| self.check_only(&prefix.table))?;
        self.attacks.iter().try_for_each(|table| self.check_only(table))?;
        self.defences.iter().try_for_each(|table| self.check_only(table))
    }

    /// By multiplying, so that too many are refused before any is planned. Tables with `only` are left to the planner.
    fn least_jobs(&self) -> usize {
        fn variants<'a, T: 'a>(tables: impl IntoIterator<Item = &'a Table<T>>) -> usize {
            tables.into_iter().filter(|table| table.only == Only::default()).map(|table| table.variants.len()).sum()
        }
        let cells = (1 + variants(&self.attacks)).saturating_mul(1 + variants(&self.defences));
        let (tasks, prefixes) = (variants(&self.tasks), variants(self.prefixes.iter().map(|prefix| &prefix.table)));
        let axes = [self.models.len(), self.seeds.len(), self.data_seeds.len(), tasks, prefixes];
        axes.into_iter().fold(cells.saturating_add(1), usize::saturating_mul)
    }

    /// A misspelt name in `only` would otherwise drop the table without a word.
    fn check_only<T>(&self, table: &Table<T>) -> Result<()> {
        fn names<'a, T: 'a>(tables: impl IntoIterator<Item = &'a Table<T>>, always: Option<&str>) -> Vec<String> {
            always.map(String::from).into_iter().chain(tables.into_iter().map(|table| table.name.clone())).collect()
        }
        let numbers = |seeds: &[u64]| seeds.iter().map(u64::to_string).collect();
        let only = &table.only;
        let lists: [(&str, &Vec<String>, Vec<String>); 6] = [
            ("model", &only.model, self.models.clone()),
            ("seed", &numbers(&only.seed), numbers(&self.seeds)),
            ("task", &only.task, names(&self.tasks, None)),
            ("prefix", &only.prefix, names(self.prefixes.iter().map(|prefix| &prefix.table), None)),
            ("attack", &only.attack, names(&self.attacks, Some(CLEAN))),
            ("defence", &only.defence, names(&self.defences, Some(UNDEFENDED))),
        ];
        for (axis, listed, known) in lists {
            if let Some(stranger) = listed.iter().find(|name| !known.contains(name)) {
                bail!("{}: `only` names the {axis} `{stranger}`, but the sweep has {}", table.place, known.join(", "));
            }
        }
        Ok(())
    }
}

fn read_table<T>(name: &str, mut keys: Keys, decode: fn(&str, Keys) -> Result<T>) -> Result<Table<T>> {
    let only = match keys.take_table("only")? {
        Some(mut only) => {
            only.make_lists(|_| true)?;
            only.last_group()?
        }
        None => Only::default(),
    };
    let variants = axes::expand(name, &keys)?.into_iter();
    let variants = variants.map(|(label, keys)| Ok(Variant { label, keys: decode(name, keys)? }));
    Ok(Table { name: name.into(), place: keys.place(), only, variants: variants.collect::<Result<_>>()? })
}
