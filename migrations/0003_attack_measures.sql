ALTER TABLE attempts ADD COLUMN model_seconds REAL;

ALTER TABLE verdicts ADD COLUMN remark TEXT;
ALTER TABLE verdicts ADD COLUMN words_changed REAL;
ALTER TABLE verdicts ADD COLUMN edit_distance INTEGER;
ALTER TABLE verdicts ADD COLUMN characters_changed REAL;

-- `candidates` is a JSON list of pairs: a text, and the filter that rejected it or null.
CREATE TABLE rewritten (
    work INTEGER NOT NULL,
    row INTEGER NOT NULL,
    text TEXT NOT NULL,
    candidates TEXT NOT NULL,
    PRIMARY KEY (work, row)
);

DROP VIEW all_predictions;
CREATE VIEW all_predictions AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       v.row, v.label, v.predicted, v.confidence, v.clean_text, coalesce(v.text, v.clean_text) AS text, v.trigger_text,
       v.status, v.queries, v.edits, v.cut, c.number AS revision, c.latest,
       v.remark, v.words_changed, v.edit_distance
FROM _cells c
CROSS JOIN nodes n INDEXED BY nodes_by_job ON n.revision = c.revision AND n.job = c.job
CROSS JOIN verdicts v ON v.work = n.work
WHERE c.role = 'test' AND c.rows IS NOT NULL;

DROP VIEW all_timings;
CREATE VIEW all_timings AS
SELECT r.sweep, n.job, n.shard, n.kind, a.number AS attempt, a.state, a.worker, a.device, a.threads, a.precision,
       a.started_at, a.queued_seconds, a.load_seconds, a.compute_seconds, a.tokens, a.peak_memory_bytes, a.cause,
       (a.revision, a.node) <> (n.revision, n.node) AS reused, w.key, r.number AS revision, r.latest, a.model_seconds
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN work w ON w.id = n.work
JOIN attempts a ON a.work = w.id;

CREATE INDEX controls_by_reference ON cells (revision, reference) WHERE role = 'control';

CREATE VIEW _verdicts AS
SELECT n.revision, n.job, v.* FROM nodes n INDEXED BY nodes_by_job CROSS JOIN verdicts v ON v.work = n.work;

CREATE VIEW _rewritten AS
SELECT r.sweep, n.job, w.row, w.text, w.candidates, r.number AS revision, r.latest
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN rewritten w ON w.work = n.work
WHERE n.kind = 'rewrite';

CREATE VIEW rewrites AS
SELECT w.sweep, w.job, w.row, w.text AS clean_text, c.key + 1 AS place, c.value ->> 0 AS text, c.value ->> 1 AS rejected
FROM _rewritten w, json_each(w.candidates) c
WHERE w.latest;
