use crate::random::stream;
use rand::seq::IndexedRandom;
use std::borrow::Borrow;

const Z_95: f64 = 1.959964;
const RESAMPLES: usize = 10_000;

/// It is NaN for no values.
pub fn mean(values: impl IntoIterator<Item = impl Borrow<f64>>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.borrow(), count + 1.0));
    sum / count
}

/// The mean, and for two or more values the sample standard deviation.
pub fn mean_and_spread(values: &[f64]) -> (f64, Option<f64>) {
    let (n, mean) = (values.len() as f64, mean(values));
    (mean, (n > 1.0).then(|| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0)).sqrt()))
}

/// The 95% interval for a difference in accuracy on the same `rows`, of which one system alone gets `gained` right,
/// and the other alone `lost`.
pub fn paired_interval(gained: u64, lost: u64, rows: u64) -> (f64, f64) {
    let (b, c, n) = (gained as f64, lost as f64, rows as f64);
    let reach = Z_95 * (b + c - (b - c).powi(2) / n).max(0.0).sqrt() / n;
    ((b - c) / n - reach, (b - c) / n + reach)
}

/// McNemar's exact, two-sided p.
pub fn mcnemar(gained: u64, lost: u64) -> f64 {
    let n = (gained + lost) as f64;
    // In logarithms, since 2⁻ⁿ is zero in floating point past about a thousand rows.
    let terms = (0..=gained.min(lost)).scan(-n * 2f64.ln(), |log_term, k| {
        let term = log_term.exp();
        *log_term += ((n - k as f64) / (k + 1) as f64).ln();
        Some(term)
    });
    (2.0 * terms.sum::<f64>()).min(1.0)
}

/// The 95% interval for a mean over rows, by resampling whole groups of them. Each group is its sum and its count.
pub fn bootstrap(groups: &[(f64, f64)]) -> (f64, f64) {
    let mut random = stream(0, "bootstrap", &[]);
    let mut resample = |_| {
        let drawn = groups.iter().filter_map(|_| groups.choose(&mut random));
        let (sum, count) = drawn.fold((0.0, 0.0), |all, group| (all.0 + group.0, all.1 + group.1));
        sum / count
    };
    let mut means: Vec<f64> = (0..RESAMPLES).map(&mut resample).collect();
    means.sort_by(f64::total_cmp);
    (means[RESAMPLES / 40], means[RESAMPLES - 1 - RESAMPLES / 40])
}

/// The same for rows that were tuned in batches. A few batches give too narrow an interval, so it is widened to hold
/// the one over independent rows.
pub fn batch_interval(batches: &[(f64, f64)], over_rows: (f64, f64)) -> (f64, f64) {
    let (low, high) = bootstrap(batches);
    (low.min(over_rows.0), high.max(over_rows.1))
}

/// Wilson's 95% interval for `correct` of `rows`.
pub fn wilson(correct: f64, rows: f64) -> (f64, f64) {
    let (n, z2) = (rows, Z_95 * Z_95);
    let a = (correct / n).clamp(0.0, 1.0);
    let centre = a + z2 / (2.0 * n);
    let reach = Z_95 * (a * (1.0 - a) / n + z2 / (4.0 * n * n)).sqrt();
    // Rounding must not put the accuracy outside its own interval.
    (((centre - reach) / (1.0 + z2 / n)).clamp(0.0, a), ((centre + reach) / (1.0 + z2 / n)).clamp(a, 1.0))
}

/// Whether an accuracy on so many rows is not clearly above `majority`, the share of the commonest label.
pub fn is_at_chance(accuracy: f64, rows: f64, majority: f64) -> bool {
    wilson(accuracy * rows, rows).0 <= majority
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paired_tests_match_worked_examples() {
        assert!((mcnemar(10, 2) - 0.0386).abs() < 1e-4 && mcnemar(0, 0) == 1.0 && mcnemar(3, 3) == 1.0);
        // By the normal approximation with its continuity correction: z = 99 / √4100.
        assert!((mcnemar(2100, 2000) - 0.1221).abs() < 1e-3);
        let (low, high) = paired_interval(10, 2, 100);
        assert!((low - 0.01394).abs() < 1e-5 && (high - 0.14606).abs() < 1e-5);
        assert_eq!(mean_and_spread(&[1.0, 3.0, 5.0]), (3.0, Some(2.0)));
    }

    #[test]
    fn resampling_batches_counts_each_as_one_draw() {
        // A hundred batches, of which half gain all their rows: the interval of a hundred coins, whatever their size.
        let (low, high) = bootstrap(&[[(64.0, 64.0), (0.0, 64.0)]; 50].concat());
        assert!((low - 0.40).abs() < 0.011 && (high - 0.60).abs() < 0.011, "{low} {high}");
        assert_eq!(batch_interval(&[(8.0, 64.0)], (0.05, 0.2)), (0.05, 0.2), "one batch has no spread of its own");
    }

    #[test]
    fn matches_textbook_intervals() {
        for (correct, rows, low, high) in [(50, 100, 0.4038, 0.5962), (0, 20, 0.0, 0.1611), (81, 263, 0.2553, 0.3662)] {
            let found = wilson(f64::from(correct), f64::from(rows));
            assert!((found.0 - low).abs() < 1e-4 && (found.1 - high).abs() < 1e-4, "{found:?}");
        }
    }
}
