//! The jobs that a defence needs before it sees a test row: words, a prefix of its own, a manifold.

use super::cost;
use super::graph::{Graph, Job, Shard};
use super::prefixes;
use super::setting::{Setting, Victim, job_name};
use crate::guard::{Back, Front, Guard};
use crate::job;
use crate::job::{Attack, Search, Spec, numbered};
use crate::methods::{Profile, Pwws};
use crate::sweep::Variant;
use crate::sweep::defence::{AugmentationKeys, Augmenter, Defence, Part, Robust, SpellcheckKeys, WordList};
use anyhow::{Context, Result, ensure};
use prefixlab_core::plan::Input;
use prefixlab_data::word_list;

const SHARD_ROWS: usize = 128;

/// A defence, ready to be put to rows.
#[derive(Clone)]
pub struct Pipeline {
    pub guard: Guard,
    pub prefix: Input,
    /// Whether that is the undefended prefix.
    pub has_plain_prefix: bool,
    /// What else its jobs read.
    pub inputs: Vec<(String, Input)>,
    /// The training rows, as its prefix has met them.
    pub train: Option<Input>,
    pub collection: Option<Job>,
    /// Its other jobs that are run once.
    pub setup: Vec<String>,
}

pub struct PipelinePlanner<'a> {
    pub setting: &'a Setting<'a>,
    pub victim: &'a Victim<'a>,
    pub name: &'a str,
    pub variant: &'a Variant<Defence>,
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Given(f64),
    ChosenBy(&'a Job),
}

