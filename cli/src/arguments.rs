use clap::{Args, Parser, Subcommand, value_parser};
use encoding_rs::Encoding;
use prefixlab_coordinator::{reader::LabLocation, scheduler::Limits};
use prefixlab_core::lab::Lab;
use prefixlab_data::columns::Column;
use prefixlab_data::table::{FileFormat, Layout};
use prefixlab_devices::Slot;
use prefixlab_report::{format::Format, score::Metric, selection::Selection};
use std::{path::PathBuf, time::Duration};

/// Runs robust prefix-tuning experiments: training, attacks and defences, from one sweep file into SQLite.
#[derive(Parser)]
#[command(
    name = "prefixlab",
    version,
    after_help = "Example: prefixlab init --data reviews.csv && prefixlab run sweep.toml\n\nExit status: 0 done, 1 a job failed, 2 bad input, 128+N a sweep stopped by signal N."
)]
pub struct Arguments {
    /// The lab folder, which holds results.db, artifacts/ and logs/
    #[arg(long, global = true, env = "PREFIXLAB_DIR", default_value = "prefixlab-out", help_heading = "The lab")]
    dir: PathBuf,
    /// A coordinator's access.toml, in place of --dir on another machine
    #[arg(long, global = true, value_name = "FILE", help_heading = "The lab")]
    access: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a sweep file to start from, for your own data if you name it
    #[command(after_help = "Example: prefixlab init --data reviews.csv")]
    Init(InitOptions),
    /// Run a sweep on this machine and print its tables; run again, it does only what is missing
    #[command(after_help = "Example: prefixlab run sweep.toml --dry-run")]
    Run(RunOptions),
    /// Print accuracies: a row for each prefix and defence, and a column for each attack
    #[command(after_help = "Examples:\n  prefixlab results --format latex\n  prefixlab results --compare robust none")]
    Results(ResultsOptions),
    /// Print what each training cost, and what each defence costs
    #[command(after_help = "Example: prefixlab cost --target 0.85 --format markdown")]
    Cost(CostOptions),
    /// Write one HTML file with every table and figure, and each figure as SVG
    #[command(after_help = "Example: prefixlab report --out report")]
    Report {
        #[command(flatten)]
        chosen: Chosen,
        #[arg(long, value_name = "DIR", default_value = "report")]
        out: PathBuf,
    },
    /// Draw where the top layer attends: clean, attacked, and under the robust prefix
    #[command(after_help = "Examples:\n  prefixlab explain --attack uat --row 12\n  \
        prefixlab explain --text 'one from the heart .' --attacked 'One from te h art .'")]
    Explain(ExplainOptions),
    /// Give labels and probabilities for new texts, with a trained prefix
    #[command(after_help = "Example: echo 'a quiet triumph' | prefixlab predict --prefix standard")]
    Predict(PredictOptions),
    /// Write prefixes as PEFT adapters, or with --bundle one sweep's results for a colleague
    #[command(after_help = "Examples:\n  prefixlab export --prefix standard --out adapter\n  \
        prefixlab export small --bundle small-results --no-text")]
    Export {
        #[command(flatten)]
        chosen: Chosen,
        /// A new folder for the adapter, or for a folder of each if there are several
        #[arg(long, value_name = "DIR", default_value = "adapter")]
        out: PathBuf,
        /// A new folder, which opens as a lab and holds no token and no model
        #[arg(long, value_name = "DIR", conflicts_with = "out")]
        bundle: Option<PathBuf>,
        /// Leave the rows' texts, and the logs that may quote them, out of the bundle
        #[arg(long, requires = "bundle")]
        no_text: bool,
    },
    /// Print the rewrites that a `rewrite` attack tried, as a file that it can read back
    #[command(after_help = "Example: prefixlab candidates small sst2/rewrite > rewrites.jsonl")]
    Candidates {
        sweep: String,
        /// Any part of the name of the job that made them, if there are several
        job: Option<String>,
    },
    /// Run read-only SQL on the views: results, predictions, curves, costs, timings and others
    #[command(
        after_help = "Example: prefixlab query \"SELECT clean_text, text FROM predictions WHERE status = 'success' LIMIT 5\""
    )]
    Query {
        sql: String,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Start a lasting coordinator, and write access.toml in the lab folder
    #[command(after_help = "Example: prefixlab serve --listen 0.0.0.0:7420")]
    Serve(ServeOptions),
    /// Join a coordinator with this machine's devices
    #[command(after_help = "Example: prefixlab worker --access access.toml --device cuda:1")]
    Worker(WorkerOptions),
    /// Keep workers in a Slurm queue while a coordinator has work
    #[command(after_help = "Example: prefixlab slurm --max-workers 8 -- --gres=gpu:1 --time=4:00:00")]
    Slurm(SlurmOptions),
    /// Hand a sweep to a lasting coordinator
    #[command(after_help = "Example: prefixlab submit sweep.toml --wait")]
    Submit(SubmitOptions),
    /// Show sweeps, workers, and why each waiting job waits
    #[command(after_help = "Example: prefixlab status --watch")]
    Status {
        sweep: Option<String>,
        /// Keep it up to date until every sweep has ended
        #[arg(long)]
        watch: bool,
        /// Any format but `table` gives the unfinished jobs alone
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print what jobs have logged
    #[command(after_help = "Example: prefixlab logs small train: --follow")]
    Logs {
        sweep: Option<String>,
        /// Any part of a job's name
        job: Option<String>,
        /// Keep printing until the sweep has ended
        #[arg(long, short)]
        follow: bool,
    },
    /// Stop a sweep, or one job of it and what depends on that
    #[command(after_help = "Example: prefixlab cancel small")]
    Cancel {
        sweep: String,
        /// A job's name, as `status` shows it
        job: Option<String>,
    },
    /// Start a sweep's failed and cancelled jobs again
    #[command(after_help = "Example: prefixlab retry small --wait")]
    Retry {
        sweep: String,
        /// Show progress until it ends, and print the tables
        #[arg(long)]
        wait: bool,
    },
    /// Delete artifacts that no sweep needs; results are never deleted
    #[command(after_help = "Example: prefixlab gc --earlier-revisions --dry-run")]
    Gc {
        /// Only say what it would free
        #[arg(long)]
        dry_run: bool,
        /// Also delete the prefixes and other artifacts that only earlier revisions use
        #[arg(long)]
        earlier_revisions: bool,
    },
    /// Check libtorch, the devices, the disk and the hub, and say how to mend each
    #[command(after_help = "Example: prefixlab doctor --device cuda:0")]
    Doctor(DeviceOptions),
    /// Print the sweep file's JSON Schema, for editors
    #[command(after_help = "Example: prefixlab schema > sweep.schema.json")]
    Schema,
    /// Print a script that completes this command in a shell
    #[command(after_help = "Example: source <(prefixlab completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct InitOptions {
    /// The file to write
    #[arg(default_value = "sweep.toml")]
    pub sweep: PathBuf,
    /// A labelled file or its folder; its train, dev and test siblings are found by their names
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// Where the label or a text stands, by name or from 1, as in label=stars or text=2
    #[arg(long, value_name = "FIELD=COLUMN", value_parser = column)]
    pub column: Vec<(Option<String>, Column)>,
    /// csv, tsv, jsonl, json, parquet, xlsx, lines or classes
    #[arg(long, value_parser = file_format)]
    pub format: Option<FileFormat>,
    #[command(flatten)]
    pub layout: LayoutOptions,
    #[arg(long, default_value = "distilbert/distilgpt2")]
    pub model: String,
}

/// A task's keys of the same names.
#[derive(Args)]
pub struct LayoutOptions {
    /// Between the cells of a row: a mark such as ";", or "tab"
    #[arg(long, value_parser = separator)]
    separator: Option<char>,
    /// Whether quotes may enclose a cell
    #[arg(long, value_name = "BOOL")]
    quotes: Option<bool>,
    /// Whether a row names the columns
    #[arg(long, value_name = "BOOL")]
    header: Option<bool>,
    /// If not UTF-8, such as windows-1252
    #[arg(long, value_parser = prefixlab_data::text::encoding)]
    encoding: Option<&'static Encoding>,
    /// The sheet of a workbook, or the named array of a JSON file
    #[arg(long)]
    sheet: Option<String>,
}

impl LayoutOptions {
    pub fn over(&self, format: Option<FileFormat>, other: Layout) -> Layout {
        Layout {
            format: format.or(other.format),
            separator: self.separator.or(other.separator),
            quotes: self.quotes.or(other.quotes),
            header: self.header.or(other.header),
            encoding: self.encoding.or(other.encoding),
            sheet: self.sheet.clone().or(other.sheet),
        }
    }
}

#[derive(Args)]
pub struct PredictOptions {
    /// A table in any data format, or a text on each line [default: standard input]
    pub file: Option<PathBuf>,
    /// NAME, or NAME@REVISION, if the lab has several
    #[arg(long)]
    sweep: Option<String>,
    #[command(flatten)]
    filters: Filters,
    /// Where a field stands, by name or from 1, as in text=review [default: as in the task]
    #[arg(long, value_name = "FIELD=COLUMN", value_parser = column)]
    pub column: Vec<(Option<String>, Column)>,
    /// csv, tsv, jsonl, json, parquet, xlsx, lines, or text for a text on each line
    #[arg(long, value_name = "FORMAT", value_parser = file_format)]
    pub input_format: Option<FileFormat>,
    #[command(flatten)]
    pub layout: LayoutOptions,
    #[arg(long, value_enum, default_value = "jsonl")]
    pub format: PredictFormat,
    /// With --access, run a defence's program on this machine; whoever can submit can then act as you
    #[arg(long)]
    pub allow_commands: bool,
    #[command(flatten)]
    pub devices: DeviceOptions,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum PredictFormat {
    Jsonl,
    Json,
    Csv,
}

impl PredictOptions {
    pub async fn chosen<'a>(&self, place: &'a LabLocation) -> anyhow::Result<Selection<'a>> {
        Chosen { sweep: self.sweep.clone(), filters: self.filters.clone() }.selection(place).await
    }
}

