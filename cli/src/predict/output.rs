//! Prints each row's label and probabilities as soon as they are known.

use crate::arguments::PredictFormat;
use crate::output::say;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::argmax;
use prefixlab_methods::predict::Texts;
use prefixlab_report::format::{self, Format};
use prefixlab_report::sheet::Sheet;
use serde_json::{Map, Value, json};

pub struct Printer {
    pub format: PredictFormat,
    pub fields: Vec<String>,
    pub labels: Vec<String>,
    pub printed: usize,
}

impl Printer {
    pub fn print(&mut self, rows: Vec<Texts>, probabilities: Vec<Vec<f64>>) -> Result<()> {
        let mut sheet =
            Sheet::new(["row", "label", "confidence"].into_iter().chain(self.fields.iter().map(String::as_str)));
        sheet.columns.extend(self.labels.iter().map(|label| format!("p({label})")));
        let (first, mut lines) = (self.printed == 0, Vec::new());
        for (texts, probabilities) in rows.into_iter().zip(probabilities) {
            self.printed += 1;
            let best = argmax(&probabilities.iter().map(|&p| p as f32).collect_vec());
            let values = [json!(self.printed), json!(self.labels[best]), json!(probabilities[best])]
                .into_iter()
                .chain(texts.into_iter().map(Value::from));
            if self.format == PredictFormat::Csv {
                sheet.rows.push(values.chain(probabilities.into_iter().map(Value::from)).map(Into::into).collect());
                continue;
            }
            let mut object = Map::from_iter(sheet.columns.iter().cloned().zip(values));
            object.insert("probabilities".into(), self.labels.iter().cloned().zip(probabilities).collect());
            let before = if self.format == PredictFormat::Jsonl {
                ""
            } else if self.printed == 1 {
                "["
            } else {
                ","
            };
            lines.push(format!("{before}{}", Value::Object(object)));
        }
        if self.format != PredictFormat::Csv {
            return say(&lines.join("\n"));
        }
        let (heading, whole) = (
            format::render(&Sheet { rows: Vec::new(), ..sheet.clone() }, Format::Csv)?,
            format::render(&sheet, Format::Csv)?,
        );
        say(if first { &whole } else { &whole[heading.len() + 1..] })
    }

    pub fn finish(&self) -> Result<()> {
        if self.format == PredictFormat::Json { say(if self.printed == 0 { "[]" } else { "]" }) } else { Ok(()) }
    }
}
