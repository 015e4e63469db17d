//! What an attack's shards read beside their rows: triggers, word vectors, texts, rewrites or a program.

use super::cost;
use super::graph::{Graph, InputsByShard, Shard};
use super::rows::Rows;
use super::setting::{Setting, Split, Victim, job_name, role_name};
use crate::job;
use crate::job::{Attack, Search, Spec, numbered};
use crate::methods::{Rewriting, TriggerSearch};
use crate::sweep::Variant;
use crate::sweep::attack::{AttackKeys, Files, GivenTriggers, Method};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_core::plan::{Input, Role};
use prefixlab_core::rows::Example;
use prefixlab_data as data;
use prefixlab_data::labels::Classes;
use prefixlab_data::{candidates, vectors};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub struct Inputs<'a> {
    pub setting: &'a Setting<'a>,
    pub victim: &'a Victim<'a>,
    pub name: &'a str,
    pub variant: &'a Variant<AttackKeys>,
}

impl Inputs<'_> {
    /// The attack as a job, and what all its shards read.
    pub fn for_all_rows(&self, graph: &mut Graph) -> Result<(Attack, Vec<(String, Input)>)> {
        let (keys, seed) = (&self.variant.keys, self.victim.origin.seed);
        let search = |search| Attack::Search { search, max_queries: keys.max_queries.map(|count| count.0) };
        Ok(match &keys.method {
            Method::Pwws(pwws) => (search(Search::Pwws(pwws.clone())), Vec::new()),
            Method::TextBugger { profile, vectors, .. } => {
                let vectors = vectors.as_ref().map(|path| self.vectors(graph, path)).transpose()?;
                (search(Search::TextBugger { seed, profile: *profile }), vectors.unwrap_or_default())
            }
            Method::Viper(viper) => (search(Search::Viper { seed, viper: *viper }), Vec::new()),
            Method::Typos(typos) => (Attack::Typos { seed, rate: typos.rate.0 }, Vec::new()),
            Method::Rewrite { .. } => (search(Search::Rewrite), Vec::new()),
            Method::SearchedTriggers(it) => {
                (Attack::Triggers(keys.position), self.search_triggers(graph, it, &self.victim.prefix, "")?)
            }
            Method::GivenTriggers(it) => {
                (Attack::Triggers(keys.position), in_turn(job::TRIGGER, self.given_triggers(graph, it)?))
            }
            Method::File(_) => (Attack::Texts, Vec::new()),
            Method::Command(it) => {
                let (program, files) = graph.program("attack", it)?;
                (search(Search::Command { seed, program }), in_turn(job::FILE, files))
            }
        })
    }

    /// What each shard reads alone. It is `None` if the attack has no file for these rows.
    pub fn by_shard(&self, graph: &mut Graph, rows: &Rows) -> Result<Option<InputsByShard>> {
        let path = |files: &Files| {
            let path = if rows.role == Role::Dev { files.dev_path.as_ref() } else { Some(&files.path) };
            path.map(|path| self.setting.locate(path, &self.victim.origin))
        };
        match &self.variant.keys.method {
            Method::File(files) => path(files).map(|path| self.texts(graph, &path, rows)).transpose(),
            Method::Rewrite { rewriting, files: Some(files) } => {
                path(files).map(|path| self.rewrites(graph, rewriting, Some(path), rows)).transpose()
            }
            Method::Rewrite { rewriting, files: None } => self.rewrites(graph, rewriting, None, rows).map(Some),
            _ => Ok(Some(vec![Vec::new(); rows.shards.len()])),
        }
    }

    fn vectors(&self, graph: &mut Graph, path: &str) -> Result<Vec<(String, Input)>> {
        let path = self.setting.locate(path, &self.victim.origin);
        graph.read_from("attack", &path)?;
        let upload = |graph: &mut Graph| Ok(vec![vec![(job::VECTORS.into(), graph.upload(vectors::read(&path)?))]]);
        Ok(graph.once(format!("vectors {path:?}"), upload)?.concat())
    }

    fn texts(&self, graph: &mut Graph, path: &Path, rows: &Rows) -> Result<InputsByShard> {
        let attacked = self.read_texts(path, rows.split)?;
        graph.read_from("attack", path)?;
        let texts = |shard: &Vec<&Example>| shard.iter().map(|it| &attacked[&it.row]).collect_vec();
        Ok(rows.shards.iter().map(|shard| vec![(job::TEXTS.into(), graph.upload_json(&texts(shard)))]).collect())
    }

    /// One job for the task, whatever the model, the prefix and its seed.
    fn rewrites(
        &self,
        graph: &mut Graph,
        rewriting: &Rewriting,
        path: Option<PathBuf>,
        rows: &Rows,
    ) -> Result<InputsByShard> {
        let data = self.setting.data;
        let variant = data.description.with_part("attack", &self.variant.label, &()).variant.replace(' ', ",");
        let variant = if variant.is_empty() { variant } else { format!("[{variant}]") };
        let parts = [&data.table.name, self.name, role_name(rows.role)];
        let name = format!("rewrite:{}{variant}", parts.iter().filter(|part| !part.is_empty()).join("/"));
        graph.once(format!("{name} {path:?}"), |graph| {
            let read = |path| candidates::read(path, &rows.split.examples, rows.split.rows_in_file);
            let given = path.as_deref().map(read).transpose()?;
            if let (Some(path), Some(given)) = (&path, &given) {
                graph.read_from("attack", path)?;
                let missing = rows.shards.iter().flatten().filter(|it| !given.contains_key(&it.row)).count();
                let warning = format!(
                    "{} has no line for {missing} of {} rows, so the attack fails on those",
                    path.display(),
                    rows.count()
                );
                graph.warnings.extend((missing > 0).then_some(warning));
            }
            let shards = rows.shards.iter().map(|shard| {
                let given = given.as_ref().map(|given| {
                    let lists = shard.iter().map(|it| given.get(&it.row).cloned().unwrap_or_default()).collect_vec();
                    (job::CANDIDATES.to_string(), graph.upload_json(&lists))
                });
                Shard::new(Spec::Rewrite { rewriting: rewriting.clone(), seed: data.data_seed }, 0.0)
                    .with(job::ROWS, graph.upload_json(shard))
                    .with_all(given)
            });
            let shards = shards.collect();
            let output = |node| vec![(job::CANDIDATES.into(), Input::Output { node, name: job::CANDIDATES.into() })];
            Ok(graph.add(name.clone(), None, shards)?.nodes.map(output).collect())
        })
    }

    /// Against the undefended prefix, or that of a `defence`.
    pub fn search_triggers(
        &self,
        graph: &mut Graph,
        search: &TriggerSearch,
        prefix: &Input,
        defence: &str,
    ) -> Result<Vec<(String, Input)>> {
        let (setting, victim, data) = (self.setting, self.victim, self.setting.data);
        setting.model.check_task(&data.task, victim.length + search.length)?;
        let variant = victim.description.with_part("attack", &self.variant.label, &()).variant;
        let searches = data.task.labels.iter().enumerate().map(|(class, label)| {
            let of_class = |split: &Split| {
                let rows: Vec<_> = split.examples.iter().filter(|example| example.label == class).cloned().collect();
                ensure!(!rows.is_empty(), "{} gives no `{label}` row to find a trigger on; add some", split.name);
                Ok(rows)
            };
            let (train, dev) = (
                prefixlab_core::sample::sample(&of_class(data.train()?)?, search.rows, data.data_seed),
                of_class(data.dev()?)?,
            );
            let per_class = self.variant.keys.dev_rows.map(|rows| rows.0.div_ceil(data.task.labels.len()));
            let dev = per_class
                .map_or_else(|| dev.clone(), |rows| prefixlab_core::sample::sample(&dev, rows, data.data_seed));
            let spec = Spec::FindTrigger { task: setting.task(), seed: victim.origin.seed, search: search.clone() };
            let shard =
                Shard::new(spec, cost::trigger_search(setting.facts(), data.train()?, search, train.len(), dev.len()))
                    .with(job::PREFIX, prefix.clone())
                    .with(job::TRAIN, graph.upload_json(&train))
                    .with(job::DEV, graph.upload_json(&dev));
            let name = job_name("search", &victim.origin, &[self.name, defence, label], &variant);
            Ok(graph.add_once(name, Some(setting), shard)?.output(job::TRIGGER))
        });
        Ok(in_turn(job::TRIGGER, searches.collect::<Result<_>>()?))
    }

    fn given_triggers(&self, graph: &mut Graph, given: &GivenTriggers) -> Result<Vec<Input>> {
        let (task, model) = (&self.setting.data.task, self.setting.facts());
        let remedy = format!("give one for each of {:?}, or narrow the attack with `only`", task.labels);
        for (label, ids) in &given.triggers {
            ensure!(task.labels.contains(label), "`triggers` names the unknown label {label:?}; {remedy}");
            let in_vocabulary = !ids.is_empty() && ids.iter().all(|&id| (id as usize) < model.shape.vocabulary);
            ensure!(
                in_vocabulary,
                "the trigger for {label:?} must list token ids below {}, as {} has",
                model.shape.vocabulary,
                model.name
            );
            self.setting.model.check_task(task, self.victim.length + ids.len())?;
        }
        let trigger = |label| given.triggers.get(label).with_context(|| format!("no trigger for {label:?}; {remedy}"));
        task.labels.iter().map(|label| Ok(graph.upload_json(trigger(label)?))).collect()
    }

    /// By row, from a file that follows the clean one row by row.
    fn read_texts(&self, path: &Path, split: &Split) -> Result<HashMap<u32, String>> {
        let keys = self.setting.data.keys;
        let attacked = data::read(&[path.into()], keys, &mut Classes::new(&keys.labels))?;
        let (file, clean_file) = (path.display(), &split.name);
        let remedy = "it must hold every clean row, in the same order, changed or not";
        ensure!(
            attacked.in_files == split.rows_in_file,
            "{file} has {} rows, but {clean_file} has {}; {remedy}",
            attacked.in_files,
            split.rows_in_file
        );
        let attacked: HashMap<_, _> = attacked.examples.into_iter().map(|example| (example.row, example)).collect();
        for clean in &split.examples {
            let row = attacked
                .get(&clean.row)
                .with_context(|| format!("{file}, row {}: it has no label; {remedy}", clean.row))?;
            let same_context = row.others.iter().zip(&clean.others).all(|(a, b)| a.trim() == b.trim());
            ensure!(
                row.label == clean.label,
                "{file}, row {}: the label differs from that in {clean_file}; {remedy}",
                row.row
            );
            let field = &self.setting.data.task.template.fields()[0];
            ensure!(same_context, "{file}, row {}: only `{field}` may differ from {clean_file}", row.row);
        }
        Ok(attacked.into_iter().map(|(row, example)| (row, example.text)).collect())
    }
}

fn in_turn(name: &str, inputs: Vec<Input>) -> Vec<(String, Input)> {
    inputs.into_iter().enumerate().map(|(index, input)| (numbered(name, &[index]), input)).collect()
}
