//! The two choices that are made on dev rows.

use crate::methods::StepSearch;

/// Accuracies are fractions of a row count, so anything finer is rounding.
const ROUNDING: f64 = 1e-9;

/// Dev accuracies at one step size.
pub struct StepTrial {
    pub clean: f64,
    pub attacked: Vec<f64>,
}

/// The index in the grid of the step size with the best mean attacked accuracy, among those that keep the clean
/// accuracy. A tie goes to the smaller step. With no attack, the largest step that keeps it.
pub fn step_size(search: &StepSearch, trials: &[StepTrial]) -> usize {
    let Some(undefended) = trials.first() else { return 0 };
    let floor = undefended.clean - search.max_clean_drop.0 - ROUNDING;
    let mut allowed = trials.iter().enumerate().filter(|(_, trial)| trial.clean >= floor);
    if undefended.attacked.is_empty() {
        return allowed.next_back().map_or(0, |(index, _)| index);
    }
    first_best(allowed.map(|(index, trial)| (index, mean(&trial.attacked))))
}

/// The variant with the best dev accuracy, averaged over its seeds. A tie goes to the earlier one.
pub fn best_variant(accuracies: &[Vec<f64>]) -> usize {
    first_best(accuracies.iter().map(|seeds| mean(seeds)).enumerate())
}

fn first_best(scores: impl Iterator<Item = (usize, f64)>) -> usize {
    scores.reduce(|best, next| if next.1 > best.1 + ROUNDING { next } else { best }).map_or(0, |(index, _)| index)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use prefixlab_core::values::Share;

    fn choose(max_clean_drop: f64, trials: &[(f64, &[f64])]) -> usize {
        let trials: Vec<_> =
            trials.iter().map(|&(clean, attacked)| StepTrial { clean, attacked: attacked.into() }).collect();
        step_size(&StepSearch { grid: Vec::new(), max_clean_drop: Share(max_clean_drop) }, &trials)
    }

    #[test]
    fn robustness_is_bought_only_within_the_clean_budget() {
        let curve: [(f64, &[f64]); 4] =
            [(0.956, &[0.094, 0.049]), (0.919, &[0.32, 0.646]), (0.878, &[0.396, 0.893]), (0.604, &[0.482, 0.654])];
        assert_eq!(choose(0.02, &curve), 0);
        assert_eq!(choose(0.037, &curve), 1);
        assert_eq!(choose(1.0, &curve), 2);
    }

    #[test]
    fn ties_keep_the_smaller_step_and_no_attack_takes_the_largest() {
        assert_eq!(choose(0.02, &[(0.9, &[0.1]), (0.9, &[0.3]), (0.9, &[0.3])]), 1);
        assert_eq!(choose(0.02, &[(0.9, &[]), (0.8, &[]), (0.88, &[]), (0.7, &[])]), 2);
    }

    #[test]
    fn the_best_variant_is_best_on_average() {
        assert_eq!(best_variant(&[vec![0.95, 0.5], vec![0.8, 0.8], vec![0.7, 0.9]]), 1);
    }
}
