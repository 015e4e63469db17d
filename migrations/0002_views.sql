-- The public interface, documented in docs/database.md. Each `all_` view holds every revision; the view of the same
-- name without it holds each sweep's latest. Views whose names start with `_` are private.

CREATE VIEW sweeps AS
SELECT sweep, number AS revision, number = (SELECT max(number) FROM revisions WHERE sweep = r.sweep) AS latest,
       priority, submitted_at, source
FROM revisions r;

CREATE VIEW _revisions AS
SELECT id, sweep, number, number = (SELECT max(number) FROM revisions WHERE sweep = r.sweep) AS latest FROM revisions r;

CREATE VIEW _choices AS
SELECT o.revision, o.node, o.variant, o.settings
FROM options o
JOIN nodes n ON n.revision = o.revision AND n.node = o.node
JOIN work w ON w.id = n.work AND w.choice = o.choice;

-- Cells, labelled with what was chosen for them on the dev rows.
CREATE VIEW _cells AS
SELECT r.sweep, r.number, r.latest, c.id, c.revision, c.job, c.role, c.model, c.task, c.seed, c.prefix, c.attack,
       c.defence, trim(coalesce(selected.variant, '') || ' ' || c.variant) AS variant,
       json_patch(json_patch(c.settings, coalesce(selected.settings, '{}')), coalesce(step.settings, '{}')) AS settings,
       c.threat, c.transferred, c.reference, c.rows, c.correct, 1.0 * c.correct / c.rows AS accuracy, c.ci_low,
       c.ci_high, c.seconds
FROM cells c
JOIN _revisions r ON r.id = c.revision
LEFT JOIN _choices selected ON selected.revision = c.revision AND selected.node = c.selection
LEFT JOIN _choices step ON step.revision = c.revision AND step.node = c.step_choice;

CREATE VIEW all_results AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       c.rows, c.correct, c.accuracy, c.ci_low, c.ci_high, 1.0 * clean.correct / clean.rows AS clean_accuracy, c.threat,
       c.transferred, c.settings, c.seconds, c.number AS revision, c.latest
FROM _cells c
JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
WHERE c.role = 'test' AND c.rows IS NOT NULL AND clean.rows IS NOT NULL
ORDER BY c.id;

CREATE VIEW all_predictions AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       v.row, v.label, v.predicted, v.confidence, v.clean_text, coalesce(v.text, v.clean_text) AS text, v.trigger_text,
       v.status, v.queries, v.edits, v.cut, c.number AS revision, c.latest
FROM _cells c
JOIN nodes n ON n.revision = c.revision AND n.job = c.job
JOIN verdicts v ON v.work = n.work
WHERE c.role = 'test' AND c.rows IS NOT NULL;

CREATE VIEW _trainings AS
SELECT r.sweep, r.number, r.latest, n.job, p.revision, p.training, p.model, p.task, p.seed, p.prefix, p.variant,
       p.settings, p.baseline, p.timers, t.steps, t.steps_per_epoch, t.seconds, t.shared, t.trainable_parameters,
       t.dev_accuracy, 'artifacts/' || t.prefix AS prefix_file, t.curve, a.device, t.peak_memory_bytes,
       EXISTS (SELECT 1 FROM attempts WHERE work = w.id AND checkpointed AND device <> a.device) AS mixed
FROM planned_trainings p
JOIN _revisions r ON r.id = p.revision
JOIN nodes n ON n.revision = p.revision AND n.node = p.node
JOIN work w ON w.id = n.work
JOIN attempts a ON a.id = w.finished_by
JOIN training_records t ON t.work = w.id AND t.member = p.member;

CREATE VIEW all_curves AS
SELECT t.sweep, t.job, t.model, t.task, t.seed, t.prefix, t.variant, t.settings,
       json_extract(look.value, '$.step') AS step,
       1.0 * json_extract(look.value, '$.step') / t.steps_per_epoch AS epoch,
       json_extract(look.value, '$.train_loss') AS train_loss,
       json_extract(look.value, '$.dev_loss') AS dev_loss,
       json_extract(look.value, '$.dev_accuracy') AS dev_accuracy,
       json_extract(look.value, '$.seconds') AS seconds,
       t.device, t.shared, t.number AS revision, t.latest
FROM _trainings t, json_each(t.curve) look;

