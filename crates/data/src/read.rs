//! The rows of one split, as examples of a task.

use crate::columns::Picker;
use crate::labels::Classes;
use crate::table;
use crate::{LABEL, keys::TaskKeys};
use anyhow::{Result, ensure};
use prefixlab_core::rows::Example;
use std::ops::ControlFlow;
use std::path::PathBuf;

const MAX_ROWS: u32 = 20_000_000;

/// The rows of one split.
#[derive(Default)]
pub struct SplitRows {
    /// In the order of the files. Rows with no label are left out, but keep their numbers.
    pub examples: Vec<Example>,
    pub in_files: usize,
}

/// `paths` are the parts of one split.
pub fn read(paths: &[PathBuf], keys: &TaskKeys, classes: &mut Classes) -> Result<SplitRows> {
    let mut rows = SplitRows::default();
    for path in paths {
        let wanted =
            [keys.column(LABEL)].into_iter().chain(keys.template.fields().iter().map(|field| keys.column(field)));
        let (before, mut picker) = (rows.in_files, Picker::new(wanted.collect(), keys.layout.header));
        table::for_each_row(path, &keys.layout, &mut |row| {
            if keys.layout.format.is_none() {
                classes.refuse_swallowed_rows(row)?;
            }
            let Some(mut cells) = picker.pick(row, &|cell| classes.knows(cell))? else {
                return Ok(ControlFlow::Continue(()));
            };
            rows.in_files += 1;
            ensure!(rows.in_files <= MAX_ROWS as usize, "more than the limit of {MAX_ROWS} rows; take a sample");
            let label = cells.remove(0);
            if let Some(label) = classes.of(&label, picker.class_names(row))? {
                cells.iter_mut().filter(|_| keys.lowercase).for_each(|text| *text = text.to_lowercase());
                let text = cells.remove(0);
                cells.shrink_to_fit();
                rows.examples.push(Example { row: rows.in_files as u32, label, text, others: cells });
            }
            Ok(ControlFlow::Continue(()))
        })?;
        picker.finish(path)?;
        ensure!(rows.in_files > before, "{} has no rows; put one example in each", path.display());
    }
    ensure!(
        !rows.examples.is_empty(),
        "no row of {} has a label; name a labelled file in its place, such as the dev file",
        paths.first().map_or("the split".into(), |path| path.display().to_string())
    );
    Ok(rows)
}
