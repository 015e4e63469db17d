//! Frees the disk of artifacts that nothing needs. Rows in the database are never removed.

use crate::store::{IS_USERS_SWEEP, Table};
use anyhow::{Context, Result};
use prefixlab_core::artifacts::Artifacts;
use prefixlab_proto::{Collected, GcOptions, Sql};
use std::{collections::HashSet, fs, time::Duration};

/// While a coordinator runs, a younger file may be an upload whose job or plan is about to arrive.
const GRACE: Duration = Duration::from_secs(3600);

/// The query for the digests to keep. Only a latest revision can resume from a checkpoint.
pub fn needed(options: GcOptions) -> Sql {
    let text = format!("
        WITH kept AS (SELECT id, latest FROM _revisions WHERE (latest AND {IS_USERS_SWEEP}) OR ?1 = 'false'),
        used AS (SELECT w.outputs, w.checkpoint, k.latest FROM kept k JOIN nodes n ON n.revision = k.id JOIN work w ON w.id = n.work)
        SELECT digest FROM uploads WHERE revision IN (SELECT id FROM kept)
        UNION SELECT output.value FROM used, json_each(used.outputs) output
        UNION SELECT plan FROM revisions JOIN _revisions USING (id) WHERE latest
        UNION SELECT checkpoint FROM used WHERE latest");
    Sql { text, parameters: vec![options.earlier_revisions.to_string()] }
}

pub fn remove(artifacts: &Artifacts, needed: &Table, options: GcOptions, is_live: bool) -> Result<Collected> {
    let needed: HashSet<&str> = needed.rows.iter().flatten().filter_map(|digest| digest.as_str()).collect();
    let mut collected = Collected::default();
    for digest in artifacts.list()? {
        let path = artifacts.path(digest);
        let cannot_remove = || format!("cannot remove {}", path.display());
        let Ok(file) = path.symlink_metadata() else { continue };
        let is_young = is_live && file.modified()?.elapsed().ok().is_none_or(|age| age < GRACE);
        if needed.contains(digest.to_string().as_str()) || is_young {
            continue;
        }
        if !options.dry_run {
            fs::remove_file(&path).with_context(cannot_remove)?;
        }
        collected.files += 1;
        collected.bytes += file.len();
    }
    Ok(collected)
}
