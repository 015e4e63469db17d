//! Paired differences between two prefixes, two defences, or two revisions of a sweep.

use crate::cell::Cell;
use crate::format::per_cent;
use crate::grouped;
use crate::selection::Selection;
use crate::sheet::{Entry, Sheet};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::stats::{bootstrap, mcnemar, mean_and_spread, paired_interval};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};

/// With fewer batches, resampling them gives too narrow an interval, so it is widened to hold that over rows.
const ENOUGH_BATCHES: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Prefix,
    Defence,
    Sweep,
}

/// A less B, on the rows that both have.
#[derive(Serialize)]
pub struct Difference {
    sweep: String,
    model: String,
    task: String,
    seed: u64,
    prefix: Option<String>,
    defence: Option<String>,
    attack: String,
    variant: String,
    a: String,
    b: String,
    rows: u64,
    a_accuracy: f64,
    b_accuracy: f64,
    difference: f64,
    ci_low: f64,
    ci_high: f64,
    only_a_correct: u64,
    only_b_correct: u64,
    /// McNemar's, where rows are independent.
    p: Option<f64>,
    /// How many were resampled, where rows shared their tuning.
    batches: Option<usize>,
}

pub struct Comparison {
    names: [String; 2],
    differences: Vec<Difference>,
    /// The settings and files that differ between two revisions.
    pub changes: Vec<String>,
}

/// The rows of one pair of cells that lie in the same batch on each side.
#[derive(Deserialize)]
struct Tally {
    pair: usize,
    a_batch: Option<u64>,
    b_batch: Option<u64>,
    rows: u64,
    both: u64,
    only_a: u64,
    only_b: u64,
}

pub async fn compare(selection: &Selection<'_>, names: [String; 2]) -> Result<Comparison> {
    ensure!(names[0] != names[1], "both sides are `{}`; name two different ones", names[0]);
    let (axis, sides) = sides(selection, &names).await?;
    // What must be the same on both sides. A side's own variants each meet all of the other's.
    let shared = |cell: &Cell, name: &str| {
        let (own, variant): (Vec<_>, Vec<_>) =
            settings_in(if axis == Axis::Sweep { &cell.planned_variant } else { &cell.variant })
                .into_iter()
                .partition(|setting| axis != Axis::Sweep && setting.starts_with(&format!("{name}.")));
        let (prefix, defence) = (
            (axis != Axis::Prefix).then(|| cell.prefix.clone()),
            (axis != Axis::Defence).then(|| cell.defence.clone()),
        );
        let sweep = (axis != Axis::Sweep).then(|| (cell.sweep.clone(), cell.model.clone()));
        let key = (sweep, cell.task.clone(), cell.seed, prefix, defence, cell.attack.clone(), variant.join(" "));
        (key, [name.to_string()].into_iter().chain(own).join(" "))
    };
    // A revision may have changed its one model.
    let one_model_each = sides.iter().all(|side| side.iter().map(|cell| &cell.model).all_equal());
    let others = sides[1].iter().map(|b| (shared(b, &names[1]).0, b)).into_group_map();
    let pairs =
        sides[0].iter().flat_map(|a| others.get(&shared(a, &names[0]).0).into_iter().flatten().map(move |&b| (a, b)));
    let pairs = pairs.filter(|(a, b)| one_model_each || a.model == b.model).collect_vec();
    ensure!(
        !pairs.is_empty(),
        "`{}` and `{}` have no finished cell in common; `prefixlab results` shows what each has",
        names[0],
        names[1]
    );

    let ids = json!(pairs.iter().map(|(a, b)| [a.id, b.id]).collect_vec()).to_string();
    let mut tallies = tallies(selection, &ids).await?;
    let differences = pairs.iter().enumerate().filter_map(|(pair, (a, b))| {
        let (tallies, ((_, task, seed, prefix, defence, attack, variant), a_name)) =
            (tallies.remove(&pair)?, shared(a, &names[0]));
        let sum = |count: fn(&Tally) -> u64| tallies.iter().map(count).sum::<u64>();
        let (rows, both, only_a, only_b) =
            (sum(|it| it.rows), sum(|it| it.both), sum(|it| it.only_a), sum(|it| it.only_b));
        let (share, ((ci_low, ci_high), batches)) =
            (|count: u64| count as f64 / rows as f64, interval(&tallies, only_a, only_b, rows));
        Some(Difference {
            sweep: [&a.sweep, &b.sweep].into_iter().dedup().join(" / "),
            model: [&a.model, &b.model].into_iter().dedup().join(" / "),
            task,
            seed,
            prefix,
            defence,
            attack,
            variant,
            a: a_name,
            b: shared(b, &names[1]).1,
            rows,
            a_accuracy: share(both + only_a),
            b_accuracy: share(both + only_b),
            difference: share(only_a) - share(only_b),
            ci_low,
            ci_high,
            only_a_correct: only_a,
            only_b_correct: only_b,
            p: batches.is_none().then(|| mcnemar(only_a, only_b)),
            batches,
        })
    });
    let differences = differences.collect_vec();
    ensure!(
        !differences.is_empty(),
        "`{}` and `{}` have no test row in common, so no paired difference",
        names[0],
        names[1]
    );
    let changes = if axis == Axis::Sweep { changes(selection, &names, &ids).await? } else { Vec::new() };
    Ok(Comparison { names, differences, changes })
}

