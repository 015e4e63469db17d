//! A job as JSON, and the artifacts that it reads.
//!
//! A job is a struct with an [`Artifact`] for each input. In a plan those stand apart from the rest, each named by its
//! path in the struct, so that the coordinator can resolve them without knowing the job.

use crate::digest::Digest;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::BTreeMap, marker::PhantomData};

const INPUT: &str = "$input";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Artifact(Digest),
    Output { node: usize, name: String },
}

impl Input {
    /// `outputs` gives those of a node that has finished.
    pub fn digest<'a>(&self, outputs: impl Fn(usize) -> Option<&'a BTreeMap<String, Digest>>) -> Option<Digest> {
        match self {
            Input::Artifact(digest) => Some(*digest),
            Input::Output { node, name } => outputs(*node)?.get(name).copied(),
        }
    }
}

/// A file that holds a `T`, or will once the job that writes it has run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Artifact<T> {
    #[serde(rename = "$input")]
    pub input: Input,
    #[serde(skip)]
    content: PhantomData<T>,
}

impl<T> From<Input> for Artifact<T> {
    fn from(input: Input) -> Artifact<T> {
        Artifact { input, content: PhantomData }
    }
}

impl<T> From<Digest> for Artifact<T> {
    fn from(digest: Digest) -> Artifact<T> {
        Input::Artifact(digest).into()
    }
}

impl<T> Artifact<T> {
    pub fn digest(&self) -> Result<Digest> {
        match &self.input {
            Input::Artifact(digest) => Ok(*digest),
            Input::Output { name, .. } => bail!("the input `{name}` has not been computed"),
        }
    }
}

/// A job's spec and its inputs. Keys are sorted, so that the order of a struct's fields is no part of a job's identity.
pub fn split(mut job: Value) -> Result<(String, BTreeMap<String, Input>)> {
    let mut inputs = BTreeMap::new();
    job.sort_all_objects();
    visit_inputs(&mut job, "", &mut |name, input| {
        inputs.insert(name.into(), serde_json::from_value(input.take())?);
        Ok(())
    })?;
    Ok((job.to_string(), inputs))
}

/// The job again, with what `input` gives for each name.
pub fn join(spec: &str, input: impl Fn(&str) -> Option<Input>) -> Result<Value> {
    let mut job = serde_json::from_str(spec)?;
    visit_inputs(&mut job, "", &mut |name, place| {
        *place = json!(input(name).with_context(|| format!("the job lacks its input `{name}`"))?);
        Ok(())
    })?;
    Ok(job)
}

fn visit_inputs(value: &mut Value, path: &str, visit: &mut dyn FnMut(&str, &mut Value) -> Result<()>) -> Result<()> {
    match value {
        Value::Object(map) if map.len() == 1 && map.contains_key(INPUT) => visit(path, &mut map[INPUT]),
        Value::Object(map) => {
            map.iter_mut().try_for_each(|(key, it)| visit_inputs(it, &format!("{path}/{key}"), visit))
        }
        Value::Array(all) => (0..).zip(all).try_for_each(|(at, it)| visit_inputs(it, &format!("{path}/{at}"), visit)),
        _ => Ok(()),
    }
}
