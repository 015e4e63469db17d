-- Every view, as it is today. They replace the lab's own whenever it is migrated, so a change here needs a migration.
--
-- The views are the public interface, documented in docs/database.md. Each `all_` view holds every revision; the view
-- of the same name without it holds each sweep's latest. Views whose names start with `_` are private.

---- Sweeps

CREATE VIEW sweeps AS
SELECT sweep, number AS revision, number = (SELECT max(number) FROM revisions WHERE sweep = r.sweep) AS latest,
       priority, submitted_at, source
FROM revisions r;

CREATE VIEW _revisions AS
SELECT id, sweep, number, number = (SELECT max(number) FROM revisions WHERE sweep = r.sweep) AS latest FROM revisions r;

CREATE VIEW provenance AS
SELECT r.sweep, r.number AS revision, r.latest, s.kind, s.name, s.hash FROM sources s JOIN _revisions r ON r.id = s.revision;

---- Results

-- Cells, labelled with what was chosen for them on the dev rows.
CREATE VIEW _cells AS
SELECT r.sweep, r.number, r.latest, c.id, c.revision, c.job, c.role, c.model, c.task, c.seed, c.prefix, c.attack,
       c.defence, trim(coalesce(so.variant, '') || ' ' || c.variant) AS variant,
       CASE WHEN c.selection IS NULL AND c.step_choice IS NULL THEN c.settings
            ELSE json_patch(json_patch(c.settings, coalesce(so.settings, '{}')), coalesce(lo.settings, '{}')) END AS settings,
       c.threat, c.transferred, c.reference, c.rows, c.correct, 1.0 * c.correct / c.rows AS accuracy, c.ci_low,
       c.ci_high, c.seconds, c.macro_f1, c.majority, c.snapshot, c.collection, c.undefended, c.step_choice,
       c.trainings ->> iif(c.selection IS NULL, 0, sw.choice) AS training,
       c.settings ->> '$.attack.max_queries' AS budget, c.attacked, c.remarks
FROM _revisions r
CROSS JOIN cells c ON c.revision = r.id
LEFT JOIN nodes sn ON sn.revision = c.revision AND sn.node = c.selection
LEFT JOIN work sw ON sw.id = sn.work
LEFT JOIN options so ON so.revision = c.revision AND so.node = c.selection AND so.choice = sw.choice
LEFT JOIN nodes ln ON ln.revision = c.revision AND ln.node = c.step_choice
LEFT JOIN work lw ON lw.id = ln.work
LEFT JOIN options lo ON lo.revision = c.revision AND lo.node = c.step_choice AND lo.choice = lw.choice;

CREATE VIEW _verdicts AS
SELECT n.revision, n.job, v.* FROM nodes n INDEXED BY nodes_by_job CROSS JOIN verdicts v ON v.work = n.work;

-- This is for one cell at a time: SQLite does not push a correlated condition into a view that groups.
CREATE VIEW _class_counts AS
SELECT n.revision, n.job, k.* FROM nodes n INDEXED BY nodes_by_job CROSS JOIN class_counts k ON k.work = n.work;

CREATE VIEW all_results AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       c.rows, c.correct, c.accuracy, c.ci_low, c.ci_high, 1.0 * clean.correct / clean.rows AS clean_accuracy, c.threat,
       c.transferred, c.settings, c.seconds, c.number AS revision, c.latest, c.macro_f1, c.majority AS majority_accuracy,
       c.budget, coalesce(c.remarks ->> 'out-of-queries', 0) AS out_of_queries,
       coalesce(c.remarks ->> 'no-candidates', 0) AS no_candidates
FROM _cells c
CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
WHERE c.role = 'test' AND c.rows IS NOT NULL AND clean.rows IS NOT NULL
ORDER BY c.id;
CREATE VIEW results AS SELECT * FROM all_results WHERE latest;

CREATE VIEW all_classes AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, k.label, sum(k.rows) AS rows,
       sum(k.correct) AS correct, sum(k.predicted) AS predicted, 1.0 * sum(k.correct) / sum(k.rows) AS recall,
       1.0 * sum(k.correct) / sum(k.predicted) AS precision, 2.0 * sum(k.correct) / sum(k.rows + k.predicted) AS f1,
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN _class_counts k ON k.revision = c.revision AND k.job = c.job
WHERE c.role = 'test' AND c.rows IS NOT NULL
GROUP BY c.id, c.sweep, c.number, c.latest, c.job, k.label;
CREATE VIEW classes AS SELECT * FROM all_classes WHERE latest;