#[derive(Args)]
pub struct RunOptions {
    pub sweep: PathBuf,
    /// Show the tasks, the jobs, what is reused and an estimate of the time, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, list each job even if there are more than 30
    #[arg(long, requires = "dry_run")]
    pub all_jobs: bool,
    /// Check the sweep and download its models and data, for a later run with no network
    #[arg(long, conflicts_with = "dry_run")]
    pub fetch_only: bool,
    #[command(flatten)]
    pub devices: DeviceOptions,
    #[command(flatten)]
    pub limits: LimitOptions,
    #[command(flatten)]
    pub page: PageOptions,
}

#[derive(Args)]
pub struct PageOptions {
    /// Where the live page is served, or `off`; it is plain HTTP, so reach it from elsewhere by `ssh -L`
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    pub page: String,
}

#[derive(Args)]
pub struct CostOptions {
    #[command(flatten)]
    pub chosen: Chosen,
    /// The dev accuracy to be reached [default: a point under what the standard trainings reach]
    #[arg(long, value_name = "ACCURACY", value_parser = accuracy)]
    pub target: Option<f64>,
    /// Only the table of defences; CSV and JSON hold one table at a time
    #[arg(long)]
    pub defences: bool,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct ExplainOptions {
    #[command(flatten)]
    pub chosen: Chosen,
    /// A test row, by its place in the file [default: a short one that the attack got wrong]
    #[arg(long, group = "subject")]
    pub row: Option<u32>,
    /// A clean text of your own
    #[arg(long, group = "subject", allow_hyphen_values = true)]
    pub text: Option<String>,
    /// That text under attack
    #[arg(long, requires = "text", value_name = "TEXT", allow_hyphen_values = true)]
    pub attacked: Option<String>,
    /// Words to put before it as a trigger
    #[arg(long, requires = "text", value_name = "TEXT", allow_hyphen_values = true)]
    pub trigger: Option<String>,
    /// Each of the template's other fields, such as a premise
    #[arg(long, requires = "text", value_name = "TEXT", allow_hyphen_values = true)]
    pub other: Vec<String>,
    /// Measure many test rows, in place of drawing one
    #[arg(long, group = "subject")]
    pub summary: bool,
    /// About how many
    #[arg(long, default_value_t = 256, requires = "summary", value_parser = value_parser!(u32).range(1..))]
    pub rows: u32,
    #[arg(long, value_name = "DIR", default_value = "explain")]
    pub out: PathBuf,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub devices: DeviceOptions,
}

#[derive(Args)]
pub struct ResultsOptions {
    #[command(flatten)]
    pub chosen: Chosen,
    #[arg(long, value_enum, default_value_t, conflicts_with = "compare")]
    pub metric: Metric,
    /// Give CSV and JSON the grid's shape too, with means over seeds
    #[arg(long, group = "view")]
    pub grid: bool,
    /// Show a line for each cell and seed, as CSV and JSON do
    #[arg(long, group = "view")]
    pub long: bool,
    /// Show what the controls of a robust prefix found
    #[arg(long, group = "view")]
    pub controls: bool,
    /// Show recall, precision and F1 for each class
    #[arg(long, group = "view")]
    pub per_class: bool,
    /// Show A less B on the same rows, for two prefixes, two defences, or two revisions such as paper@1 paper@2
    #[arg(long, group = "view", num_args = 2, value_names = ["A", "B"], action = clap::ArgAction::Set)]
    pub compare: Vec<String>,
    /// Show each attack's success rate, queries and size of change
    #[arg(long, group = "view")]
    pub attacks: bool,
    /// Show successful attacks, with their edits highlighted
    #[arg(long, group = "view")]
    pub examples: bool,
    /// How many examples of each attack
    #[arg(long, default_value_t = 5, requires = "examples")]
    pub limit: u32,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct Chosen {
    /// NAME, or NAME@REVISION for an earlier revision [default: every sweep; `explain` and `export` need one]
    sweep: Option<String>,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Args, Clone)]
struct Filters {
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    model: Vec<String>,
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    task: Vec<String>,
    #[arg(long, value_name = "N", help_heading = FILTERS)]
    seed: Vec<String>,
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    prefix: Vec<String>,
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    attack: Vec<String>,
    #[arg(long, value_name = "NAME", alias = "defense", help_heading = FILTERS)]
    defence: Vec<String>,
    /// Whole, as `results --long` shows it
    #[arg(long, help_heading = FILTERS)]
    variant: Vec<String>,
}

const FILTERS: &str = "Keep only (each may be repeated)";

impl Chosen {
    pub async fn selection(self, place: &LabLocation) -> anyhow::Result<Selection<'_>> {
        let Chosen { sweep, filters: Filters { model, task, seed, prefix, attack, defence, variant } } = self;
        let filters =
            prefixlab_report::selection::AXES.into_iter().zip([model, task, seed, prefix, attack, defence, variant]);
        let filters = filters.filter(|(_, names)| !names.is_empty()).collect();
        Selection { filters, ..Selection::of(place, &sweep.unwrap_or_default()) }.checked().await
    }
}

