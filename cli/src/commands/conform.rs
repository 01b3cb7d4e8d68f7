//! `accl conform`: the conformance suite.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use accl_interop::conform::{self, Case, CaseResult, Options, Report, Tally, Target, Verdict};
use accl_peer::cluster::values::duration;
use accl_peer::cluster::{Family, TransportKind};
use indicatif::{ProgressBar, ProgressStyle};

use crate::agent_args::AgentArgs;
use crate::cluster_args::Settings;
use crate::destination::{Destination, distinct};
use crate::failure::Failure;

/// Test ranks against the protocol in spec/
///
/// It tests this library's own ranks, unless --emulator or --cluster names another target. A case
/// passes, fails, is unsupported by the target, or is a known fault of upstream's firmware. Only a
/// failure makes the exit status 1.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  accl conform --transport udp\n  \
    accl conform allreduce --emulator ./cclo_emu --ranks 2,3 --junit report.xml\n  \
    accl conform --cluster cluster.toml --agent 0=198.51.100.10:7000")]
pub struct Args {
    /// Run the cases whose id has these whole words, such as C9, bcast-eager or test_barrier [default: all]
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Leave out the cases that this filter selects
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// Run only the cases with these numbers of ranks
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    ranks: Vec<usize>,
    /// Print the cases, and run none
    #[arg(long)]
    list: bool,
    /// Start this cclo_emu for the FPGA ranks, on all three back ends unless --transport names one
    #[arg(long, value_name = "PATH", conflicts_with = "cluster")]
    emulator: Option<PathBuf>,
    /// Test the ranks of this cluster file
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    #[command(flatten)]
    agents: AgentArgs,
    /// How long one case may take
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "20s")]
    deadline: Duration,
    /// How long the ranks may take to start
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "3m")]
    start_timeout: Duration,
    /// How many networks run at once
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64), default_value = "4")]
    jobs: u8,
    /// Print every case, and not only those that fail
    #[arg(short, long)]
    verbose: bool,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a trace of each case that the trace format can hold
    #[arg(long, value_name = "DIR")]
    record: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

/// Writes a report in one format.
type Format = fn(&Report, &mut dyn Write) -> io::Result<()>;

pub fn run(args: Args) -> Result<(), Failure> {
    let cases = args.cases()?;
    if args.list {
        for case in &cases {
            print(format_args!(
                "{}{}",
                case.id,
                case.upstream.map(|test| format!("\t{test}")).unwrap_or_default()
            ));
        }
        return Ok(());
    }
    let target = args.target()?;
    let formats: [(_, Format); 2] = [(&args.junit, Report::write_junit), (&args.json, Report::write_json)];
    distinct(formats.iter().flat_map(|(path, _)| *path)).map_err(Failure::refused)?;
    let files =
        formats.into_iter().filter_map(|(path, format)| Some((Destination::open(path.as_ref()?), format)));
    let files = files
        .map(|(file, format)| Ok((file?, format)))
        .collect::<io::Result<Vec<_>>>()
        .map_err(Failure::refused)?;
    if let Some(folder) = &args.record {
        std::fs::create_dir_all(folder)
            .map_err(|error| Failure::refused(format!("{}: {error}", folder.display())))?;
    }

    let style =
        ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed} {wide_msg}").map_err(Failure::failed)?;
    let bar = ProgressBar::new((cases.len() * target.transports().len()) as u64).with_style(style);
    bar.set_message("starting the ranks");
    let Args { deadline, start_timeout, jobs, verbose, record, .. } = args;
    let options = Options { deadline, start_timeout, jobs: jobs.into(), record };
    let report = conform::run(&target, &cases, &options, &|result| {
        bar.set_message(result.id.clone());
        bar.inc(1);
        if verbose || matches!(result.verdict, Verdict::Fail(_)) {
            bar.suspend(|| print_case(result));
        }
    });
    bar.finish_and_clear();
    let report = report?;
    if !verbose && report.tally.unsupported + report.tally.known_fault > 0 {
        eprintln!("Some cases did not run. --verbose gives the reason for each.");
    }
    print_summary(&report, &options);
    for (file, format) in files {
        file.write(|to| format(&report, to)).map_err(Failure::failed)?;
    }
    if report.tally.fail > 0 { Err(Failure::Reported(1)) } else { Ok(()) }
}

