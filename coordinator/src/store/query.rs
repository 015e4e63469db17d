//! Users' SQL, which may only read.

use super::{Store, sqlite_message};
use anyhow::{Result, bail, ensure};
use libsqlite3_sys as sqlite;
use prefixlab_proto::Sql;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Column, Executor, Row, SqlSafeStr, Statement, TypeInfo, ValueRef};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::{Duration, Instant};
use tokio_stream::StreamExt;

/// On the writer's own connection, a query holds up the whole lab.
pub const SHARED_QUERY_LIMIT: Duration = Duration::from_millis(200);
pub const REMOTE_QUERY_LIMIT: Duration = Duration::from_secs(300);
const MAX_VALUES: usize = 20_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the query passed its limit of {0:?}; narrow it, or run it on the lab folder when the coordinator has stopped")]
pub struct TooSlow(Duration);

impl Store {
    pub async fn query(&mut self, sql: &Sql, limit: Option<Duration>) -> Result<Table> {
        let started = Instant::now();
        let is_in_time = move || limit.is_none_or(|limit| started.elapsed() < limit);
        self.guard(Some(is_in_time)).await?;
        let table = self.read_table(sql, is_in_time).await;
        self.guard(None::<fn() -> bool>).await?;
        match table {
            Err(_) if !is_in_time() => Err(TooSlow(limit.unwrap_or_default()).into()),
            Err(error) if error.to_string().contains("authoriz") => {
                bail!("a query may only read; start it with SELECT or WITH")
            }
            table => table,
        }
    }

    async fn read_table(&mut self, sql: &Sql, is_in_time: impl Fn() -> bool) -> Result<Table> {
        let statement =
            self.connection.prepare(AssertSqlSafe(sql.text.clone()).into_sql_str()).await.map_err(sqlite_message)?;
        let columns: Vec<String> = statement.columns().iter().map(|column| column.name().into()).collect();
        let query = sql.parameters.iter().fold(statement.query(), |query, parameter| query.bind(parameter));
        let (mut stream, mut rows) = (query.fetch(&mut self.connection), Vec::new());
        while let Some(row) = stream.try_next().await.map_err(sqlite_message)? {
            ensure!(is_in_time(), "interrupted");
            ensure!(row.columns().iter().map(Column::name).eq(&columns), "give one statement at a time");
            ensure!(
                rows.len() * columns.len() < MAX_VALUES,
                "the result passes the limit of {MAX_VALUES} values; add LIMIT or WHERE"
            );
            rows.push((0..columns.len()).map(|column| value(&row, column)).collect::<Result<_>>()?);
        }
        Ok(Table { columns, rows })
    }

    /// Allows only reading, for as long as `go_on` says; or with none, allows everything again.
    async fn guard(&mut self, go_on: Option<impl FnMut() -> bool + Send + 'static>) -> Result<()> {
        let mut handle = self.connection.lock_handle().await?;
        let authorizer = go_on.is_some().then_some(only_reading as _);
        // SAFETY: the handle is locked, and the callback takes no data of ours.
        unsafe { sqlite::sqlite3_set_authorizer(handle.as_raw_handle().as_ptr(), authorizer, std::ptr::null_mut()) };
        match go_on {
            Some(go_on) => handle.set_progress_handler(100_000, go_on),
            None => handle.remove_progress_handler(),
        }
        Ok(())
    }
}

/// A read-only connection would not do: ATTACH and VACUUM INTO name files, and work on one.
unsafe extern "C" fn only_reading(
    _: *mut c_void,
    action: c_int,
    name: *const c_char,
    _: *const c_char,
    _: *const c_char,
    _: *const c_char,
) -> c_int {
    // SAFETY: SQLite passes null or a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes().to_ascii_lowercase());
    let allowed = match action {
        sqlite::SQLITE_SELECT | sqlite::SQLITE_READ | sqlite::SQLITE_FUNCTION | sqlite::SQLITE_RECURSIVE => true,
        sqlite::SQLITE_PRAGMA => matches!(name.as_deref(), Some(b"table_info" | b"table_list" | b"integrity_check")),
        _ => false,
    };
    if allowed { sqlite::SQLITE_OK } else { sqlite::SQLITE_DENY }
}

fn value(row: &SqliteRow, column: usize) -> Result<Value> {
    let raw = row.try_get_raw(column)?;
    Ok(match raw.type_info().name() {
        _ if raw.is_null() => Value::Null,
        "INTEGER" => row.try_get_unchecked::<i64, _>(column)?.into(),
        "REAL" => row.try_get_unchecked::<f64, _>(column)?.into(),
        _ => String::from_utf8_lossy(row.try_get_unchecked(column)?).into(),
    })
}