#[derive(Args)]
pub struct SubmitOptions {
    pub sweep: PathBuf,
    /// Show progress until it ends, and print the tables
    #[arg(long)]
    pub wait: bool,
    /// A higher one goes first; equal ones take turns
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    pub priority: i32,
}

#[derive(Args)]
pub struct ServeOptions {
    /// 0.0.0.0:PORT lets other machines in [default: a port on loopback]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// The name under which workers reach this machine [default: its host name]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    #[command(flatten)]
    pub page: PageOptions,
    #[command(flatten)]
    pub limits: LimitOptions,
}

#[derive(Args)]
pub struct WorkerOptions {
    #[command(flatten)]
    pub devices: DeviceOptions,
    /// Leave when all the devices have been this long without a job
    #[arg(long, value_name = "SECONDS")]
    pub idle_exit: Option<u64>,
    /// Run the programs, and call the addresses, that sweeps name; whoever can submit can then act as you
    #[arg(long)]
    pub allow_commands: bool,
}

#[derive(Args)]
pub struct SlurmOptions {
    /// The most Slurm jobs to have queued or running
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    pub max_workers: u16,
    /// How long a worker waits for a job before it gives its allocation back
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    pub idle_exit: u64,
    /// How often to ask Slurm
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = seconds)]
    pub poll: Duration,
    /// Stop once every sweep has ended
    #[arg(long)]
    pub until_done: bool,
    /// Run the programs, and call the addresses, that sweeps name; whoever can submit can then act as you
    #[arg(long)]
    pub allow_commands: bool,
    /// Options for sbatch
    #[arg(last = true)]
    pub sbatch: Vec<String>,
}

