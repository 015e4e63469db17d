//! Labels that start with the same token. A label's score is then the log-probability of all its tokens.
//!
//! The labels form a tree. Each of its inner nodes is one sequence, the input and the tokens that lead there, and a
//! pack computes every shared start once.

use crate::layout::Sequence;
use crate::model::Model;
use crate::tensors::{pick, upload};
use itertools::Itertools;
use prefixlab_core::memory::VOCABULARY_ROWS;
use tch::{Kind, Tensor};

pub struct WholeLabels {
    /// The tokens that lead to each inner node. The first is the root, with none.
    paths: Vec<Vec<u32>>,
    /// Those that occur in any label.
    tokens: Tensor,
    /// `[labels, longest]`: each label's steps, as places in `[nodes, tokens]`, and whether each is one.
    steps: Tensor,
    is_step: Tensor,
}

impl WholeLabels {
    /// `None` where first tokens are enough.
    pub fn new(model: &Model, labels: &[Vec<u32>]) -> Option<WholeLabels> {
        if !prefixlab_models::start_alike(labels) {
            return None;
        }
        // A label that is the start of another must also say that it ends.
        let is_start = |label: &Vec<u32>| labels.iter().any(|other| other != label && other.starts_with(label));
        let labels = labels.iter().map(|label| {
            label.iter().copied().chain(is_start(label).then_some(model.config.end_of_text)).collect_vec()
        });
        let labels = labels.collect_vec();
        let paths = labels
            .iter()
            .flat_map(|label| (0..label.len()).map(|length| label[..length].to_vec()))
            .sorted()
            .dedup()
            .collect_vec();
        let tokens = labels.iter().flatten().map(|&token| i64::from(token)).sorted().dedup().collect_vec();
        let longest = labels.iter().map(Vec::len).max()?;
        let step = |(label, depth): (&Vec<u32>, usize)| {
            let token = tokens.binary_search(&i64::from(*label.get(depth)?)).ok()?;
            Some((paths.binary_search(&label[..depth].to_vec()).ok()? * tokens.len() + token) as i64)
        };
        let steps = labels.iter().cartesian_product(0..longest).map(|pair| step(pair).unwrap_or(-1)).collect_vec();
        let steps = upload(&steps, model.runtime.device).view([-1, longest as i64]);
        Some(WholeLabels {
            paths,
            tokens: upload(&tokens, model.runtime.device),
            is_step: steps.ge(0),
            steps: steps.clamp_min(0),
        })
    }

    pub fn nodes(&self) -> usize {
        self.paths.len()
    }

    /// For each input, its tokens with those that lead to each node.
    pub fn extended(&self, inputs: &[Sequence]) -> Vec<Vec<u32>> {
        inputs.iter().cartesian_product(&self.paths).map(|(input, path)| [input.tokens, path].concat()).collect()
    }

    /// `[reads, tokens]`: the log-probabilities, among the whole vocabulary, of the labels' tokens.
    pub fn read(&self, model: &Model, states: &Tensor) -> Tensor {
        let parts = states.split(VOCABULARY_ROWS as i64, 0).into_iter().map(|states| {
            let logits = model.centred_vocabulary_logits(&states);
            logits.index_select(1, &self.tokens) - logits.logsumexp(1, true)
        });
        Tensor::cat(&parts.collect_vec(), 0)
    }

    /// `[inputs, labels]`, from what was read at every node of every input.
    pub fn scores(&self, read: &Tensor) -> Tensor {
        let by_input = read.view([-1, self.nodes() as i64 * read.size()[1]]);
        (pick(&by_input.tr(), &self.steps) * self.is_step.unsqueeze(-1)).sum_dim_intlist(1, false, Kind::Float).tr()
    }
}
