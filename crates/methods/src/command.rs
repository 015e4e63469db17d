//! The user's own attack: a program that trades texts for probabilities, one JSON object to a line.
//!
//! The two sides take turns, so what shares a pack depends on the program alone and never on timing.

use crate::pool::{Outcome, Pool, Progress, Victim};
use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use prefixlab_core::rows::{Scored, argmax};
use prefixlab_core::task::PromptFormat;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The running program.
pub trait Conversation {
    fn say(&mut self, line: String);
    /// Its next line. It is an error if the program has ended, or has made no progress for too long.
    fn hear(&mut self) -> Result<String>;
    /// Starts the wait for progress anew.
    fn made_progress(&mut self);
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    Queries {
        queries: Vec<Asked>,
    },
    Result {
        row: u32,
        /// It may be null, but not left out.
        #[serde(deserialize_with = "Option::deserialize")]
        result: Option<String>,
    },
}

#[derive(Deserialize)]
struct Asked {
    row: u32,
    text: String,
}

/// The first line that the program reads. `texts` are the parts of the rows' texts that the victim reads.
pub fn briefing(pool: &Pool, texts: &[&str], task: &PromptFormat, seed: u64, max_queries: Option<usize>) -> Value {
    let rows = pool.open_rows().into_iter().map(|index| {
        let Scored { example, probabilities, .. } = &pool.rows[index];
        let others = task.template.fields()[1..].iter().cloned().zip(example.others.iter().map(|text| json!(text)));
        json!({
            "row": example.row, "text": texts[index], "others": Map::from_iter(others), "label": example.label,
            "probabilities": probabilities,
        })
    });
    json!({ "labels": task.labels, "seed": seed, "max_queries": max_queries, "rows": rows.collect_vec() })
}

/// Answers the program until it has given a result for every row.
pub fn attack(
    victim: &mut dyn Victim,
    mut pool: Pool,
    program: &mut dyn Conversation,
    progress: Progress,
) -> Result<Vec<Scored>> {
    while let open @ [_, ..] = &pool.open_rows()[..] {
        let rows = pool.rows;
        let index_of = |row: u32| {
            let index = open.iter().copied().find(|&index| rows[index].example.row == row);
            index.with_context(|| format!("the program names row {row}, which it was not given or has finished"))
        };
        let line = program.hear().with_context(|| format!("{} rows have no result", open.len()))?;
        match parse(&line)? {
            Line::Queries { queries } => {
                let ask = |Asked { row, text }| Ok(pool.ask(index_of(row)?, text));
                let tickets = queries.into_iter().map(ask).collect::<Result<Vec<_>>>()?;
                let known = pool.known_texts();
                pool.score(victim, progress)?;
                let answers = tickets.iter().map(|ticket| pool.answer((*ticket)?)).collect_vec();
                program.say(json!({ "probabilities": answers }).to_string());
                if pool.known_texts() == known {
                    continue;
                }
            }
            Line::Result { row, result } => {
                let index = index_of(row)?;
                // The program's word is never taken for it. A text that it has not asked about costs a query.
                let result =
                    result.filter(|text| pool.recall(index, text).is_some() || pool.ask(index, text.clone()).is_some());
                pool.score(victim, progress)?;
                let fools =
                    |text: &String| pool.recall(index, text).is_some_and(|p| argmax(p) != rows[index].example.label);
                let outcome =
                    result.filter(fools).map_or(Outcome::Failed, |text| Outcome::Fooled { text, edits: Vec::new() });
                pool.close(index, outcome);
            }
        }
        program.made_progress();
    }
    Ok(pool.into_rows())
}

fn parse(line: &str) -> Result<Line> {
    let expected = r#"{"queries": [{"row": 1, "text": "…"}]} or {"row": 1, "result": "…" or null}"#;
    serde_json::from_str(line).map_err(|_| {
        anyhow!(
            "the program printed {:?}; each line must be {expected}, and all else goes to standard error",
            format!("{line:.200}")
        )
    })
}
