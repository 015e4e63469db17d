//! The paper's behaviour analysis: where the top layer attends, and which tokens matter to it.
//!
//! The authors released no code for it. The attention map follows their slides. The importance map and the four
//! measures are our own stand-ins, and their values are not comparable with the paper's.

use crate::rows::argmax;
use crate::stats::{self, batch_interval, bootstrap};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub type Matrix = Vec<Vec<f32>>;

/// What to explain, among the rows of one attack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// So many successes, chosen by their length alone.
    Examples(usize),
    Row(u32),
    /// A pair that joins those rows for its batch.
    Typed {
        clean: String,
        attacked: String,
        trigger: String,
        others: Vec<String>,
    },
    /// The measures, over whole batches of about so many rows.
    Summary(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Explanation {
    /// The panels are the clean text, the attacked one, and that under the robust prefix if there is one.
    Maps {
        row: Option<u32>,
        label: Option<String>,
        panels: Vec<Panel>,
    },
    Summary {
        measures: Vec<Measure>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Panel {
    pub predicted: String,
    pub confidence: f32,
    pub trigger: Vec<String>,
    pub tokens: Vec<String>,
    /// From each token of the text to each, averaged over the heads. Rows sum to 1.
    pub attention: Matrix,
    /// From each token of the text, and last from the answer, to the trigger's and the text's. Rows sum to 1, or are 0.
    pub importance: Matrix,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    pub name: String,
    pub texts: usize,
    /// The mean in each panel, where it is defined.
    pub means: Vec<Option<f64>>,
    /// The robust panel less the attacked one, and its 95% interval.
    pub difference: Option<[f64; 3]>,
}

/// The chosen rows and columns of a matrix, with each row rescaled to a sum of 1.
pub fn rescaled(matrix: &Matrix, rows: &[usize], columns: &[usize]) -> Matrix {
    let row = |&row: &usize| {
        let sum: f32 = columns.iter().map(|&column| matrix[row][column]).sum();
        columns.iter().map(|&column| if sum > 0.0 { matrix[row][column] / sum } else { 0.0 }).collect()
    };
    rows.iter().map(row).collect()
}

impl Panel {
    /// The entropy of a row of attention as a share of the most that it could be.
    pub fn evenness(&self) -> Option<f64> {
        let entropy = |row: &[f32]| row.iter().filter(|&&a| a > 0.0).map(|&a| -f64::from(a * a.ln())).sum::<f64>();
        mean(self.attention.iter().zip(1..).skip(1).map(|(row, visible)| entropy(row) / f64::from(visible).ln()))
    }

    /// The trigger's share of the importance; with `excess`, less what uniform weights would give it.
    pub fn trigger_share(&self, excess: bool) -> Option<f64> {
        let length = self.trigger.len();
        let rows = self.importance.get(..self.tokens.len())?.iter().zip(length + 1..).filter(|_| length > 0);
        let uniform = |visible: usize| if excess { length as f64 / visible as f64 } else { 0.0 };
        mean(rows.map(|(row, visible)| f64::from(row.iter().take(length).sum::<f32>()) - uniform(visible)))
    }

    /// The rank, from 0 for last to 1 for first, of the token that matters most to the end of the `clean` text. It is
    /// undefined if the attack has changed that token.
    pub fn essential_rank(&self, clean: &Panel) -> Option<f64> {
        let (essential, last_row) = (argmax(clean.last_text_row()?), self.last_text_row()?);
        let same = self.tokens.iter().positions(|token| Some(token) == clean.tokens.get(essential));
        let own = *last_row.get(self.trigger.len() + same.min_by_key(|place| place.abs_diff(essential))?)?;
        let below = last_row.iter().filter(|&&other| other < own).count();
        (last_row.len() > 1).then(|| below as f64 / (last_row.len() - 1) as f64)
    }

    fn last_text_row(&self) -> Option<&[f32]> {
        Some(self.importance.get(self.tokens.len().checked_sub(1)?)?)
    }
}

/// For one text, each of the four measures in each of its panels.
pub type Measured = [Vec<Option<f64>>; 4];

pub fn measure(panels: &[Panel]) -> Measured {
    let each = |measure: &dyn Fn(&Panel) -> Option<f64>| panels.iter().map(measure).collect();
    [
        each(&Panel::evenness),
        each(&|panel| panel.trigger_share(false)),
        each(&|panel| panel.trigger_share(true)),
        each(&|panel| panel.essential_rank(&panels[0])),
    ]
}

/// The means over texts. Those of one batch shared their tuning, so the interval resamples whole batches.
pub fn summarise(batches: &[Vec<Measured>]) -> Vec<Measure> {
    let names = ["attention evenness", "trigger share", "excess trigger share", "essential-token rank"];
    let measures = names.into_iter().enumerate().filter_map(|(index, name)| {
        let texts = |batch: &Vec<Measured>| {
            batch.iter().map(|text| text[index].clone()).filter(|it| it[1].is_some()).collect_vec()
        };
        let batches = batches.iter().map(texts).filter(|batch| !batch.is_empty()).collect_vec();
        let all = batches.concat();
        let means = (0..all.first()?.len()).map(|panel| mean(all.iter().filter_map(|text| text[panel]))).collect_vec();
        let differences =
            |batch: &[Vec<Option<f64>>]| batch.iter().filter_map(|it| Some((*it.get(2)?)? - it[1]?)).collect_vec();
        let difference = mean(differences(&all).into_iter()).map(|difference| {
            let groups = batches.iter().map(|batch| differences(batch)).map(|it| (it.iter().sum(), it.len() as f64));
            let by_text = differences(&all).into_iter().map(|difference| (difference, 1.0)).collect_vec();
            let (low, high) = batch_interval(&groups.collect_vec(), bootstrap(&by_text));
            [difference, low, high]
        });
        Some(Measure { name: name.into(), texts: all.len(), means, difference })
    });
    measures.collect()
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    Some(stats::mean(values)).filter(|mean| !mean.is_nan())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn panel(trigger: usize, tokens: &str, weight: impl Fn(usize) -> f32) -> Panel {
        let tokens = tokens.split(' ').map(String::from).collect_vec();
        let size = trigger + tokens.len() + 1;
        let causal =
            (0..size).map(|row| (0..size).map(|column| if column <= row { weight(column) } else { 0.0 }).collect());
        let (causal, text) = (causal.collect(), (trigger..size - 1).collect_vec());
        Panel {
            predicted: String::new(),
            confidence: 1.0,
            trigger: vec![String::new(); trigger],
            attention: rescaled(&causal, &text, &text),
            importance: rescaled(&causal, &(trigger..size).collect_vec(), &(0..size - 1).collect_vec()),
            tokens,
        }
    }

    #[test]
    fn uniform_weights_are_even_and_give_the_trigger_no_excess() {
        let uniform = panel(2, "a b c", |_| 0.1);
        assert!((uniform.evenness().unwrap() - 1.0).abs() < 1e-6 && uniform.trigger_share(true).unwrap().abs() < 1e-6);
        assert!((uniform.trigger_share(false).unwrap() - (2.0 / 3.0 + 2.0 / 4.0 + 2.0 / 5.0) / 3.0).abs() < 1e-6);
        assert_eq!(panel(0, "a b c", |column| f32::from(column == 0)).evenness(), Some(0.0));
        assert_eq!((panel(0, "a", |_| 1.0).evenness(), panel(0, "a b", |_| 1.0).trigger_share(false)), (None, None));
    }

    #[test]
    fn a_panel_that_lacks_rows_or_columns_has_no_measures() {
        let whole = panel(2, "a b c", |_| 1.0);
        let few_rows = Panel { importance: whole.importance[..1].into(), ..whole.clone() };
        assert_eq!((few_rows.trigger_share(false), few_rows.essential_rank(&whole)), (None, None));
        let few_columns = Panel { importance: vec![Vec::new(); 4], ..whole.clone() };
        assert_eq!((few_columns.trigger_share(false), few_columns.essential_rank(&whole)), (Some(0.0), None));
    }

    #[test]
    fn the_essential_token_is_followed_past_a_trigger_and_lost_to_an_edit() {
        let clean = panel(0, "a b c", |column| [1.0, 5.0, 2.0, 1.0][column]);
        let distracted = panel(2, "a b c", |column| [9.0, 8.0, 1.0, 5.0, 2.0, 1.0][column]);
        let ranks = [&clean, &distracted, &panel(0, "a x c", |_| 1.0)].map(|panel| panel.essential_rank(&clean));
        assert_eq!(ranks, [Some(1.0), Some(0.5), None]);
    }
}
