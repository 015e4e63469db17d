//! An accuracy together with all that limits it. Tables and figures take their numbers from here.

use crate::cell::Cell;
use crate::doubt::Doubt;
use itertools::Itertools;
use prefixlab_core::stats::{mean, mean_and_spread, wilson};
use serde_json::Value;
use std::mem::discriminant;

const THREATS: [(&str, &str); 5] = [
    ("static", "the attack did not see the defence"),
    ("adaptive", "the attack was made for the defence"),
    ("query", "every query went through the whole defence"),
    ("transfer", "the attack was made for the defence's prefix, held fixed"),
    ("all", "a row counts if every text within that many changes is right"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Metric {
    #[default]
    Accuracy,
    MacroF1,
}

/// One classifier under one attack: a cell for each seed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Score {
    pub cells: Vec<Cell>,
    pub metric: Metric,
}

/// What some cells were measured under, and the reasons to distrust any of them.
pub struct Conditions {
    threats: Vec<String>,
    budgets: Vec<Option<u64>>,
    rows: Vec<u64>,
    pub doubts: Vec<Doubt>,
}

/// A share from 0 to 1, with no sign.
pub fn per_cent(share: f64) -> String {
    format!("{:.1}", 100.0 * share)
}

impl Conditions {
    /// The headings of [`Conditions::values`].
    pub const COLUMNS: [&str; 3] = ["threat", "budget", "doubts"];

    pub fn of<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> Conditions {
        let cells = cells.into_iter().collect_vec();
        let doubts = cells.iter().flat_map(|it| it.doubts.clone()).sorted();
        Conditions {
            threats: cells.iter().map(|it| &it.threat).unique().cloned().collect(),
            budgets: cells.iter().flat_map(|it| it.budgets.clone()).unique().collect(),
            rows: cells.iter().filter_map(|it| it.rows).unique().collect(),
            // Of several counts of rows, the largest stands.
            doubts: doubts
                .coalesce(|a, b| if discriminant(&a) == discriminant(&b) { Ok(b) } else { Err((a, b)) })
                .collect(),
        }
    }

    /// The threat, the budget and the rows, where there are any, as a heading says them.
    pub fn terms(&self) -> Vec<String> {
        let budget = |budget: &Option<u64>| budget.map_or("no query limit".into(), |most| format!("{most} queries"));
        let terms = [
            self.threats.iter().filter(|threat| *threat != "none").join(" or "),
            self.budgets.iter().map(budget).join(" or "),
            self.rows.iter().join(" or ") + if self.rows.is_empty() { "" } else { " rows" },
        ];
        terms.into_iter().filter(|term| !term.is_empty()).collect()
    }

    /// A name with the terms and the doubts after it.
    pub fn after(&self, name: &str) -> String {
        format!("{name} ({})", self.terms().into_iter().chain(self.doubts.iter().map(|it| it.name())).join("; "))
    }

    /// The threat, the budget and the doubts, for a list that has a column for each.
    pub fn values(&self) -> [Value; 3] {
        let budget = match self.budgets[..] {
            [] => Value::Null,
            [Some(most)] => most.into(),
            _ => self.budgets.iter().map(|it| it.map_or("unlimited".into(), |it| it.to_string())).join(" or ").into(),
        };
        [self.threats.join(" or ").into(), budget, self.doubts.iter().map(|it| it.name()).join("; ").into()]
    }

    /// What its threats and its doubts mean.
    pub fn notes(&self) -> Vec<String> {
        let threats = THREATS.iter().filter(|(name, _)| self.threats.iter().any(|threat| threat.contains(name)));
        let doubts = self.doubts.iter().map(|it| it.words()).map(|[mark, name, it]| format!("{mark} {name}: {it}."));
        threats.map(|(name, meaning)| format!("{name}: {meaning}.")).chain(doubts).collect()
    }
}

impl Score {
    pub fn of<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> Score {
        Score { cells: cells.into_iter().cloned().collect(), metric: Metric::Accuracy }
    }

    pub fn conditions(&self) -> Conditions {
        Conditions::of(&self.cells)
    }

    /// The seeds that have finished with a number that means something.
    fn counted(&self) -> impl Iterator<Item = &Cell> {
        self.cells.iter().filter(|it| it.accuracy.is_some() && !it.is_void())
    }

    pub fn by_seed(&self) -> Vec<f64> {
        self.counted()
            .filter_map(|it| if self.metric == Metric::Accuracy { it.accuracy } else { it.macro_f1 })
            .collect()
    }

    /// The mean over those seeds, or else the words that stand in its place.
    pub fn mean(&self) -> Result<f64, &'static str> {
        let void = || self.conditions().doubts.into_iter().find(|doubt| doubt.voids());
        Some(mean(self.by_seed())).filter(|it| !it.is_nan()).ok_or_else(|| void().map_or("…", |it| it.words()[1]))
    }

    /// Wilson's, for one seed's rows at the mean: more seeds on the same rows do not narrow it.
    pub fn interval(&self) -> Option<(f64, f64)> {
        let rows = self.counted().next()?.rows.filter(|_| self.metric == Metric::Accuracy)? as f64;
        Some(wilson(self.mean().ok()? * rows, rows))
    }

    /// For people: the mean with its spread and its marks, and what else qualifies it.
    pub fn text(&self) -> (String, String) {
        let value = match self.mean() {
            Ok(value) => per_cent(value),
            Err(words) => return (if self.cells.is_empty() { "" } else { words }.into(), String::new()),
        };
        let (seeds, doubts) = (self.by_seed(), self.conditions().doubts);
        let varies = !seeds.iter().all_equal();
        let spread = mean_and_spread(&seeds).1.filter(|_| varies).map(|spread| format!("± {}", per_cent(spread)));
        let marks = Some(doubts.iter().map(|it| it.words()[0]).join("")).filter(|marks| !marks.is_empty());
        let details = [
            self.interval().map(|(low, high)| format!("{}–{}", per_cent(low), per_cent(high))),
            (self.cells[0].is_sample == 1 && self.metric == Metric::Accuracy)
                .then(|| format!("clean {}", per_cent(mean(self.counted().filter_map(|it| it.clean_accuracy))))),
            (seeds.len() < self.cells.len()).then(|| format!("{} of {} seeds", seeds.len(), self.cells.len())),
            (seeds.len() > 1 && !varies).then(|| "seeds agree".into()),
        ];
        let counts = doubts.iter().filter(|it| it.rows().is_some()).map(|it| it.name());
        (
            [Some(value), spread, marks].into_iter().flatten().join(" "),
            details.into_iter().flatten().chain(counts).join("; "),
        )
    }

    /// For programs: each value, with what follows the column's name in its own.
    pub fn fields(&self) -> [(&'static str, Value); 9] {
        let (seeds, conditions, (low, high)) = (self.by_seed(), self.conditions(), self.interval().unzip());
        let [threat, budget, doubts] = conditions.values();
        [
            ("", self.mean().ok().into()),
            ("_sd", mean_and_spread(&seeds).1.into()),
            ("_ci_low", low.into()),
            ("_ci_high", high.into()),
            ("_seeds", seeds.len().into()),
            ("_rows", conditions.rows.first().copied().into()),
            ("_threat", threat),
            ("_budget", budget),
            ("_doubts", doubts),
        ]
    }
}
