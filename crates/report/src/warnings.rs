//! What a reader of a sweep's numbers should know.

use crate::selection::{CELLS, Selection};
use anyhow::Result;

pub async fn of(selection: &Selection<'_>) -> Result<Vec<String>> {
    let sql = "
        WITH rated AS MATERIALIZED (
            SELECT sweep, model, task, job, device, max(ratio_to_standard IS NOT NULL) AS has_ratio FROM all_costs
            WHERE IN_SWEEP GROUP BY sweep, job),
        own AS MATERIALIZED (SELECT id FROM (SELECT *, number AS revision FROM _revisions) WHERE IN_SWEEP)
        SELECT DISTINCT n.job || ': ' || m.text
        FROM messages m CROSS JOIN attempts a ON a.id = m.attempt JOIN nodes n ON n.work = a.work
        WHERE m.warning AND n.revision IN own
        UNION ALL
        SELECT c.job || ': ' || sum(k.cut) || ' texts were cut to fit the model'
        FROM cells c CROSS JOIN _class_counts k ON (k.revision, k.job) = (c.revision, c.job)
        WHERE c.revision IN own AND c.role = 'test' AND c.defence = 'none' GROUP BY c.id HAVING sum(k.cut) > 0
        UNION ALL
        SELECT job || ': no cost ratio, as ' || iif(
            (sweep, model, task, device) IN (SELECT sweep, model, task, device FROM rated WHERE has_ratio),
            'the standard training was timed by a `time` job, and this one was not',
            'it and the standard training ran on different kinds of device; submit the sweep again to have both timed on one')
        FROM rated WHERE NOT has_ratio AND (sweep, model, task) IN (SELECT sweep, model, task FROM rated WHERE has_ratio)";
    selection.column(sql).await
}

/// A list of finished cells cannot show the others.
pub async fn of_unfinished(selection: &Selection<'_>) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT 'Cells not finished: ' || count(*) || '; `prefixlab status` says why'
         FROM {CELLS} WHERE SELECTED AND role = 'test' AND rows IS NULL HAVING count(*) > 0"
    );
    selection.column(&sql).await
}
