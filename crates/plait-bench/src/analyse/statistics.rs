//! Means and changes, with 95% confidence intervals by Student's t.
//!
//! Ratios are taken in logarithms, so that twice as fast and half as fast weigh the same.

use super::words;

/// The 97.5th percentile of Student's t, for 1 to 12 degrees of freedom.
const T: [f64; 12] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// One observation gives none.
    pub interval: Option<(f64, f64)>,
}

/// How one thing differs from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Ratio(Estimate),
    /// Where a value is zero or negative, and a ratio would mean nothing.
    Difference(Estimate),
}

impl Estimate {
    /// `values` must not be empty.
    pub fn mean(values: impl IntoIterator<Item = f64>) -> Self {
        let Moments { mean, squared_error, freedom } = Moments::of(values);
        Self::around(mean, squared_error, freedom)
    }

    pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> Self {
        Self::mean(values.into_iter().map(f64::ln)).map(f64::exp)
    }

    fn around(value: f64, squared_error: f64, freedom: f64) -> Self {
        let margin = (freedom >= 1.0).then(|| t(freedom) * squared_error.sqrt());
        Self { value, interval: margin.map(|margin| (value - margin, value + margin)) }
    }

    /// `change` must keep order.
    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { value: change(self.value), interval: self.interval.map(|(low, high)| (change(low), change(high))) }
    }

    /// Such as "5.52 ± 0.10 Gbit/s".
    pub fn show(self, unit: &str) -> String {
        let (divisor, unit) = words::scale(self.value, unit);
        let value = words::number(self.value / divisor);
        let Some((low, high)) = self.interval else { return words::with_unit(&value, &unit) };
        let margin = (high - low) / 2.0 / divisor;
        let margin = match value.split_once('.') {
            Some((_, decimals)) if !decimals.contains('e') => format!("{margin:.*}", decimals.len()),
            None if margin < 1000.0 => format!("{margin:.0}"),
            _ => words::number(margin),
        };
        words::with_unit(&format!("{value} ± {margin}"), &unit)
    }

    /// Such as "2.41× (2.30 to 2.52)".
    pub fn show_range(self, show: impl Fn(f64) -> String, suffix: &str) -> String {
        let range = self.interval.map(|(low, high)| format!(" ({} to {})", show(low), show(high)));
        format!("{}{suffix}{}", show(self.value), range.unwrap_or_default())
    }
}

impl Change {
    /// From pairs of a new and an old value that were measured side by side, so that drift cancels.
    pub fn paired(pairs: &[(f64, f64)]) -> Self {
        if pairs.iter().all(|&(new, old)| new > 0.0 && old > 0.0) {
            Self::Ratio(Estimate::geometric_mean(pairs.iter().map(|(new, old)| new / old)))
        } else {
            Self::Difference(Estimate::mean(pairs.iter().map(|(new, old)| new - old)))
        }
    }

    /// From values that were measured apart, by Welch's method.
    pub fn unpaired(new: &[f64], old: &[f64]) -> Self {
        let positive = new.iter().chain(old).all(|&value| value > 0.0);
        let [new, old] =
            [new, old].map(|values| Moments::of(values.iter().map(|&v| if positive { v.ln() } else { v })));
        let squared_error = new.squared_error + old.squared_error;
        let least = new.freedom.min(old.freedom);
        let welch =
            squared_error.powi(2) / (new.squared_error.powi(2) / new.freedom + old.squared_error.powi(2) / old.freedom);
        let estimate =
            Estimate::around(new.mean - old.mean, squared_error, if least < 1.0 { 0.0 } else { welch.max(least) });
        if positive { Self::Ratio(estimate.map(f64::exp)) } else { Self::Difference(estimate) }
    }

    /// The estimate, as a distance from no change.
    pub fn offset(self) -> Estimate {
        match self {
            Self::Ratio(ratio) => ratio.map(f64::ln),
            Self::Difference(difference) => difference,
        }
    }

    pub fn ratio(self) -> Option<f64> {
        match self {
            Self::Ratio(ratio) => Some(ratio.value),
            Self::Difference(_) => None,
        }
    }

    pub fn show(self, unit: &str) -> String {
        match self {
            Self::Ratio(ratio) => ratio.show_range(words::number, "×"),
            Self::Difference(difference) => {
                format!("{}{}", if difference.value > 0.0 { "+" } else { "" }, difference.show(unit))
            }
        }
    }
}

struct Moments {
    mean: f64,
    /// The square of the mean's standard error.
    squared_error: f64,
    freedom: f64,
}

impl Moments {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let values = Vec::from_iter(values);
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self { mean, squared_error: squares / (count - 1.0).max(1.0) / count, freedom: count - 1.0 }
    }
}

/// A fraction of a degree is dropped, which errs towards a wider interval.
fn t(freedom: f64) -> f64 {
    // Beyond the table, the Cornish-Fisher expansion is right to three decimals.
    T.get(freedom as usize - 1)
        .copied()
        .unwrap_or(1.96 + 2.3723 / freedom + 2.8225 / freedom.powi(2) + 2.56 / freedom.powi(3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn t_matches_its_published_table() {
        for (freedom, published) in [(13.0, 2.160), (20.0, 2.086), (60.0, 2.000), (1000.0, 1.962)] {
            assert!((t(freedom) - published).abs() < 1e-3, "{freedom}");
        }
    }

    #[test]
    fn a_mean_has_the_textbook_interval() {
        assert_eq!(Estimate::mean([1.0, 2.0, 3.0, 4.0, 5.0]).show("s"), "3.00 ± 1.96 s");
        assert_eq!(Estimate::mean([7.0]).interval, None);
    }

    #[test]
    fn pairing_sees_through_drift() {
        let (new, old) = ([11.0, 22.0, 44.0], [10.0, 20.0, 40.0]);
        assert_eq!(Change::paired(&Vec::from_iter(new.into_iter().zip(old))).show(""), "1.10× (1.10 to 1.10)");
        assert!(Change::unpaired(&new, &old).offset().interval.unwrap().0 < 0.0);
    }

    #[test]
    fn zero_gives_a_difference_and_identical_runs_a_point() {
        assert_eq!(Change::paired(&[(2.0, 0.0), (2.0, 0.0)]).show("ms"), "+2.00 ± 0.00 ms");
        assert_eq!(Change::unpaired(&[6.0, 6.0], &[2.0, 2.0]).show(""), "3.00× (3.00 to 3.00)");
    }

    #[test]
    fn the_interval_holds_the_truth_nineteen_times_in_twenty() {
        let mut random = fastrand::Rng::with_seed(95);
        let mut noise = || ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0) / 10.0;
        let covers = |_: &u32| {
            let pairs = [(); 4].map(|()| (2.0 * noise().exp(), noise().exp()));
            Change::paired(&pairs).offset().interval.is_some_and(|(low, high)| (low..high).contains(&2_f64.ln()))
        };
        let covered = (0..4000).filter(covers).count();
        assert!((3740..3860).contains(&covered), "{covered}");
    }
}
