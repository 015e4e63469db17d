//! The keys of a task: where its rows are, and how they are read.

use crate::columns::Column;
use crate::labels::Labels;
use crate::table::Layout;
use prefixlab_core::task::PromptFormat;
use prefixlab_core::template::Template;
use prefixlab_core::values::{Count, Share};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct TaskKeys {
    /// A file, several as in "train-*.csv", or a folder of classes; with `dataset`, the name of a split. Missing dev and test rows are cut from it.
    pub train: Option<String>,
    /// The same for the dev rows.
    pub dev: Option<String>,
    /// The same for the test rows.
    pub test: Option<String>,
    /// A data set on the Hugging Face hub, as NAME or NAME@REVISION.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<String>,
    /// One of that data set's subsets, by its name on the card or its folder.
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
    pub fn task(&self) -> PromptFormat {
        PromptFormat {
            template: self.template.clone(),
            labels: self.labels.words(),
            max_tokens: self.max_tokens.map(|most| most.0),
        }
    }

    /// Where a field of the template, or the label, stands in the files.
    pub fn column(&self, field: &str) -> (String, Column) {
        (field.into(), self.columns.get(field).cloned().unwrap_or_else(|| Column::Name(field.into())))
    }
}
