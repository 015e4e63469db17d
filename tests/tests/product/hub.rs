//! Models and data sets from a stand-in for the hub that misbehaves.

use super::QUICK;
use prefixlab_tests::Project;
use prefixlab_tests::http::{Request, Service};
use sha2::{Digest, Sha256};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const FOLDER: &str = "hub/hub/models--a--b";
const FETCH: &str = "run s.toml --fetch-only";
const WEIGHTS: &str = "model.safetensors";

type Answer = (String, Vec<u8>);

/// A project whose model is on a hub. `misbehave` may replace the answer to each GET of the weights, which it counts from 0.
fn with_hub(misbehave: impl Fn(usize, &[u8]) -> Option<Answer> + Send + 'static) -> (Project, Service) {
    let mut project = Project::default();
    project.sweep(QUICK);
    project.edit("s.toml", "'model'", "'a/b'");
    let (model, gets) = (project.path("model"), AtomicUsize::new(0));
    let hub = Service::start(move |request| {
        let name = request.line.rsplit('/').next().unwrap();
        // The branch moves on as soon as its first file has been asked for.
        let commit = if request.line.contains("/main/") && name != "config.json" { &"f".repeat(40) } else { COMMIT };
        let Ok(bytes) = std::fs::read(model.join(name)) else {
            return (format!("404 No\r\nX-Error-Code: EntryNotFound\r\nX-Repo-Commit: {commit}"), Vec::new());
        };
        let is_watched = request.line.starts_with("GET") && name == WEIGHTS;
        let instead = is_watched.then(|| misbehave(gets.fetch_add(1, Ordering::Relaxed), &bytes)).flatten();
        instead.unwrap_or_else(|| match range_start(request) {
            Some(start) => ("206 Partial Content".into(), bytes[start..].into()),
            None => (
                format!("200 OK\r\nETag: \"{}\"\r\nX-Repo-Commit: {commit}", hex::encode(Sha256::digest(&bytes))),
                bytes,
            ),
        })
    });
    project.variables = vec![("HF_HUB_OFFLINE", "0".into()), ("HF_ENDPOINT", hub.address.clone())];
    (project, hub)
}

fn range_start(request: &Request) -> Option<usize> {
    request.headers.lines().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok())
}

fn has_the_weights(project: &Project) -> bool {
    let read = |path: String| std::fs::read(project.path(path)).ok();
    read(format!("{FOLDER}/snapshots/{COMMIT}/{WEIGHTS}")) == read(format!("model/{WEIGHTS}"))
}

#[test]
fn an_error_page_never_enters_the_cache_and_a_bad_entry_heals() {
    let page = |status: &str| Some((status.into(), b"<html>".into()));
    let (mut project, _hub) = with_hub(move |count, bytes| match count {
        0 => page("403 Forbidden"),
        1 => page("200 OK"),
        2 => Some(("200 OK".into(), bytes.iter().rev().copied().collect())),
        _ => None,
    });
    for cause in ["the hub refuses a/b", "size and hash", "size and hash"] {
        assert!(project.expect(2, FETCH).err.contains(cause));
        assert!(!project.path(format!("{FOLDER}/snapshots/{COMMIT}/{WEIGHTS}")).exists());
    }
    project.expect(0, FETCH);
    assert!(has_the_weights(&project));

    project.write(&format!("{FOLDER}/snapshots/{COMMIT}/{WEIGHTS}"), "<html>");
    project.variables[0].1 = "1".into();
    assert!(project.expect(2, FETCH).err.contains("missing or damaged"));
    project.variables[0].1 = "0".into();
    project.expect(0, FETCH);
    assert!(has_the_weights(&project));
}

#[test]
fn a_download_waits_when_told_to_and_resumes_where_it_broke_off() {
    let (project, hub) = with_hub(|count, bytes| match count {
        0..3 => Some(("429 Too Many Requests\r\nRetry-After: 0".into(), b"slow down".into())),
        3 => Some((format!("200 OK\r\nContent-Length: {}", bytes.len()), bytes[..1000].into())),
        _ => None,
    });
    let said = project.expect(0, FETCH).err;
    assert!(
        said.contains("answers 429") && said.contains("trying again in 0 s") && has_the_weights(&project),
        "{said}"
    );
    assert_eq!(hub.heard().iter().filter_map(range_start).collect::<Vec<_>>(), [1000]);
}

#[test]
fn a_hub_that_stalls_is_given_up() {
    let hub = Service::start(|_| {
        std::thread::sleep(Duration::from_secs(600));
        Answer::default()
    });
    let (mut project, _) = with_hub(|_, _| None);
    project.variables.extend([("HF_ENDPOINT", hub.address.clone()), ("HF_HUB_ETAG_TIMEOUT", "1".into())]);
    assert!(project.expect(2, FETCH).err.contains("the hub cannot be reached"));
}

#[test]
fn files_are_of_one_commit_and_then_need_no_request_and_a_dry_run_fetches_no_weights() {
    let (mut project, hub) = with_hub(|_, _| None);
    project.variables.extend([("HOME", project.path("").display().to_string()), ("HF_HOME", "~/hub".into())]);
    project.expect(0, "run s.toml --dry-run");
    assert!(hub.heard().iter().all(|request| !request.line.contains(WEIGHTS)));
    project.expect(0, FETCH);
    assert!(has_the_weights(&project) && hub.heard()[1..].iter().all(|request| request.line.contains(COMMIT)));

    let asked = hub.heard().len();
    project.variables.extend([("SSL_CERT_FILE", "/dev/null".into()), ("SSL_CERT_DIR", "none".into())]);
    project.run();
    assert_eq!(hub.heard().len(), asked);
}

#[test]
fn a_second_download_waits_for_the_first() {
    let (project, _hub) = with_hub(|_, _| None);
    let etag = hex::encode(Sha256::digest(std::fs::read(project.path("model").join(WEIGHTS)).unwrap()));
    let name = format!("hub/hub/.locks/models--a--b/{etag}.lock");
    project.write(&name, "");
    let lock = std::fs::File::open(project.path(name)).unwrap();
    lock.lock().unwrap();
    let mut second = project.command(FETCH).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut said = std::io::BufRead::lines(std::io::BufReader::new(second.stderr.take().unwrap()));
    assert!(said.any(|line| line.unwrap().contains("waiting for another download")) && !has_the_weights(&project));
    lock.unlock().unwrap();
    assert!(second.wait().unwrap().success() && has_the_weights(&project));
}
