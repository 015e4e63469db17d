//! One sheet of an Excel workbook.

use super::{Each, Row};
use anyhow::{Context, Result, ensure};
use calamine::{Data, Reader, Xlsx};
use itertools::Itertools;
use std::{io::BufReader, path::Path};

/// Excel's own limit.
const MOST_COLUMNS: usize = 16_384;

pub fn for_each_row(path: &Path, sheet: Option<&str>, each: Each) -> Result<()> {
    let damaged = || format!("{} is not a whole spreadsheet; save it again as .xlsx or CSV", path.display());
    let mut book = Xlsx::new(BufReader::new(crate::text::open(path)?)).with_context(damaged)?;
    let mut filled = book.sheet_names();
    filled.retain(|name| {
        book.worksheet_cells_reader(name).is_ok_and(|mut cells| matches!(cells.next_cell(), Ok(Some(_))))
    });
    let name = filled.iter().filter(|name| sheet.is_none_or(|sheet| sheet == *name)).exactly_one().ok();
    let name = name.with_context(|| {
        format!(
            "{} has the sheets {filled:?}; name one with `sheet` (for `init` and `predict`, --sheet)",
            path.display()
        )
    })?;

    let (mut cells, mut number, mut row) = (book.worksheet_cells_reader(name).with_context(damaged)?, 0, Vec::new());
    loop {
        let cell = cells.next_cell().with_context(damaged)?;
        let (line, column) = cell.as_ref().map_or((u32::MAX, 0), |cell| cell.get_position());
        if line != number {
            let flow = each(&mut Row::of(&[], std::mem::take(&mut row)));
            if flow.with_context(|| format!("{}, row {}", path.display(), u64::from(number) + 1))?.is_break() {
                return Ok(());
            }
        }
        let (Some(cell), column) = (cell, column as usize) else { return Ok(()) };
        ensure!(column < MOST_COLUMNS, damaged());
        row.resize(row.len().max(column + 1), String::new());
        (row[column], number) = (Data::from(cell.get_value().clone()).to_string(), line);
    }
}