/// `a.lr=0.1 t.template={text} ?` is two settings.
fn settings_in(variant: &str) -> Vec<String> {
    let words = variant.split_whitespace().map(String::from);
    words.coalesce(|a, b| if b.contains('=') && b.len() > 1 { Err((a, b)) } else { Ok(format!("{a} {b}")) }).collect()
}

/// The finished cells of each side. The names are tried as prefixes, as defences, and as sweeps.
async fn sides(selection: &Selection<'_>, names: &[String; 2]) -> Result<(Axis, [Vec<Cell>; 2])> {
    let finished = |cells: Vec<Cell>| cells.into_iter().filter(|cell| cell.accuracy.is_some()).collect_vec();
    let cells = Cell::all(selection).await?;
    let [prefix, defence]: [fn(&Cell) -> &String; 2] = [|cell| &cell.prefix, |cell| &cell.defence];
    for (axis, name_of) in [(Axis::Prefix, prefix), (Axis::Defence, defence)] {
        let sides =
            names.each_ref().map(|name| cells.iter().filter(|cell| name_of(cell) == name).cloned().collect_vec());
        if sides.iter().all(|side| !side.is_empty()) {
            return Ok((axis, sides.map(finished)));
        }
    }
    let [a, b] = names.each_ref().map(|name| Selection { sweep: name.clone(), ..selection.clone() });
    let sides = [Cell::all(&a).await?, Cell::all(&b).await?];
    if sides.iter().any(Vec::is_empty) {
        let [prefixes, defences] = [prefix, defence].map(|name_of| cells.iter().map(name_of).unique().join(", "));
        let revisions = selection.revisions().await?;
        bail!("give two prefixes ({prefixes}), two defences ({defences}) or two revisions ({})", revisions.join(", "));
    }
    Ok((Axis::Sweep, sides.map(finished)))
}

/// A row counts where both cells have it, with the same label and clean text.
async fn tallies(selection: &Selection<'_>, pairs: &str) -> Result<HashMap<usize, Vec<Tally>>> {
    let sql = "
        SELECT pair, a_batch, b_batch, count(*) AS rows, sum(a AND b) AS both, sum(a > b) AS only_a, sum(b > a) AS only_b
        FROM (
            SELECT pair.key AS pair,
                max(v.batch) FILTER (WHERE side.key = 0) AS a_batch, max(v.batch) FILTER (WHERE side.key = 1) AS b_batch,
                max(side.key = 0 AND v.predicted = v.label) AS a, max(side.key = 1 AND v.predicted = v.label) AS b
            FROM json_each(?3) pair, json_each(pair.value) side
            CROSS JOIN cells c ON c.id = side.value
            CROSS JOIN _verdicts v ON v.revision = c.revision AND v.job = c.job
            GROUP BY pair.key, v.row, v.label, v.clean_text HAVING count(*) = 2)
        GROUP BY 1, 2, 3";
    Ok(selection.with_parameter(pairs).rows::<Tally>(sql).await?.into_iter().into_group_map_by(|tally| tally.pair))
}

/// The interval, and the count of batches if rows shared them. Where both sides have batches, the larger ones count.
fn interval(tallies: &[Tally], only_a: u64, only_b: u64, rows: u64) -> ((f64, f64), Option<usize>) {
    let of_rows = paired_interval(only_a, only_b, rows);
    let by_side = [|it: &Tally| it.a_batch, |it: &Tally| it.b_batch]
        .into_iter()
        .filter(|batch| tallies.iter().all(|it| batch(it).is_some()));
    let Some(batches) = by_side.map(|batch| grouped(tallies, |it| batch(it))).min_by_key(Vec::len) else {
        return (of_rows, None);
    };
    let sums = |batch: &Vec<&Tally>| {
        batch
            .iter()
            .fold((0.0, 0.0), |(gain, rows), it| (gain + it.only_a as f64 - it.only_b as f64, rows + it.rows as f64))
    };
    let (low, high) = bootstrap(&batches.iter().map(sums).collect_vec());
    let widened = (low.min(of_rows.0), high.max(of_rows.1));
    (if batches.len() < ENOUGH_BATCHES { widened } else { (low, high) }, Some(batches.len()))
}

