//! Universal adversarial triggers (Wallace et al., 2019): for each class, a few tokens that are put on all its rows.

pub mod search;

use super::{Access, AnyAttack, Attack, Attacker, Request};
use crate::planning::{job_name, setting::Split};
use crate::prelude::*;
use prefixlab_core::rows::{Position, Remark, argmax};
use prefixlab_core::{random::stream, records, sample::sample};
use rand::seq::IndexedRandom;
use search::{FindTrigger, Found, TriggerSearch};
use std::{cell::Cell, collections::BTreeMap};

/// The most rows on which the places of a trigger are compared.
const PLACING_ROWS: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Uat {
    #[serde(flatten)]
    #[schemars(skip)]
    search: Option<TriggerSearch>,
    /// In place of a search: token ids, by the label of the rows that they are put on.
    triggers: Option<BTreeMap<String, Vec<u32>>>,
    /// Without it, a static trigger stands at the start, and an adaptive one wherever it does most harm.
    position: Option<Position>,
    /// For each class. With none, tokens are drawn at random from those that the search may use.
    #[schemars(skip)]
    found: Option<Vec<Artifact<Found>>>,
    /// The dev rows on which the position is picked.
    #[schemars(skip)]
    placing_rows: Option<Artifact<Vec<Example>>>,
}

#[derive(Deserialize, JsonSchema)]
struct SearchKeys {
    #[serde(default)]
    profile: Profile,
    length: Option<Count>,
    candidates: Option<Count>,
    beam: Option<Count>,
    epochs: Option<Count>,
    batch: Option<Count>,
    /// Training rows searched on, per class.
    rows: Option<Count>,
    /// Words that no trigger may hold.
    #[serde(default)]
    ban: Vec<String>,
}

impl Attack for Uat {
    fn version(&self) -> u32 {
        1
    }

    fn effort(&self, _: &Lengths) -> Effort {
        Effort::whole_texts(if self.position.is_some() { 1.0 } else { 4.0 })
    }

    fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Attacker<'a>> {
        let found: Option<Vec<_>> =
            self.found.as_ref().map(|all| all.iter().map(|it| cx.read(it)).try_collect()).transpose()?;
        let allowed =
            self.search.as_ref().filter(|_| found.is_none()).map(|it| it.allowed_tokens(victim)).transpose()?;
        let placing_rows = self.placing_rows.as_ref().map(|rows| cx.read(rows)).transpose()?;
        let picked = Cell::new(self.position);
        Ok(Box::new(move |pool| {
            let labels = &victim.task.labels;
            let random =
                |class| Found { ids: self.random_trigger(&allowed, pool.target.seed, class), was_improving: false };
            let triggers = found.clone().unwrap_or_else(|| (0..labels.len()).map(random).collect());
            ensure!(
                triggers.len() == labels.len(),
                "{} triggers were given for {} labels",
                triggers.len(),
                labels.len()
            );
            let position = picked.get().map_or_else(|| most_harmful(&pool, placing_rows.as_deref(), &triggers), Ok)?;
            if picked.replace(Some(position)).is_none() {
                cx.inform(format!("the triggers do most harm at the {}", format!("{position:?}").to_lowercase()));
            }
            let record = |(label, Found { ids, .. }): (&String, &Found)| {
                Ok(records::Trigger { label: label.clone(), ids: ids.clone(), text: victim.tokenizer.decode(ids)? })
            };
            cx.records.borrow_mut().triggers = labels.iter().zip(&triggers).map(record).collect::<Result<_>>()?;
            let mut rows = pool.replay(|row, _| Ok(triggered(&row.example, &triggers, position)))?;
            for Scored { example, attack, .. } in &mut rows {
                let resisted =
                    attack.iter_mut().filter(|it| it.status == Status::Failed && triggers[example.label].was_improving);
                resisted.for_each(|attack| attack.remark = Some(Remark::Unconverged));
            }
            Ok(rows)
        }))
    }

    fn access(&self) -> Access {
        Access::Universal
    }

    fn keys() -> Option<Properties> {
        Some(keys_of::<SearchKeys>().into_iter().chain(keys_of::<Uat>()).collect())
    }

    fn read(mut keys: Keys) -> Result<Uat> {
        if keys.table.contains_key("triggers") {
            return keys.last_group();
        }
        let uat = keys.group()?;
        let SearchKeys { profile, length, candidates, beam, epochs, batch, rows, ban } = keys.last_group()?;
        let or = |count: Option<Count>, default| count.map_or(default, |count| count.0);
        let search = TriggerSearch {
            profile,
            length: or(length, 3),
            candidates: or(candidates, 5),
            beam: or(beam, 5),
            epochs: or(epochs, if profile == Profile::Paper { 10 } else { 5 }),
            batch: or(batch, 32),
            rows: or(rows, 512),
            ban,
        };
        Ok(Uat { search: Some(search), ..uat })
    }

    fn prepare(&mut self, site: &mut Site, request: &Request) -> Result<bool> {
        let data = site.setting.data;
        self.found = Some(match &self.search {
            Some(search) => plan_searches(site, search, request)?,
            None => upload_given(site, &self.triggers.take().unwrap_or_default())?,
        });
        self.position = self.position.or((!request.adapts).then_some(Position::Start));
        let rows = request.dev_rows.unwrap_or(PLACING_ROWS).min(PLACING_ROWS);
        let dev = data.dev.as_ref().filter(|_| self.position.is_none());
        self.placing_rows = dev.map(|dev| site.graph.upload(&sample(&dev.examples, rows, data.data_seed)));
        Ok(true)
    }

    fn control(&self) -> Option<AnyAttack> {
        self.search.as_ref().map(|_| Uat { found: None, ..self.clone() }.into())
    }

    fn is_seeded(&self) -> bool {
        self.found.is_none()
    }

    fn is_given(&self) -> bool {
        self.search.is_none()
    }

    fn needs_dev_rows(&self) -> bool {
        self.search.is_some()
    }
}

