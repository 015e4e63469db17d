//! A folder with a file for each class, which holds its rows, or a folder for each, whose files are.

use super::{Each, FileFormat, Layout, Row, Wanted, format_by_name};
use crate::columns::{Column, Picker};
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
        let (mut picker, layout) = (
            Picker::new(vec![(field.into(), Column::Name(field.into()))], None),
            Layout { encoding, ..Layout::default() },
        );
        let layout = Layout { format: format_by_name(file).is_none().then_some(FileFormat::Text), ..layout };
        super::for_each_row(file, &layout, &Wanted { names: picker.names(), ..Wanted::anything() }, &mut |row| {
            let cells = picker.pick(row, &|_| false)?;
            cells.map_or(Ok(ControlFlow::Continue(())), |cells| {
                each(&mut Row::of(&[LABEL, field], [&class[..], &cells[0]]))
            })
        })?;
        picker.finish(file)?;
    }
    Ok(())
}