CREATE VIEW all_predictions AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       v.row, v.label, v.predicted, v.confidence, v.clean_text, coalesce(v.text, v.clean_text) AS text, v.trigger_text,
       v.status, v.queries, v.edits, v.cut, c.number AS revision, c.latest,
       v.remark, v.words_changed, v.edit_distance, v.batch, v.defended_text
FROM _cells c
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'test' AND c.rows IS NOT NULL;
CREATE VIEW predictions AS SELECT * FROM all_predictions WHERE latest;

CREATE VIEW all_worst_cases AS
SELECT sweep, job, model, task, seed, prefix, defence, variant, threat, rows, correct, accuracy, ci_low, ci_high,
       number AS revision, latest
FROM _cells WHERE role = 'worst' AND rows IS NOT NULL;
CREATE VIEW worst_cases AS SELECT * FROM all_worst_cases WHERE latest;

CREATE VIEW all_certificates AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.defence, c.variant,
       c.settings ->> '$.certificate.changes' AS changes, c.settings ->> '$.certificate.radius' AS radius,
       v.row, CASE WHEN v.remark = 'undecided' THEN 'unknown' WHEN v.status = 'failed' THEN 'robust'
                   WHEN v.status = 'success' THEN 'counterexample' ELSE 'wrong' END AS verdict,
       v.clean_text, iif(v.status = 'success', v.text, NULL) AS text, v.queries, c.number AS revision, c.latest
FROM _cells c
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'certificate' AND c.rows IS NOT NULL;
CREATE VIEW certificates AS SELECT * FROM all_certificates WHERE latest;

---- Attacks

-- A static attack on a defence replays the search that was made without it, so it has no measures of its own.
CREATE VIEW all_attack_measures AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, c.threat,
       c.settings ->> '$.attack.profile' AS profile, c.rows,
       sum(v.status = 'skipped') AS skipped, sum(v.status = 'success') AS successes, sum(v.status = 'failed') AS failures,
       1.0 * sum(v.status = 'success') / clean.correct AS success_rate,
       avg(v.queries) FILTER (WHERE v.status <> 'skipped') AS mean_queries,
       (SELECT avg(queries) FROM (
            SELECT queries, 2 * row_number() OVER (ORDER BY queries) - count(*) OVER () AS from_middle
            FROM _verdicts WHERE revision = c.revision AND job = c.job AND status <> 'skipped')
        WHERE from_middle BETWEEN 0 AND 2) AS median_queries,
       max(v.queries) FILTER (WHERE v.status <> 'skipped') AS max_queries,
       avg(v.words_changed) FILTER (WHERE v.status = 'success') AS words_changed,
       avg(v.edit_distance) FILTER (WHERE v.status = 'success') AS edit_distance,
       avg(v.characters_changed) FILTER (WHERE v.status = 'success') AS characters_changed,
       sum(v.remark IS 'out-of-queries') AS out_of_queries, sum(v.remark IS 'no-candidates') AS no_candidates,
       sum(v.remark IS 'format-only') AS format_only,
       (SELECT 1.0 * correct / rows FROM cells WHERE revision = c.revision AND role = 'control' AND reference = c.job)
           AS control_accuracy,
       c.number AS revision, c.latest, c.budget
FROM _cells c
CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'test' AND c.attack <> 'clean' AND (c.defence = 'none' OR c.threat <> 'static') AND c.rows IS NOT NULL
GROUP BY c.id, c.sweep, c.number, c.latest, c.job
ORDER BY c.id;
CREATE VIEW attack_measures AS SELECT * FROM all_attack_measures WHERE latest;

CREATE VIEW all_triggers AS
WITH by_class AS (
    SELECT n.revision, n.job, t.label, t.ids, t.text, sum(k.rows) AS rows, 1.0 * sum(k.correct) / sum(k.rows) AS accuracy
    FROM class_triggers t
    CROSS JOIN class_counts k ON k.work = t.work AND k.label = t.label AND k.rows > 0
    JOIN nodes n ON n.work = t.work
    GROUP BY n.revision, n.job, t.label
)
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, found.label, found.ids, found.text,
       found.rows, found.accuracy, random.accuracy AS random_accuracy, c.number AS revision, c.latest
FROM _cells c
JOIN by_class found ON found.revision = c.revision AND found.job = c.job
LEFT JOIN cells control ON control.revision = c.revision AND control.role = 'control' AND control.reference = c.job
    AND control.rows IS NOT NULL
