//! `[tasks.NAME]`

use super::source::Keys;
use crate::data::LABEL;
use crate::data::{columns::Column, labels::Labels, table::Layout};
use crate::methods::Task;
use crate::template::Template;
use crate::values::{Count, Share};
use anyhow::Result;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The paper's tasks, with its templates. The spelling in SNLI's is its own.
const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn {
        name: "sst2",
        data: r#"dataset = "SetFit/sst2""#,
        prompt: r#"template = "{text} is this review negative or positive ?""#,
        labels: r#"labels = ["negative", "positive"]"#,
    },
    BuiltIn {
        name: "agnews",
        data: r#"dataset = "fancyzhx/ag_news""#,
        prompt: r#"template = "{text} Is this sentence World, Sports, Business, or Sci/Tech?""#,
        labels: r#"labels = ["World", "Sports", "Business", "Sci/Tech"]"#,
    },
    BuiltIn {
        name: "snli",
        data: r#"dataset = "stanfordnlp/snli""#,
        prompt: r#"lowercase = true
            template = 'premise : " {premise} " hyperthesis : " {hypothesis} " - - entailment , neutral , or contradiction ?'"#,
        labels: r#"labels = ["entailment", "neutral", "contradiction"]"#,
    },
];

/// Each part is lines of a sweep file, which apply unless the task gives that part itself.
struct BuiltIn {
    name: &'static str,
    data: &'static str,
    prompt: &'static str,
    labels: &'static str,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct TaskKeys {
    /// A file, or with `dataset` the name of a split. Missing dev and test rows are cut from it.
    pub train: Option<String>,
    /// A file, or with `dataset` the name of a split.
    pub dev: Option<String>,
    /// A file, or with `dataset` the name of a split.
    pub test: Option<String>,
    /// A data set on the Hugging Face hub, as NAME or NAME@REVISION.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<String>,
    /// The folder of one of that data set's subsets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    /// The prompt, with a {field} for each text.
    #[schemars(with = "String")]
    pub template: Template,
    pub labels: Labels,
    /// Where the label and each field stand in the files, if not under their own names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns: BTreeMap<String, Column>,
    /// The sizes of seeded samples that keep the class proportions.
    #[serde(default)]
    pub rows: SampleSizes,
    /// The shares to cut from the training rows, for a split that has no file.
    #[serde(default, skip_serializing_if = "Shares::is_default")]
    pub split: Shares,
    /// The most tokens that are read of each text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<Count>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lowercase: bool,
    #[serde(skip_deserializing, skip_serializing_if = "Layout::is_default")]
    #[schemars(skip)]
    pub layout: Layout,
}

#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SampleSizes {
    pub train: Option<Count>,
    pub dev: Option<Count>,
    pub test: Option<Count>,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Shares {
    pub dev: Option<Share>,
    pub test: Option<Share>,
}

impl Shares {
    fn is_default(&self) -> bool {
        *self == Shares::default()
    }
}

impl TaskKeys {
    pub fn task(&self) -> Task {
        Task {
            template: self.template.clone(),
            labels: self.labels.words(),
            max_tokens: self.max_tokens.map(|most| most.0),
        }
    }
}

pub(super) fn decode(name: &str, mut keys: Keys) -> Result<TaskKeys> {
    let whole = keys.clone();
    let has = |key| whole.table.contains_key(key);
    let (built_in, has_files) =
        (BUILT_IN.iter().find(|task| task.name == name), has("train") || has("dev") || has("test"));
    if let Some(&BuiltIn { data, prompt, labels, .. }) = built_in {
        let defaults = [(data, has_files), (prompt, has("template")), (labels, false)];
        defaults.into_iter().filter(|(_, is_replaced)| !is_replaced).try_for_each(|(lines, _)| keys.fill_in(lines))?;
    }
    let layout = keys.group()?;
    let task = TaskKeys { layout, ..keys.last_group()? };

    let (words, is_word) = (task.labels.words(), |label: &String| !label.is_empty() && label == label.trim());
    if words.len() < 2 || !words.iter().all_unique() || !words.iter().all(is_word) {
        return Err(whole.error("labels", "`labels` must give two or more different words, with no space around them"));
    }
    // The data's numbers stand for places in the built-in order.
    if let (Some(own), Labels::Words(_), false) = (built_in, &task.labels, has_files || has("dataset"))
        && !words.iter().filter_map(|word| own.labels.find(&format!("{word:?}"))).is_sorted()
    {
        return Err(whole.error("labels", &format!("this order would swap the classes; keep that of `{}`", own.labels)));
    }
    if let Some(stranger) = task.columns.keys().find(|&field| field != LABEL && !task.template.fields().contains(field))
    {
        let fields = task.template.fields().join(", ");
        return Err(whole.error(
            "columns",
            &format!("`{stranger}` is not in the template; the keys of `columns` are {LABEL}, {fields}"),
        ));
    }
    if task.train.is_none() && task.test.is_none() && task.dataset.is_none() {
        return Err(whole
            .error("test", "the task has no data; add `train = \"FILE\"`, `test = \"FILE\"` or `dataset = \"NAME\"`"));
    }
    Ok(task)
}
