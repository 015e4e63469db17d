//! Copies the database a little at a time through the writer's own connection, whose commits the copy follows.

use super::{Store, sqlite_message};
use anyhow::{Context, Result, ensure};
use libsqlite3_sys as sqlite;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, SqliteConnection};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

const PAGES_AT_A_TIME: i32 = 1024;

pub struct Backup {
    backup: NonNull<sqlite::sqlite3_backup>,
    path: PathBuf,
    _target: SqliteConnection,
}

// SAFETY: only its store uses it, and never while a statement runs on either connection.
unsafe impl Send for Backup {}

impl Drop for Backup {
    fn drop(&mut self) {
        // SAFETY: the backup is live, and both connections are still open.
        unsafe { sqlite::sqlite3_backup_finish(self.backup.as_ptr()) };
    }
}

impl Store {
    /// Returns whether the copy at `path` is now whole. Another path gives up the copy that is under way.
    pub async fn copy_some(&mut self, path: &Path) -> Result<bool> {
        let copy = match self.copy.take().filter(|copy| copy.path == path) {
            Some(copy) => copy,
            None => self.start_copy(path).await?,
        };
        let _source = self.connection.lock_handle().await?;
        // SAFETY: the backup is live, the source is locked, and nothing else has the target.
        let code = unsafe { sqlite::sqlite3_backup_step(copy.backup.as_ptr(), PAGES_AT_A_TIME) };
        ensure!(
            [sqlite::SQLITE_OK, sqlite::SQLITE_DONE].contains(&code),
            "cannot copy the database to {} for a slow query (SQLite's code {code}); free space there, or set TMPDIR",
            path.display()
        );
        self.copy = (code == sqlite::SQLITE_OK).then_some(copy);
        Ok(self.copy.is_none())
    }

    async fn start_copy(&mut self, path: &Path) -> Result<Backup> {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let options = options.journal_mode(SqliteJournalMode::Off).synchronous(SqliteSynchronous::Off);
        let mut target = options.connect().await.map_err(sqlite_message)?;
        let (mut to, mut from) = (target.lock_handle().await?, self.connection.lock_handle().await?);
        let main = c"main".as_ptr();
        // SAFETY: both handles are open and locked.
        let backup = unsafe {
            sqlite::sqlite3_backup_init(to.as_raw_handle().as_ptr(), main, from.as_raw_handle().as_ptr(), main)
        };
        drop(to);
        Ok(Backup {
            backup: NonNull::new(backup).context("cannot start to copy the database")?,
            path: path.into(),
            _target: target,
        })
    }
}
