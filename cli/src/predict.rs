//! `predict`: rows stream through a worker process, and their labels out.

use crate::arguments::{PredictFormat, PredictOptions};
use crate::fleet::{Crew, worker_program};
use crate::output::say;
use crate::stored::{StoredSweep, holding};
use crate::trained::Trained;
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use prefixlab_coordinator::reader::Place;
use prefixlab_experiment::data::columns::{Column, Picker};
use prefixlab_experiment::data::table::{self, Layout, Row};
use prefixlab_experiment::data::{LABEL, json, text};
use prefixlab_experiment::prediction::{Request, Texts};
use prefixlab_experiment::rows::argmax;
use prefixlab_report::format::{self, Format};
use prefixlab_report::sheet::Sheet;
use serde_json::{Map, Value, json};
use std::io::{BufRead, BufReader, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};

/// With no defence, the most rows that are scored at once. Fewer are if no more have arrived.
const MOST_ROWS: usize = 1024;
/// A defence sorts so many rows of a file by length before it cuts them into batches, as a sweep does its test rows.
const FILE_WINDOW: usize = 8192;

pub async fn predict(place: &Place, options: PredictOptions) -> Result<()> {
    let selection = options.chosen(place).await?;
    let (sweep, crew) = (StoredSweep::read(&selection).await?, Crew::choose(&options.devices, false)?);
    let Trained { cell, task, guard, inputs } = Trained::one(&selection, &sweep).await?;
    let mut artifacts = PathBuf::new();
    for &digest in inputs.values() {
        artifacts = holding(place, digest, &crew.cache).await?.folder().into();
    }
    let precision = selection.column("SELECT precision FROM lab").await?.concat().parse()?;
    let settings = sweep.task_settings(&cell.job);
    let file = options.file.filter(|file| file != Path::new("-"));
    let own_names =
        ["train", "dev", "test"].map(|split| settings[split].as_str().and_then(|name| Path::new(name).file_name()));
    let is_the_tasks = file.as_ref().is_some_and(|file| own_names.contains(&file.file_name()));
    let layout: Layout =
        serde_json::from_value(settings["layout"].clone()).ok().filter(|_| is_the_tasks).unwrap_or_default();
    let source = Source {
        file,
        is_the_tasks,
        layout: Layout { encoding: options.encoding.or(layout.encoding), ..layout },
        fields: task.template.fields().into(),
        columns: options.column,
        task_columns: serde_json::from_value(settings["columns"].clone()).unwrap_or_default(),
    };
    let window = guard.tuning().map(|tuning| {
        if source.file.is_some() { FILE_WINDOW.next_multiple_of(tuning.batch.0) } else { tuning.batch.0 }
    });
    let printer =
        Printer { format: options.format, fields: source.fields.clone(), labels: task.labels.clone(), printed: 0 };
    let (device, threads) = (crew.devices[0].slot.to_string(), crew.threads);
    let request = Request {
        task,
        guard,
        inputs,
        artifacts,
        precision: sweep.plan.precision.unwrap_or(precision),
        device,
        threads,
    };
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

struct Source {
    /// Standard input, without one.
    file: Option<PathBuf>,
    /// Such a file is read as the sweep reads it.
    is_the_tasks: bool,
    layout: Layout,
    fields: Vec<String>,
    /// From the command line.
    columns: Vec<(String, Column)>,
    task_columns: std::collections::BTreeMap<String, Column>,
}

impl Source {
    fn read_in_background(self) -> Receiver<Result<Texts>> {
        let (rows, receiver) = sync_channel(MOST_ROWS);
        std::thread::spawn(move || {
            self.read(&|texts| rows.send(Ok(texts)).is_ok()).or_else(|error| rows.send(Err(as_an_option(error))))
        });
        receiver
    }

    fn read(&self, send: &dyn Fn(Texts) -> bool) -> Result<()> {
        let mut picker = None;
        let mut each = |row: &mut Row| {
            // The label's column tells a header from a row.
            let label = self.is_the_tasks.then(|| LABEL.to_string());
            let wanted = || label.iter().chain(&self.fields).map(|field| self.column(field, row)).collect();
            let picker = picker.get_or_insert_with(|| Picker::new(wanted(), self.layout.header));
            let texts = picker.pick(row, &|_| false)?.map(|mut cells| cells.split_off(label.iter().len()));
            Ok(if texts.is_none_or(send) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        let name = self.file.as_deref().unwrap_or(Path::new("standard input"));
        if self.is_the_tasks || table::format_by_name(name).is_some() || !self.columns.is_empty() && self.file.is_some()
        {
            table::for_each_row(name, &self.layout, &mut each)?;
        } else {
            let bytes: Box<dyn BufRead> = match &self.file {
                Some(file) => Box::new(BufReader::new(text::unpacked(file, self.layout.encoding)?)),
                None => Box::new(BufReader::new(text::decoded(std::io::stdin(), self.layout.encoding))),
            };
            let mut is_json = None;
            for (number, line) in text::lines(bytes) {
                let flow = line.and_then(|line| match *is_json.get_or_insert(line.trim_start().starts_with("{\"")) {
                    true => json::in_line(&line, &mut each),
                    false if self.fields.len() > 1 => {
                        Err(anyhow!("the task has the fields {}; give JSON Lines or a table", self.fields.join(", ")))
                    }
                    false => Ok(if send(vec![line]) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }),
                });
                if flow.with_context(|| format!("{}, line {number}", name.display()))?.is_break() {
                    break;
                }
            }
        }
        picker.map_or(Ok(()), |picker| picker.finish(name))
    }

    /// As the command line says, or under the field's own name if the first row has that, or as in the task's files.
    fn column(&self, field: &String, first: &Row) -> (String, Column) {
        let is_named = first
            .names
            .iter()
            .copied()
            .chain(first.cells.iter().map(table::Cell::text))
            .any(|name| name.trim().eq_ignore_ascii_case(field));
        let given = self.columns.iter().find(|(own, _)| own == field).map(|(_, column)| column);
        // A position says nothing about another file.
        let applies = |column: &&Column| self.is_the_tasks || (!is_named && matches!(column, Column::Name(_)));
        let column = given.or(self.task_columns.get(field).filter(applies)).cloned();
        (field.clone(), column.unwrap_or_else(|| Column::Name(field.clone())))
    }
}

/// The readers give their remedies as keys of a sweep file.
fn as_an_option(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    message.split_once("as in `columns =").map_or(error, |(start, _)| anyhow!("{start}as in --column text=2"))
}

struct Printer {
    format: PredictFormat,
    fields: Vec<String>,
    labels: Vec<String>,
    printed: usize,
}

impl Printer {
    fn print(&mut self, rows: Vec<Texts>, probabilities: Vec<Vec<f64>>) -> Result<()> {
        let mut sheet =
            Sheet::new(["row", "label", "confidence"].into_iter().chain(self.fields.iter().map(String::as_str)));
        sheet.columns.extend(self.labels.iter().map(|label| format!("p({label})")));
        let (first, mut lines) = (self.printed == 0, Vec::new());
        for (texts, probabilities) in rows.into_iter().zip(probabilities) {
            self.printed += 1;
            let best = argmax(&probabilities.iter().map(|&p| p as f32).collect_vec());
            let values = [json!(self.printed), json!(self.labels[best]), json!(probabilities[best])]
                .into_iter()
                .chain(texts.into_iter().map(Value::from));
            if self.format == PredictFormat::Csv {
                sheet.rows.push(values.chain(probabilities.into_iter().map(Value::from)).map(Into::into).collect());
                continue;
            }
            let mut object = Map::from_iter(sheet.columns.iter().cloned().zip(values));
            object.insert("probabilities".into(), self.labels.iter().cloned().zip(probabilities).collect());
            let before = if self.format == PredictFormat::Jsonl {
                ""
            } else if self.printed == 1 {
                "["
            } else {
                ","
            };
            lines.push(format!("{before}{}", Value::Object(object)));
        }
        if self.format != PredictFormat::Csv {
            return say(&lines.join("\n"));
        }
        let (heading, whole) = (
            format::render(&Sheet { rows: Vec::new(), ..sheet.clone() }, Format::Csv)?,
            format::render(&sheet, Format::Csv)?,
        );
        say(if first { &whole } else { &whole[heading.len() + 1..] })
    }

    fn finish(&self) -> Result<()> {
        if self.format == PredictFormat::Json { say(if self.printed == 0 { "[]" } else { "]" }) } else { Ok(()) }
    }
}
