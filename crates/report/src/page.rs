//! The live page of a running coordinator. It only reads.

use crate::document::Report;
use crate::figures::{accuracy, curves};
use crate::grid::Grid;
use crate::progress::{self, Pace};
use crate::score::Metric;
use crate::selection::{AXES, Selection};
use crate::sheet::Sheet;
use crate::{attacks, html, warnings};
use anyhow::{Context, Result};
use axum::extract::{Query, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::{Router, routing::get};
use itertools::Itertools;
use maud::{Markup, html};
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::digest::Digest;
use prefixlab_proto::job_status::State as JobState;
use prefixlab_proto::{LabStatus, SweepStatus};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

const EXAMPLES: usize = 50;
const MOST_FAILURES: usize = 10;
const LOG_LINES: usize = 30;
const MOST_JOBS: usize = 12;
/// Past these, a grid has its table alone.
const MOST_FIGURES: usize = 12;

type Parameters = Query<HashMap<String, String>>;

struct Page {
    place: LabLocation,
    /// Made from the lab's token, which it does not give away. It travels in plain HTTP, and can only read.
    key: String,
    token: String,
    nonce: String,
    paces: Mutex<HashMap<(String, u32), Pace>>,
}

/// Serves until the process ends. Returns where it listens, and the path that opens it.
pub async fn start(place: LabLocation, token: &str, listen: &str) -> Result<(SocketAddr, String)> {
    let listener = TcpListener::bind(listen).await;
    let listener =
        listener.with_context(|| format!("cannot serve the page on {listen}; give a free HOST:PORT with --page"))?;
    let key = format!("{:.32}", Digest::of(format!("page {token}").as_bytes()).to_string());
    let (address, path) = (listener.local_addr()?, format!("/?token={key}"));
    let nonce = format!("{:032x}", rand::random::<u128>());
    let page = Arc::new(Page { place, key, token: token.into(), nonce, paces: Mutex::default() });
    let router = Router::new()
        .route(
            "/",
            get(|State(page): State<Arc<Page>>, query: Parameters| async move { answer(page.overview(&query).await) }),
        )
        .route(
            "/examples",
            get(|State(page): State<Arc<Page>>, query: Parameters| async move { answer(page.examples(&query).await) }),
        )
        .route(
            "/report",
            get(|State(page): State<Arc<Page>>, query: Parameters| async move { answer(page.report(&query).await) }),
        )
        .layer(middleware::from_fn_with_state(page.clone(), admit))
        .with_state(page);
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok((address, path))
}

/// There is no cookie, which a browser would also send to every other port of this host.
async fn admit(State(page): State<Arc<Page>>, Query(query): Parameters, request: Request, next: Next) -> Response {
    let bearer =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let given = query.get("token").map(String::as_str).or(bearer).unwrap_or("").as_bytes();
    if !bool::from(given.ct_eq(page.key.as_bytes()) | given.ct_eq(page.token.as_bytes())) {
        let remedy =
            "The token is wrong or missing. Open the address that `prefixlab run` or `prefixlab serve` printed.";
        return (StatusCode::UNAUTHORIZED, remedy).into_response();
    }
    ([(header::CACHE_CONTROL, "no-store"), (header::X_FRAME_OPTIONS, "DENY")], next.run(request).await).into_response()
}

fn answer(page: Result<String>) -> Response {
    match page {
        Ok(page) => Html(page).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, prefixlab_proto::describe(&error)).into_response(),
    }
}

