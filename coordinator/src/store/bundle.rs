//! One revision of one sweep, as databases of its own.

use super::{Store, sqlite_message};
use anyhow::{Context, Result};
use prefixlab_core::lab::Lab;
use sqlx::{AssertSqlSafe, Executor};
use std::path::Path;

const OF_REVISION: [&str; 6] = ["uploads", "nodes", "options", "cells", "planned_trainings", "sources"];
const OF_WORK: [&str; 4] = ["attempts", "class_counts", "class_triggers", "training_records"];
/// Logs and failures may quote a row.
const WITHOUT_TEXT: &str = "
    INSERT INTO verdicts SELECT work, row, label, predicted, confidence, '', NULL, trigger_text, status, queries, '[]', cut,
        remark, words_changed, edit_distance, characters_changed, batch, NULL FROM source.verdicts WHERE work IN kept;
    UPDATE work SET failure = 'failed' WHERE failure IS NOT NULL;
    UPDATE attempts SET cause = NULL;";
const WITH_TEXT: &str = "
    INSERT INTO verdicts SELECT * FROM source.verdicts WHERE work IN kept;
    INSERT INTO rewritten SELECT * FROM source.rewritten WHERE work IN kept;
    INSERT INTO explained SELECT * FROM source.explained WHERE work IN kept;
    INSERT INTO messages SELECT * FROM source.messages WHERE attempt IN (SELECT id FROM attempts);";

impl Store {
    /// Fills the new lab `to` with a revision of `from`, and writes its public views to `tables` as plain tables.
    pub async fn bundle(from: &Lab, revision: i64, with_text: bool, to: &Lab, tables: &Path) -> Result<()> {
        let mut store = Store::open(to).await?;
        let database = &mut store.connection;
        sqlx::query("ATTACH ?1 AS source")
            .bind(uri(&from.database(), "ro")?)
            .execute(&mut *database)
            .await
            .map_err(sqlite_message)?;
        let copy = |tables: &[&str], condition: &str| -> String {
            tables
                .iter()
                .map(|table| format!("INSERT INTO {table} SELECT * FROM source.{table} WHERE {condition};"))
                .collect()
        };
        // One transaction reads one state of a lab that is still running. What is overwritten is wiped.
        let script = [
            "PRAGMA main.journal_mode = DELETE; PRAGMA main.secure_delete = ON; BEGIN;",
            &format!("CREATE TEMP TABLE kept AS SELECT DISTINCT work FROM source.nodes WHERE revision = {revision};"),
            &copy(&["lab"], "true"),
            &copy(&["revisions"], &format!("id = {revision}")),
            &copy(&OF_REVISION, &format!("revision = {revision}")),
            &copy(&["work"], "id IN kept"),
            &copy(&OF_WORK, "work IN kept"),
            if with_text { WITH_TEXT } else { WITHOUT_TEXT },
            "COMMIT; DETACH source; VACUUM;",
        ];
        database.execute(AssertSqlSafe(script.concat())).await.map_err(sqlite_message)?;

        sqlx::query("ATTACH ?1 AS flat")
            .bind(uri(tables, "rwc")?)
            .execute(&mut *database)
            .await
            .map_err(sqlite_message)?;
        let public =
            "SELECT name FROM main.sqlite_schema WHERE type = 'view' AND name NOT GLOB '_*' AND name NOT GLOB 'all_*'";
        for view in sqlx::query_scalar::<_, String>(public).fetch_all(&mut *database).await? {
            database
                .execute(AssertSqlSafe(format!("CREATE TEMP TABLE whole AS SELECT * FROM main.{view}")))
                .await
                .map_err(sqlite_message)?;
            // Other programs go by a column's declared type, which one that a view computes lacks.
            let mut columns = Vec::new();
            for name in sqlx::query_scalar::<_, String>("SELECT name FROM pragma_table_info('whole')")
                .fetch_all(&mut *database)
                .await?
            {
                let kind = format!("SELECT coalesce(max(nullif(typeof(\"{name}\"), 'null')), 'real') FROM whole");
                let kind: String = sqlx::query_scalar(AssertSqlSafe(kind)).fetch_one(&mut *database).await?;
                columns.push(format!("\"{name}\" {kind}"));
            }
            let script = format!(
                "CREATE TABLE flat.{view} ({}); INSERT INTO flat.{view} SELECT * FROM whole; DROP TABLE whole;",
                columns.join(", ")
            );
            database.execute(AssertSqlSafe(script)).await.map_err(sqlite_message)?;
        }
        store.close().await;
        Ok(())
    }
}

fn uri(path: &Path, mode: &str) -> Result<String> {
    let path = std::path::absolute(path)?;
    let path = path.to_str().with_context(|| format!("{} is not UTF-8; choose another path", path.display()))?;
    Ok(format!("file:{}?mode={mode}", path.replace('%', "%25").replace('?', "%3f").replace('#', "%23")))
}
