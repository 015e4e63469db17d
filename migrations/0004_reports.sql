ALTER TABLE attempts ADD COLUMN software TEXT;
ALTER TABLE verdicts ADD COLUMN batch INTEGER;
-- JSON, where the line tells of a look at the dev rows.
ALTER TABLE messages ADD COLUMN look TEXT;
-- A JSON list: the prefix's training for each answer of `selection`.
ALTER TABLE cells ADD COLUMN trainings TEXT;
ALTER TABLE cells ADD COLUMN snapshot INTEGER;
ALTER TABLE cells ADD COLUMN collection TEXT;
ALTER TABLE cells ADD COLUMN undefended TEXT;
ALTER TABLE cells ADD COLUMN macro_f1 REAL;
ALTER TABLE cells ADD COLUMN majority REAL;

CREATE TABLE sources (
    revision INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    hash TEXT NOT NULL
);

CREATE TABLE explained (
    work INTEGER NOT NULL,
    place INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (work, place)
);

-- Sums over `verdicts`, so that no table of results has to read them.
CREATE TABLE class_counts (
    work INTEGER NOT NULL,
    label TEXT NOT NULL,
    rows INTEGER NOT NULL,
    correct INTEGER NOT NULL,
    predicted INTEGER NOT NULL,
    cut INTEGER NOT NULL,
    PRIMARY KEY (work, label)
) WITHOUT ROWID;

INSERT INTO class_counts
SELECT work, label, sum(gold), sum(correct), sum(1 - gold), sum(cut) FROM (
    SELECT work, label, 1 AS gold, predicted = label AS correct, cut FROM verdicts
    UNION ALL SELECT work, predicted, 0, 0, 0 FROM verdicts)
GROUP BY work, label;

-- For one cell at a time: SQLite does not push a correlated condition into a view that groups.
CREATE VIEW _class_counts AS
SELECT n.revision, n.job, k.* FROM nodes n INDEXED BY nodes_by_job CROSS JOIN class_counts k ON k.work = n.work;

UPDATE cells SET (macro_f1, majority) = (
    SELECT avg(2.0 * correct / (rows + predicted)), 1.0 * max(rows) / sum(rows) FROM (
        SELECT sum(k.rows) AS rows, sum(k.correct) AS correct, sum(k.predicted) AS predicted FROM _class_counts k
        WHERE k.revision = cells.revision AND k.job = cells.job GROUP BY k.label))
WHERE rows IS NOT NULL;

DROP VIEW _cells;
CREATE VIEW _cells AS
SELECT r.sweep, r.number, r.latest, c.id, c.revision, c.job, c.role, c.model, c.task, c.seed, c.prefix, c.attack,
       c.defence, trim(coalesce(so.variant, '') || ' ' || c.variant) AS variant,
       CASE WHEN c.selection IS NULL AND c.step_choice IS NULL THEN c.settings
            ELSE json_patch(json_patch(c.settings, coalesce(so.settings, '{}')), coalesce(lo.settings, '{}')) END AS settings,
       c.threat, c.transferred, c.reference, c.rows, c.correct, 1.0 * c.correct / c.rows AS accuracy, c.ci_low,
       c.ci_high, c.seconds, c.macro_f1, c.majority, c.snapshot, c.collection, c.undefended, c.step_choice,
       c.trainings ->> iif(c.selection IS NULL, 0, sw.choice) AS training
FROM _revisions r
CROSS JOIN cells c ON c.revision = r.id
LEFT JOIN nodes sn ON sn.revision = c.revision AND sn.node = c.selection
LEFT JOIN work sw ON sw.id = sn.work
LEFT JOIN options so ON so.revision = c.revision AND so.node = c.selection AND so.choice = sw.choice
LEFT JOIN nodes ln ON ln.revision = c.revision AND ln.node = c.step_choice
LEFT JOIN work lw ON lw.id = ln.work
LEFT JOIN options lo ON lo.revision = c.revision AND lo.node = c.step_choice AND lo.choice = lw.choice;
DROP VIEW _choices;

DROP VIEW all_results;
CREATE VIEW all_results AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       c.rows, c.correct, c.accuracy, c.ci_low, c.ci_high, 1.0 * clean.correct / clean.rows AS clean_accuracy, c.threat,
       c.transferred, c.settings, c.seconds, c.number AS revision, c.latest, c.macro_f1, c.majority AS majority_accuracy
FROM _cells c
CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
WHERE c.role = 'test' AND c.rows IS NOT NULL AND clean.rows IS NOT NULL
ORDER BY c.id;

CREATE VIEW all_classes AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, k.label, sum(k.rows) AS rows,
       sum(k.correct) AS correct, sum(k.predicted) AS predicted, 1.0 * sum(k.correct) / sum(k.rows) AS recall,
       1.0 * sum(k.correct) / sum(k.predicted) AS precision, 2.0 * sum(k.correct) / sum(k.rows + k.predicted) AS f1,
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN _class_counts k ON k.revision = c.revision AND k.job = c.job
WHERE c.role = 'test' AND c.rows IS NOT NULL
GROUP BY c.id, c.sweep, c.number, c.latest, c.job, k.label;

DROP VIEW all_predictions;
CREATE VIEW all_predictions AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       v.row, v.label, v.predicted, v.confidence, v.clean_text, coalesce(v.text, v.clean_text) AS text, v.trigger_text,
       v.status, v.queries, v.edits, v.cut, c.number AS revision, c.latest,
       v.remark, v.words_changed, v.edit_distance, v.batch
