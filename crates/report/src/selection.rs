//! Which of a lab's results the user has asked for.

use anyhow::{Result, bail};
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_coordinator::store::{IS_USERS_SWEEP, Table};
use prefixlab_core::plan::CLEAN;
use serde::de::{DeserializeOwned, value::MapDeserializer};
use serde_json::Value;
use std::collections::BTreeMap;

pub const AXES: [&str; 7] = ["model", "task", "seed", "prefix", "attack", "defence", "variant"];
/// Stands in a query for the condition on the sweep alone, and for that with the filters.
const IN_SWEEP: &str = "IN_SWEEP";
const SELECTED: &str = "SELECTED";
/// The planned cells, in a form to which those conditions apply: in `_cells` itself, `revision` is a row's id.
pub const CELLS: &str = "(SELECT sweep, number AS revision, latest, job, role, rows, model, task, seed, prefix, attack, defence, variant FROM _cells)";

/// SQL for a share as a per cent, or for nothing if it is null.
pub fn sql_per_cent(share: &str) -> String {
    format!("iif({share} IS NULL, '', printf('%.1f%%', 100 * {share}))")
}

#[derive(Clone)]
pub struct Selection<'a> {
    pub place: &'a LabLocation,
    /// Empty, a sweep's name, or `name@revision`.
    pub sweep: String,
    /// For some of [`AXES`], the values to keep.
    pub filters: BTreeMap<&'static str, Vec<String>>,
    /// What `?3` stands for in a query.
    pub parameter: String,
}

impl<'a> Selection<'a> {
    pub fn of(place: &'a LabLocation, sweep: &str) -> Selection<'a> {
        Selection { place, sweep: sweep.into(), filters: BTreeMap::new(), parameter: String::new() }
    }

    pub fn with_parameter(&self, parameter: &str) -> Selection<'a> {
        Selection { parameter: parameter.into(), ..self.clone() }
    }

    /// The clean rows stay whatever attacks are asked for, since a defence cannot be judged without them.
    pub fn with_clean(&self) -> Selection<'a> {
        let mut wider = self.clone();
        wider.filters.entry("attack").and_modify(|attacks| attacks.push(CLEAN.into()));
        wider
    }

    /// Each of the lab's, as `name@revision`.
    pub async fn revisions(&self) -> Result<Vec<String>> {
        self.column(&format!("SELECT sweep || '@' || revision FROM sweeps WHERE {IS_USERS_SWEEP}")).await
    }

    /// The same, for one model and task.
    pub fn of_setting(&self, model: &str, task: &str) -> Selection<'a> {
        let mut narrower = self.clone();
        narrower.filters.extend([("model", vec![model.into()]), ("task", vec![task.into()])]);
        narrower
    }

    pub fn keeps(&self, axis: &str, value: &String) -> bool {
        self.filters.get(axis).is_none_or(|kept| kept.contains(value))
    }

    /// Refuses a name that matches nothing, which would otherwise give an empty table without a word.
    pub async fn checked(self) -> Result<Selection<'a>> {
        if !self.sweep.is_empty() && self.table("SELECT 1 FROM sweeps WHERE IN_SWEEP").await?.rows.is_empty() {
            bail!("the lab has no sweep `{}`; it has {}", self.sweep, self.revisions().await?.join(", "));
        }
        for (axis, wanted) in &self.filters {
            let known = self.column(&format!("SELECT DISTINCT '' || {axis} FROM {CELLS} WHERE IN_SWEEP")).await?;
            if let Some(stranger) = wanted.iter().find(|name| !known.contains(name)) {
                bail!("there is no {axis} `{stranger}`; give one of: {}", known.join(", "));
            }
        }
        Ok(self)
    }

    /// The same, for a view that lacks these columns.
    pub fn without_filters(&self, axes: &[&str]) -> Selection<'a> {
        let mut wider = self.clone();
        wider.filters.retain(|axis, _| !axes.contains(axis));
        wider
    }

    /// Runs a query in which `IN_SWEEP` or `SELECTED` is a condition.
    pub async fn table(&self, sql: &str) -> Result<Table> {
        let in_sweep = "((latest AND ?1 IN ('', sweep)) OR sweep || '@' || revision = ?1)";
        let filters =
            self.filters.keys().map(|axis| format!("'' || {axis} IN (SELECT value FROM json_each(?2, '$.{axis}'))"));
        let selected = [in_sweep.to_string()].into_iter().chain(filters).join(" AND ");
        let sql = sql.replace(IN_SWEEP, in_sweep).replace(SELECTED, &selected);
        self.place.query(&sql, &[&self.sweep, &serde_json::to_string(&self.filters)?, &self.parameter]).await
    }

    /// The rows as a type whose fields are the columns.
    pub async fn rows<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let Table { columns, rows } = self.table(sql).await?;
        let fields = |row: Vec<Value>| MapDeserializer::new(columns.iter().map(String::as_str).zip(row));
        Ok(rows.into_iter().map(|row| T::deserialize(fields(row))).try_collect()?)
    }

    pub async fn column(&self, sql: &str) -> Result<Vec<String>> {
        Ok(self.table(sql).await?.rows.iter().flatten().filter_map(Value::as_str).map(String::from).collect())
    }
}