LEFT JOIN by_class random ON random.revision = c.revision AND random.job = control.job AND random.label = found.label
WHERE c.role = 'test' AND c.rows IS NOT NULL
ORDER BY c.id, found.label;
CREATE VIEW triggers AS SELECT * FROM all_triggers WHERE latest;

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

-- `prefixlab explain` runs its job as a sweep of its own, named `explain:NAME@REVISION`. An `explain` job has the name
-- of its cell's job, but for the kind at the start.
CREATE VIEW _explanations AS
SELECT own.sweep, own.number AS revision, own.latest, n.job, own.id <> r.id AS asked, r.sweep || '@' || r.number AS run,
       r.id AS run_id, e.work, e.place, e.body,
       (SELECT job FROM cells WHERE revision = own.id AND role = 'test'
            AND job IN ('attack' || substr(n.job, 8), 'evaluate' || substr(n.job, 8))) AS cell
FROM explained e
JOIN nodes n ON n.work = e.work AND n.kind = 'explain'
JOIN revisions r ON r.id = n.revision
JOIN _revisions own ON iif(r.sweep GLOB 'explain:*@*', r.sweep = 'explain:' || own.sweep || '@' || own.number, own.id = r.id);

---- Defences

CREATE VIEW step_sizes AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       json_extract(c.settings, '$.defence.lr') AS lr, c.rows, c.correct, c.accuracy, c.ci_low, c.ci_high
FROM _cells c
WHERE c.latest AND c.role = 'dev' AND c.defence <> 'none' AND c.rows IS NOT NULL
ORDER BY c.id;

CREATE VIEW all_controls AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant,
       c.settings ->> '$.control.name' AS control, c.settings ->> '$.control.value' AS setting, c.rows,
       iif(c.settings ->> '$.control.name' = 'mixed',
           (SELECT avg(predicted = label) FROM _verdicts WHERE revision = c.revision AND job = c.job AND status IS NOT NULL),
           c.accuracy) AS accuracy,
       iif(c.settings ->> '$.control.name' = 'mixed',
           (SELECT avg(predicted = label) FROM _verdicts WHERE revision = c.revision AND job = c.job AND status IS NULL),
           NULL) AS clean_rows_accuracy,
       1.0 * defended.correct / defended.rows AS defended_accuracy, 1.0 * plain.correct / plain.rows AS undefended_accuracy,
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN cells defended ON defended.revision = c.revision AND defended.job = c.reference
CROSS JOIN cells plain ON plain.revision = c.revision AND plain.job = c.undefended
WHERE c.role = 'check' AND c.rows + defended.rows + plain.rows IS NOT NULL AND accuracy IS NOT NULL
ORDER BY c.id;
CREATE VIEW controls AS SELECT * FROM all_controls WHERE latest;

---- Trainings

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
CREATE VIEW curves AS SELECT * FROM all_curves WHERE latest;

-- The evaluations of finished trainings, and those that running ones have logged so far.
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

---- Costs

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

CREATE VIEW _training_seconds AS
SELECT t.revision, t.training, t.job, t.baseline, t.prefix, t.variant, t.settings ->> '$.prefix.method' AS method,
       t.steps, pace.device, pace.step_seconds, pace.timing
FROM _trainings t
JOIN _paces pace ON pace.revision = t.revision AND pace.training = t.training;

CREATE VIEW _job_seconds AS
SELECT n.revision, n.job, a.device, a.compute_seconds AS seconds, w.rows
FROM nodes n INDEXED BY nodes_by_job
CROSS JOIN work w ON w.id = n.work
CROSS JOIN attempts a ON a.id = w.finished_by;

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
CREATE VIEW costs AS SELECT * FROM all_costs WHERE latest;

CREATE VIEW all_result_costs AS
WITH paces AS MATERIALIZED (SELECT * FROM _training_seconds)
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.attack, c.defence, c.variant, c.accuracy, t.device,
       coalesce(c.snapshot, t.steps) AS training_steps, t.step_seconds * coalesce(c.snapshot, t.steps) AS training_seconds,
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN paces t ON t.revision = c.revision AND t.training = c.training
WHERE c.role = 'test' AND c.rows IS NOT NULL;
CREATE VIEW result_costs AS SELECT * FROM all_result_costs WHERE latest;