async fn changes(selection: &Selection<'_>, names: &[String; 2], pairs: &str) -> Result<Vec<String>> {
    let sql = "
        SELECT DISTINCT a.task, a.prefix, a.attack, a.defence,
            (SELECT settings FROM _cells WHERE revision = a.revision AND job = a.job) AS before,
            (SELECT settings FROM _cells WHERE revision = b.revision AND job = b.job) AS after
        FROM json_each(?3) pair CROSS JOIN cells a ON a.id = pair.value ->> 0 CROSS JOIN cells b ON b.id = pair.value ->> 1";
    let mut changes = Vec::new();
    for row in selection.with_parameter(pairs).table(sql).await?.rows {
        let [task, prefix, attack, defence, before, after]: [String; 6] = serde_json::from_value(row.into())?;
        let [before, after] = [serde_json::from_str::<Value>(&before)?, serde_json::from_str(&after)?];
        for (part, name) in [
            ("task", task.as_str()),
            ("prefix", &prefix),
            ("attack", &attack),
            ("defence", &defence),
            ("data_seed", "data_seed"),
        ] {
            differing(name, &before[part], &after[part], &mut changes);
        }
    }
    let mut files = Vec::new();
    for sweep in names {
        let sql = "SELECT name, substr(hash, 1, 12) FROM provenance WHERE IN_SWEEP";
        let rows = Selection::of(selection.place, sweep).table(sql).await?.rows;
        files.push(
            serde_json::from_value::<Vec<(String, String)>>(rows.into())?.into_iter().collect::<BTreeMap<_, _>>(),
        );
    }
    for (name, before) in &files[0] {
        changes.extend(
            files[1]
                .get(name)
                .filter(|after| *after != before)
                .map(|after| format!("the content of {name}: {before} → {after}")),
        );
    }
    Ok(changes.into_iter().unique().collect())
}

fn differing(path: &str, before: &Value, after: &Value, changes: &mut Vec<String>) {
    let keys = [before, after]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|object| object.keys())
        .unique()
        .collect_vec();
    if keys.is_empty() && before != after {
        changes.push(format!("{path}: {before} → {after}"));
    }
    keys.into_iter().for_each(|key| differing(&format!("{path}.{key}"), &before[key], &after[key], changes));
}

impl Comparison {
    pub fn numbers(&self) -> Sheet {
        let objects = self.differences.iter().filter_map(|it| json!(it).as_object().cloned()).collect_vec();
        let rows = objects.iter().map(|object| object.values().cloned().map(Entry::Plain).collect());
        Sheet {
            rows: rows.collect(),
            ..Sheet::new(objects.iter().take(1).flat_map(|object| object.keys().map(String::as_str)))
        }
    }

    pub fn sheet(&self) -> Sheet {
        let [a, b] = &self.names;
        let keys = ["sweep", "model", "task", "prefix", "defence", "attack", "variant", "of A", "of B", "seed"];
        let mut sheet =
            Sheet::new(keys.into_iter().chain(["rows", a, b, "difference", "95% interval", "p", "batches"]));
        let keys = |it: &&Difference| {
            let [prefix, defence] = [&it.prefix, &it.defence].map(|name| name.as_deref().unwrap_or(""));
            [
                &it.sweep,
                &it.model,
                &it.task,
                prefix,
                defence,
                &it.attack,
                &it.variant,
                it.a[a.len()..].trim(),
                it.b[b.len()..].trim(),
            ]
            .map(String::from)
        };
        for seeds in grouped(&self.differences, keys) {
            let mut add =
                |rest: [String; 8]| sheet.rows.push(keys(&seeds[0]).into_iter().chain(rest).map(Entry::from).collect());
            for it in &seeds {
                add([
                    it.seed.to_string(),
                    it.rows.to_string(),
                    per_cent(it.a_accuracy),
                    per_cent(it.b_accuracy),
                    format!("{:+.1}", 100.0 * it.difference),
                    format!("{:+.1} to {:+.1}", 100.0 * it.ci_low, 100.0 * it.ci_high),
                    it.p.map_or(String::new(), |p| if p < 0.001 { "<0.001".into() } else { format!("{p:.3}") }),
                    it.batches.iter().join(""),
                ]);
            }
            let over_seeds =
                |share: fn(&Difference) -> f64| mean_and_spread(&seeds.iter().map(|it| share(it)).collect_vec());
            if let (mean, Some(spread)) = over_seeds(|it| it.difference) {
                let (a, b, none) = (
                    per_cent(over_seeds(|it| it.a_accuracy).0),
                    per_cent(over_seeds(|it| it.b_accuracy).0),
                    String::new,
                );
                add([
                    "mean".into(),
                    none(),
                    a,
                    b,
                    format!("{:+.1} ± {}", 100.0 * mean, per_cent(spread)),
                    none(),
                    none(),
                    none(),
                ]);
            }
        }
        let notes = [
            self.differences.iter().any(|it| it.p.is_some()).then_some("p is McNemar's, exact and two-sided."),
            self.differences
                .iter()
                .any(|it| it.batches.is_some())
                .then_some("Rows that were tuned together are resampled as whole batches, and have no p."),
        ];
        let changes = self.changes.iter().map(|change| format!("Changed: {change}"));
        Sheet { notes: notes.into_iter().flatten().map(String::from).chain(changes).collect(), ..sheet }
            .tidied(&format!("{a} less {b}, in points of accuracy"))
    }
}
