//! `export`: prefixes as PEFT adapters, or one sweep as a lab for a colleague.

use crate::files::write;
use crate::output::say;
use crate::stored::{StoredSweep, holding};
use crate::trained::Trained;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use prefixlab_coordinator::{reader::LabLocation, store::Store};
use prefixlab_core::lab::Lab;
use prefixlab_core::note;
use prefixlab_core::plan::{CLEAN, Origin, Role, UNDEFENDED};
use prefixlab_methods::defences::Acts;
use prefixlab_methods::model::VictimInput;
use prefixlab_models::{Config, PrefixFile, adapter, identity};
use prefixlab_report::{format::slug, selection::Selection};
use serde_json::json;
use std::os::unix::fs::PermissionsExt;
use std::{fs, path::Path};

/// Writes each selected prefix as a PEFT adapter: into `folder` if there is one, and into a folder each if several.
pub async fn adapters(selection: &Selection<'_>, folder: &Path) -> Result<()> {
    check_is_new(folder)?;
    let (sweep, scratch) = (StoredSweep::read(selection).await?, tempfile::tempdir()?);
    let all = Trained::all(selection, &sweep).await?;
    let prefixes = prefixlab_report::grouped(&all, |it| (it.cell.prefix.clone(), it.stack.victim.prefix.input.clone()));
    for (number, uses) in prefixes.iter().enumerate() {
        let (cell, VictimInput { model, task, prefix }) = (&uses[0].cell, &uses[0].stack.victim);
        let defence = if cell.defence == UNDEFENDED { "" } else { &cell.defence };
        let name = file_name(&cell.model, &cell.task, cell.seed, &[&cell.prefix, defence, &cell.variant]);
        let own = match folder.join(&name) {
            _ if prefixes.len() == 1 => folder.into(),
            taken if taken.exists() => folder.join(format!("{name}-{number}")),
            free => free,
        };
        let fetched = async |digest| holding(selection.place, digest, scratch.path()).await?.verified_path(digest);
        let config = Config::read(&fetched(model.config.digest()?).await?)?;
        let bytes = fs::read(fetched(prefix.digest()?).await?)?;
        let weights: Vec<_> = model.weights.iter().map(|file| file.digest()).try_collect()?;
        let prefix = PrefixFile::parse(&bytes, &config, identity(&weights))?;
        write(&own, adapter::TENSOR_FILE, bytes)?;
        write(
            &own,
            adapter::CONFIG_FILE,
            format!("{:#}\n", adapter::configuration(&cell.model, &config, prefix.length)),
        )?;

        let (mut defences, mut manifolds) = (Vec::new(), Vec::new());
        for defended in uses.iter().filter(|it| it.cell.defence != UNDEFENDED) {
            let mut settings =
                json!({ "name": defended.cell.defence, "settings": sweep.settings(&defended.cell.job, "defence") });
            let tuned = defended.stack.defences.iter().find_map(|part| match part.acts() {
                Acts::OnBatches(tuning, _, manifold) => Some((tuning, manifold?.digest().ok()?)),
                _ => None,
            });
            let Some((tuning, manifold)) = tuned else {
                defences.push(settings);
                continue;
            };
            manifolds.extend(Some(manifold).filter(|it| !manifolds.contains(it)));
            let file = match manifolds.iter().position(|it| *it == manifold) {
                Some(place @ 1..) => format!("manifold-{}.safetensors", place + 1),
                _ => "manifold.safetensors".into(),
            };
            write(&own, &file, fs::read(fetched(manifold).await?)?)?;
            (settings["manifold"], settings["lr"], settings["tuning"]) =
                (file.into(), defended.cell.lr.into(), json!(tuning));
            defences.push(settings);
        }
        let facts = json!({
            "model": cell.model, "template": task.template, "labels": task.labels, "max_tokens": task.max_tokens,
            "lowercase": sweep.settings(&cell.job, "task")["lowercase"] == true, "answer": prefix.answer, "defences": defences,
        });
        write(&own, "prefixlab.json", format!("{facts:#}\n"))?;
        say(&own.display().to_string())?;
    }
    Ok(())
}

pub async fn bundle(selection: &Selection<'_>, folder: &Path, with_text: bool) -> Result<()> {
    let lab = match selection.place {
        LabLocation::Folder(lab) if !lab.is_on_network() || lab.live_access_file().is_none() => lab,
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
        let Ok(prefix) = sweep.stack(&cell.job).and_then(|stack| stack.victim.prefix.digest()) else { continue };
        let Origin { model, task, seed, prefix: own } = &cell.origin;
        let name = file_name(model, task, *seed, &[own, &cell.description.variant]);
        let bytes = lab.artifacts().read(prefix)?;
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

fn file_name(model: &str, task: &str, seed: u64, rest: &[&str]) -> String {
    let model = model.trim_end_matches('/').rsplit('/').next().unwrap_or(model);
    slug(&format!("{model} {task} seed {seed} {}", rest.join(" ")))
}

fn check_is_new(folder: &Path) -> Result<()> {
    let is_taken = folder.exists() && fs::read_dir(folder).ok().is_none_or(|mut entries| entries.next().is_some());
    ensure!(!is_taken, "{} is not empty; name a new folder", folder.display());
    Ok(())
}
