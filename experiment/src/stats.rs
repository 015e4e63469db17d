const Z_95: f64 = 1.959964;

/// Wilson's 95% interval for `correct` of `rows`.
pub fn wilson(correct: u64, rows: u64) -> (f64, f64) {
    let (n, z2) = (rows as f64, Z_95 * Z_95);
    let a = correct as f64 / n;
    let centre = a + z2 / (2.0 * n);
    let reach = Z_95 * (a * (1.0 - a) / n + z2 / (4.0 * n * n)).sqrt();
    // Rounding must not put the accuracy outside its own interval.
    (((centre - reach) / (1.0 + z2 / n)).clamp(0.0, a), ((centre + reach) / (1.0 + z2 / n)).clamp(a, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_textbook_intervals() {
        for (correct, rows, low, high) in [(50, 100, 0.4038, 0.5962), (0, 20, 0.0, 0.1611), (81, 263, 0.2553, 0.3662)] {
            let found = wilson(correct, rows);
            assert!((found.0 - low).abs() < 1e-4 && (found.1 - high).abs() < 1e-4, "{found:?}");
        }
    }
}
