//! `accl diagnose`: what the ranks' records say of a job.

use std::io::{self, Write};
use std::path::PathBuf;

use accl_interop::records::Job;
use accl_protocol::words::Ranks;

use crate::destination::{Destination, distinct};
use crate::failure::Failure;

/// Merge the ranks' records, and name the rank that is late or made a different call
///
/// A rank writes its record when a call times out or meets a mismatch, and on SIGUSR1. With
/// ACCL_TIMELINE=FOLDER it keeps a long one with exact times, and also writes that when it closes.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Records, or folders of which the newest job's are read [default: ACCL_RECORDS, or the temporary folder]
    #[arg(value_name = "RECORD_OR_FOLDER")]
    paths: Vec<PathBuf>,
    /// Also write the calls and messages as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

const EXAMPLES: &str = "\
Examples:
  accl diagnose
  accl diagnose records --timeline timeline.json";

pub fn run(Args { mut paths, timeline }: Args) -> Result<(), Failure> {
    if paths.is_empty() {
        paths.push(accl_peer::record::folder());
    }
    for (path, timeline) in paths.iter().filter_map(|path| Some((path, timeline.as_ref()?))) {
        distinct([path, timeline]).map_err(Failure::refused)?;
    }
    let destination = timeline.as_deref().map(Destination::open).transpose().map_err(Failure::refused)?;
    let job = Job::load(&paths).map_err(Failure::refused)?;
    let mut lines = summary(&job);
    if let Some(destination) = destination {
        let (path, mut arrows) = (destination.path().display().to_string(), 0);
        destination
            .write(|file| job.write_timeline(file).map(|count| arrows = count))
            .map_err(Failure::failed)?;
        lines.push(format!("wrote {path}, with {arrows} messages matched"));
        if job.records().any(|record| !record.exact) {
            lines.push("its times are good to a few milliseconds; set ACCL_TIMELINE for exact ones".into());
        } else if job.records().any(|record| record.forgotten > 0) {
            lines.push(
                "it starts late, since the ranks had forgotten their earliest calls or messages".into(),
            );
        }
    }
    // A record's text may hold anything.
    let text = lines.join("\n").replace(|letter: char| letter.is_control() && letter != '\n', " ");
    writeln!(io::stdout(), "{text}").map_err(Failure::output)
}

fn summary(job: &Job) -> Vec<String> {
    let (first, ranks) = (job.first(), job.records().map(|record| record.rank).collect::<Vec<_>>());
    let others = match job.passed_over {
        0 => String::new(),
        count => format!("; other jobs passed over: {count}"),
    };
    let mut lines = vec![format!(
        "job {} of {} ranks, with the records of {}{others}",
        first.job,
        first.size,
        Ranks(&ranks)
    )];
    let findings = job.findings();
    lines.extend(findings.iter().map(ToString::to_string));
    if let Some(failure) = job.first_failure() {
        lines.push(format!("the first failure: {failure}"));
    } else if findings.is_empty() {
        lines.push("no call is stuck, has failed, or differs between ranks".into());
    }
    lines
}
