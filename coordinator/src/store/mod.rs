//! The lab's SQLite database.

mod bundle;
mod copy;
mod format_1;
mod past;
mod query;
mod rows;
mod write;

use crate::scheduler::Change;
use anyhow::{Context, Result, bail, ensure};
use prefixlab_core::lab::Lab;
use prefixlab_core::{digest::Digest, plan::Plan};
use prefixlab_proto::LogLine;
use sqlx::migrate::Migrator;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteLockingMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

pub use past::read_plan;
pub use query::{REMOTE_QUERY_LIMIT, SHARED_QUERY_LIMIT, Table, TooSlow};

/// A call of `prefixlab explain` runs as the sweep `explain:NAME@REVISION`. This condition leaves those out.
pub const IS_USERS_SWEEP: &str = "sweep NOT GLOB 'explain:*@*'";

static MIGRATIONS: Migrator = sqlx::migrate!("../migrations");
const VIEWS: &str = include_str!("../../../migrations/current/views.sql");
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Revision {
    pub id: i64,
    pub sweep: String,
    pub number: u32,
    pub plan: Digest,
    pub source: String,
    pub priority: i32,
}

pub enum Write {
    Change(Change),
    /// With a plan if the revision is new.
    Revision {
        revision: Revision,
        new_plan: Option<Arc<Plan>>,
    },
    Log(LogLine),
}

#[derive(Default)]
struct Batch {
    /// Each statement's rows, as JSON with a comma in front of each.
    rows: BTreeMap<rows::Statement, String>,
    done_nodes: Vec<(i64, usize)>,
}

pub struct Store {
    /// It must end before the connection does.
    copy: Option<copy::Backup>,
    connection: SqliteConnection,
    path: PathBuf,
}

impl Store {
    /// Opens the database to write, and brings its format up to date. The caller holds the lab's lock.
    pub async fn open(lab: &Lab) -> Result<Store> {
        let path = lab.database();
        let options = SqliteConnectOptions::new().filename(&path).create_if_missing(true).busy_timeout(BUSY_TIMEOUT);
        // Not yet in the lab's journal mode, which would write to a file that may have to be refused.
        let mut unchanged = Store::connect(lab, options.clone()).await?;
        unchanged.is_up_to_date().await?;
        unchanged.close().await;

        let options = if lab.is_on_network() {
            options.journal_mode(SqliteJournalMode::Delete).locking_mode(SqliteLockingMode::Exclusive)
        } else {
            options.journal_mode(SqliteJournalMode::Wal)
        };
        let mut store =
            Store::connect(lab, options.synchronous(SqliteSynchronous::Full).pragma("cache_size", "-65536")).await?;
        store
            .migrate(lab)
            .await
            .with_context(|| format!("cannot update the format of {}; it is unchanged", path.display()))?;
        Ok(store)
    }

    /// Opens the database of a lab whose coordinator, if it has one, lets others read.
    pub async fn open_to_read(lab: &Lab) -> Result<Store> {
        let path = lab.database();
        ensure!(
            path.is_file(),
            "there is no lab at {}; run a sweep first, or name the lab folder with --dir",
            lab.folder.display()
        );
        let options = SqliteConnectOptions::new().filename(&path).busy_timeout(BUSY_TIMEOUT);
        // Where it can, it opens to write: only then can SQLite undo a transaction that a killed coordinator left.
        let mut store = Store::connect(lab, options).await?;
        if store.is_up_to_date().await? {
            return Ok(store);
        }
        store.close().await;
        let _lock = lab.lock()?;
        Store::open(lab).await
    }

    pub async fn close(self) {
        drop(self.copy);
        let _ = self.connection.close().await;
    }

    async fn connect(lab: &Lab, options: SqliteConnectOptions) -> Result<Store> {
        let path = lab.database();
        let connection = options
            .connect()
            .await
            .map_err(sqlite_message)
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Store { copy: None, connection, path })
    }

    /// Refuses a database that is damaged, is not a lab's, or comes from a later prefixlab.
    async fn is_up_to_date(&mut self) -> Result<bool> {
        let path = self.path.display();
        let tables =
            sqlx::query_scalar::<_, String>("SELECT name FROM sqlite_schema").fetch_all(&mut self.connection).await;
        let tables = tables
            .map_err(sqlite_message)
            .with_context(|| format!("cannot read {path}; restore it from a copy, or choose another --dir"))?;
        if tables.is_empty() {
            return Ok(false);
        }
        ensure!(
            tables.iter().any(|name| name == "_sqlx_migrations"),
            "{path} is not a prefixlab database; choose another --dir"
        );
        let version = sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM _sqlx_migrations");
        let version: i64 = version
            .fetch_one(&mut self.connection)
            .await
            .map_err(sqlite_message)
            .with_context(|| format!("cannot read {path}"))?;
        let known = MIGRATIONS.iter().map(|migration| migration.version).max().unwrap_or(0);
        if version > known {
            bail!(
                "{path} has schema version {version}, and this prefixlab knows up to {known}; install a newer prefixlab"
            );
        }
        Ok(version == known)
    }

    /// Applies all the missing migrations and then installs today's views, or does nothing.
    async fn migrate(&mut self, lab: &Lab) -> Result<()> {
        let is_behind = !self.is_up_to_date().await?;
        let mut transaction = self.connection.begin_with("BEGIN IMMEDIATE").await?;
        let before =
            sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut *transaction).await.ok();
        MIGRATIONS.run_direct(None, &mut *transaction, false).await?;
        if before == Some(format_1::SCHEMA) {
            format_1::upgrade(&mut transaction, &lab.artifacts()).await?;
        }
        if is_behind {
            // They are dropped by name, so that views which the user has added stay.
            let names = VIEWS.lines().filter_map(|line| line.strip_prefix("CREATE VIEW ")?.split(' ').next());
            let drops: String = names.map(|name| format!("DROP VIEW IF EXISTS {name};")).collect();
            sqlx::Executor::execute(&mut *transaction, AssertSqlSafe(drops + VIEWS)).await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// SQLite's own words, without the driver's wrapping.
fn sqlite_message(error: sqlx::Error) -> anyhow::Error {
    match error {
        sqlx::Error::Database(error) => anyhow::anyhow!("{}", error.message()),
        other => other.into(),
    }
}
