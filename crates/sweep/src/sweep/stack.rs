//! Defences that are made of others.

use super::defence::{Defence, Part};
use super::{Table, Variant};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;

/// Gives each stack the parts of its members, and a variant for each combination of theirs.
pub(super) fn resolve(tables: &mut [Table<Defence>], with_defaults: impl Fn(&str) -> Result<Defence>) -> Result<()> {
    for index in 0..tables.len() {
        let mut variants = Vec::new();
        for Variant { label, keys } in &tables[index].variants {
            let member = |name: &String| -> Result<Vec<(String, Vec<Part>)>> {
                let own = tables.iter().find(|table| table.name == *name);
                let own =
                    own.map(|table| table.variants.iter().map(|it| (it.label.clone(), it.keys.clone())).collect());
                let unknown = || format!("`{name}` is no defence of this sweep, and no method that needs no key");
                let all: Vec<_> = own.map_or_else(
                    || with_defaults(name).map(|it| vec![(String::new(), it)]).ok().with_context(unknown),
                    Ok,
                )?;
                ensure!(
                    all.iter().all(|(_, it)| it.method != "stack"),
                    "`{name}` is a stack itself; list its members here"
                );
                Ok(all.into_iter().map(|(label, defence)| (label, defence.parts)).collect())
            };
            let members: Vec<_> =
                keys.stack.iter().map(member).try_collect().with_context(|| tables[index].place.clone())?;
            for members in members.into_iter().multi_cartesian_product() {
                let label = [label]
                    .into_iter()
                    .chain(members.iter().map(|(label, _)| label))
                    .filter(|it| !it.is_empty())
                    .join(" ");
                let parts =
                    keys.parts.iter().cloned().chain(members.into_iter().flat_map(|(_, parts)| parts)).collect();
                let keys = Defence { method: keys.method, parts, stack: Vec::new() };
                keys.check().with_context(|| tables[index].place.clone())?;
                variants.push(Variant { label, keys });
            }
        }
        tables[index].variants = variants;
    }
    Ok(())
}

impl Defence {
    fn check(&self) -> Result<()> {
        let count = |is: fn(&Part) -> bool| self.parts.iter().filter(|part| is(part)).count();
        ensure!(!self.parts.is_empty(), "`stack` is empty; list the defences to combine");
        ensure!(
            count(|it| matches!(it, Part::RobustPrefix(_) | Part::FixedRobustPrefix { .. })) <= 1
                && count(|it| matches!(it, Part::RobustPrefix(_) | Part::Crop(_))) <= 1
                && count(|it| matches!(it, Part::Augmentation(_))) <= 1
                && count(|it| matches!(it, Part::Verify(_))) <= 1,
            "a stack may hold one robust prefix, one crop, one augmentation and one `verify`, and no crop with a tuned prefix"
        );
        ensure!(
            count(|it| matches!(it, Part::RobustPrefix(_) | Part::Verify(_))) <= 1,
            "the robust prefix's answer depends on its batch, so it has no certificate; use `fixed-robust-prefix`"
        );
        ensure!(
            !self.parts.iter().rev().skip(1).any(|it| matches!(it, Part::Verify(_))),
            "`verify` certifies the whole stack; list it last"
        );
        Ok(())
    }
}
