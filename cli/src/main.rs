//! The `accl` command: arguments and printing. See `docs/commands.md`.

mod agent_args;
mod arrays;
mod call_args;
mod cluster_args;
mod commands;
mod destination;
#[cfg(test)]
mod examples;
mod failure;
mod launch;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

use crate::failure::Failure;

/// CPU ranks for ACCL, the collective library for FPGAs.
#[derive(Parser)]
#[command(name = "accl", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

const AFTER_HELP: &str = "\
Example:
  accl run -n 4 -- accl call barrier

Exit status: 0 done; 1 failed while running; 2 refused before anything was sent.
Set ACCL_LOG to info, debug or trace to see more than warnings.";

fn main() -> ExitCode {
    let command = Cli::parse().command;
    match start_logging().and_then(|()| command.run()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

/// Sends warnings to standard error, and whatever else `ACCL_LOG` selects.
fn start_logging() -> Result<(), Failure> {
    let setting = std::env::var("ACCL_LOG").unwrap_or_default();
    let mut filter = Targets::new();
    if !setting.is_empty() {
        filter = setting.parse().map_err(|error| Failure::refused(format!("ACCL_LOG={setting}: {error}")))?;
    }
    let level = filter.default_level().unwrap_or(LevelFilter::WARN);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(io::stderr)
        .with_span_events(FmtSpan::CLOSE)
        .with_target(level > LevelFilter::WARN);
    tracing_subscriber::registry().with(lines).with(filter.with_default(level)).init();
    Ok(())
}
