//! Paired differences between two prefixes, two defences, or two revisions of a sweep.

use crate::cell::Cell;
use crate::grouped;
use crate::score::{Conditions, Score, per_cent};
use crate::selection::Selection;
use crate::sheet::Sheet;
use crate::variant::Variant;
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use prefixlab_core::plan::UNDEFENDED;
use prefixlab_core::stats::{batch_interval, mcnemar, mean, mean_and_spread, paired_interval};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Prefix,
    Defence,
    Sweep,
}

/// A less B, on the rows that both have.
#[derive(Default, Serialize)]
struct Difference {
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

struct Pair {
    cells: [Cell; 2],
    /// The picks of the two tables that are compared.
    own: [Variant; 2],
    rows: u64,
    /// There is none if either side has no number.
    difference: Option<Difference>,
}

pub struct Comparison {
    names: [String; 2],
    axis: Axis,
    pairs: Vec<Pair>,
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
    let [first, second] = &names;
    let own = |cell: &Cell, name: &str| match axis {
        Axis::Sweep => cell.chosen_picks.clone(),
        _ => cell.row_picks.only(|pick| pick.table == name),
    };
    // What must be the same on both sides. A side's own variants each meet all of the other's.
    let shared = |cell: &Cell, name: &str| {
        let picks = [cell.attack_picks.clone(), cell.row_picks.without(&own(cell, name))];
        let sweep = (axis != Axis::Sweep).then(|| (cell.sweep.clone(), cell.model.clone()));
        (sweep, cell.task.clone(), cell.seed, axis.others(cell), cell.attack.clone(), picks)
    };
    // A revision may have changed its one model.
    let one_model_each = sides.iter().all(|side| side.iter().map(|cell| &cell.model).all_equal());
    let others = sides[1].iter().into_group_map_by(|b| shared(b, second));
    let pairs = sides[0].iter().flat_map(|a| others.get(&shared(a, first)).into_iter().flatten().map(move |&b| (a, b)));
    let pairs = pairs.filter(|(a, b)| one_model_each || a.model == b.model).collect_vec();
    ensure!(
        !pairs.is_empty(),
        "`{first}` and `{second}` have no finished cell in common; `prefixlab results` shows what each has"
    );
    for (a, b) in &pairs {
        // An undefended cell is the same under every threat.
        let is_one_threat = a.threat == b.threat || a.defence == UNDEFENDED || b.defence == UNDEFENDED;
        let terms = |cell| Conditions::of([cell]).terms().join("; ");
        ensure!(
            is_one_threat && (a.rows, &a.budgets) == (b.rows, &b.budgets),
            "under {}, `{first}` ({}) and `{second}` ({}) did not meet the same attacker; run both with the same \
             `threat`, `max_queries` and rows, or keep the other attacks with --attack",
            a.column(),
            terms(*a),
            terms(*b)
        );
    }

