//! The user's own attack: a program that trades texts for probabilities, one JSON object to a line.
//!
//! The two sides take turns, so what shares a pack depends on the program alone and never on timing.

use super::{Attack, Attacker, Request};
use crate::prelude::*;
use crate::program::{CommandKeys, Running};
use prefixlab_core::{rows::argmax, task::PromptFormat};
use serde_json::{Map, Value, json};

const LINES: &str = r#"{"queries": [{"row": 1, "text": "…"}]} or {"row": 1, "result": "…" or null}"#;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Command {
    keys: CommandKeys,
}

impl Attack for Command {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, lengths: &Lengths) -> Effort {
        Effort::edits(3.0 * lengths.words)
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Attacker<'a>> {
        Ok(Box::new(|pool| {
            if pool.open_rows().is_empty() {
                return Ok(pool.into_rows());
            }
            let mut program = Running::start(self.keys.program()?, cx)?;
            program.say(briefing(&pool, victim.task));
            let rows = converse(pool, &mut program);
            program.finish(rows)
        }))
    }

    fn prepare(&mut self, site: &mut Site, _: &Request) -> Result<bool> {
        self.keys.gather("attack", site.graph).map(|()| true)
    }

    fn runs_a_program(&self) -> bool {
        true
    }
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

/// The first line that the program reads.
fn briefing(pool: &Pool, task: &PromptFormat) -> Value {
    let rows = pool.open_rows().into_iter().map(|index| {
        let Scored { example, probabilities, .. } = &pool.rows[index];
        let others = task.template.fields()[1..].iter().cloned().zip(example.others.iter().map(|text| json!(text)));
        json!({
            "row": example.row, "text": pool.texts[index], "others": Map::from_iter(others), "label": example.label,
            "probabilities": probabilities,
        })
    });
    json!({ "labels": task.labels, "seed": pool.target.seed, "max_queries": pool.target.max_queries, "rows": rows.collect_vec() })
}

/// Answers the program until it has given a result for every row.
fn converse(mut pool: Pool, program: &mut Running) -> Result<Vec<Scored>> {
    while let open @ [_, ..] = &pool.open_rows()[..] {
        let rows = pool.rows;
        let index_of = |row: u32| {
            let index = open.iter().copied().find(|&index| rows[index].example.row == row);
            index.with_context(|| format!("the program names row {row}, which it was not given or has finished"))
        };
        match program.hear(LINES).with_context(|| format!("{} rows have no result", open.len()))? {
            Line::Queries { queries } => {
                let ask = |Asked { row, text }| Ok(pool.ask(index_of(row)?, text));
                let tickets = queries.into_iter().map(ask).collect::<Result<Vec<_>>>()?;
                let known = pool.known_texts();
                pool.score()?;
                let answers = tickets.iter().map(|ticket| pool.answer((*ticket)?)).collect_vec();
                program.say(json!({ "probabilities": answers }));
                if pool.known_texts() == known {
                    continue;
                }
            }
            Line::Result { row, result } => {
                let index = index_of(row)?;
                // The program's word is never taken for it. A text that it has not asked about costs a query.
                let result =
                    result.filter(|text| pool.recall(index, text).is_some() || pool.ask(index, text.clone()).is_some());
                pool.score()?;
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