CREATE VIEW all_defence_costs AS
WITH paces AS MATERIALIZED (SELECT * FROM _training_seconds WHERE timing IN ('timed', 'observed')),
defences AS MATERIALIZED (
    SELECT c.id, c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.defence, c.variant, c.number, c.latest, c.revision,
           c.training, c.snapshot, own.device, total(own.seconds) / sum(own.rows) AS seconds_per_row,
           coalesce(c.settings ->> '$.defence.lr', 1) > 0 AS is_on,
           (SELECT total(seconds) FROM json_each((SELECT setup FROM cells WHERE id = c.id)) one
            CROSS JOIN _job_seconds j ON (j.revision, j.job) = (c.revision, one.value)) AS setup_seconds,
           (SELECT total(seconds) / sum(rows) FROM _job_seconds
            WHERE (revision, job, device) = (c.revision, c.undefended, own.device)) AS plain_seconds_per_row,
           iif(c.collection IS NULL, 0, (SELECT sum(seconds) FROM _job_seconds
            WHERE (revision, job, device) = (c.revision, c.collection, own.device))) AS collection_seconds,
           iif(c.step_choice IS NULL, 0, (
               SELECT total(seconds) FROM cells WHERE revision = c.revision AND job IN (
                   SELECT one.value FROM cells trial, json_each(json_array(trial.job, trial.undefended)) one
                   WHERE (trial.revision, trial.collection, trial.defence) = (c.revision, c.collection, c.defence)
                       AND trial.role = 'dev'
                       AND json_remove(trial.settings -> '$.defence', '$.lr') = json_remove(c.settings -> '$.defence', '$.lr')))) AS choice_seconds
    FROM _cells c
    CROSS JOIN _job_seconds own ON own.revision = c.revision AND own.job = c.job
    WHERE c.role = 'test' AND c.attack = 'clean' AND c.undefended IS NOT NULL AND c.rows IS NOT NULL
    GROUP BY c.id, own.device)
SELECT d.sweep, d.job, d.model, d.task, d.seed, d.prefix, d.defence, d.variant, d.device, d.collection_seconds,
       d.choice_seconds, d.setup_seconds, iif(d.is_on, d.seconds_per_row, d.plain_seconds_per_row) AS seconds_per_row,
       d.plain_seconds_per_row, trim(rival.prefix || ' ' || rival.variant) AS adversarial,
       rival.step_seconds * rival.steps - own.step_seconds * own.steps AS adversarial_extra_seconds,
       iif(d.is_on AND d.seconds_per_row > 1.1 * d.plain_seconds_per_row,
           max(0, CAST(1 + (rival.step_seconds * rival.steps - own.step_seconds * own.steps - d.collection_seconds
               - d.choice_seconds - d.setup_seconds) / (d.seconds_per_row - d.plain_seconds_per_row) AS INTEGER)), NULL) AS break_even_rows,
       d.number AS revision, d.latest
FROM defences d
LEFT JOIN paces own ON (own.revision, own.training, own.device) = (d.revision, d.training, d.device) AND d.snapshot IS NULL
LEFT JOIN paces rival ON (rival.revision, rival.baseline, rival.device, rival.timing) =
    (own.revision, own.training, own.device, own.timing) AND rival.method = 'adversarial'
ORDER BY d.id, d.device, rival.training;
CREATE VIEW defence_costs AS SELECT * FROM all_defence_costs WHERE latest;

---- Jobs

CREATE VIEW all_timings AS
SELECT r.sweep, n.job, n.shard, n.kind, a.number AS attempt, a.state, a.worker, a.device, a.threads, a.precision,
       a.started_at, a.queued_seconds, a.load_seconds, a.compute_seconds, a.tokens, a.peak_memory_bytes, a.cause,
       (a.revision, a.node) <> (n.revision, n.node) AS reused, coalesce(w.first_key, w.key) AS key,
       r.number AS revision, r.latest, a.model_seconds,
       a.software, a.backend
FROM nodes n
JOIN _revisions r ON r.id = n.revision
JOIN work w ON w.id = n.work
JOIN attempts a ON a.work = w.id;
CREATE VIEW timings AS SELECT * FROM all_timings WHERE latest;

CREATE VIEW logs AS
SELECT r.sweep, n.job, n.shard, a.number AS attempt, a.state, m.id AS line, m.at, m.warning, m.text
FROM nodes n
JOIN _revisions r ON r.id = n.revision AND r.latest
JOIN attempts a ON a.work = n.work
JOIN messages m ON m.attempt = a.id;
