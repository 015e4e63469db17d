//! Jobs on rows of text, which need no model.

use super::Job;
use crate::fronts::{Fronts, vocabulary};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::records::Prediction;
use prefixlab_core::rows::{Example, Scored, Status};
use prefixlab_methods::defences::{count_words, encodings};
use prefixlab_methods::typos::mistype;
use prefixlab_sweep::guard::{Front, Guard, Words};
use prefixlab_sweep::job::{ROWS, SCORED, TRAIN, WORDS, numbered};

const TYPO_COPIES: u64 = 4;
const TYPO_RATE: f64 = 0.2;

pub fn words(job: &mut Job, clusters: bool) -> Result<()> {
    let rows: Vec<Example> = job.json(TRAIN)?;
    let counts = count_words(
        rows.iter().flat_map(|row| [&row.text].into_iter().chain(&row.others)).map(String::as_str),
        job.json(WORDS)?,
    );
    let clusters = if clusters { encodings::clusters(&counts) } else { Vec::new() };
    let in_clusters =
        if clusters.is_empty() { String::new() } else { format!(", in {} clusters", clusters.iter().unique().count()) };
    job.report.inform(format!("{} words{in_clusters}", counts.len()));
    job.output_json(WORDS, &Words { counts, clusters });
    Ok(())
}

pub fn transform(job: &mut Job, fronts: &[Front]) -> Result<()> {
    let rows: Vec<Example> = job.json(ROWS)?;
    let vocabulary = vocabulary(&Guard { fronts: fronts.into(), ..Guard::default() }, &|name| job.bytes(name))?;
    let fronts = Fronts::start(fronts, &vocabulary, &|name| job.bytes(name), job.attempt)?;
    let texts =
        fronts.apply(rows.iter().map(|row| [std::slice::from_ref(&row.text), &row.others].concat()).collect())?;
    let rows = rows.into_iter().zip(texts).map(|(row, mut others)| Example { text: others.remove(0), others, ..row });
    job.output_json(ROWS, &rows.collect_vec());
    Ok(())
}

/// The training rows, with each success of an attack on them, or else with mistyped copies of `ROWS`.
pub fn augment(job: &mut Job, seed: u64) -> Result<()> {
    let mut rows: Vec<Example> = job.json(TRAIN)?;
    let (before, to_mistype): (_, Vec<Example>) =
        (rows.len(), if job.has(ROWS) { job.json(ROWS)? } else { Vec::new() });
    for (row, copy) in to_mistype.iter().cartesian_product(0..TYPO_COPIES) {
        // Seeds far from the sweep's own, which its `typos` attack uses.
        rows.push(Example {
            text: mistype(&row.text, TYPO_RATE, !(seed * TYPO_COPIES + copy), row.row).text(),
            ..row.clone()
        });
    }
    let successes = job
        .rows(SCORED)?
        .into_iter()
        .filter_map(|row| Some((row.attack.filter(|it| it.status == Status::Success)?, row.example)));
    rows.extend(successes.map(|(attack, example)| Example { text: attack.text, ..example }));
    job.report.inform(format!("{} rows were added to the {before} training rows", rows.len() - before));
    job.output_json(ROWS, &rows);
    Ok(())
}

/// For each row that every cell has: its first wrong prediction, or else its clean one.
pub fn worst_case(job: &mut Job, labels: &[String], cells: usize) -> Result<()> {
    let all: Vec<Vec<Scored>> = (0..cells).map(|cell| job.shards(&numbered(SCORED, &[cell]))).try_collect()?;
    let by_row = all.into_iter().flatten().into_group_map_by(|row| row.example.row);
    for (row, verdicts) in
        by_row.into_iter().filter(|(_, verdicts)| verdicts.len() == cells).sorted_by_key(|(row, _)| *row)
    {
        let worst = verdicts.iter().find(|verdict| !verdict.is_correct()).unwrap_or(&verdicts[0]);
        let (label, predicted) = (labels[worst.example.label].clone(), labels[worst.predicted()].clone());
        job.report.predictions.push(Prediction {
            row,
            label,
            predicted,
            confidence: worst.probabilities[worst.predicted()],
            ..Prediction::default()
        });
    }
    Ok(())
}
