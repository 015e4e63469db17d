//! The sweep file's JSON Schema, for editors. It is made from the types that read the file.

use super::{Only, TopKeys, attack, defence, prefix};
use prefixlab_data::{keys::TaskKeys, table::Layout};
use prefixlab_methods::keys::{Properties, keys_of};
use prefixlab_methods::{attacks::AnyAttack, defences::AnyDefence, list::Method};
use serde_json::{Value, json};
use std::{collections::HashSet, sync::LazyLock};

/// Each method of a section, with its groups of keys.
type Section = Vec<(&'static str, Vec<Properties>)>;

/// The keys whose one value is a list, or a table of lists. A list under any other key is an axis of the sweep.
pub(super) static HOLD_LISTS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    fn holds_lists(schema: &Value) -> bool {
        let within = schema["anyOf"].as_array().into_iter().flatten().chain(schema.get("additionalProperties"));
        schema.get("items").is_some() || within.into_iter().any(holds_lists)
    }
    let groups = sections().into_iter().flatten().flat_map(|(_, groups)| groups).chain(task_keys());
    groups.flatten().filter(|(_, schema)| holds_lists(schema)).map(|(key, _)| key).collect()
});

fn task_keys() -> [Properties; 2] {
    [keys_of::<TaskKeys>(), keys_of::<Layout>()]
}

/// Of prefixes, attacks and defences.
fn sections() -> [Section; 3] {
    fn listed<T>(methods: &[Method<T>], common: Properties) -> Section {
        methods.iter().filter_map(|method| Some((method.name, vec![(method.keys)()?, common.clone()]))).collect()
    }
    let trained = vec![keys_of::<prefix::TrainingKeys>(), keys_of::<prefix::Handling>()];
    let adversarial = [&trained[..], &[keys_of::<prefix::PgdKeys>()]].concat();
    let stack = (defence::STACK, vec![keys_of::<defence::StackKeys>()]);
    [
        vec![("standard", trained), ("adversarial", adversarial), ("file", vec![keys_of::<prefix::FileKeys>()])],
        listed(AnyAttack::METHODS, keys_of::<attack::CommonKeys>()),
        [listed(AnyDefence::METHODS, Properties::new()), vec![stack]].concat(),
    ]
}

pub fn schema() -> Value {
    let ([prefixes, attacks, defences], tasks) = (sections(), table(&task_keys()));
    let mut properties: Properties =
        keys_of::<TopKeys>().into_iter().map(|(key, schema)| (key, one_or_list(schema))).collect();
    properties.insert("tasks".into(), json!({ "type": "object", "additionalProperties": tasks }));
    let only: Properties = keys_of::<Only>().into_iter().map(|(key, schema)| (key, one_or_list(schema))).collect();
    let only = json!({ "description": "Narrows this table to some of the sweep.", "properties": only, "additionalProperties": false });
    let mut definitions = Properties::from_iter([("only".into(), only)]);
    properties.insert("prefixes".into(), section("prefix", &prefixes, &mut definitions));
    properties.insert("attacks".into(), section("attack", &attacks, &mut definitions));
    // A table with `stack` needs no method.
    let (mut defences, stack) = (section("defence", &defences, &mut definitions), reference("defence.stack"));
    let named = defences["additionalProperties"].take();
    defences["additionalProperties"] =
        json!({ "if": { "required": ["stack"], "not": { "required": ["method"] } }, "then": stack, "else": named });
    properties.insert("defences".into(), defences);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "title": "prefixlab sweep", "type": "object",
        "required": ["model", "tasks", "prefixes"], "properties": properties, "additionalProperties": false,
        "definitions": definitions,
    })
}

/// A table that is named after a method may leave `method` out. Any other must give it.
fn section(kind: &str, methods: &[(&str, Vec<Properties>)], definitions: &mut Properties) -> Value {
    for (method, groups) in methods {
        let mut table = table(groups);
        table["properties"]["method"] = json!({ "const": method });
        definitions.insert(format!("{kind}.{method}"), table);
    }
    let with_method = |(method, _): &(&str, Vec<Properties>)| reference(&format!("{kind}.{method}"));
    let names: Vec<_> = methods.iter().map(|(method, _)| method).collect();
    let cases = methods
        .iter()
        .map(|it| json!({ "if": { "properties": { "method": { "const": it.0 } } }, "then": with_method(it) }));
    let given = json!({ "required": ["method"], "properties": { "method": { "enum": names } }, "allOf": Value::from_iter(cases) });
    definitions.insert(kind.into(), given);
    let given = reference(kind);
    let by_name = |it: &(&str, _)| (it.0.into(), json!({ "if": { "required": ["method"] }, "else": with_method(it) }));
    let any = json!({ "if": { "required": ["method"] }, "then": given });
    json!({
        "type": "object", "properties": Properties::from_iter(methods.iter().map(by_name)),
        "patternProperties": { format!("^({})$", names.iter().map(|name| **name).collect::<Vec<_>>().join("|")): any },
        "additionalProperties": given,
    })
}

fn table(groups: &[Properties]) -> Value {
    let mut properties: Properties =
        groups.iter().flatten().map(|(key, schema)| (key.clone(), as_axis(key, schema.clone()))).collect();
    properties.insert("only".into(), reference("only"));
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}

/// A value, or a list of them that is one more axis of the sweep.
fn as_axis(key: &str, mut schema: Value) -> Value {
    let inner = schema.get_mut("properties").and_then(Value::as_object_mut).filter(|_| !HOLD_LISTS.contains(key));
    inner.into_iter().flatten().for_each(|(key, inner)| *inner = as_axis(key, inner.take()));
    either(schema.clone(), json!({ "type": "array", "minItems": 1, "items": schema }))
}

/// For a key whose type is a list: one value stands for a list of one.
fn one_or_list(schema: Value) -> Value {
    schema.get("items").cloned().map_or(schema.clone(), |item| either(schema, item))
}

fn either(mut first: Value, second: Value) -> Value {
    let description = first.as_object_mut().and_then(|keys| keys.shift_remove_entry("description"));
    Value::Object(description.into_iter().chain([("anyOf".into(), json!([first, second]))]).collect())
}
