//! Attacked texts that the user has made elsewhere.

use super::{Access, Attack, Attacker, Request, change};
use crate::planning::setting::{Split, TaskData};
use crate::prelude::*;
use prefixlab_core::plan::Role;
use prefixlab_data::labels::Classes;
use std::{collections::HashMap, path::Path};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// The file for the test rows.
    path: String,
    /// The same for the dev rows. Without it the attack has no say in a step size.
    dev_path: Option<String>,
    /// For each shard, its rows with their attacked texts.
    #[schemars(skip)]
    texts: Option<Vec<Artifact<Vec<(u32, String)>>>>,
}

impl Attack for File {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, _: &Lengths) -> Effort {
        Effort::whole_texts(1.0)
    }

    fn load<'a>(&'a self, cx: &'a Context, _: &'a Victim) -> Result<Attacker<'a>> {
        let texts: HashMap<_, _> = cx.read_all(self.texts.as_deref().unwrap_or_default())?.into_iter().collect();
        change(move |row, _, _| {
            let text = texts.get(&row.example.row).context("a row has no attacked text")?;
            Ok(Attacked { text: text.clone(), ..Attacked::default() })
        })
    }

    fn access(&self) -> Access {
        Access::Nothing
    }

    fn prepare(&mut self, site: &mut Site, &Request { rows, .. }: &Request) -> Result<bool> {
        // Only the content is part of the job, so that a file may move.
        let (test, dev, data) = (std::mem::take(&mut self.path), self.dev_path.take(), site.setting.data);
        let Some(path) = (if rows.role == Role::Dev { dev } else { Some(test) }) else { return Ok(false) };
        let attacked = site.file("attack", &path, |_, path| read_texts(path, data, rows.split))?;
        let texts = |shard: &Vec<&Example>| shard.iter().map(|it| (it.row, attacked[&it.row].clone())).collect();
        self.texts = Some(rows.shards.iter().map(|shard| site.graph.upload(&texts(shard))).collect());
        Ok(true)
    }

    fn narrow(&mut self, shard: usize) {
        self.texts.iter_mut().for_each(|all| *all = vec![all.swap_remove(shard)]);
    }

    fn is_seeded(&self) -> bool {
        false
    }

    fn is_given(&self) -> bool {
        true
    }
}

/// By row, from a file that follows the clean one row by row.
fn read_texts(path: &Path, data: &TaskData, split: &Split) -> Result<HashMap<u32, String>> {
    let keys = data.keys;
    let attacked = prefixlab_data::read(&[path.into()], keys, &mut Classes::new(&keys.labels))?;
    let (file, clean_file) = (path.display(), &split.name);
    let remedy = "it must hold every clean row, in the same order, changed or not";
    ensure!(
        attacked.in_files == split.rows_in_file,
        "{file} has {} rows, but {clean_file} has {}; {remedy}",
        attacked.in_files,
        split.rows_in_file
    );
    let attacked: HashMap<_, _> = attacked.examples.into_iter().map(|example| (example.row, example)).collect();
    for clean in &split.examples {
        let row = attacked
            .get(&clean.row)
            .with_context(|| format!("{file}, row {}: it has no label; {remedy}", clean.row))?;
        let same_context = row.others.iter().zip(&clean.others).all(|(a, b)| a.trim() == b.trim());
        ensure!(
            row.label == clean.label,
            "{file}, row {}: the label differs from that in {clean_file}; {remedy}",
            row.row
        );
        let field = &data.task.template.fields()[0];
        ensure!(same_context, "{file}, row {}: only `{field}` may differ from {clean_file}", row.row);
    }
    Ok(attacked.into_iter().map(|(row, example)| (row, example.text)).collect())
}
