//! `predict`: rows stream through a worker process, and their labels out.

mod input;
mod output;

use crate::arguments::PredictOptions;
use crate::stored::{StoredSweep, holding};
use crate::trained::Trained;
use crate::worker_config::{WorkerConfig, worker_program};
use anyhow::{Context, Result, ensure};
use input::RowReader;
use itertools::Itertools;
use output::Printer;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_data::labels::{Classes, Labels};
use prefixlab_data::table::Layout;
use prefixlab_methods::predict::{Request, Texts};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::Receiver;

/// With no defence, the most rows that are scored at once. Fewer are if no more have arrived.
const MOST_ROWS: usize = 1024;
/// A defence sorts so many rows of a file by length before it cuts them into batches, as a sweep does its test rows.
const FILE_WINDOW: usize = 8192;

pub async fn predict(place: &LabLocation, options: PredictOptions) -> Result<()> {
    let selection = options.chosen(place).await?;
    let (sweep, config) = (StoredSweep::read(&selection).await?, WorkerConfig::choose(&options.devices, false)?);
    let Trained { cell, stack, inputs } = Trained::one(&selection, &sweep).await?;
    let task = &stack.victim.task;
    ensure!(
        options.allow_commands || matches!(place, LabLocation::Folder(_)) || !stack.runs_a_program(),
        "the defence `{}` runs a program from that lab, here and as you; pass --allow-commands if you trust it",
        cell.defence
    );
    let fields = task.template.fields();
    let columns =
        options.column.into_iter().map(|(field, column)| (field.unwrap_or_else(|| fields[0].clone()), column));
    let columns = columns.collect_vec();
    for (field, _) in &columns {
        ensure!(fields.contains(field), "--column names `{field}`, but the task's fields are: {}", fields.join(", "));
    }
    let mut artifacts = PathBuf::new();
    for digest in inputs {
        artifacts = holding(place, digest, &config.cache).await?.folder().into();
    }
    let precision = selection.column("SELECT precision FROM lab").await?.concat().parse()?;
    let settings = sweep.settings(&cell.job, "task");
    let file = options.file.filter(|file| file != Path::new("-"));
    let own_names =
        ["train", "dev", "test"].map(|split| settings[split].as_str().and_then(|name| Path::new(name).file_name()));
    let is_the_tasks = file.as_ref().is_some_and(|file| own_names.contains(&file.file_name()));
    let layout: Layout =
        serde_json::from_value(settings["layout"].clone()).ok().filter(|_| is_the_tasks).unwrap_or_default();
    let source = RowReader {
        file,
        is_the_tasks,
        layout: options.layout.over(options.input_format, layout),
        classes: Classes::new(
            &serde_json::from_value(settings["labels"].clone()).unwrap_or(Labels::Words(task.labels.clone())),
        ),
        fields: fields.into(),
        columns,
        task_columns: serde_json::from_value(settings["columns"].clone()).unwrap_or_default(),
    };
    let window = stack.tuning().map(|(tuning, _)| {
        if source.file.is_some() { FILE_WINDOW.next_multiple_of(tuning.batch.0) } else { tuning.batch.0 }
    });
    let printer =
        Printer { format: options.format, fields: source.fields.clone(), labels: task.labels.clone(), printed: 0 };
    let (device, threads) = (config.devices[0].slot.to_string(), config.threads);
    let request = Request { stack, artifacts, precision: sweep.plan.precision.unwrap_or(precision), device, threads };
    tokio::task::block_in_place(|| {
        stream(&request, source.read_in_background(), window, settings["lowercase"] == true, printer)
    })
}

fn stream(
    request: &Request,
    rows: Receiver<Result<Texts>>,
    window: Option<usize>,
    lowercase: bool,
    mut printer: Printer,
) -> Result<()> {
    let mut worker = Command::new(worker_program()?);
    let mut worker = worker
        .args(["predict", &serde_json::to_string(request)?])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut questions, answers) = worker.stdin.take().zip(worker.stdout.take()).context("the worker has no pipes")?;
    let (mut answers, mut waiting, mut failure) = (BufReader::new(answers).lines(), Vec::new(), None);
    loop {
        // Two rows more than a window show that the next will not be one row alone, which cannot be centred.
        let wanted = window.map_or(1, |window| if window > 1 { window + 2 } else { 1 });
        let arrived = rows
            .iter()
            .take(wanted - waiting.len().min(wanted))
            .chain(rows.try_iter().take(if window.is_some() { 0 } else { MOST_ROWS }));
        waiting.extend(arrived.map_while(|row| row.map_err(|error| failure = Some(error)).ok()));
        let count = window.filter(|_| waiting.len() >= wanted).unwrap_or(waiting.len());
        if count == 0 {
            printer.finish()?;
            drop(questions);
            ensure!(worker.wait()?.success(), "the worker failed; `prefixlab doctor` checks the set-up");
            return failure.map_or(Ok(()), Err);
        }
        let some = waiting.drain(..count).collect_vec();
        let as_read = some.iter().map(|texts: &Texts| {
            texts.iter().map(|text| if lowercase { text.to_lowercase() } else { text.clone() }).collect_vec()
        });
        let answer = writeln!(questions, "{}", json!(as_read.collect_vec())).ok().and_then(|()| answers.next()?.ok());
        printer.print(
            some,
            serde_json::from_str(&answer.context("the worker has stopped; `prefixlab doctor` checks the set-up")?)?,
        )?;
    }
}
