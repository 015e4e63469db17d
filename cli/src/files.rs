//! Writing a folder for others to read, such as the report.

use crate::output::say;
use anyhow::{Context, Result, ensure};
use prefixlab_core::note;
use prefixlab_report::{document::Report, selection::Selection};
use std::{fs, path::Path};

pub fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
    let path = folder.join(name);
    let written = fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, content));
    written.with_context(|| format!("cannot write {}; choose another folder", path.display()))
}

pub async fn report(selection: &Selection<'_>, folder: &Path) -> Result<()> {
    let index = folder.join("index.html");
    let is_a_strangers =
        fs::read(&index).is_ok_and(|page| !String::from_utf8_lossy(&page).contains("prefixlab report</title>"));
    ensure!(!is_a_strangers, "{} is not a prefixlab report, and would be lost; choose another --out", index.display());
    let report = Report::of(selection, true).await?;
    report.files.iter().try_for_each(|(name, svg)| write(folder, name, svg))?;
    write(folder, "index.html", report.html)?;
    note!("wrote the report, and {} figures as SVG beside it", report.files.len());
    say(&index.display().to_string())
}
