//! The job that writes each row's rewrites and filters them. It needs no victim, so all prefixes share it.

use super::served::{Served, Server};
use super::{filters, prompts, rules};
use crate::prelude::*;
use crate::text::substitutes::Synonyms;
use prefixlab_core::records::{Candidates, Rejection};
use prefixlab_data::candidates::MAX_CANDIDATES;
use std::iter::once;

/// Where the rewrites of a text come from, and how they are checked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rewriting {
    #[serde(flatten)]
    pub source: RewriteSource,
    /// Whether meaning, negation, antonyms and numbers are checked.
    pub filters: bool,
    pub embeddings: Option<Embeddings>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "lowercase")]
pub enum RewriteSource {
    Rules,
    File,
    Model(Served),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Embeddings {
    #[serde(flatten)]
    pub served: Served,
    pub min_cosine: Share,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteCandidates {
    pub rewriting: Rewriting,
    pub seed: u64,
    pub rows: Artifact<Vec<Example>>,
    /// Each row's rewrites, if they come from a file.
    pub given: Option<Artifact<Vec<Vec<String>>>>,
}

pub fn candidates() -> Output<Vec<Candidates>> {
    Output::named("candidates")
}

impl Job for WriteCandidates {
    fn outline(&self) -> Outline<'_> {
        Outline {
            kind: "rewrite",
            version: 1,
            reaches_outside: matches!(self.rewriting.source, RewriteSource::Model(_))
                || self.rewriting.embeddings.is_some(),
            workload: None,
        }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (rewriting, seed, rows, tagger) = (&self.rewriting, self.seed, cx.read(&self.rows)?, Synonyms::load());
        cx.worker.start_computing();
        let drafts: Vec<Vec<String>> = match &rewriting.source {
            RewriteSource::Rules => rows.iter().map(|row| rules::rewrites(&row.text, &tagger)).collect(),
            RewriteSource::File => self.given.as_ref().map_or(Ok(Vec::new()), |given| cx.read(given))?,
            RewriteSource::Model(served) => {
                let requests =
                    rows.iter().flat_map(|row| prompts::requests(&served.model, row.text.trim(), seed, row.row));
                let replies = Server::at(served, cx.worker)?.complete(requests.collect())?;
                let texts = rows.iter().flat_map(|row| [row.text.trim(); MAX_CANDIDATES]);
                let sentences = replies
                    .iter()
                    .zip(texts)
                    .map(|(reply, text)| prompts::sentence_in(reply, text).to_string())
                    .collect_vec();
                let (lost, all) = (sentences.iter().filter(|it| it.is_empty()).count(), sentences.len());
                let complaint = format!(
                    "{lost} of {all} replies from {} were empty, cut short or all thought; serve a model that answers directly",
                    served.address
                );
                ensure!(lost < all, complaint);
                if lost > 0 {
                    cx.warn(complaint);
                }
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
            filter_by_meaning(cx, embeddings, &mut all)?;
        }
        for Candidates { text, candidates, .. } in all.iter_mut().filter(|_| rewriting.filters) {
            cx.worker.go_on()?;
            for (candidate, rejection) in candidates {
                *rejection = rejection.or_else(|| filters::by_words(text, candidate));
            }
        }
        cx.write(candidates(), &all);
        cx.records.borrow_mut().rewrites = all;
        Ok(())
    }
}

fn filter_by_meaning(cx: &Context, embeddings: &Embeddings, all: &mut [Candidates]) -> Result<()> {
    let mut open = all.iter_mut().filter(|row| !row.survivors().is_empty()).collect_vec();
    let groups = open.iter().map(|row| once(row.text.as_str()).chain(row.survivors()).collect()).collect_vec();
    let vectors = Server::at(&embeddings.served, cx.worker)?.embed(&groups)?;
    for (row, vectors) in open.iter_mut().zip(vectors) {
        let survivors =
            row.candidates.iter_mut().map(|(_, rejection)| rejection).filter(|rejection| rejection.is_none());
        for (rejection, vector) in survivors.zip(&vectors[1..]) {
            *rejection = (filters::cosine(&vectors[0], vector) < embeddings.min_cosine.0).then_some(Rejection::Meaning);
        }
    }
    Ok(())
}
