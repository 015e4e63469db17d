//! A model that the user serves at an OpenAI-compatible address.

use crate::job::Worker;
use anyhow::{Context, Result, bail, ensure};
use backon::{ExponentialBuilder, Retryable};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use reqwest::{Client, Response, StatusCode, Url, header::RETRY_AFTER, redirect::Policy};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::{net::IpAddr, time::Duration};

/// Variables of our own, one for each server, so that a key is never sent to an address that it is not meant for.
const CHAT_KEY: &str = "PREFIXLAB_API_KEY";
const EMBEDDINGS_KEY: &str = "PREFIXLAB_EMBEDDINGS_API_KEY";
const UNFINISHED: [&str; 2] = ["length", "content_filter"];
const REQUESTS_AT_ONCE: usize = 8;
const REPLY_LIMIT: Duration = Duration::from_secs(600);
/// The pauses before each new try, when the server says that it is busy or unwell and not for how long.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new().with_factor(3.5).with_max_times(4);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Served {
    pub address: String,
    pub model: String,
}

pub struct Server<'a> {
    served: &'a Served,
    worker: &'a dyn Worker,
    client: Client,
}

impl<'a> Server<'a> {
    pub fn at(served: &'a Served, worker: &'a dyn Worker) -> Result<Server<'a>> {
        worker.allow_outside()?;
        let (builder, url) =
            (Client::builder().redirect(Policy::none()).timeout(REPLY_LIMIT), Url::parse(&served.address)?);
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_here = host.parse().map_or(host == "localhost", |it: IpAddr| it.is_loopback() || it.is_unspecified());
        // A proxy cannot reach this machine's own ports, and would see the key.
        Ok(Server { served, worker, client: if is_here { builder.no_proxy() } else { builder }.build()? })
    }

    /// The text of the reply to each request. It is empty where there is none, or where the server cut it short.
    pub fn complete(&self, requests: Vec<Value>) -> Result<Vec<String>> {
        let text = |reply: Value| match reply.pointer("/choices/0/message") {
            Some(_) if reply["choices"][0]["finish_reason"].as_str().is_some_and(|why| UNFINISHED.contains(&why)) => {
                Ok(String::new())
            }
            Some(message) => Ok(message["content"].as_str().unwrap_or_default().into()),
            None => bail!("{} gave no chat completion, but {:.300}", self.served.address, reply.to_string()),
        };
        self.post_all("chat/completions", CHAT_KEY, requests)?.into_iter().map(text).collect()
    }

    /// A vector for each text of each group.
    pub fn embed(&self, groups: &[Vec<&str>]) -> Result<Vec<Vec<Vec<f64>>>> {
        #[derive(Deserialize)]
        struct Reply {
            data: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            index: usize,
            embedding: Vec<f64>,
        }
        let requests = groups.iter().map(|texts| json!({ "model": self.served.model, "input": texts })).collect();
        let replies = self.post_all("embeddings", EMBEDDINGS_KEY, requests)?.into_iter().zip(groups);
        let vectors = replies.map(|(Reply { data }, texts)| {
            ensure!(
                data.len() == texts.len(),
                "{} gave {} vectors for {} texts",
                self.served.address,
                data.len(),
                texts.len()
            );
            Ok(data.into_iter().sorted_by_key(|entry| entry.index).map(|entry| entry.embedding).collect())
        });
        vectors.collect()
    }

    fn post_all<T: DeserializeOwned>(&self, path: &str, variable: &str, bodies: Vec<Value>) -> Result<Vec<T>> {
        let url = format!("{}/{path}", self.served.address);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut pending =
                stream::iter(&bodies).map(|body| self.post(&url, variable, body)).buffered(REQUESTS_AT_ONCE);
            let mut replies = Vec::new();
            while replies.len() < bodies.len() {
                if let Ok(Some(reply)) = tokio::time::timeout(Duration::from_millis(200), pending.next()).await {
                    replies.push(reply?);
                }
                self.worker.advance(replies.len() as f64 / bodies.len() as f64)?;
            }
            Ok(replies)
        })
    }

    async fn post<T: DeserializeOwned>(&self, url: &str, variable: &str, body: &Value) -> Result<T> {
        let key = std::env::var(variable).ok().filter(|key| !key.is_empty());
        let send = async || {
            let reply =
                key.iter().fold(self.client.post(url).json(body), |request, key| request.bearer_auth(key)).send().await;
            match reply {
                Ok(busy) if busy.status().is_server_error() || busy.status() == StatusCode::TOO_MANY_REQUESTS => {
                    Err(busy)
                }
                other => Ok(other),
            }
        };
        let as_asked = |busy: &Response, pause: Option<Duration>| {
            let asked = busy.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
            pause.map(|pause| asked.map_or(pause, Duration::from_secs).min(REPLY_LIMIT))
        };
        let reply = send.retry(PAUSES).adjust(as_asked).await.unwrap_or_else(Ok);
        let reply =
            reply.with_context(|| format!("no answer from {url}; start the server where the worker can reach it"))?;
        let status = reply.status();
        ensure!(
            status.is_success(),
            "{url} answered {status}: {:.300}; check `address` (it usually ends in /v1), `model` and {variable}",
            key.iter().fold(reply.text().await.unwrap_or_default(), |text, key| text.replace(key, "…"))
        );
        reply.json().await.with_context(|| format!("{url} does not answer as OpenAI's interface does"))
    }
}