impl Uat {
    /// The baseline that a searched trigger is set against.
    fn random_trigger(&self, allowed: &Option<Vec<u32>>, seed: u64, class: usize) -> Vec<u32> {
        let (mut random, length) =
            (stream(seed, "random trigger", &[class as u64]), self.search.as_ref().map_or(0, |it| it.length));
        (0..length).filter_map(|_| allowed.as_ref()?.choose(&mut random).copied()).collect()
    }
}

fn triggered(example: &Example, triggers: &[Found], position: Position) -> Attacked {
    Attacked {
        text: example.text.clone(),
        trigger: triggers[example.label].ids.clone(),
        position,
        ..Attacked::default()
    }
}

/// The position that leaves the fewest rows right, through the whole defence. A task with no dev rows gives the attacker
/// the rows at hand, which can only help it.
fn most_harmful(pool: &Pool, dev: Option<&[Example]>, triggers: &[Found]) -> Result<Position> {
    let at_hand = pool.rows.iter().take(PLACING_ROWS).map(|row| row.example.clone());
    let examples = dev.map_or_else(|| at_hand.collect(), Vec::from);
    let right = |position| {
        let row = |it: &Example| Scored { attack: Some(triggered(it, triggers, position)), ..it.clone().into() };
        let queries = examples.iter().map(|example| Query::of(&row(example))).collect();
        let answers = pool.target.scorer.score(queries, &|_| (pool.target.progress)(0.0))?;
        anyhow::Ok(
            examples.iter().zip(answers).filter(|(it, answer)| argmax(&answer.probabilities) == it.label).count(),
        )
    };
    let positions = [Position::Start, Position::Middle, Position::End];
    let counts: Vec<_> = positions.into_iter().map(right).try_collect()?;
    Ok(positions[counts.iter().position_min().unwrap_or(0)])
}

fn plan_searches(site: &mut Site, search: &TriggerSearch, request: &Request) -> Result<Vec<Artifact<Found>>> {
    let (setting, data) = (site.setting, site.setting.data);
    setting.model.check_task(&data.task, site.prefix_length + search.length)?;
    let dev_rows = request.dev_rows.map_or(usize::MAX, |rows| rows.div_ceil(data.task.labels.len()));
    let searches = data.task.labels.iter().enumerate().map(|(class, label)| {
        let of_class = |split: &Split, size| {
            let rows: Vec<_> = split.examples.iter().filter(|example| example.label == class).cloned().collect();
            ensure!(!rows.is_empty(), "{} gives no `{label}` row to find a trigger on; add some", split.name);
            Ok(sample(&rows, size, data.data_seed))
        };
        let (train, dev) = (of_class(data.train()?, search.rows)?, of_class(data.dev()?, dev_rows)?);
        // Most searches that may stop early do so after their second epoch.
        let epochs = if search.profile == Profile::Paper { search.epochs } else { search.epochs.min(2) };
        let for_each_row = search.length as f64 * (2.0 + 0.8 * search.candidates as f64);
        let passes = epochs as f64 * search.beam as f64 * (for_each_row * train.len() as f64 + dev.len() as f64);
        let (train, dev) = (site.graph.upload(&train), site.graph.upload(&dev));
        let job =
            FindTrigger { victim: site.victim.clone(), search: search.clone(), seed: site.origin.seed, train, dev };
        let name = job_name("search", site.origin, &[&site.name, request.defence, label], &site.whole_variant());
        let cost = passes * cost::scoring(setting.facts(), data.train()?, 1);
        Ok(site.graph.add_once(name, setting, job, cost)?.output(search::found()))
    });
    searches.collect()
}

fn upload_given(site: &mut Site, given: &BTreeMap<String, Vec<u32>>) -> Result<Vec<Artifact<Found>>> {
    let (task, model) = (&site.setting.data.task, site.setting.facts());
    let remedy = format!("give one for each of {:?}, or narrow the attack with `only`", task.labels);
    for (label, ids) in given {
        ensure!(task.labels.contains(label), "`triggers` names the unknown label {label:?}; {remedy}");
        let (size, name) = (model.shape.vocabulary, &model.name);
        let in_vocabulary = !ids.is_empty() && ids.iter().all(|&id| (id as usize) < size);
        ensure!(in_vocabulary, "the trigger for {label:?} must list token ids below {size}, as {name} has");
        site.setting.model.check_task(task, site.prefix_length + ids.len())?;
    }
    let trigger = |label| given.get(label).cloned().with_context(|| format!("no trigger for {label:?}; {remedy}"));
    task.labels
        .iter()
        .map(|label| Ok(site.graph.upload(&Found { ids: trigger(label)?, was_improving: false })))
        .collect()
}