impl Args {
    fn cases(&self) -> Result<Vec<Case>, Failure> {
        let mut cases = conform::cases();
        let mut filters = self.filters.iter().chain(&self.skip);
        if let Some(filter) = filters.find(|filter| !cases.iter().any(|case| case.matches(filter))) {
            return Err(Failure::refused(format!(
                "no case matches `{filter}`; `accl conform --list` prints them all"
            )));
        }
        cases.retain(|case| {
            let any = |filters: &[String]| filters.iter().any(|filter| case.matches(filter));
            (self.filters.is_empty() || any(&self.filters))
                && !any(&self.skip)
                && (self.ranks.is_empty() || self.ranks.contains(&case.ranks()))
        });
        if cases.is_empty() {
            Err(Failure::refused("the filters and --ranks leave no case"))
        } else {
            Ok(cases)
        }
    }

    fn target(&self) -> Result<Target, Failure> {
        use TransportKind::{EmulatorRdma, EmulatorTcp, EmulatorUdp, Tcp};
        let (agents, Settings { transport, schedule, .. }) = (self.agents.by_rank()?, &self.settings);
        let family = schedule.unwrap_or(Family::Firmware);
        if let Some(path) = &self.cluster {
            let cluster = self.settings.builder().schedule(family).load(path)?;
            return Ok(Target::Cluster { cluster: Box::new(cluster), agents });
        } else if !agents.is_empty() || self.settings.has_more_than_transport_and_schedule() {
            return Err(Failure::refused(
                "without --cluster each case has its own ranks and settings: only --transport and --schedule apply",
            ));
        } else if family == Family::Tuned && (self.emulator.is_some() || self.record.is_some()) {
            return Err(Failure::refused("--emulator and --record need the firmware's schedules"));
        }
        match (&self.emulator, *transport) {
            (None, transport) => Ok(Target::Own { transport: transport.unwrap_or(Tcp), family }),
            (Some(_), Some(transport)) if !transport.is_emulator() => Err(Failure::refused(
                "with --emulator, --transport is emulator-tcp, emulator-udp or emulator-rdma",
            )),
            (Some(path), transport) => Ok(Target::Emulator {
                path: path.clone(),
                transports: transport.map_or(vec![EmulatorTcp, EmulatorUdp, EmulatorRdma], |only| vec![only]),
            }),
        }
    }
}

fn print_case(CaseResult { id, transport, verdict, ranks, .. }: &CaseResult) {
    let (word, detail) = match verdict {
        Verdict::Pass => ("pass", ""),
        Verdict::Fail(detail) => ("FAIL", &**detail),
        Verdict::Unsupported(detail) => ("unsupported", &**detail),
        Verdict::KnownFault(detail) => ("known fault", &**detail),
    };
    let seats = if ranks.is_empty() { String::new() } else { format!(", as ranks {ranks:?}") };
    let detail: String = detail.lines().map(|line| format!("\n    {line}")).collect();
    print(format_args!("{word} {id} over {transport}{seats}{detail}"));
}

fn print_summary(report: &Report, options: &Options) {
    print(format_args!("Tested {}.", report.subject()));
    print(format_args!(
        "{:<15}{:>6}{:>6}{:>13}{:>13}",
        "transport", "pass", "fail", "unsupported", "known fault"
    ));
    for (transport, Tally { pass, fail, unsupported, known_fault }) in report.by_transport() {
        print(format_args!("{transport:<15}{pass:>6}{fail:>6}{unsupported:>13}{known_fault:>13}"));
    }
    if let Some(folder) = &options.record {
        let traces = report.results.iter().filter(|result| result.recorded).count();
        print(format_args!("Wrote {traces} traces to {}.", folder.display()));
    }
    let Tally { pass, fail, unsupported, known_fault } = report.tally;
    print(format_args!(
        "{pass} passed, {fail} failed, {unsupported} unsupported, {known_fault} known faults"
    ));
}

fn print(line: std::fmt::Arguments<'_>) {
    // A reader that has gone must not stop the run, or the files from being written.
    let _ = writeln!(io::stdout(), "{line}");
}
