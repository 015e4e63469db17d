ALTER TABLE attempts ADD COLUMN backend TEXT;
ALTER TABLE verdicts ADD COLUMN defended_text TEXT;

-- Sums over `verdicts`: the rows that were attacked, and a JSON object with the count of each remark.
ALTER TABLE cells ADD COLUMN attacked INTEGER;
ALTER TABLE cells ADD COLUMN remarks TEXT;

UPDATE cells SET (attacked, remarks) = (
    SELECT sum(attacked), json_group_object(remark, rows) FILTER (WHERE remark IS NOT NULL) FROM (
        SELECT v.remark, count(*) AS rows, sum(v.status <> 'skipped') AS attacked FROM _verdicts v
        WHERE v.revision = cells.revision AND v.job = cells.job GROUP BY v.remark))
WHERE rows IS NOT NULL;

-- The key that the views give for work whose `key` a change of format has replaced.
ALTER TABLE work ADD COLUMN first_key TEXT;