FROM _cells c
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'test' AND c.rows IS NOT NULL;

DROP VIEW all_timings;
CREATE VIEW all_timings AS
SELECT r.sweep, n.job, n.shard, n.kind, a.number AS attempt, a.state, a.worker, a.device, a.threads, a.precision,
       a.started_at, a.queued_seconds, a.load_seconds, a.compute_seconds, a.tokens, a.peak_memory_bytes, a.cause,
       (a.revision, a.node) <> (n.revision, n.node) AS reused, w.key, r.number AS revision, r.latest, a.model_seconds,
       a.software
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN work w ON w.id = n.work
JOIN attempts a ON a.work = w.id;

-- The looks of finished trainings, and those that running ones have logged so far.
CREATE VIEW _looks AS
SELECT sweep, revision, latest, model, task, seed, prefix, variant, step, epoch, train_loss, dev_loss, dev_accuracy,
       seconds, shared
FROM all_curves
UNION ALL
SELECT r.sweep, r.number, r.latest, p.model, p.task, p.seed, p.prefix, p.variant, m.look ->> 'step',
       1.0 * (m.look ->> 'step') / (m.look ->> 'steps_per_epoch'), m.look ->> 'train_loss', m.look ->> 'dev_loss',
       m.look ->> 'dev_accuracy', max(m.look ->> 'seconds'), p.member > 0
FROM planned_trainings p
CROSS JOIN _revisions r ON r.id = p.revision
CROSS JOIN nodes n ON n.revision = p.revision AND n.node = p.node
CROSS JOIN work w ON w.id = n.work AND w.finished_by IS NULL
CROSS JOIN attempts a ON a.work = w.id
CROSS JOIN messages m ON m.attempt = a.id AND m.look ->> 'member' = p.member
GROUP BY p.revision, p.training, m.look ->> 'step';

CREATE VIEW _training_seconds AS
SELECT t.revision, t.training, t.job, t.baseline, t.prefix, t.variant, t.settings ->> '$.prefix.method' AS method,
       t.steps, pace.device, pace.step_seconds, pace.timing
FROM _trainings t
JOIN _paces pace ON pace.revision = t.revision AND pace.training = t.training;

CREATE VIEW all_result_costs AS
WITH paces AS MATERIALIZED (SELECT * FROM _training_seconds)
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, c.accuracy, t.device,
       coalesce(c.snapshot, t.steps) AS training_steps, t.step_seconds * coalesce(c.snapshot, t.steps) AS training_seconds,
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN paces t ON t.revision = c.revision AND t.training = c.training
WHERE c.role = 'test' AND c.rows IS NOT NULL;

CREATE VIEW _job_seconds AS
SELECT n.revision, n.job, a.device, a.compute_seconds AS seconds, w.rows
FROM nodes n INDEXED BY nodes_by_job
CROSS JOIN work w ON w.id = n.work
CROSS JOIN attempts a ON a.id = w.finished_by;

CREATE INDEX cells_by_collection ON cells (revision, collection) WHERE role = 'dev';

CREATE VIEW all_triggers AS
WITH by_class AS (
    SELECT n.revision, n.job, t.label, t.ids, t.text, sum(k.rows) AS rows, 1.0 * sum(k.correct) / sum(k.rows) AS accuracy
    FROM class_triggers t
    CROSS JOIN class_counts k ON k.work = t.work AND k.label = t.label AND k.rows > 0
    JOIN nodes n ON n.work = t.work
    GROUP BY n.revision, n.job, t.label
)
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.variant, found.label, found.ids, found.text,
       found.rows, found.accuracy, random.accuracy AS random_accuracy, c.number AS revision, c.latest
FROM _cells c
JOIN by_class found ON found.revision = c.revision AND found.job = c.job
LEFT JOIN cells control ON control.revision = c.revision AND control.role = 'control' AND control.reference = c.job
    AND control.rows IS NOT NULL
LEFT JOIN by_class random ON random.revision = c.revision AND random.job = control.job AND random.label = found.label
WHERE c.role = 'test' AND c.rows IS NOT NULL
ORDER BY c.id, found.label;

DROP VIEW triggers;
CREATE VIEW triggers AS SELECT * FROM all_triggers WHERE latest;
CREATE VIEW classes AS SELECT * FROM all_classes WHERE latest;
CREATE VIEW result_costs AS SELECT * FROM all_result_costs WHERE latest;

CREATE VIEW provenance AS
SELECT r.sweep, r.number AS revision, r.latest, s.kind, s.name, s.hash FROM sources s JOIN _revisions r ON r.id = s.revision;

-- `prefixlab explain` runs its job as a sweep of its own, named `explain:NAME@REVISION`.
CREATE VIEW _explanations AS
SELECT own.sweep, own.number AS revision, own.latest, n.job, own.id <> r.id AS asked, r.sweep || '@' || r.number AS run,
       r.id AS run_id, e.work, e.place, e.body
FROM explained e
JOIN nodes n ON n.work = e.work AND n.kind = 'explain'
JOIN revisions r ON r.id = n.revision
JOIN _revisions own ON iif(r.sweep GLOB 'explain:*@*', r.sweep = 'explain:' || own.sweep || '@' || own.number, own.id = r.id);
