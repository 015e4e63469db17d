//! Times `results` and the live page on a large lab, which a stand-in worker fills through a real coordinator.

use anyhow::Result;
use itertools::{Itertools, iproduct};
use prefixlab_core::plan::{Cell, Description, Origin, Plan, Role, json};
use prefixlab_core::records::{Prediction, Records};
use prefixlab_proto::{CHUNK_BYTES, Client, from_worker::Message};
use prefixlab_tests::Project;
use prefixlab_tests::stand_in::{self, StandIn, hello, node};
use serde_json::json as value;
use std::time::Instant;

const ROWS: u32 = 1000;

#[tokio::main]
async fn main() -> Result<()> {
    let project = Project::default();
    let server = project.serve("");
    let (client, plan) = (Client::connect(&project.access()).await?, plan());
    stand_in::submit_plan(&client, &plan).await?;
    let (mut worker, report) = (StandIn::join(&project.access(), hello("w")).await?, json(&report()));
    for _ in &plan.nodes {
        let attempt = worker.assignment().await?.attempt;
        report.chunks(CHUNK_BYTES).for_each(|piece| worker.send(Message::Report(piece.into())));
        worker.finish(attempt);
    }
    stand_in::ended(&client).await?;
    let cells = plan.cells.len() as u32;
    assert_eq!(project.value("SELECT sum(rows) FROM results"), cells * ROWS);

    println!("| {cells} cells, {} predictions | |\n|---|--:|", cells * ROWS);
    let one_cell = "--task t0 --prefix p0 --attack a1";
    let commands = ["results", "results --format json", "results --metric macro-f1", "results --per-class", "cost"]
        .map(String::from);
    for command in commands
        .into_iter()
        .chain([format!("results --examples {one_cell}"), format!("results --compare robust none {one_cell}")])
    {
        let started = Instant::now();
        project.expect(0, &command);
        println!("| `{}` | {:.2} s |", command.replace(one_cell, "…"), started.elapsed().as_secs_f64());
    }
    let (page, browser) = (server.page(), reqwest::Client::builder().no_proxy().build()?);
    let examples = page.replace("/?", "/examples?task=t0&prefix=p0&attack=a1&defence=none&");
    for (name, address) in [("the page", page), ("a cell's examples on the page", examples)] {
        let started = Instant::now();
        browser.get(address).send().await?.error_for_status()?.bytes().await?;
        println!("| {name} | {:.2} s |", started.elapsed().as_secs_f64());
    }
    Ok(())
}

/// 5 tasks, 20 prefixes, 5 seeds, 2 defences and 10 columns.
fn plan() -> Plan {
    let settings = value!({ "task": { "template": "x".repeat(600) }, "defence": { "lr": 0.05 } });
    let cells =
        iproduct!(0..5, 0..20, 1..=5, ["none", "robust"], 0..10).map(|(task, prefix, seed, defence, attack)| {
            let job = |attack| format!("evaluate:m/t{task}/seed={seed}/p{prefix}/a{attack}/{defence}");
            Cell {
                job: job(attack),
                role: Role::Test,
                origin: Origin { model: "m".into(), task: format!("t{task}"), seed, prefix: format!("p{prefix}") },
                attack: if attack == 0 { "clean".into() } else { format!("a{attack}") },
                defence: defence.into(),
                description: Description { variant: String::new(), settings: settings.clone() },
                threat: prefixlab_core::plan::Threat::Static,
                reference: job(0),
                ..Cell::default()
            }
        });
    let cells = cells.collect_vec();
    Plan {
        sweep: "large".into(),
        nodes: cells.iter().map(|cell| node(&cell.job, &[])).collect(),
        cells,
        ..Plan::default()
    }
}

fn report() -> Records {
    let text = "a film that is neither as clever nor as moving as it believes itself to be , row";
    let predictions = (1..=ROWS).map(|row| Prediction {
        row,
        label: ["negative", "positive"][row as usize % 2].into(),
        predicted: ["negative", "positive", "positive"][row as usize % 3].into(),
        clean_text: format!("{text} {row}"),
        status: Some(prefixlab_core::rows::Status::Success),
        ..Prediction::default()
    });
    Records { predictions: predictions.collect(), ..Records::default() }
}
