//! Requests to the hub, under the variables that huggingface_hub reads.

use anyhow::{Context, Result, anyhow, bail};
use prefixlab_core::note;
use reqwest::blocking::{Client, Response};
use reqwest::{Method, Url, redirect::Policy};
use std::{path::PathBuf, time::Duration};

/// Seconds before each further try, unless the hub says how long to wait.
const WAITS: [u64; 5] = [1, 2, 4, 8, 8];
const LONGEST_WAIT: u64 = 600;
const UNREACHABLE: &str = "the hub cannot be reached; check the network and HF_ENDPOINT, or name local files";

/// A failure that another try may get past.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Passing {
    pub cause: String,
    pub wait: Option<u64>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    variable(name).map(|value| shellexpand::full(&value).map_or(value.clone(), String::from).into())
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| shellexpand::tilde("~/.cache").as_ref().into());
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(saved)?.trim().to_string();
    (!token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")).then_some(token)
}

pub fn url<'a>(segments: impl IntoIterator<Item = &'a str>) -> Result<Url> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let not_a_url = || anyhow!("HF_ENDPOINT is `{endpoint}`; write an address such as https://huggingface.co");
    let mut url = Url::parse(&endpoint).map_err(|_| not_a_url())?;
    url.path_segments_mut().map_err(|()| not_a_url())?.pop_if_empty().extend(segments);
    Ok(url)
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// One request about `name`, for the bytes from `start` on. A 404 that may be of one file is an answer, not an error.
pub fn send(method: Method, url: Url, start: u64, name: &str) -> Result<Response> {
    // A large file's hash stands in the redirection to its store, so that is followed only for the bytes.
    let (is_head, hub) = (method == Method::HEAD, url.origin());
    let redirects = Policy::custom(move |next| match next.previous().len() {
        10.. => next.error("too many redirections"),
        _ if is_head && next.url().origin() != hub => next.stop(),
        _ => next.follow(),
    });
    let seconds = variable(if is_head { "HF_HUB_ETAG_TIMEOUT" } else { "HF_HUB_DOWNLOAD_TIMEOUT" });
    let seconds = seconds.and_then(|it| it.parse::<u32>().ok()).unwrap_or(10);
    let client = Client::builder().timeout(Duration::from_secs(seconds.into())).redirect(redirects).build();
    let mut request = client.context(UNREACHABLE)?.request(method, url).header("Accept-Encoding", "identity");
    request = request.header("User-Agent", concat!("prefixlab/", env!("CARGO_PKG_VERSION")));
    if let Some(token) = token() {
        request = request.bearer_auth(token);
    }
    if start > 0 {
        request = request.header("Range", format!("bytes={start}-"));
    }
    let response = request.send().map_err(|error| match is_head || error.is_connect() {
        true => anyhow!(error).context(UNREACHABLE),
        false => anyhow!(Passing { cause: error.without_url().to_string(), wait: None }),
    })?;
    match (response.status().as_u16(), header(&response, "X-Error-Code")) {
        (_, Some("RevisionNotFound")) => {
            bail!("the hub has no such revision as {name}; give a branch, a tag or a whole commit")
        }
        (401 | 403, _) => bail!(
            "the hub refuses {name}; check the name. If it is gated or private, accept its terms on its page, and set HF_TOKEN"
        ),
        (_, Some("RepoNotFound")) => bail!("the hub has no {name}; check the name, and HF_TOKEN if it is private"),
        (200..=399 | 404, _) => Ok(response),
        (status @ (408 | 429 | 500..), _) => {
            let reset = || header(&response, "RateLimit")?.rsplit_once("t=").map(|it| it.1);
            let wait = header(&response, "Retry-After").or_else(reset).and_then(|it| it.trim().parse().ok());
            bail!(Passing { cause: format!("the hub answers {status} for {name}"), wait })
        }
        (status, _) => bail!("the hub answers {status} for {name}; check the name and HF_ENDPOINT"),
    }
}

/// Tries again after a [`Passing`] failure. The tries start afresh whenever `progress` has grown.
pub fn patiently<T>(progress: impl Fn() -> u64, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (mut waits, mut furthest) = (WAITS.iter(), progress());
    loop {
        let passing = match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => error.downcast::<Passing>()?,
        };
        if progress() > furthest {
            (waits, furthest) = (WAITS.iter(), progress());
        }
        let wait = waits.next().map(|&usual| passing.wait.unwrap_or(usual)).filter(|&wait| wait <= LONGEST_WAIT);
        let wait = wait.with_context(|| format!("{passing}; try again later, when any download will resume"))?;
        note!("{passing}; trying again in {wait} s");
        std::thread::sleep(Duration::from_secs(wait));
    }
}
