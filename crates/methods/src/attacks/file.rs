//! Attacked texts that the user has made elsewhere.

use super::{Access, Attack, Attacker, Request, change};
use crate::prelude::*;
use prefixlab_core::plan::Role;
use prefixlab_data::attacked::{self, Clean};
use std::collections::HashMap;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// The file for the test rows.
    path: String,
    /// The same for the dev rows. Without it the attack has no say in a step size.
    dev_path: Option<String>,
    #[schemars(skip)]
    texts: Option<Vec<Artifact<Shard>>>,
}

/// Its rows' numbers, with their attacked texts.
type Shard = Vec<(u32, String)>;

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
        let (split, needed) = (rows.split, rows.shards.concat());
        let clean =
            Clean { name: &split.name, rows_in_file: split.rows_in_file, sample: &split.examples, attacked: &needed };
        let attacked = site.file("attack", &path, |_, path| attacked::read(path, data.keys, &clean))?;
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
