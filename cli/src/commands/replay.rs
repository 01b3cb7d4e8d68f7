//! `accl replay`: a CPU rank against recordings, in memory.

use std::io::{self, Write};
use std::path::PathBuf;

use accl_interop::replay::{Verdict, replay};
use accl_interop::trace::{self, Trace, TraceError};

use crate::failure::Failure;

/// Take each rank of each trace in turn, and compare messages and outputs
///
/// A trace of an upstream fault passes if a CPU rank refuses its call, and is skipped if no single
/// call reveals the fault.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  accl replay interop-tests/traces interop-tests/traces/upstream-faults")]
pub struct Args {
    /// Trace files, or folders whose .json files are traces. Subfolders are not searched
    #[arg(value_name = "TRACE_OR_FOLDER", required = true)]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    match print(&mut io::stdout().lock(), &args.paths).map_err(Failure::output)? {
        0 => Ok(()),
        _ => Err(Failure::Reported(1)),
    }
}

/// Returns how many traces failed.
fn print(out: &mut impl Write, paths: &[PathBuf]) -> io::Result<usize> {
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    let files = paths.iter().flat_map(|path| match trace::files(path) {
        Ok(files) => files.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    for file in files {
        let (path, verdict) =
            match file.and_then(|path| Trace::load(&path).map(|trace| (path, replay(&trace)))) {
                Ok(replayed) => replayed,
                Err(TraceError { path, reason }) => (path, Verdict::Failed(vec![reason])),
            };
        match verdict {
            Verdict::Matched | Verdict::Refused(_) => passed += 1,
            Verdict::Skipped => skipped += 1,
            Verdict::Failed(reasons) => {
                failed += 1;
                let more = match reasons.len() {
                    1 => String::new(),
                    roles => format!(" ({roles} roles fail)"),
                };
                // A file's name and text may hold anything, and a failure is one line.
                let line = format!("{}: {}{more}", path.display(), reasons[0]);
                writeln!(out, "FAILED {}", line.replace(char::is_control, " "))?;
            }
        }
    }
    let skipped = if skipped > 0 { format!(", {skipped} skipped") } else { String::new() };
    writeln!(out, "{passed} passed, {failed} failed{skipped}")?;
    Ok(failed)
}
