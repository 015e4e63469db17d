//! A folder with a file for each class, which holds its rows, or a folder for each, whose files are.

use super::{Each, Field, FileFormat, Layout, Row, Wanted, format_by_name, plain_name};
use crate::{LABEL, text};
use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use itertools::Itertools;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

/// The files under a folder, in the order of their names, without what systems and editors hide there.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_shown = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        entry.depth() == 0
            || !(name.starts_with(['.', '_'])
                || name.starts_with("readme")
                || name.starts_with("licen")
                || name == "thumbs.db")
    };
    let entries =
        walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown);
    let files = entries.filter_ok(|entry| entry.file_type().is_file()).map_ok(walkdir::DirEntry::into_path);
    files.try_collect().with_context(|| format!("cannot read the folder {}", folder.display()))
}

pub fn for_each_row(folder: &Path, encoding: Option<&'static Encoding>, field: &str, each: Each) -> Result<()> {
    let (loose, in_folders): (Vec<_>, Vec<_>) =
        files_in(folder)?.into_iter().partition(|file| file.parent() == Some(folder));
    // Beside the folders of classes stand lists of addresses and the like.
    for file in &in_folders {
        let class = file.strip_prefix(folder)?.iter().next().unwrap_or_default().to_string_lossy();
        let mut bytes = Vec::new();
        text::unpacked(file, encoding)?.take(text::MAX_ROW_BYTES as u64).read_to_end(&mut bytes)?;
        let flow = str::from_utf8(&bytes)
            .ok()
            .context(text::NOT_UTF_8)
            .and_then(|text| each(&mut Row::of(&[LABEL, field], [&class, text.trim_end()])));
        if flow.with_context(|| file.display().to_string())?.is_break() {
            return Ok(());
        }
    }
    ensure!(
        !in_folders.is_empty() || loose.len() >= 2,
        "{} is a folder with no file or folder for each class; name a file in it",
        folder.display()
    );
    let by_extension = loose.iter().map(|file| file.file_stem()).all_equal();
    for file in loose.iter().filter(|_| in_folders.is_empty()) {
        let class =
            if by_extension { file.extension() } else { file.file_prefix() }.unwrap_or_default().to_string_lossy();
        let layout = Layout {
            format: format_by_name(file).is_none().then_some(FileFormat::Text),
            encoding,
            ..Layout::default()
        };
        let (mut column, mut width) = (None, 0);
        super::for_each_row(file, &layout, &Wanted { names: vec![field.into()], ..Wanted::anything() }, &mut |row| {
            let is_first = column.is_none();
            if is_first || !row.names.is_empty() {
                let names =
                    if row.names.is_empty() { row.cells.iter().map(Field::text).collect() } else { row.names.clone() };
                let place = names.iter().position(|name| plain_name(name) == plain_name(field));
                column = Some(place.with_context(|| {
                    format!("no column `{field}`; in a class's file, give the texts' column that name")
                })?);
            }
            if is_first && row.names.is_empty() {
                width = row.cells.len();
                return Ok(ControlFlow::Continue(()));
            }
            ensure!(
                !row.names.is_empty() || row.filled() <= width,
                "the row has more cells than the header; put quotes around its text"
            );
            let text = column.and_then(|place| row.cells.get(place)).map_or("", Field::text);
            each(&mut Row::of(&[LABEL, field], [&class[..], text]))
        })?;
    }
    Ok(())
}