impl Page {
    fn selection(&self, query: &HashMap<String, String>) -> Selection<'_> {
        let filters = AXES.into_iter().filter_map(|axis| Some((axis, vec![query.get(axis)?.clone()])));
        Selection {
            filters: filters.collect(),
            ..Selection::of(&self.place, query.get("sweep").map_or("", String::as_str))
        }
    }

    fn link(&self, path: &str, sweep: &str) -> String {
        let sweep = Some(("sweep", sweep)).filter(|_| !sweep.is_empty());
        let query = serde_urlencoded::to_string([("token", self.key.as_str())].into_iter().chain(sweep).collect_vec());
        format!("{path}?{}", query.unwrap_or_default())
    }

    async fn overview(&self, query: &HashMap<String, String>) -> Result<String> {
        let selection = self.selection(query);
        let (status, grids, evaluations, warnings) = tokio::try_join!(
            self.place.status(&selection.sweep),
            Grid::all(&selection),
            curves::evaluations(&selection),
            warnings::of(&selection)
        )?;
        let (mut results, mut training) = (Vec::new(), Vec::new());
        for (place, grid) in grids.iter().enumerate() {
            results.push(html::sheet(&grid.sheet(Metric::Accuracy), Some(&self.link("/examples", ""))));
            if place < MOST_FIGURES {
                results.extend(accuracy::bars(grid)?.map(|figure| html::figure(&figure, None)));
                training.extend(
                    curves::curves(grid, &evaluations)?
                        .map(|figure| html! { h3 { (grid.name()) } (html::figure(&figure, None)) }),
                );
            }
        }
        let failures = self.failures(&status).await?;
        let body = html! {
            p #stale hidden { "The coordinator does not answer, so this is not up to date. Once a run has ended, " code { "prefixlab report" } " writes its results." }
            h1 { a href=(self.link("/", "")) { "prefixlab" } }
            section #progress {
                @for sweep in status.sweeps.iter().filter(|sweep| !progress::is_ended_explain(sweep)) { (self.progress(sweep)) }
                @if status.sweeps.is_empty() { p { "No sweep yet. Hand one over with " code { "prefixlab submit sweep.toml" } "." } }
            }
            section #failures { @if !failures.is_empty() { h2 { "Failures" } @for failure in failures { (failure) } } }
            section #workers {
                h2 { "Workers" }
                (html::sheet(&progress::workers(&status.workers), None))
                @if status.workers.is_empty() { p { "None is connected. Start one with " code { "prefixlab worker --access access.toml" } "." } }
            }
            section #results {
                @if !results.is_empty() {
                    h2 { "Results" }
                    (html::warnings(&warnings))
                    p.note { "A number leads to the rows behind it." }
                    @for part in results { (part) }
                }
            }
            section #training { @if !training.is_empty() { h2 { "Training" } @for part in training { (part) } } }
        };
        Ok(html::shell("prefixlab", body, Some((&self.nonce, include_str!("live.js")))))
    }

    fn progress(&self, sweep: &SweepStatus) -> Markup {
        let time_left = self
            .paces
            .lock()
            .map(|mut paces| paces.entry((sweep.sweep.clone(), sweep.revision)).or_default().time_left(sweep));
        let active = sweep.jobs.iter().filter(|job| [JobState::Running, JobState::Ready].contains(&job.state()));
        let rows = active.take(MOST_JOBS).map(|job| {
            [job.job.clone(), progress::state_name(job), format!("{:.0}%", 100.0 * job.progress), job.detail.clone()]
                .map(Into::into)
                .into()
        });
        html! {
            h2 { a href=(self.link("/", &sweep.sweep)) { (sweep.sweep) } "@" (sweep.revision) }
            progress value=(progress::share_done(sweep)) {}
            p {
                (progress::counts(sweep)) @if !sweep.ended { "; " (time_left.unwrap_or_default()) } ". "
                a href=(self.link("/report", &sweep.sweep)) { "Full report" }
            }
            (html::sheet(&Sheet { rows: rows.collect(), ..Sheet::new(["job", "state", "done", ""]) }, None))
        }
    }

    async fn failures(&self, status: &LabStatus) -> Result<Vec<Markup>> {
        let jobs = status
            .sweeps
            .iter()
            .filter(|sweep| !progress::is_ended_explain(sweep))
            .flat_map(|sweep| sweep.jobs.iter().map(move |job| (sweep, job)));
        let mut failures = Vec::new();
        for (sweep, job) in jobs.filter(|(_, job)| job.state() == JobState::Failed).take(MOST_FAILURES).collect_vec() {
            let sql = format!(
                "SELECT substr(at, 12, 8) || ' ' || text FROM logs WHERE sweep = ?1 AND job = ?3 AND state <> 'finished'
                 ORDER BY line DESC LIMIT {LOG_LINES}"
            );
            let log = Selection::of(&self.place, &sweep.sweep).with_parameter(&job.job).column(&sql).await?;
            failures.push(html! {
                div.failure { strong { (job.job) } p { (job.detail) } pre { (log.iter().rev().join("\n")) } }
            });
        }
        Ok(failures)
    }

    async fn examples(&self, query: &HashMap<String, String>) -> Result<String> {
        let selection = self.selection(query);
        let kinds = [
            ("Wrong under attack, and right when clean", "status = 'success' AND predicted <> label"),
            ("Won back by the defence", "status = 'success' AND predicted = label"),
            ("Wrong, though no attack succeeded", "status IS NOT 'success' AND predicted <> label"),
        ];
        let mut sheets = Vec::new();
        for (title, condition) in kinds {
            let rows = attacks::some_rows(&selection, condition, EXAMPLES).await?;
            let shown = attacks::examples(rows).without_columns(&["prefix", "attack", "defence", "variant"]);
            sheets.push(Sheet { title: title.into(), ..shown });
        }
        let title = ["model", "task", "prefix", "defence", "attack", "variant"]
            .iter()
            .filter_map(|key| query.get(*key))
            .filter(|it| !it.is_empty())
            .join(", ");
        let body = html! {
            p { a href=(self.link("/", "")) { "← All results" } }
            h1 { (title) }
            p.note { "Up to " (EXAMPLES) " rows of each kind for each seed, drawn at random." }
            @for sheet in &sheets { (html::sheet(sheet, None)) }
            @if sheets.iter().all(|sheet| sheet.rows.is_empty()) { p { "No row here is wrong." } }
        };
        Ok(html::shell(&title, body, None))
    }

    async fn report(&self, query: &HashMap<String, String>) -> Result<String> {
        Ok(Report::of(&self.selection(query), false).await?.html)
    }
}
