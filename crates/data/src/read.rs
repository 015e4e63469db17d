//! The rows of one split, as examples of a task.

use crate::columns::Picker;
use crate::labels::Classes;
use crate::table::{self, FileFormat, Wanted};
use crate::{LABEL, keys::TaskKeys};
use anyhow::{Context, Result, ensure};
use prefixlab_core::rows::Example;
use std::ops::ControlFlow;
use std::path::PathBuf;

/// Calls `each` on the labelled rows of `paths`, which are the parts of one split. It returns the count of all rows, since
/// those with no label keep their numbers.
pub fn for_each_example(
    paths: &[PathBuf],
    keys: &TaskKeys,
    classes: &mut Classes,
    mut each: impl FnMut(Example) -> Result<()>,
) -> Result<usize> {
    let (mut rows, known) = (0u32, classes.clone());
    let is_label = |cell: &str| known.knows(cell);
    for path in paths {
        let columns = [LABEL]
            .into_iter()
            .chain(keys.template.fields().iter().map(String::as_str))
            .map(|field| keys.column(field));
        let (before, mut picker) = (rows, Picker::new(columns.collect(), keys.layout.header));
        let wanted = Wanted { names: picker.names(), is_label: &is_label, fallback: FileFormat::Lines };
        table::for_each_row(path, &keys.layout, &wanted, &mut |row| {
            let Some(mut cells) = picker.pick(row, &is_label)? else { return Ok(ControlFlow::Continue(())) };
            rows = rows.checked_add(1).context("more than the limit of 4 billion rows; take a sample")?;
            if let Some(label) = classes.of(&cells.remove(0), picker.class_names(row))? {
                cells.iter_mut().filter(|_| keys.lowercase).for_each(|text| *text = text.to_lowercase());
                let text = cells.remove(0);
                cells.shrink_to_fit();
                each(Example { row: rows, label, text, others: cells })?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        picker.finish(path)?;
        ensure!(rows > before, "{} has no rows; put one example in each", path.display());
    }
    Ok(rows as usize)
}