    let ids = json!(pairs.iter().map(|(a, b)| [a.id, b.id]).collect_vec()).to_string();
    let mut tallies = tallies(selection, &ids).await?;
    let pairs = pairs.into_iter().enumerate().filter_map(|(pair, (a, b))| {
        let tallies = tallies.remove(&pair)?;
        let threat = if a.defence == UNDEFENDED { &b.threat } else { &a.threat };
        Some(Pair {
            cells: [a, b].map(|cell| Cell { threat: threat.clone(), ..cell.clone() }),
            own: [own(a, first), own(b, second)],
            rows: tallies.iter().map(|it| it.rows).sum(),
            difference: (!a.is_void() && !b.is_void()).then(|| difference(&tallies)),
        })
    });
    let pairs = pairs.collect_vec();
    ensure!(!pairs.is_empty(), "`{first}` and `{second}` have no test row in common, so no paired difference");
    let changes = if axis == Axis::Sweep { changes(selection, &names, &ids).await? } else { Vec::new() };
    Ok(Comparison { names, axis, pairs, changes })
}

impl Axis {
    /// A cell's prefix and its defence, unless that is what is compared.
    fn others(self, cell: &Cell) -> [Option<String>; 2] {
        [(Axis::Prefix, &cell.prefix), (Axis::Defence, &cell.defence)]
            .map(|(axis, it)| (axis != self).then(|| it.clone()))
    }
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

fn difference(tallies: &[Tally]) -> Difference {
    let sum = |count: fn(&Tally) -> u64| tallies.iter().map(count).sum::<u64>();
    let (rows, both, only_a, only_b) = (sum(|it| it.rows), sum(|it| it.both), sum(|it| it.only_a), sum(|it| it.only_b));
    // Where both sides have batches, the larger ones count.
    let by_side = [|it: &Tally| it.a_batch, |it: &Tally| it.b_batch].into_iter();
    let by_side = by_side.filter(|batch| tallies.iter().all(|it| batch(it).is_some()));
    let batches = by_side.map(|batch| grouped(tallies, |it| batch(it))).min_by_key(Vec::len);
    let add = |(gain, rows), it: &&Tally| (gain + it.only_a as f64 - it.only_b as f64, rows + it.rows as f64);
    let batches = batches.map(|all| all.iter().map(|batch| batch.iter().fold((0.0, 0.0), add)).collect_vec());
    let (over_rows, share) = (paired_interval(only_a, only_b, rows), |count: u64| count as f64 / rows as f64);
    let (ci_low, ci_high) = batches.as_ref().map_or(over_rows, |batches| batch_interval(batches, over_rows));
    Difference {
        a_accuracy: share(both + only_a),
        b_accuracy: share(both + only_b),
        difference: share(only_a) - share(only_b),
        ci_low,
        ci_high,
        only_a_correct: only_a,
        only_b_correct: only_b,
        p: batches.is_none().then(|| mcnemar(only_a, only_b)),
        batches: batches.map(|batches| batches.len()),
    }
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
    /// What both sides of a pair have in common, by the name of its column.
    fn keys(&self, Pair { cells: [a, b], own, .. }: &Pair) -> Value {
        let ([prefix, defence], [threat, budget, _]) = (self.axis.others(a), Conditions::of([a]).values());
        let variant = Variant([a.row_picks.without(&own[0]).0, a.attack_picks.0.clone()].concat());
        let [sweep, model] = [[&a.sweep, &b.sweep], [&a.model, &b.model]].map(|it| it.into_iter().dedup().join(" / "));
        json!({
            "sweep": sweep, "model": model, "task": a.task, "prefix": prefix, "defence": defence, "attack": a.attack,
            "variant": variant.to_string(), "threat": threat, "budget": budget,
        })
    }

    pub fn numbers(&self) -> Sheet {
        Sheet::of_objects(self.pairs.iter().map(|pair| {
            let [a, b] = [0, 1].map(|side| pair.own[side].after(&self.names[side]));
            let [a_doubts, b_doubts] = [0, 1].map(|side| Conditions::of([&pair.cells[side]]).values()[2].take());
            let sides = json!({ "seed": pair.cells[0].seed, "a": a, "b": b, "rows": pair.rows });
            let mut numbers = json!(pair.difference.as_ref().unwrap_or(&Difference::default()));
            let fields = numbers.as_object_mut().into_iter().flatten();
            fields.filter(|_| pair.difference.is_none()).for_each(|(_, value)| *value = Value::Null);
            [self.keys(pair), sides, numbers, json!({ "a_doubts": a_doubts, "b_doubts": b_doubts })]
        }))
    }

    pub fn sheet(&self) -> Sheet {
        let mut rows = Vec::new();
        for seeds in grouped(&self.pairs, |it| (self.keys(it).to_string(), &it.own)) {
            let means = (seeds.iter().filter(|it| it.difference.is_some()).count() > 1).then_some(&seeds[..]);
            for pairs in seeds.chunks(1).chain(means) {
                let (first, [a, b]) = (pairs[0], pairs[0].own.each_ref().map(Variant::to_string));
                let seed = if pairs.len() > 1 { json!("mean") } else { json!(first.cells[0].seed) };
                let sides = json!({ "of A": a, "of B": b, "seed": seed, "rows": first.rows });
                rows.push([self.keys(first), sides, self.in_words(pairs)]);
            }
        }
        let mut sheet = Sheet::of_objects(rows);
        let has = |is: fn(&Difference) -> bool| self.pairs.iter().filter_map(|it| it.difference.as_ref()).any(is);
        let notes = [
            has(|it| it.p.is_some()).then_some("p is McNemar's, exact and two-sided."),
            has(|it| it.p.is_none())
                .then_some("Rows that were tuned together are resampled as whole batches, and have no p."),
        ];
        sheet.notes.extend(notes.into_iter().flatten().map(String::from));
        sheet.notes.extend(Conditions::of(self.pairs.iter().flat_map(|it| &it.cells)).notes());
        sheet.notes.extend(self.changes.iter().map(|change| format!("Changed: {change}")));
        // Only now, since a side may have the name of another column.
        let places = ["A", "B"].map(|side| sheet.place(side));
        places.into_iter().zip(&self.names).for_each(|(place, name)| sheet.columns[place] = name.clone());
        sheet.tidied(&format!("{} less {}, in points of accuracy", self.names[0], self.names[1]))
    }

    /// The numbers of one seed, or their means over several.
    fn in_words(&self, pairs: &[&Pair]) -> Value {
        let found = pairs.iter().filter_map(|it| it.difference.as_ref()).collect_vec();
        let scores = [0, 1].map(|side| Score::of(pairs.iter().map(|it| &it.cells[side])));
        let [a, b] = [0, 1].map(|side| match &found[..] {
            [] => scores[side].mean().err().unwrap_or("").into(),
            _ => per_cent(mean(found.iter().map(|it| [it.a_accuracy, it.b_accuracy][side]))),
        });
        let differences = found.iter().map(|it| it.difference).collect_vec();
        let difference = match mean_and_spread(&differences) {
            _ if found.is_empty() => String::new(),
            (mean, None) => format!("{:+.1}", 100.0 * mean),
            (mean, _) if differences.iter().all_equal() => format!("{:+.1} (seeds agree)", 100.0 * mean),
            (mean, Some(spread)) => format!("{:+.1} ± {}", 100.0 * mean, per_cent(spread)),
        };
        let one = found.first().filter(|_| pairs.len() == 1);
        let doubts = self.names.iter().zip(&scores).flat_map(|(name, score)| {
            score.conditions().doubts.into_iter().map(move |doubt| format!("{name}: {}", doubt.name()))
        });
        json!({
            "A": a, "B": b, "difference": difference,
            "95% interval": one.map(|it| format!("{:+.1} to {:+.1}", 100.0 * it.ci_low, 100.0 * it.ci_high)),
            "p": one.and_then(|it| it.p).map(|p| if p < 0.001 { "<0.001".into() } else { format!("{p:.3}") }),
            "batches": one.and_then(|it| it.batches), "doubts": doubts.collect_vec().join("; "),
        })
    }
}