-- A training's pace on each kind of device: from a `time` job where there is one, and as observed otherwise.
CREATE VIEW _paces AS
WITH timed AS (
    SELECT p.revision, p.training, a.device, avg(t.seconds / t.steps) AS step_seconds,
           max(t.peak_memory_bytes) AS peak_memory_bytes, 'timed' AS timing
    FROM planned_trainings p, json_each(p.timers) timer
    JOIN nodes n ON n.revision = p.revision AND n.node = json_extract(timer.value, '$[0]')
    JOIN work w ON w.id = n.work
    JOIN attempts a ON a.id = w.finished_by
    JOIN training_records t ON t.work = w.id AND t.member = json_extract(timer.value, '$[1]')
    GROUP BY p.revision, p.training, a.device
)
SELECT * FROM timed
UNION ALL
SELECT revision, training, device, seconds / steps, peak_memory_bytes,
       CASE WHEN shared THEN 'shared' WHEN mixed THEN 'mixed' ELSE 'observed' END
FROM _trainings
WHERE (revision, training, device) NOT IN (SELECT revision, training, device FROM timed);

CREATE VIEW all_costs AS
SELECT t.sweep, t.job, t.model, t.task, t.seed, t.prefix, t.variant, pace.device, t.steps,
       1.0 * t.steps / t.steps_per_epoch AS epochs, pace.step_seconds * t.steps AS seconds,
       pace.step_seconds * t.steps_per_epoch AS seconds_per_epoch,
       (pace.step_seconds * t.steps_per_epoch) / (standard_pace.step_seconds * standard.steps_per_epoch)
           AS ratio_to_standard,
       t.trainable_parameters, pace.peak_memory_bytes, pace.timing, t.dev_accuracy, t.prefix_file, t.settings,
       t.number AS revision, t.latest
FROM _trainings t
JOIN _paces pace ON pace.revision = t.revision AND pace.training = t.training
LEFT JOIN _trainings standard ON standard.revision = t.revision AND standard.training = t.baseline
LEFT JOIN _paces standard_pace ON standard_pace.revision = t.revision AND standard_pace.training = t.baseline
    AND standard_pace.device = pace.device AND standard_pace.timing = pace.timing
    AND pace.timing IN ('timed', 'observed')
ORDER BY t.revision, t.training, pace.device;

CREATE VIEW all_timings AS
SELECT r.sweep, n.job, n.shard, n.kind, a.number AS attempt, a.state, a.worker, a.device, a.threads, a.precision,
       a.started_at, a.queued_seconds, a.load_seconds, a.compute_seconds, a.tokens, a.peak_memory_bytes, a.cause,
       (a.revision, a.node) <> (n.revision, n.node) AS reused, w.key, r.number AS revision, r.latest
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN work w ON w.id = n.work
JOIN attempts a ON a.work = w.id;

CREATE VIEW results AS SELECT * FROM all_results WHERE latest;
CREATE VIEW predictions AS SELECT * FROM all_predictions WHERE latest;
CREATE VIEW curves AS SELECT * FROM all_curves WHERE latest;
CREATE VIEW costs AS SELECT * FROM all_costs WHERE latest;
CREATE VIEW timings AS SELECT * FROM all_timings WHERE latest;

CREATE VIEW step_sizes AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       json_extract(c.settings, '$.defence.lr') AS lr, c.rows, c.correct, c.accuracy, c.ci_low, c.ci_high
FROM _cells c
WHERE c.latest AND c.role = 'dev' AND c.defence <> 'none' AND c.rows IS NOT NULL
ORDER BY c.id;

CREATE VIEW triggers AS
WITH by_class AS (
    SELECT n.revision, n.job, t.label, t.ids, t.text, count(*) AS rows, avg(v.predicted = v.label) AS accuracy
    FROM class_triggers t
    JOIN nodes n ON n.work = t.work
    JOIN verdicts v ON v.work = t.work AND v.label = t.label
    GROUP BY n.revision, n.job, t.label
)
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.variant, found.label, found.ids, found.text,
       found.rows, found.accuracy, random.accuracy AS random_accuracy
FROM _cells c
JOIN by_class found ON found.revision = c.revision AND found.job = c.job
LEFT JOIN cells control ON control.revision = c.revision AND control.role = 'control' AND control.reference = c.job
    AND control.rows IS NOT NULL
LEFT JOIN by_class random ON random.revision = c.revision AND random.job = control.job AND random.label = found.label
WHERE c.latest AND c.role = 'test' AND c.rows IS NOT NULL
ORDER BY c.id, found.label;

CREATE VIEW logs AS
SELECT r.sweep, n.job, n.shard, a.number AS attempt, a.state, m.id AS line, m.at, m.warning, m.text
FROM nodes n
JOIN _revisions r ON r.id = n.revision AND r.latest
JOIN attempts a ON a.work = n.work
JOIN messages m ON m.attempt = a.id;