#[derive(Args)]
pub struct DeviceOptions {
    /// `cpu` or `cuda:N`; repeat it for more workers [default: every GPU, or else the CPU]
    #[arg(long)]
    pub device: Vec<Slot>,
    /// CPU threads for each worker [default: an equal share of the cores, and at most 4 for a GPU]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    pub threads: Option<u16>,
    /// Where workers keep what they download [default: ~/.cache/prefixlab]
    #[arg(long, env = "PREFIXLAB_CACHE", value_name = "DIR")]
    pub cache: Option<PathBuf>,
}

#[derive(Args)]
pub struct LimitOptions {
    /// How long a worker may be silent before its job goes to another
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    lease: Duration,
    /// How many attempts at a job may fail in a row
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    attempts: u32,
    /// How often a training saves its state
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    checkpoint_every: Duration,
}

impl Arguments {
    pub fn place(&self) -> LabLocation {
        self.access.clone().map_or_else(|| LabLocation::Folder(Lab { folder: self.dir.clone() }), LabLocation::Remote)
    }
}

impl LimitOptions {
    pub fn limits(&self) -> Limits {
        Limits { lease: self.lease, attempts: self.attempts, checkpoint_every: self.checkpoint_every }
    }
}

fn file_format(name: &str) -> serde_json::Result<FileFormat> {
    serde_json::from_value(name.into())
}

fn separator(text: &str) -> Result<char, std::char::ParseCharError> {
    if ["tab", "\\t"].contains(&text) { Ok('\t') } else { text.parse() }
}

fn column(text: &str) -> Result<(Option<String>, Column), String> {
    let (field, column) = text.split_once('=').map_or((None, text), |(field, column)| (Some(field.into()), column));
    let position = column.parse::<i64>().ok().map(TryInto::try_into).transpose()?;
    Ok((field, position.map_or_else(|| Column::Name(column.into()), Column::Position)))
}

fn accuracy(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (0.0..=100.0).contains(number));
    let is_percent = |number: f64| number > 1.0 || text.ends_with('%');
    number
        .map(|number| if is_percent(number) { number / 100.0 } else { number })
        .ok_or("expected a share such as 0.85, or 85%")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.1 to 86400")
}
