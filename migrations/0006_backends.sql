ALTER TABLE attempts ADD COLUMN backend TEXT;

DROP VIEW all_timings;
CREATE VIEW all_timings AS
SELECT r.sweep, n.job, n.shard, n.kind, a.number AS attempt, a.state, a.worker, a.device, a.threads, a.precision,
       a.started_at, a.queued_seconds, a.load_seconds, a.compute_seconds, a.tokens, a.peak_memory_bytes, a.cause,
       (a.revision, a.node) <> (n.revision, n.node) AS reused, w.key, r.number AS revision, r.latest, a.model_seconds,
       a.software, a.backend
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN work w ON w.id = n.work
JOIN attempts a ON a.work = w.id;
