-- A JSON list of the jobs, other than a collection, that a cell's defence runs once.
ALTER TABLE cells ADD COLUMN setup TEXT;

CREATE VIEW all_worst_cases AS
SELECT sweep, job, model, task, seed, prefix, defence, variant, threat, rows, correct, accuracy, ci_low, ci_high,
       number AS revision, latest
FROM _cells WHERE role = 'worst' AND rows IS NOT NULL;

CREATE VIEW all_certificates AS
SELECT c.sweep, c.job, c.model, c.task, c.seed, c.prefix, c.defence, c.variant,
       c.settings ->> '$.certificate.changes' AS changes, c.settings ->> '$.certificate.radius' AS radius,
       v.row, CASE WHEN v.remark = 'undecided' THEN 'unknown' WHEN v.status = 'failed' THEN 'robust'
                   WHEN v.status = 'success' THEN 'counterexample' ELSE 'wrong' END AS verdict,
       v.clean_text, iif(v.status = 'success', v.text, NULL) AS text, v.queries, c.number AS revision, c.latest
FROM _cells c
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'certificate' AND c.rows IS NOT NULL;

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

CREATE VIEW worst_cases AS SELECT * FROM all_worst_cases WHERE latest;
CREATE VIEW certificates AS SELECT * FROM all_certificates WHERE latest;
CREATE VIEW controls AS SELECT * FROM all_controls WHERE latest;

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
       c.number AS revision, c.latest
FROM _cells c
CROSS JOIN cells clean ON clean.revision = c.revision AND clean.job = c.reference
CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
WHERE c.role = 'test' AND c.attack <> 'clean' AND (c.defence = 'none' OR c.threat = 'query') AND c.rows IS NOT NULL
GROUP BY c.id, c.sweep, c.number, c.latest, c.job
ORDER BY c.id;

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

CREATE VIEW attack_measures AS SELECT * FROM all_attack_measures WHERE latest;
CREATE VIEW defence_costs AS SELECT * FROM all_defence_costs WHERE latest;
