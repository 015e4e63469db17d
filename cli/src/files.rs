//! The commands that write a folder for others to read: `report` and `export --bundle`.

use crate::output::say;
use crate::stored::StoredSweep;
use anyhow::{Context, Result, bail, ensure};
use prefixlab_coordinator::{lab::Lab, reader::Place, store::Store};
use prefixlab_experiment::note;
use prefixlab_experiment::{job::PREFIX, plan::Role, sweep::CLEAN, sweep::UNDEFENDED};
use prefixlab_report::document::{Report, slug};
use prefixlab_report::selection::Selection;
use std::os::unix::fs::PermissionsExt;
use std::{fs, path::Path};

pub fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
    let path = folder.join(name);
    let written = fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, content));
    written.with_context(|| format!("cannot write {}; choose another folder", path.display()))
}

pub fn check_is_new(folder: &Path) -> Result<()> {
    let is_taken = folder.exists() && fs::read_dir(folder).ok().is_none_or(|mut entries| entries.next().is_some());
    ensure!(!is_taken, "{} is not empty; name a new folder", folder.display());
    Ok(())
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

pub async fn bundle(selection: &Selection<'_>, folder: &Path, with_text: bool) -> Result<()> {
    let lab = match selection.place {
        Place::Folder(lab) if !lab.is_on_network() || lab.live_access_file().is_none() => lab,
        _ => bail!(
            "a bundle is read straight from the lab folder; give that with --dir, and on NFS stop its coordinator first"
        ),
    };
    ensure!(selection.filters.is_empty(), "a bundle holds a whole sweep; leave the filters out");
    check_is_new(folder)?;
    let sweep = StoredSweep::read(selection).await?;

    // It takes its name only when it is whole.
    let parent = std::path::absolute(folder)?.parent().context("a bundle cannot be the root")?.to_path_buf();
    let draft = fs::create_dir_all(&parent)
        .and_then(|()| tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o777)).tempdir_in(&parent));
    let draft = draft.with_context(|| format!("cannot write in {}", parent.display()))?;
    Store::bundle(lab, sweep.id, with_text, &Lab { folder: draft.path().into() }, &draft.path().join("tables.db"))
        .await?;
    write(draft.path(), "sweep.toml", &sweep.source)?;
    write(draft.path(), &format!("artifacts/{}", sweep.digest), lab.artifacts().read(sweep.digest)?)?;
    let mut count = 0;
    for cell in
        sweep.plan.cells.iter().filter(|it| it.role == Role::Test && it.attack == CLEAN && it.defence == UNDEFENDED)
    {
        let Some(prefix) = sweep.input_of(&cell.job, PREFIX) else { continue };
        let (bytes, name) =
            (lab.artifacts().read(prefix)?, slug(&cell.job.replacen("evaluate:", "", 1).replacen("/clean", "", 1)));
        let name = if draft.path().join(format!("prefixes/{name}.safetensors")).exists() {
            format!("{name}-{count}")
        } else {
            name
        };
        write(draft.path(), &format!("prefixes/{name}.safetensors"), &bytes)?;
        write(draft.path(), &format!("artifacts/{prefix}"), &bytes)?;
        count += 1;
    }
    fs::rename(draft.path(), folder).with_context(|| format!("cannot write {}", folder.display()))?;
    note!("wrote {} with {count} prefixes; open it with `prefixlab results --dir {}`", sweep.name, folder.display());
    Ok(())
}
