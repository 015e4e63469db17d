//! Commits the scheduler's effects.
//!
//! Rows of one kind go to SQLite together, as one JSON array of arrays that the statement unpacks. A statement for each
//! row would spend most of its time crossing to the driver's thread and back.

use super::rows::Statement;
use super::{Batch, Store, Write, sqlite_message};
use crate::scheduler::Change;
use anyhow::{Context, Result};
use prefixlab_core::stats::wilson;
use serde_json::{Value, json};
use sqlx::SqliteConnection;

/// The sums of the cells that the given nodes belong to, where every shard has finished.
const FINISHED_CELLS: &str = "
    SELECT c.id, sum(w.rows), sum(w.correct), total(a.compute_seconds)
    FROM cells c
    CROSS JOIN nodes n INDEXED BY nodes_by_job ON n.revision = c.revision AND n.job = c.job
    LEFT JOIN work w ON w.id = n.work
    LEFT JOIN attempts a ON a.id = w.finished_by
    WHERE c.id IN (
        SELECT cells.id FROM json_each(?1) e
        CROSS JOIN nodes ON nodes.revision = e.value ->> 0 AND nodes.node = e.value ->> 1
        CROSS JOIN cells ON cells.revision = nodes.revision AND cells.job = nodes.job)
    GROUP BY c.id
    HAVING count(*) = count(w.finished_by) AND sum(w.rows) > 0";

/// A batch is run when it has grown to this, which bounds memory.
const MAX_BATCH_BYTES: usize = 4 << 20;

impl Store {
    /// When this returns `Ok`, all of `writes` is on disk. Otherwise none of it is.
    pub async fn commit(&mut self, writes: &[Write]) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let committed = self.transact(writes).await;
        if committed.is_err() {
            // SQLite may have rolled back already, as it does on a full disk, and then this fails harmlessly.
            let _ = sqlx::query("ROLLBACK").execute(&mut self.connection).await;
        }
        committed.map_err(sqlite_message).with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Not in sqlx's `Transaction`, which loses count when SQLite rolls back by itself.
    async fn transact(&mut self, writes: &[Write]) -> sqlx::Result<()> {
        let database = &mut self.connection;
        sqlx::query("BEGIN IMMEDIATE").execute(&mut *database).await?;
        let mut batch = Batch::default();
        for write in writes {
            // These can undo an earlier write of their own kind, so they must not be reordered.
            let is_ordered = matches!(
                write,
                Write::Revision { .. } | Write::Change(Change::Checkpointed { .. } | Change::GivenUp { .. })
            );
            if is_ordered || batch.rows.values().any(|rows| rows.len() > MAX_BATCH_BYTES) {
                std::mem::take(&mut batch).run(database).await?;
            }
            batch.add(write);
        }
        batch.run(database).await?;
        sqlx::query("COMMIT").execute(database).await.map(drop)
    }
}

impl Batch {
    pub fn push(&mut self, statement: Statement, row: Value) {
        use std::fmt::Write;
        let _ = write!(self.rows.entry(statement).or_default(), ",{row}");
    }

    async fn run(mut self, database: &mut SqliteConnection) -> sqlx::Result<()> {
        self.run_statements(database).await?;
        if !self.done_nodes.is_empty() {
            let cells =
                sqlx::query_as::<_, (i64, u64, u64, f64)>(FINISHED_CELLS).bind(json!(self.done_nodes).to_string());
            for (cell, rows, correct, seconds) in cells.fetch_all(&mut *database).await? {
                let (low, high) = wilson(correct as f64, rows as f64);
                self.push(Statement::Tally, json!([cell, rows, correct, low, high, seconds]));
            }
        }
        self.run_statements(database).await
    }

    async fn run_statements(&mut self, database: &mut SqliteConnection) -> sqlx::Result<()> {
        for (statement, rows) in std::mem::take(&mut self.rows) {
            sqlx::query(statement.sql()).bind(format!("[{}]", &rows[1..])).execute(&mut *database).await?;
        }
        Ok(())
    }
}
