//! Trains the prefix again, with attacked copies of the training rows among them.

use super::{Acts, Defence, Part, Setup};
use crate::attacks::typos::{Typos, mistype};
use crate::attacks::{AnyAttack, Attack, pwws::Pwws, textbugger::TextBugger};
use crate::planning::rows::SHARD_ROWS;
use crate::prelude::*;
use prefixlab_core::sample::sample;

const TYPO_COPIES: u64 = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Augmentation {
    attack: Augmenter,
    /// The training rows that are attacked. The default is all.
    rows: Option<Count>,
    max_queries: Option<Count>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Augmenter {
    #[default]
    Pwws,
    TextBugger,
    /// Four copies of each row, with no query.
    Typos,
}

impl Defence for Augmentation {
    fn version(&self) -> u32 {
        1
    }

    fn load<'a>(&'a self, _: &'a Context, _: &'a Victim) -> Result<Vec<Part<'a>>> {
        Ok(Vec::new())
    }

    fn acts(&self) -> Acts<'_> {
        Acts::Beforehand
    }

    fn prepare(&mut self, site: &mut Site, setup: &mut Setup) -> Result<()> {
        let (data, seed, max_queries) = (site.setting.data, site.origin.seed, self.max_queries.map(|most| most.0));
        let (train, size) = (data.train()?, self.rows.map_or(usize::MAX, |rows| rows.0));
        let rows = sample(&train.examples, size, data.data_seed);
        let mut job = Augment { train: setup.train(site)?, successes: Vec::new(), to_mistype: None, seed };
        let attack: Option<AnyAttack> = match self.attack {
            Augmenter::Pwws => Some(Pwws::default().into()),
            Augmenter::TextBugger => Some(TextBugger::default().into()),
            Augmenter::Typos => None,
        };
        if let Some(attack) = attack {
            let passes = 1.0 + attack.effort(&train.lengths).passes(&train.lengths, max_queries);
            let shards = rows.chunks(SHARD_ROWS).map(|rows| {
                let cost = passes * cost::scoring(site.setting.facts(), train, rows.len());
                let (victim, attack, rows) = (site.victim.clone(), attack.clone(), site.graph.upload(&rows.to_vec()));
                (AttackTrainingRows { victim, attack, max_queries, seed, rows }, cost)
            });
            let shards = shards.collect();
            let attacked = site.graph.add(site.job_name("attack", "train"), site.setting, shards)?;
            job.successes = attacked.outputs(examples());
            setup.jobs.push(attacked.name);
        } else {
            job.to_mistype = Some(site.graph.upload(&rows));
        }
        setup.train = Some(site.add_once("augment", "", job, 0.0)?.output(examples()));
        Ok(())
    }

    fn retrains(&self) -> bool {
        true
    }
}

fn examples() -> Output<Vec<Example>> {
    Output::named("rows")
}

/// Gives the texts with which an attack fools the undefended prefix.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttackTrainingRows {
    victim: VictimInput,
    attack: AnyAttack,
    max_queries: Option<usize>,
    seed: u64,
    rows: Artifact<Vec<Example>>,
}

impl Job for AttackTrainingRows {
    fn outline(&self) -> Outline<'_> {
        let workload = Some(Workload::Scoring { searches: true, tuning: None });
        Outline {
            kind: "attack",
            version: 1 + self.attack.version(),
            reaches_outside: self.attack.runs_a_program(),
            workload,
        }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let victim = cx.worker.victim(&self.victim)?;
        let (attacker, mut rows) =
            (self.attack.load(cx, &victim)?, cx.read(&self.rows)?.into_iter().map(Scored::from).collect_vec());
        cx.worker.start_computing();
        let answers = victim.score(rows.iter().map(Query::of).collect(), &|_| cx.worker.go_on())?;
        rows.iter_mut().zip(answers).for_each(|(row, answer)| answer.put(row));
        let texts = rows.iter().map(|row| victim.read_part(&row.example.text, row)).try_collect()?;
        let target = Target {
            scorer: &victim,
            max_queries: self.max_queries,
            seed: self.seed,
            progress: &|share| cx.worker.advance(share),
        };
        let successes =
            attacker(Pool::new(&rows, texts, target))?.into_iter().filter(|row| row.status() == Some(Status::Success));
        cx.write(examples(), &successes.map(|row| Example { text: row.text().into(), ..row.example }).collect());
        Ok(())
    }
}

/// Gives the training rows, and after them the attacked ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Augment {
    train: Artifact<Vec<Example>>,
    successes: Vec<Artifact<Vec<Example>>>,
    to_mistype: Option<Artifact<Vec<Example>>>,
    seed: u64,
}

impl Job for Augment {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "prepare", version: 1 + Typos::default().version(), reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (train, mut added) = (cx.read(&self.train)?, cx.read_all(&self.successes)?);
        for (row, copy) in cx.read_all(self.to_mistype.as_slice())?.iter().cartesian_product(0..TYPO_COPIES) {
            // Seeds far from the sweep's own, which its `typos` attack uses.
            let seed = !self.seed.wrapping_mul(TYPO_COPIES).wrapping_add(copy);
            added.push(Example {
                text: mistype(&row.text, Typos::default().rate.0, seed, row.row).text(),
                ..row.clone()
            });
        }
        cx.inform(format!("{} rows were added to the {} training rows", added.len(), train.len()));
        cx.write(examples(), &[train, added].concat());
        Ok(())
    }
}
