//! The rows that each write adds, and the statements that unpack them.

use super::Revision;
use super::{Batch, Write};
use crate::scheduler::{AttemptId, Change, Start};
use itertools::Itertools;
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::Plan;
use prefixlab_core::records::Records;
use prefixlab_proto::LogLine;
use prefixlab_proto::Measures;
use serde_json::{Value, json};

/// Defines the statements, in the order in which they run. In each, `value ->> n` is a row's `n`th field.
macro_rules! statements {
    ($($name:ident => $sql:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum Statement { $($name),* }

        impl Statement {
            pub(super) fn sql(self) -> &'static str {
                match self { $(Statement::$name => $sql),* }
            }
        }
    };
}

statements! {
    Settle => "INSERT OR IGNORE INTO lab SELECT 1, value ->> 0 FROM json_each(?1)",
    Revise => "INSERT INTO revisions
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5, strftime('%Y-%m-%dT%H:%M:%SZ')
        FROM json_each(?1) WHERE true ON CONFLICT (id) DO UPDATE SET source = excluded.source, priority = excluded.priority",
    Reopen => "UPDATE nodes SET cancelled = 0 WHERE cancelled AND revision IN (SELECT value ->> 0 FROM json_each(?1))",
    AddUpload => "INSERT OR IGNORE INTO uploads SELECT value ->> 0, value ->> 1 FROM json_each(?1)",
    AddSource => "INSERT INTO sources SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each(?1)",
    AddNode => "INSERT INTO nodes (revision, node, job, shard, kind, cost)
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5 FROM json_each(?1)",
    AddOption => "INSERT INTO options SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value -> 4 FROM json_each(?1)",
    AddCell => "INSERT INTO cells (revision, job, role, model, task, seed, prefix, attack, defence, variant, settings,
            threat, transferred, reference, selection, step_choice, trainings, snapshot, collection, undefended, setup)
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5, value ->> 6, value ->> 7,
            value ->> 8, value ->> 9, value -> 10, value ->> 11, value ->> 12, value ->> 13, value ->> 14, value ->> 15,
            value -> 16, value ->> 17, value ->> 18, value ->> 19, value -> 20
        FROM json_each(?1)",
    AddTraining => "INSERT INTO planned_trainings
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5, value ->> 6, value ->> 7,
            value ->> 8, value -> 9, value ->> 10, value -> 11
        FROM json_each(?1)",
    AddWork => "INSERT OR IGNORE INTO work (key) SELECT value ->> 0 FROM json_each(?1)",
    Key => "UPDATE nodes SET work = (SELECT id FROM work WHERE key = e.value ->> 2)
        FROM json_each(?1) e WHERE (revision, node) = (e.value ->> 0, e.value ->> 1)",
    Cancel => "UPDATE nodes SET cancelled = 1 FROM json_each(?1) WHERE (revision, node) = (value ->> 0, value ->> 1)",
    Start => "INSERT INTO attempts (id, work, revision, node, number, worker, device, threads, precision, queued_seconds,
            software, state, started_at)
        SELECT value ->> 0, (SELECT id FROM work WHERE key = value ->> 1), value ->> 2, value ->> 3, value ->> 4, value ->> 5,
            value ->> 6, value ->> 7, value ->> 8, value ->> 9, value ->> 10, 'running', strftime('%Y-%m-%dT%H:%M:%fZ')
        FROM json_each(?1)",
    Checkpoint => "UPDATE work SET checkpoint = e.value ->> 1 FROM json_each(?1) e WHERE work.key = e.value ->> 0",
    MarkCheckpointed => "UPDATE attempts SET checkpointed = 1 WHERE id IN (SELECT value ->> 0 FROM json_each(?1))",
    // Times are compared within a kind of device, and a slower back end makes it another kind.
    End => "UPDATE attempts SET state = e.value ->> 1, cause = e.value ->> 2, load_seconds = e.value ->> 3,
            compute_seconds = e.value ->> 4, tokens = e.value ->> 5, peak_memory_bytes = e.value ->> 6,
            model_seconds = e.value ->> 7, backend = e.value ->> 8,
            device = device || iif(e.value ->> 8 NOT IN ('cpu', 'cuda'), ' (' || (e.value ->> 8) || ')', '')
        FROM json_each(?1) e WHERE attempts.id = e.value ->> 0",
    GiveUp => "UPDATE work SET failure = e.value ->> 1 FROM json_each(?1) e WHERE work.key = e.value ->> 0",
    Finish => "UPDATE work SET finished_by = e.value ->> 1, outputs = e.value -> 2, choice = e.value ->> 3,
            rows = e.value ->> 4, correct = e.value ->> 5, checkpoint = NULL
        FROM json_each(?1) e WHERE work.key = e.value ->> 0",
    // Work that is computed again, after losing an artifact, replaces its rows.
    ClearVerdicts => "DELETE FROM verdicts WHERE work IN (SELECT work FROM json_each(?1) e, attempts a WHERE a.id = e.value ->> 0)",
    ClearTriggers => "DELETE FROM class_triggers
        WHERE work IN (SELECT work FROM json_each(?1) e, attempts a WHERE a.id = e.value ->> 0)",
    ClearClasses => "DELETE FROM class_counts WHERE work IN (SELECT work FROM json_each(?1) e, attempts a WHERE a.id = e.value ->> 0)",
    AddVerdict => "INSERT INTO verdicts
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value ->> 2, value ->> 3, value ->> 4,
            value ->> 5, value ->> 6, value ->> 7, value ->> 8, value ->> 9, value -> 10, value ->> 11,
            value ->> 12, value ->> '$[13].words_changed', value ->> '$[13].edit_distance', value ->> '$[13].characters_changed',
            value ->> 14, value ->> 15
        FROM json_each(?1)",
    AddClass => "INSERT OR REPLACE INTO class_counts
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value ->> 2, value ->> 3, value ->> 4,
            value ->> 5 FROM json_each(?1)",
    AddExplanation => "INSERT OR REPLACE INTO explained
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value -> 2 FROM json_each(?1)",
    AddRewrites => "INSERT OR REPLACE INTO rewritten
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value ->> 2, value -> 3 FROM json_each(?1)",
    AddTrigger => "INSERT INTO class_triggers
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value -> 2, value ->> 3 FROM json_each(?1)",
    AddRecord => "INSERT OR REPLACE INTO training_records
        SELECT (SELECT work FROM attempts WHERE id = value ->> 0), value ->> 1, value ->> 2, value ->> 3, value ->> 4,
            value ->> 5, value ->> 6, value ->> 7, value ->> 8, value -> 9, value ->> 10
        FROM json_each(?1)",
    AddMessage => "INSERT INTO messages (attempt, warning, text, look)
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each(?1)",
    Tally => "UPDATE cells SET rows = e.value ->> 1, correct = e.value ->> 2, ci_low = e.value ->> 3, ci_high = e.value ->> 4,
            seconds = e.value ->> 5,
            (macro_f1, majority) = (
                SELECT avg(2.0 * correct / (rows + predicted)), 1.0 * max(rows) / sum(rows) FROM (
                    SELECT sum(k.rows) AS rows, sum(k.correct) AS correct, sum(k.predicted) AS predicted FROM _class_counts k
                    WHERE k.revision = cells.revision AND k.job = cells.job GROUP BY k.label)),
            (attacked, remarks) = (
                SELECT sum(attacked), json_group_object(remark, rows) FILTER (WHERE remark IS NOT NULL) FROM (
                    SELECT v.remark, count(*) AS rows, sum(v.status <> 'skipped') AS attacked FROM _verdicts v
                    WHERE v.revision = cells.revision AND v.job = cells.job GROUP BY v.remark))
        FROM json_each(?1) e WHERE cells.id = e.value ->> 0",
}

