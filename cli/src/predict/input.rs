//! The rows to classify, from a file or from standard input.

use super::MOST_ROWS;
use anyhow::{Result, ensure};
use prefixlab_data::LABEL;
use prefixlab_data::columns::{Column, Picker};
use prefixlab_data::labels::Classes;
use prefixlab_data::table::{self, FileFormat, Layout, Row, Wanted};
use prefixlab_methods::predict::Texts;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};

pub struct RowReader {
    /// Standard input, without one.
    pub file: Option<PathBuf>,
    /// Such a file is read as the sweep reads it.
    pub is_the_tasks: bool,
    pub layout: Layout,
    pub classes: Classes,
    pub fields: Vec<String>,
    /// From the command line.
    pub columns: Vec<(String, Column)>,
    pub task_columns: std::collections::BTreeMap<String, Column>,
}

impl RowReader {
    pub fn read_in_background(self) -> Receiver<Result<Texts>> {
        let (rows, receiver) = sync_channel(MOST_ROWS);
        std::thread::spawn(move || {
            self.read(&|texts| rows.send(Ok(texts)).is_ok()).or_else(|error| rows.send(Err(error)))
        });
        receiver
    }

    fn read(&self, send: &dyn Fn(Texts) -> bool) -> Result<()> {
        let (mut picker, is_label) = (None, |cell: &str| self.classes.knows(cell));
        let mut each = |row: &mut Row| {
            let is_lone_text = row.names.len() == 1 && self.fields.len() > 1;
            ensure!(!is_lone_text, "the task has the fields {}; give JSON Lines or a table", self.fields.join(", "));
            // Where columns go by position, only the label's tells a header from a row.
            let is_by_position = |field: &String| matches!(self.column(field, row).1, Column::Position(_));
            let label = (self.is_the_tasks && self.fields.iter().all(is_by_position)).then(|| LABEL.to_string());
            let wanted = || label.iter().chain(&self.fields).map(|field| self.column(field, row)).collect();
            let picker = picker.get_or_insert_with(|| Picker::new(wanted(), self.layout.header));
            let texts = picker.pick(row, &is_label)?.map(|mut cells| cells.split_off(label.iter().len()));
            Ok(if texts.is_none_or(send) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        let own = self.fields.iter().filter_map(|field| Some((field.clone(), self.task_columns.get(field)?.clone())));
        let mut names = Picker::new(own.chain(self.columns.clone()).collect(), None).names();
        names.extend(self.fields.iter().filter(|&field| self.columns.iter().all(|it| it.0 != *field)).cloned());
        let fallback = if self.is_the_tasks || !self.columns.is_empty() { FileFormat::Lines } else { FileFormat::Text };
        let wanted = Wanted { names, is_label: &is_label, fallback };
        let name = self.file.as_deref().unwrap_or(Path::new("standard input"));
        match &self.file {
            Some(file) => table::for_each_row(file, &self.layout, &wanted, &mut each)?,
            None => table::for_each_piped_row(name, std::io::stdin(), &self.layout, &wanted, &mut each)?,
        }
        picker.map_or(Ok(()), |picker| picker.finish(name))
    }

    /// As the command line says, or under the field's own name if the first row has that, or as in the task's files.
    fn column(&self, field: &String, first: &Row) -> (String, Column) {
        let is_named = first
            .names
            .iter()
            .copied()
            .chain(first.cells.iter().map(table::Field::text))
            .any(|name| name.trim().eq_ignore_ascii_case(field));
        let given = self.columns.iter().find(|(own, _)| own == field).map(|(_, column)| column);
        // A position says nothing about another file.
        let applies = |column: &&Column| self.is_the_tasks || (!is_named && matches!(column, Column::Name(_)));
        let column = given.or(self.task_columns.get(field).filter(applies)).cloned();
        (field.clone(), column.unwrap_or_else(|| Column::Name(field.clone())))
    }
}
