//! Times a real coordinator over gRPC and TLS, with stand-in workers in this process.

use anyhow::Result;
use prefixlab_proto::{Access, Client};
use prefixlab_tests::Project;
use prefixlab_tests::stand_in::{self, StandIn, hello, independent};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const WORKERS: usize = 64;
const JOB_LENGTH: Duration = Duration::from_millis(200);
const JOBS_EACH: usize = 50;
const EMPTY_JOBS: usize = 100_000;

#[tokio::main]
async fn main() -> Result<()> {
    println!("| coordinator, {WORKERS} stand-in workers | |\n|---|--:|");
    busy_share().await?;
    throughput().await
}

async fn config(access: &Access) -> Result<Vec<StandIn>> {
    let mut workers = Vec::new();
    for index in 0..WORKERS {
        workers.push(StandIn::join(access, hello(&format!("w{index}"))).await?);
    }
    Ok(workers)
}

/// From the first assignment to the last result.
async fn busy_share() -> Result<()> {
    let project = Project::default();
    let _server = project.serve("");
    let (client, spells) = (Client::connect(&project.access()).await?, Arc::new(Mutex::new(Vec::new())));
    for mut worker in config(&project.access()).await? {
        let spells = spells.clone();
        tokio::spawn(async move {
            while let Ok(assignment) = worker.assignment().await {
                let started = Instant::now();
                tokio::time::sleep(JOB_LENGTH).await;
                spells.lock().unwrap().push(started..Instant::now());
                worker.finish(assignment.attempt);
            }
        });
    }
    stand_in::submit(&client, "busy", independent(WORKERS * JOBS_EACH)).await?;
    tokio::time::sleep(JOB_LENGTH * JOBS_EACH as u32).await;
    stand_in::ended(&client).await?;
    let spells = spells.lock().unwrap();
    let whole =
        spells.iter().map(|spell| spell.end).max().unwrap() - spells.iter().map(|spell| spell.start).min().unwrap();
    let busy: Duration = spells.iter().map(|spell| spell.end - spell.start).sum();
    println!(
        "| busy share on {JOB_LENGTH:?} jobs | {:.1}% |",
        100.0 * busy.as_secs_f64() / whole.as_secs_f64() / WORKERS as f64
    );
    Ok(())
}

async fn throughput() -> Result<()> {
    let project = Project::default();
    let server = project.serve("");
    let client = Client::connect(&project.access()).await?;
    config(&project.access()).await?.into_iter().for_each(|worker| drop(tokio::spawn(worker.work(Duration::ZERO))));
    let submitted = Instant::now();
    stand_in::submit(&client, "empty", independent(EMPTY_JOBS)).await?;
    let (started, mut slowest) = (Instant::now(), Duration::ZERO);
    loop {
        let asked = Instant::now();
        let has_ended = stand_in::status(&client).await?.sweeps[0].ended;
        slowest = slowest.max(asked.elapsed());
        if has_ended {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let rate = EMPTY_JOBS as f64 / started.elapsed().as_secs_f64();
    assert_eq!(project.value("SELECT count(*) FROM timings WHERE state = 'finished'"), EMPTY_JOBS);
    println!("| submitting {EMPTY_JOBS} jobs | {:.1} s |", (started - submitted).as_secs_f64());
    println!("| empty jobs finished and stored | {rate:.0} a second |");
    println!("| slowest `status` meanwhile | {} ms |", slowest.as_millis());
    println!("| peak memory | {} MB |", server.peak_memory_bytes() / 1_000_000);
    Ok(())
}