impl Batch {
    pub(super) fn add(&mut self, write: &Write) {
        match write {
            Write::Change(change) => self.add_change(change),
            Write::Log(LogLine { attempt, text, look }) => {
                let look = look.as_ref().and_then(|look| serde_json::from_str::<Value>(look).ok());
                self.push(Statement::AddMessage, json!([attempt, false, text, look]));
            }
            Write::Revision { revision: Revision { id, sweep, number, plan, source, priority }, new_plan } => {
                self.push(Statement::Revise, json!([id, sweep, number, plan, source, priority]));
                self.push(Statement::Reopen, json!([id]));
                new_plan.iter().for_each(|new_plan| self.add_plan(*id, *plan, new_plan));
            }
        }
    }

    fn add_change(&mut self, change: &Change) {
        match change {
            Change::Settled(precision) => self.push(Statement::Settle, json!([precision])),
            Change::Keyed { run, node, key } => {
                self.push(Statement::AddWork, json!([key]));
                self.push(Statement::Key, json!([run, node, key]));
            }
            Change::Done { run, node } => self.done_nodes.push((*run, *node)),
            Change::Cancelled { run, nodes } => {
                nodes.iter().for_each(|node| self.push(Statement::Cancel, json!([run, node])))
            }
            Change::Started(Start { attempt, key, run, node, number, worker, offer, precision, queued }) => {
                let row = json!([
                    attempt,
                    key,
                    run,
                    node,
                    number,
                    worker,
                    offer.device,
                    offer.threads,
                    precision,
                    queued.as_secs_f64(),
                    offer.software
                ]);
                self.push(Statement::Start, row);
            }
            Change::Checkpointed { attempt, key, checkpoint } => {
                self.push(Statement::Checkpoint, json!([key, checkpoint]));
                self.push(Statement::MarkCheckpointed, json!([attempt]));
            }
            Change::Ended { attempt, ending, cause, measures } => {
                let measured = measures.iter().flat_map(|it| {
                    let Measures {
                        load_seconds: load, compute_seconds: compute, tokens, model_seconds, backend, ..
                    } = it;
                    [
                        json!(load),
                        json!(compute),
                        json!(tokens),
                        json!(it.peak_memory_bytes),
                        json!(model_seconds),
                        json!(backend),
                    ]
                });
                let ended = [json!(attempt), json!(ending.name()), json!(cause)];
                self.push(Statement::End, ended.into_iter().chain(measured).collect());
                if *ending != crate::scheduler::Ending::Finished {
                    let text =
                        cause.as_ref().map_or(ending.name().into(), |cause| format!("{}: {cause}", ending.name()));
                    self.push(Statement::AddMessage, json!([attempt, false, text]));
                }
            }
            Change::Finished { attempt, key, outputs, report } => {
                let correct = report.predictions.iter().filter(|row| row.counts_as_correct()).count();
                self.push(
                    Statement::Finish,
                    json!([key, attempt, **outputs, report.choice, report.predictions.len(), correct]),
                );
                self.add_report(*attempt, report);
            }
            Change::GivenUp { key, cause } => self.push(Statement::GiveUp, json!([key, cause])),
        }
    }

