use super::Job;
use crate::served::Server;
use anyhow::{Result, ensure};
use itertools::Itertools;
use prefixlab_core::records::{Candidates, Rejection};
use prefixlab_core::rows::Example;
use prefixlab_data::candidates::MAX_CANDIDATES;
use prefixlab_methods::rewrite::{filters, prompts, rules};
use prefixlab_methods::substitutes::Synonyms;
use prefixlab_sweep::job::{CANDIDATES, ROWS};
use prefixlab_sweep::methods::{Embeddings, RewriteSource, Rewriting};
use std::iter::once;

pub fn candidates(job: &mut Job, rewriting: &Rewriting, seed: u64) -> Result<()> {
    let (rows, tagger): (Vec<Example>, _) = (job.json(ROWS)?, Synonyms::load());
    job.start_computing();
    let drafts: Vec<Vec<String>> = match &rewriting.source {
        RewriteSource::Rules => rows.iter().map(|row| rules::rewrites(&row.text, &tagger)).collect(),
        RewriteSource::File => job.json(CANDIDATES)?,
        RewriteSource::Model(served) => {
            let requests = rows.iter().flat_map(|row| prompts::requests(&served.model, row.text.trim(), seed, row.row));
            let replies = Server::at(served, job.attempt)?.complete(requests.collect())?;
            let sentences = replies.iter().map(|reply| prompts::sentence_in(reply).to_string()).collect_vec();
            sentences.chunks(MAX_CANDIDATES).map(Vec::from).collect()
        }
    };
    ensure!(drafts.len() == rows.len(), "{} lists of rewrites were given for {} rows", drafts.len(), rows.len());

    let is_generated = matches!(rewriting.source, RewriteSource::Model(_));
    let all = rows.into_iter().zip(drafts).map(|(Example { row, text, .. }, drafts)| Candidates {
        candidates: filters::by_form(&text, drafts, is_generated),
        row,
        text,
    });
    let mut all = all.collect_vec();
    if let Some(embeddings) = &rewriting.embeddings {
        filter_by_meaning(job, embeddings, &mut all)?;
    }
    for Candidates { text, candidates, .. } in all.iter_mut().filter(|_| rewriting.filters) {
        job.attempt.go_on()?;
        for (candidate, rejection) in candidates {
            *rejection = rejection.or_else(|| filters::by_words(text, candidate));
        }
    }
    job.output_json(CANDIDATES, &all);
    job.report.rewrites = all;
    Ok(())
}

fn filter_by_meaning(job: &Job, embeddings: &Embeddings, all: &mut [Candidates]) -> Result<()> {
    let mut open = all.iter_mut().filter(|row| !row.survivors().is_empty()).collect_vec();
    let groups = open.iter().map(|row| once(row.text.as_str()).chain(row.survivors()).collect()).collect_vec();
    let vectors = Server::at(&embeddings.served, job.attempt)?.embed(&groups)?;
    for (row, vectors) in open.iter_mut().zip(vectors) {
        let survivors =
            row.candidates.iter_mut().map(|(_, rejection)| rejection).filter(|rejection| rejection.is_none());
        for (rejection, vector) in survivors.zip(&vectors[1..]) {
            *rejection = (filters::cosine(&vectors[0], vector) < embeddings.min_cosine.0).then_some(Rejection::Meaning);
        }
    }
    Ok(())
}
