//! The report: one HTML file with every table and figure of a sweep, and what it takes to repeat it.

use crate::figures::{Figure, accuracy, curves, timeline, trade_offs};
use crate::format::slug;
use crate::grid::Grid;
use crate::grouped;
use crate::lists;
use crate::score::Metric;
use crate::selection::Selection;
use crate::sheet::Sheet;
use crate::{attacks, controls, cost, explanations, html, warnings};
use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};
use std::collections::BTreeMap;

const EXAMPLES_PER_ATTACK: usize = 2;
const MOST_EXAMPLES: usize = 16;
const MOST_EXPLANATIONS: usize = 3;
/// A longer table is for `results`, not for reading through.
const MOST_ROWS: usize = 200;

#[derive(Default)]
pub struct Report {
    pub html: String,
    /// Each figure's SVG, by the name of its file.
    pub files: BTreeMap<String, String>,
    links_to_files: bool,
}

impl Report {
    /// With `links_to_files`, it expects [`Report::files`] to stand beside it.
    pub async fn of(selection: &Selection<'_>, links_to_files: bool) -> Result<Report> {
        let mut report = Report { links_to_files, ..Report::default() };
        let grids = Grid::all(selection).await?;
        let mut sweeps = Vec::new();
        for grids in grouped(&grids, |grid| &grid.sweep) {
            let own = Selection { sweep: format!("{}@{}", grids[0].sweep, grids[0].revision), ..selection.clone() };
            sweeps.push(report.sweep(&own, &grids).await?);
        }
        let title = grids.iter().map(|grid| grid.sweep.as_str()).unique().chain(["prefixlab report"]).join(" · ");
        let body = html! {
            @if sweeps.is_empty() { h1 { "No results yet" } p { "Run a sweep with " code { "prefixlab run sweep.toml" } "." } }
            @for sweep in sweeps { (sweep) }
        };
        Ok(Report { html: html::shell(&title, body, None), ..report })
    }

    async fn sweep(&mut self, selection: &Selection<'_>, grids: &[&Grid]) -> Result<Markup> {
        let evaluations = curves::evaluations(selection).await?;
        let (mut accuracy, mut training, mut steps) = (Vec::new(), Vec::new(), Vec::new());
        for grid in grids {
            let heading = html! { @if grids.len() > 1 { h3 { (grid.model) ", " (grid.task) } } };
            accuracy.push(
                html! { (html::sheet(&grid.sheet(Metric::Accuracy), None)) (self.figures(accuracy::bars(grid)?)) },
            );
            let figures = [curves::curves(grid, &evaluations)?, trade_offs::robustness_by_cost(selection, grid).await?];
            training.extend(
                figures
                    .iter()
                    .any(Option::is_some)
                    .then(|| html! { (heading) (self.figures(figures.into_iter().flatten())) }),
            );
            let figures = trade_offs::step_sizes(selection, grid).await?;
            steps.extend((!figures.is_empty()).then(|| html! { (heading) (self.figures(figures)) }));
        }
        let by_class = lists::classes(selection).await?;
        let details = html! {
            details { summary { "Macro-F1, and each class" }
                @for grid in grids { (html::sheet(&grid.sheet(Metric::MacroF1), None)) }
                (sheets([by_class]))
            }
        };
        let costs = sheets([cost::training(selection, None).await?, cost::defences(selection).await?]);
        let mut successes = attacks::successes(selection, EXAMPLES_PER_ATTACK).await?;
        successes.rows.truncate(MOST_EXAMPLES);
        let measures = [
            attacks::measures(selection).await?,
            attacks::triggers(selection).await?,
            attacks::rejections(selection).await?,
        ];
        let mut inside = Vec::new();
        for found in explanations::of_sweep(selection, MOST_EXPLANATIONS).await? {
            inside.push(html! { (html::sheet(&found.sheet(), None)) (self.figures(found.figures()?)) });
        }
        let parts = [
            ("Accuracy", [accuracy, vec![details]].concat()),
            ("Cost", [vec![costs], training].concat()),
            ("The defence's step size", steps),
            ("What the controls show", vec![sheets([controls::sheet(selection).await?])]),
            (
                "Attacks",
                vec![
                    sheets(measures),
                    sheets([attacks::examples(successes).without_columns(&["defence", "queries", "confidence"])]),
                ],
            ),
            ("Inside the model", inside),
            ("Jobs", vec![self.figures(timeline::timeline(selection).await?)]),
            ("To repeat this run", vec![to_repeat(selection).await?]),
        ];
        let parts = parts.iter().filter(|(_, blocks)| blocks.iter().any(|block| !block.0.is_empty())).collect_vec();
        let anchor = |title: &str| slug(&format!("{} {title}", selection.sweep));
        Ok(html! {
            h1 { (grids[0].sweep) }
            p.note { "Revision " (grids[0].revision) }
            nav { @for (title, _) in &parts { a href={ "#" (anchor(title)) } { (title) } " " } }
            (html::warnings(&warnings::of(selection).await?))
            @for (title, blocks) in &parts { h2 id=(anchor(title)) { (title) } @for block in blocks { (block) } }
        })
    }

    fn figures(&mut self, figures: impl IntoIterator<Item = Figure>) -> Markup {
        let figures = figures.into_iter().map(|figure| {
            let stem = slug(&figure.name);
            let mut names =
                (1..).map(|count| if count == 1 { format!("{stem}.svg") } else { format!("{stem}-{count}.svg") });
            let file = names.find(|name| !self.files.contains_key(name)).unwrap_or_default();
            let markup = html::figure(&figure, self.links_to_files.then_some(&file));
            self.files.insert(file, figure.svg);
            markup
        });
        html! { @for figure in figures { (figure) } }
    }
}

fn sheets<const N: usize>(sheets: [Sheet; N]) -> Markup {
    let shortened = sheets.map(|mut sheet| {
        if sheet.rows.len() > MOST_ROWS {
            sheet.notes.push(format!("These are the first {MOST_ROWS} of {} rows.", sheet.rows.len()));
            sheet.rows.truncate(MOST_ROWS);
        }
        sheet
    });
    html! { @for sheet in &shortened { (html::sheet(sheet, None)) } }
}

async fn to_repeat(selection: &Selection<'_>) -> Result<Markup> {
    let files = selection.table("SELECT kind, name, hash AS 'BLAKE3' FROM provenance WHERE IN_SWEEP").await?;
    let sql = "
        SELECT device, threads, precision, software AS versions, count(DISTINCT key) AS shards,
            substr(min(started_at), 1, 10) AS 'first day', substr(max(started_at), 1, 10) AS 'last day'
        FROM all_timings WHERE IN_SWEEP AND state = 'finished' GROUP BY 1, 2, 3, 4";
    let devices = selection.table(sql).await?;
    let source = selection.column("SELECT source FROM sweeps WHERE IN_SWEEP").await?;
    Ok(html! {
        h3 { "The sweep file" }
        pre { (source.concat()) }
        (sheets([Sheet { title: "Files".into(), ..files.into() }, Sheet { title: "Devices and versions".into(), ..devices.into() }]))
        p.note { "Written by prefixlab " (env!("CARGO_PKG_VERSION")) "." }
    })
}