    fn add_plan(&mut self, id: i64, digest: Digest, plan: &Plan) {
        plan.artifacts()
            .into_iter()
            .chain([digest])
            .for_each(|digest| self.push(Statement::AddUpload, json!([id, digest])));
        for (index, node) in plan.nodes.iter().enumerate() {
            self.push(Statement::AddNode, json!([id, index, node.job, node.shard, node.kind, node.cost]));
            for (choice, option) in node.options.iter().enumerate() {
                self.push(Statement::AddOption, json!([id, index, choice, option.variant, option.settings]));
            }
        }
        plan.sources.iter().for_each(|it| self.push(Statement::AddSource, json!([id, it.kind, it.name, it.hash])));
        for cell in &plan.cells {
            let (origin, description) = (&cell.origin, &cell.description);
            let row = json!([
                id,
                cell.job,
                cell.role.name(),
                origin.model,
                origin.task,
                origin.seed,
                origin.prefix,
                cell.attack,
                cell.defence,
                description.variant,
                description.settings,
                cell.threat,
                cell.transferred,
                cell.reference,
                cell.selection,
                cell.step_choice,
                cell.trainings,
                cell.snapshot,
                cell.collection,
                cell.undefended,
                cell.setup,
            ]);
            self.push(Statement::AddCell, row);
        }
        for (index, training) in plan.trainings.iter().enumerate() {
            let (origin, description) = (&training.origin, &training.description);
            let row = json!([
                id,
                index,
                training.node,
                training.member,
                origin.model,
                origin.task,
                origin.seed,
                origin.prefix,
                description.variant,
                description.settings,
                training.baseline,
                training.timers,
            ]);
            self.push(Statement::AddTraining, row);
        }
    }

    fn add_report(&mut self, attempt: AttemptId, report: &Records) {
        if !report.predictions.is_empty() {
            self.push(Statement::ClearVerdicts, json!([attempt]));
            self.push(Statement::ClearTriggers, json!([attempt]));
            self.push(Statement::ClearClasses, json!([attempt]));
        }
        for it in &report.predictions {
            let row = json!([
                attempt,
                it.row,
                it.label,
                it.predicted,
                it.confidence,
                it.clean_text,
                it.text,
                it.trigger,
                it.status,
                it.queries,
                it.edits,
                it.cut,
                it.remark,
                it.distance,
                it.batch,
                it.defended_text,
            ]);
            self.push(Statement::AddVerdict, row);
        }
        let rows = || report.predictions.iter();
        let (gold, predicted) = (rows().counts_by(|it| &it.label), rows().counts_by(|it| &it.predicted));
        let correct = rows().filter(|it| it.counts_as_correct()).counts_by(|it| &it.label);
        let cut = rows().filter(|it| it.cut).counts_by(|it| &it.label);
        for label in gold.keys().chain(predicted.keys()).unique() {
            let [gold, correct, predicted, cut] =
                [&gold, &correct, &predicted, &cut].map(|counts| counts.get(label).unwrap_or(&0));
            self.push(Statement::AddClass, json!([attempt, label, gold, correct, predicted, cut]));
        }
        for (place, explanation) in report.explanations.iter().enumerate() {
            self.push(Statement::AddExplanation, json!([attempt, place, explanation]));
        }
        for it in &report.rewrites {
            self.push(Statement::AddRewrites, json!([attempt, it.row, it.text, it.candidates]));
        }
        for trigger in &report.triggers {
            self.push(Statement::AddTrigger, json!([attempt, trigger.label, trigger.ids, trigger.text]));
        }
        for (member, it) in report.trainings.iter().enumerate() {
            let row = json!([
                attempt,
                member,
                it.steps,
                it.steps_per_epoch,
                it.seconds,
                it.shared,
                it.trainable_parameters,
                it.dev_accuracy,
                it.prefix,
                it.curve,
                it.peak_memory_bytes,
            ]);
            self.push(Statement::AddRecord, row);
        }
        for note in &report.notes {
            self.push(Statement::AddMessage, json!([attempt, note.warning, note.text]));
        }
    }
}
