//! The `prefixlab` command. Results go to standard output, and everything else to standard error.

mod arguments;
mod doctor;
mod dry_run;
mod explain;
mod export;
mod files;
mod init;
mod monitor;
mod output;
mod predict;
mod prepare;
mod progress;
mod run;
mod serve;
mod signals;
mod slurm;
mod stored;
mod supervisor;
mod tables;
mod trained;
mod worker_config;

use anyhow::Result;
use arguments::{Arguments, Command};
use clap::{CommandFactory, Parser};
use prefixlab_core::note;
use prefixlab_report::{format, selection::Selection};
use std::process::ExitCode;

/// How a command ended, if it did not end on bad input.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done,
    JobFailed,
    Signalled(u8),
}

const BAD_INPUT: u8 = 2;

#[tokio::main]
async fn main() -> ExitCode {
    prefixlab_core::log::start();
    match execute(Arguments::parse()).await {
        Ok(Ending::Done) => ExitCode::SUCCESS,
        Ok(Ending::JobFailed) => ExitCode::FAILURE,
        Ok(Ending::Signalled(signal)) => ExitCode::from(128 + signal),
        // A reader such as `head` has seen enough.
        Err(error) if error.downcast_ref::<output::Unread>().is_some() => ExitCode::SUCCESS,
        Err(error) => {
            note!("error: {}", format::harmless(&prefixlab_proto::describe(&error), &['\n']));
            ExitCode::from(BAD_INPUT)
        }
    }
}

async fn execute(arguments: Arguments) -> Result<Ending> {
    let place = arguments.place();
    match arguments.command {
        Command::Run(options) => return run::run(&place, options).await,
        Command::Submit(options) => return run::submit(&place, options).await,
        Command::Retry { sweep, wait } => return run::retry(&place, sweep, wait).await,
        Command::Worker(options) => return serve::worker(&place, options).await,
        Command::Serve(options) => serve::serve(&place, options).await?,
        Command::Slurm(options) => return serve::slurm(&place, options).await,
        Command::Status { sweep, watch, format } => {
            monitor::status(&place, &sweep.unwrap_or_default(), watch, format).await?
        }
        Command::Logs { sweep, job, follow } => {
            monitor::logs(&place, &sweep.unwrap_or_default(), &job.unwrap_or_default(), follow).await?
        }
        Command::Cancel { sweep, job } => monitor::cancel(&place, sweep, job.unwrap_or_default()).await?,
        Command::Gc { dry_run, earlier_revisions } => monitor::gc(&place, dry_run, earlier_revisions).await?,
        Command::Results(options) => tables::results(&place, options).await?,
        Command::Cost(options) => tables::cost(&place, options).await?,
        Command::Report { chosen, out } => files::report(&chosen.selection(&place).await?, &out).await?,
        Command::Explain(options) => return explain::explain(&place, options).await,
        Command::Export { chosen, bundle: Some(folder), no_text, .. } => {
            export::bundle(&chosen.selection(&place).await?, &folder, !no_text).await?
        }
        Command::Export { chosen, out, .. } => export::adapters(&chosen.selection(&place).await?, &out).await?,
        Command::Predict(options) => predict::predict(&place, options).await?,
        Command::Init(options) => tokio::task::block_in_place(|| init::init(options))?,
        Command::Doctor(options) => {
            let is_well = tokio::task::block_in_place(|| doctor::doctor(&place, &options))?;
            return Ok(if is_well { Ending::Done } else { Ending::JobFailed });
        }
        Command::Schema => output::say(&format!("{:#}", prefixlab_sweep::sweep::schema::schema()))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "prefixlab", &mut script);
            output::say(&String::from_utf8(script)?)?
        }
        Command::Candidates { sweep, job } => {
            let selection = Selection::of(&place, &sweep).checked().await?;
            output::say(&prefixlab_report::attacks::candidates(&selection, &job.unwrap_or_default()).await?.join("\n"))?
        }
        Command::Query { sql, format } => output::print(place.query(&sql, &[]).await?, format)?,
    }
    Ok(Ending::Done)
}
