//! Reads back what a new scheduler needs to know.

use super::{Revision, Store};
use crate::scheduler::{Admission, History, Past};
use anyhow::{Context, Result};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::Plan;
use sqlx::{query_as, query_scalar};
use std::sync::Arc;

pub fn read_plan(artifacts: &Artifacts, digest: Digest) -> Result<Plan> {
    let plan: Plan = serde_json::from_slice(&artifacts.read(digest)?).context("it is not a plan")?;
    plan.check()?;
    Ok(plan)
}

impl Store {
    pub async fn latest_revisions(&mut self) -> Result<Vec<Revision>> {
        let sql = "SELECT id, sweep, max(number), plan, source, priority FROM revisions GROUP BY sweep ORDER BY id";
        let rows: Vec<(i64, String, u32, String, String, i32)> = query_as(sql).fetch_all(&mut self.connection).await?;
        let revisions = rows.into_iter().map(|(id, sweep, number, plan, source, priority)| {
            Ok(Revision { id, sweep, number, plan: plan.parse()?, source, priority })
        });
        revisions.collect()
    }

    /// The lab's past, with `resumed` as its runs.
    pub async fn past(&mut self, resumed: &[Revision], artifacts: &Artifacts) -> Result<Past> {
        let past = self.read_past(resumed, artifacts).await;
        past.with_context(|| {
            format!("{} is damaged; restore it from a copy, or choose another --dir", self.path.display())
        })
    }

    async fn read_past(&mut self, resumed: &[Revision], artifacts: &Artifacts) -> Result<Past> {
        let database = &mut self.connection;
        let precision: Option<String> =
            query_scalar("SELECT precision FROM lab").fetch_optional(&mut *database).await?;
        let mut past = Past {
            precision: precision.map(|precision| precision.parse()).transpose()?,
            last_attempt: query_scalar("SELECT coalesce(max(id), 0) FROM attempts").fetch_one(&mut *database).await?,
            ..Past::default()
        };

        type WorkRow = (String, Option<String>, Option<String>, Option<String>, u32);
        let sql =
            "SELECT key, outputs, checkpoint, failure, (SELECT count(*) FROM attempts WHERE work = work.id) FROM work";
        for (key, outputs, checkpoint, given_up, attempts) in
            query_as::<_, WorkRow>(sql).fetch_all(&mut *database).await?
        {
            let (key, checkpoint) = (key.parse()?, checkpoint.map(|digest| digest.parse()).transpose()?);
            past.histories.insert(key, History { attempts, failures: 0, checkpoint, given_up });
            if let Some(outputs) = outputs {
                past.results.insert(key, Arc::new(serde_json::from_str(&outputs)?));
            }
        }

        let sql = "SELECT a.id, w.key, a.worker FROM attempts a JOIN work w ON w.id = a.work WHERE a.state = 'running'";
        for (attempt, key, worker) in query_as::<_, (u64, String, String)>(sql).fetch_all(&mut *database).await? {
            past.running.push((attempt, key.parse()?, worker));
        }

        for Revision { id, sweep, number, plan, priority, .. } in resumed {
            let cancelled = query_scalar("SELECT node FROM nodes WHERE revision = ? AND cancelled").bind(id);
            let cancelled: Vec<u32> = cancelled.fetch_all(&mut *database).await?;
            let cancelled = cancelled.into_iter().map(|node| node as usize).collect();
            match read_plan(artifacts, *plan) {
                Ok(plan) => past.runs.push(Admission {
                    id: *id,
                    number: *number,
                    plan: Arc::new(plan),
                    priority: *priority,
                    cancelled,
                }),
                Err(error) => tracing::warn!("the sweep `{sweep}` is left out until it is submitted again: {error:#}"),
            }
        }
        Ok(past)
    }
}
