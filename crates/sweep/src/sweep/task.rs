//! `[tasks.NAME]`

use anyhow::Result;
use itertools::Itertools;
use prefixlab_data::labels::Labels;
use prefixlab_data::{LABEL, keys::TaskKeys};
use prefixlab_methods::keys::Keys;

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