impl PipelinePlanner<'_> {
    /// All but the step size of a robust prefix.
    pub fn pipeline(&self, graph: &mut Graph) -> Result<Pipeline> {
        let (parts, prefix) = (&self.variant.keys.parts, self.victim.prefix.clone());
        let mut pipeline = Pipeline {
            guard: Guard::default(),
            prefix,
            has_plain_prefix: true,
            inputs: Vec::new(),
            train: None,
            collection: None,
            setup: Vec::new(),
        };
        parts.iter().try_for_each(|part| self.add_to_guard(graph, part, &mut pipeline))?;
        if pipeline.guard.needs_words() {
            let words = self.count_words(graph, pipeline.guard.fronts.contains(&Front::Encodings))?;
            pipeline.inputs.push((job::WORDS.into(), words));
        }
        let augmentation =
            parts.iter().find_map(|part| if let Part::Augmentation(keys) = part { Some(keys) } else { None });
        if self.variant.keys.retrains() {
            self.retrain(graph, augmentation, &mut pipeline)?;
        }
        if let Some(robust) = self.variant.keys.robust() {
            pipeline.collection = Some(self.collect(graph, robust, &pipeline)?);
        }
        Ok(pipeline)
    }

    /// The same with its robust prefix, if it has one, at a step size.
    pub fn at_step(&self, graph: &mut Graph, pipeline: &Pipeline, step: Step) -> Result<Pipeline> {
        let (mut pipeline, parts) = (pipeline.clone(), &self.variant.keys.parts);
        let Some((robust, collection)) = self.variant.keys.robust().zip(pipeline.collection.clone()) else {
            return Ok(pipeline);
        };
        let mut inputs = vec![(job::MANIFOLD.to_string(), collection.output(job::MANIFOLD))];
        let lr = match step {
            Step::Given(lr) => Some(lr),
            Step::ChosenBy(choice) => {
                inputs.push((job::STEP_SIZE.into(), choice.output(job::STEP_SIZE)));
                None
            }
        };
        if parts.iter().any(|part| matches!(part, Part::RobustPrefix(_))) {
            pipeline.guard.back = Back::Tuned { tuning: robust.tuning, lr, control: None };
            pipeline.inputs.extend(inputs);
            return Ok(pipeline);
        }
        let (data, train) = (self.setting.data, self.setting.data.train()?);
        let rows = prefixlab_core::sample::sample(&train.examples, robust.tuning.batch.0, data.data_seed);
        let cost = cost::robust_tuning(self.setting.facts(), train, rows.len(), &robust.collection, &robust.tuning);
        let rows = graph.upload_json(&rows);
        let rows = self.as_the_prefix_reads(graph, &mut pipeline, rows, "fixed")?;
        let shard = Shard::new(Spec::Fix { task: self.setting.task(), tuning: robust.tuning, lr }, cost);
        let shard = shard.with(job::PREFIX, pipeline.prefix.clone()).with(job::ROWS, rows).with_all(inputs);
        let job = graph.add(
            self.job_name("fix", &lr.map_or(String::new(), |lr| format!("lr={lr}"))),
            Some(self.setting),
            vec![shard],
        )?;
        (pipeline.prefix, pipeline.has_plain_prefix) = (job.output(job::PREFIX), false);
        pipeline.setup.push(job.name);
        Ok(pipeline)
    }

    pub fn job_name(&self, kind: &str, last: &str) -> String {
        let variant = self.victim.description.with_part("defence", &self.variant.label, &()).variant;
        job_name(kind, &self.victim.origin, &[self.name, last], &variant)
    }

    fn add_to_guard(&self, graph: &mut Graph, part: &Part, pipeline: &mut Pipeline) -> Result<()> {
        let fronts = &mut pipeline.guard.fronts;
        match part {
            Part::Normalise(keys) => fronts.push(Front::Normalise { look_alikes: keys.look_alikes }),
            Part::Spellcheck(keys) => {
                let is_normalised = fronts.iter().any(|front| matches!(front, Front::Normalise { .. }));
                fronts.extend((!is_normalised).then_some(Front::Normalise { look_alikes: false }));
                fronts.push(Front::Spellcheck(keys.backoff));
            }
            Part::Simplify(keys) => fronts.push(Front::Simplify(keys.rare.0 as u64)),
            Part::Encodings(_) => fronts.push(Front::Encodings),
            Part::Command(keys) => {
                let (program, files) = graph.program("defence", keys)?;
                let name = |index| numbered(job::FILE, &[fronts.len(), index]);
                pipeline.inputs.extend(files.into_iter().enumerate().map(|(index, file)| (name(index), file)));
                fronts.push(Front::Command(program));
            }
            Part::Crop(keys) => pipeline.guard.back = Back::Crops(keys.crops()),
            Part::RobustPrefix(_) | Part::FixedRobustPrefix { .. } | Part::Augmentation(_) | Part::Verify(_) => {}
        }
        Ok(())
    }

    fn count_words(&self, graph: &mut Graph, clusters: bool) -> Result<Input> {
        let (data, mut listed) = (self.setting.data, Vec::new());
        for part in &self.variant.keys.parts {
            if let Part::Spellcheck(SpellcheckKeys { words: Some(path), .. })
            | Part::Encodings(WordList { words: Some(path) }) = part
            {
                let path = self.setting.locate(path, &self.victim.origin);
                listed.extend(word_list::read(&path)?);
                graph.read_from("defence", &path)?;
            }
        }
        let shard = Shard::new(Spec::Words { clusters }, 0.0).with(job::TRAIN, data.train()?.whole.clone());
        let shard = shard.with(job::WORDS, graph.upload_json(&listed));
        Ok(graph.add_once(format!("words:{}/{}", data.table.name, self.name), None, shard)?.output(job::WORDS))
    }

    /// The same recipe and count of steps as the undefended prefix, from scratch.
    fn retrain(
        &self,
        graph: &mut Graph,
        augmentation: Option<&AugmentationKeys>,
        pipeline: &mut Pipeline,
    ) -> Result<()> {
        let training = self.victim.training.as_ref().context(
            "it trains the prefix again, so needs one that this sweep trains with no `select`; narrow it with `only`",
        )?;
        let mut train = self.setting.data.train()?.whole.clone();
        if let Some(keys) = augmentation {
            train = self.augment(graph, keys, &mut pipeline.setup)?;
        }
        let train = self.as_the_prefix_reads(graph, pipeline, train, "train")?;
        let dev = self.as_the_prefix_reads(graph, pipeline, self.setting.data.dev()?.whole.clone(), "dev")?;
        let job = prefixes::train_again(
            graph,
            self.setting,
            (self.victim, training),
            (self.name, &self.variant.label),
            [train.clone(), dev],
        )?;
        (pipeline.prefix, pipeline.has_plain_prefix, pipeline.train) =
            (job.output(numbered(job::PREFIX, &[0])), false, Some(train));
        pipeline.setup.push(job.name);
        Ok(())
    }

    /// Robust encodings give a language of their own. The other front ends aim at the text as it was.
    fn as_the_prefix_reads(
        &self,
        graph: &mut Graph,
        pipeline: &mut Pipeline,
        rows: Input,
        which: &str,
    ) -> Result<Input> {
        if !pipeline.guard.fronts.contains(&Front::Encodings) {
            return Ok(rows);
        }
        let shard = Shard::new(Spec::Transform { fronts: pipeline.guard.fronts.clone() }, 0.0).with(job::ROWS, rows);
        Ok(graph
            .add_once(self.job_name("transform", which), None, shard.with_all(pipeline.inputs.clone()))?
            .output(job::ROWS))
    }

    fn augment(&self, graph: &mut Graph, keys: &AugmentationKeys, setup: &mut Vec<String>) -> Result<Input> {
        let (setting, seed, train) = (self.setting, self.victim.origin.seed, self.setting.data.train()?);
        let rows = prefixlab_core::sample::sample(
            &train.examples,
            keys.rows.map_or(usize::MAX, |rows| rows.0),
            setting.data.data_seed,
        );
        let mut augment = Shard::new(Spec::Augment { seed }, 0.0).with(job::TRAIN, train.whole.clone());
        let search = match keys.attack {
            Augmenter::Pwws => Some(Search::Pwws(Pwws::default())),
            Augmenter::TextBugger => Some(Search::TextBugger { seed, profile: Profile::Standard }),
            Augmenter::Typos => None,
        };
        if let Some(search) = search {
            let attack = Attack::Search { search, max_queries: keys.max_queries.map(|most| most.0) };
            let with_prefix = |spec, cost| Shard::new(spec, cost).with(job::PREFIX, self.victim.prefix.clone());
            let shards = rows.chunks(SHARD_ROWS).map(|rows| {
                with_prefix(Spec::Evaluate { task: setting.task() }, cost::scoring(setting.facts(), train, rows.len()))
                    .with(job::ROWS, graph.upload_json(&rows))
            });
            let shards = shards.collect();
            let clean = graph.add(self.job_name("evaluate", "train"), Some(setting), shards)?;
            let shards = rows.chunks(SHARD_ROWS).zip(clean.scored()).map(|(rows, scored)| {
                let cost = cost::attack(setting.facts(), train, rows.len(), &attack);
                with_prefix(Spec::Attack { task: setting.task(), attack: attack.clone() }, cost)
                    .with(job::SCORED, scored)
            });
            let attacked = graph.add(self.job_name("attack", "train"), Some(setting), shards.collect())?;
            augment = augment.with_all(attacked.scored_as(Vec::new()));
            setup.extend([clean.name, attacked.name]);
        } else {
            augment = augment.with(job::ROWS, graph.upload_json(&rows));
        }
        Ok(graph.add(self.job_name("augment", ""), None, vec![augment])?.output(job::ROWS))
    }

    fn collect(&self, graph: &mut Graph, robust: &Robust, pipeline: &Pipeline) -> Result<Job> {
        let (model, train, collection) = (self.setting.facts(), self.setting.data.train()?, robust.collection);
        ensure!(
            collection.blocks.0 <= model.shape.layers,
            "`blocks` can be at most {}, the depth of {}",
            model.shape.layers,
            model.name
        );
        let shard = Shard::new(
            Spec::Collect { task: self.setting.task(), collection },
            cost::collection(model, train, &collection),
        )
        .with(job::PREFIX, pipeline.prefix.clone())
        .with(job::TRAIN, pipeline.train.clone().unwrap_or_else(|| train.whole.clone()));
        let plain = job_name("collect", &self.victim.origin, &[], &self.victim.description.variant);
        graph.add_once(
            if pipeline.has_plain_prefix { plain } else { self.job_name("collect", "") },
            Some(self.setting),
            shard,
        )
    }
}
