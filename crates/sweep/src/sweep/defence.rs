//! `[defences.NAME]`: one method, or a stack of other defences.

use super::{MAX_VARIANTS, Table, Variant};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_methods::defences::{Acts, AnyDefence, step_size::StepSize};
use prefixlab_methods::{keys::Keys, keys::keys_of, list::Method};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

pub(super) const STACK: &str = "stack";

#[derive(Clone, Debug, Default)]
pub struct DefenceKeys {
    /// In the order in which a text meets them.
    pub parts: Vec<AnyDefence>,
    /// For a stack, the defences that they come from.
    members: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct StackKeys {
    /// Other defences of this sweep, or methods with their defaults, in the order in which a text meets them.
    stack: Vec<String>,
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<DefenceKeys> {
    let method = keys.table.get("method").map(|method| method.get_ref().as_str());
    if method.map_or(name == STACK || keys.table.contains_key(STACK), |method| method == Some(STACK)) {
        keys.method(STACK, &[STACK])?;
        return Ok(DefenceKeys { parts: Vec::new(), members: Some(keys.last_group::<StackKeys>()?.stack) });
    }
    let entry = Method::find(AnyDefence::METHODS, name, &mut keys)?;
    Ok(DefenceKeys { parts: vec![(entry.read)(keys.knowing(keys_of::<StackKeys>()))?], members: None })
}

/// Gives each stack the parts of its members, and a variant for each combination of theirs.
pub(super) fn resolve_stacks(
    tables: &mut [Table<DefenceKeys>],
    with_defaults: impl Fn(&str) -> Result<DefenceKeys>,
) -> Result<()> {
    for index in 0..tables.len() {
        let member = |name: &String| {
            let unknown = || format!("`{name}` is no defence of this sweep, and no method that needs no key");
            let variants = match tables.iter().find(|table| table.name == *name) {
                Some(table) => table.variants.clone(),
                None => vec![Variant { label: String::new(), keys: with_defaults(name).ok().with_context(unknown)? }],
            };
            ensure!(
                variants.iter().all(|it| it.keys.members.is_none()),
                "`{name}` is a stack itself; list its members here"
            );
            Ok(variants)
        };
        let expand = |variants: &mut Vec<_>, own: &Variant<DefenceKeys>| {
            let members: Vec<_> = own.keys.members.iter().flatten().map(member).try_collect()?;
            let count = members.iter().map(Vec::len).fold(1, usize::saturating_mul).saturating_add(variants.len());
            ensure!(
                count <= MAX_VARIANTS,
                "the lists of its members make more than {MAX_VARIANTS} variants; shorten them"
            );
            for members in members.iter().multi_cartesian_product() {
                let all = || [own].into_iter().chain(members.iter().copied());
                let keys =
                    DefenceKeys { parts: all().flat_map(|it| it.keys.parts.clone()).collect(), ..own.keys.clone() };
                keys.check()?;
                variants.push(Variant { label: all().map(|it| &it.label).filter(|it| !it.is_empty()).join(" "), keys });
            }
            Ok(())
        };
        let (mut variants, Table { variants: written, place, .. }) = (Vec::new(), &tables[index]);
        written.iter().try_for_each(|own| expand(&mut variants, own)).with_context(|| place.clone())?;
        tables[index].variants = variants;
    }
    Ok(())
}

impl DefenceKeys {
    pub fn step_size(&self) -> Option<&StepSize> {
        self.parts.iter().find_map(|part| part.step_size())
    }

    pub fn retrains(&self) -> bool {
        self.parts.iter().any(|part| part.retrains())
    }

    /// A stack's are those of its part with a step size, with all its parts beside them.
    pub fn settings(&self) -> Value {
        if let ([only], None) = (&self.parts[..], &self.members) {
            return json!(only);
        }
        let mut settings =
            self.parts.iter().find(|part| part.step_size().is_some()).map_or(json!({}), |part| json!(part));
        (settings["method"], settings["parts"]) = (STACK.into(), json!(self.parts));
        settings
    }

    fn check(&self) -> Result<()> {
        let count = |is: fn(&AnyDefence) -> bool| self.parts.iter().filter(|part| is(part)).count();
        let batched = count(|it| matches!(it.acts(), Acts::OnBatches(..))) > 0;
        ensure!(!self.parts.is_empty(), "`stack` is empty; list the defences to combine");
        ensure!(count(|it| it.step_size().is_some()) <= 1, "a stack may hold one robust prefix; remove the others");
        ensure!(
            !batched || count(|it| matches!(it.acts(), Acts::OnScores(_))) == 0,
            "a defence that scores several views of a text cannot stand before a prefix that is tuned on each batch; tune it once"
        );
        ensure!(
            !batched || count(|it| it.certificate().is_some()) == 0,
            "a prefix that is tuned on each batch has no certificate, since its answer depends on the batch; tune it once"
        );
        ensure!(
            self.parts.iter().rev().skip(1).all(|it| it.certificate().is_none()),
            "a certificate covers the whole stack; list it last"
        );
        Ok(())
    }
}
