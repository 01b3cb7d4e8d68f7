//! `accl bench`: a verified sweep.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use accl_benches::coyote;
use accl_benches::mixed::Mixed;
use accl_benches::results::{Platform, Report, Row};
use accl_benches::sweep::{Sweep, SweepError};
use accl_benches::workload::{Cell, Workload};
use accl_interop::rig::RigError;
use accl_peer::cluster::Cluster;
use accl_peer::cluster::values::{choice, duration, size};
use accl_peer::{DType, Function};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use strum::VariantArray;

use crate::agent_args::AgentArgs;
use crate::cluster_args::ClusterArgs;
use crate::destination::{Destination, distinct};
use crate::failure::Failure;
use crate::launch::launch;

/// Time calls over a range of sizes, and check every result
///
/// With -n it starts the ranks itself, pinned to this host's cores in turn. With a cluster file it is
/// one rank, to be started on each host by mpirun or srun; rank 0 prints and writes the results. With
/// --agent it is started once, and drives every rank of a cluster that has FPGAs.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  accl bench -n 4\n  \
    accl bench allreduce,pingpong -n 2 --transport tcp --sizes 8:16M --csv cpu.csv\n  \
    mpirun -n 8 accl bench --cluster cluster.toml\n  \
    accl bench --cluster mixed.toml --agent 0=198.51.100.10:7000 --sizes 64:4K")]
pub struct Args {
    /// pingpong, bandwidth, barrier, bcast, scatter, gather, allgather, reduce, allreduce,
    /// reduce_scatter or alltoall [default: all of these]; among CPU ranks also sendrecv, scan,
    /// exscan, scatterv, gatherv, allgatherv, reduce_scatterv or alltoallv
    #[arg(value_name = "OP,...", value_delimiter = ',', value_parser = choice::<Workload>)]
    ops: Vec<Workload>,
    /// Start this many CPU ranks on this host
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<usize>,
    /// Bytes in a rank's largest buffer: sizes, and ranges FROM:TO[:FACTOR] that double by default
    #[arg(long, value_delimiter = ',', value_parser = sizes, default_value = "8,1K,64K,1M,16M")]
    sizes: Vec<Sizes>,
    /// Element types: f16, f32, f64, i32, i64; among CPU ranks also bf16, i8, u8, u32, u64
    #[arg(long, value_name = "T,...", value_delimiter = ',', value_parser = choice::<DType>, default_value = "f32")]
    dtype: Vec<DType>,
    /// f16 compresses f32 on the wire
    #[arg(long, value_name = "T", value_parser = ["f16"])]
    wire_dtype: Option<String>,
    /// sum or max; among CPU ranks also min
    #[arg(long, value_name = "F", value_parser = function, default_value = "sum")]
    function: Function,
    /// Use buffers from the library, which the ranks of a host read in place
    #[arg(long)]
    shared_buffers: bool,
    /// About how long to time each size for, after a quarter of that as warm-up
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "50ms")]
    budget: Duration,
    /// Time exactly this many iterations of each size
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    iterations: Option<u32>,
    /// Messages in one window of `bandwidth`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), default_value = "16")]
    window: u16,
    /// Write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write the results and the cluster's settings as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the results as the log of upstream's Coyote test, which its plot.py reads
    #[arg(long, value_name = "FILE")]
    coyote_log: Option<PathBuf>,
    /// This process is one of the ranks that -n asks for
    #[arg(long, hide = true)]
    launched: bool,
    #[command(flatten)]
    agents: AgentArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone)]
struct Sizes(Vec<usize>);

/// Writes a report in one format.
type Format = fn(&Report, &mut dyn Write) -> io::Result<()>;

pub fn run(args: Args) -> Result<(), Failure> {
    let (sweep, agents) = (args.sweep(), args.agents.by_rank()?);
    if !agents.is_empty() {
        return run_mixed(&args, &sweep, agents);
    }
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        // The ranks get these flags too, where they would outrank what the launcher tells them.
        let inherited = std::env::var_os(accl_peer::cluster::CLUSTER_VARIABLE).map(PathBuf::from);
        if args.cluster.cluster != inherited || args.cluster.rank.is_some() {
            return Err(Failure::refused("-n starts every rank itself: leave out --cluster and --rank"));
        }
        let cluster = args.cluster.settings.builder().local(ranks)?;
        preflight(&args, &sweep, &cluster, 0)?;
        // What keeps one rank from starting would keep them all, and is better said once.
        drop(accl_peer::listen(&cluster, 0)?);
        let mut program: Vec<OsString> = std::env::args_os().collect();
        program[0] = std::env::current_exe().map_err(Failure::failed)?.into();
        program.insert(2, "--launched".into());
        return launch(&cluster, &program);
    }
    let (cluster, rank) = args.cluster.resolve()?;
    let files = preflight(&args, &sweep, &cluster, rank)?;
    if args.launched {
        pin(rank).map_err(|error| Failure::failed(format!("cannot pin rank {rank} to a core: {error}")))?;
    }
    let world = accl_peer::join(&cluster, rank)?;
    let mut report = Report::new(&cluster);
    let table = (rank == 0).then(|| Table::new(&cluster, sweep.cells(world.size()).len()));
    let outcome = sweep.run(&world, |row| {
        table.iter().for_each(|table| table.add(&row));
        report.rows.push(row);
    });
    drop(table);
    outcome.map_err(|error| match error {
        SweepError::Call(error) => error.into(),
        other => Failure::failed(other),
    })?;
    for (file, format) in files {
        file.write(|to| format(&report, to)).map_err(Failure::failed)?;
    }
    Ok(world.close()?)
}

/// Drives every rank from this process, and skips what the FPGAs cannot do.
fn run_mixed(args: &Args, sweep: &Sweep, agents: BTreeMap<usize, SocketAddr>) -> Result<(), Failure> {
    let path = args.cluster.cluster.as_ref().filter(|_| args.ranks.is_none() && !sweep.shared_buffers);
    let path = path.ok_or_else(|| {
        Failure::refused("--agent needs --cluster, and goes with neither -n nor --shared-buffers")
    })?;
    let cluster = args.cluster.settings.builder().load(path)?;
    let cells = sweep.cells(cluster.ranks.len());
    let files = files(args, &cells)?;
    let mut mixed = Mixed::start(&cluster, agents)?;
    let (mut report, table) = (Report::new(&cluster), Table::new(&cluster, cells.len()));
    table.print(format_args!(
        "# platform: {}",
        match mixed.platform() {
            Platform::Emulator => "emulator, whose time says nothing about an FPGA's".into(),
            other => other.to_string(),
        }
    ));
    for cell in &cells {
        match mixed.measure(sweep, cell) {
            Ok(row) => {
                table.add(&row);
                report.rows.push(row);
            }
            Err(RigError::Unsupported(reason)) => {
                table.0.inc(1);
                table.print(format_args!("# skipped {} of {} bytes: {reason}", cell.workload, cell.bytes));
            }
            Err(error) => return Err(error.into()),
        }
    }
    if report.rows.is_empty() {
        return Err(Failure::refused("nothing could be measured on this cluster"));
    }
    files
        .into_iter()
        .try_for_each(|(file, format)| file.write(|to| format(&report, to)))
        .map_err(Failure::failed)
}

impl Args {
    fn sweep(&self) -> Sweep {
        Sweep {
            workloads: if self.ops.is_empty() {
                Workload::VARIANTS.iter().copied().filter(|op| op.is_in_firmware()).collect()
            } else {
                self.ops.clone()
            },
            sizes: self.sizes.iter().flat_map(|sizes| sizes.0.clone()).collect(),
            dtypes: self.dtype.clone(),
            compressed: self.wire_dtype.is_some(),
            function: self.function,
            shared_buffers: self.shared_buffers,
            budget: self.budget,
            iterations: self.iterations.map(|iterations| iterations as usize),
            window: self.window.into(),
        }
    }
}

/// Finds what would stop the run before it starts, and returns the files that `rank` writes.
fn preflight(
    args: &Args,
    sweep: &Sweep,
    cluster: &Cluster,
    rank: usize,
) -> Result<Vec<(Destination, Format)>, Failure> {
    if cluster.has_fpga() {
        return Err(Failure::refused("a cluster with FPGA ranks needs --agent for each of them"));
    }
    let cells = sweep.cells(cluster.ranks.len());
    if cells.is_empty() {
        return Err(Failure::refused("pingpong and bandwidth need two ranks"));
    }
    cells.iter().try_for_each(|cell| cluster.check(rank, &cell.call).map(drop))?;
    if rank == 0 { files(args, &cells) } else { Ok(Vec::new()) }
}

/// The files to write, each with its format.
fn files(args: &Args, cells: &[Cell]) -> Result<Vec<(Destination, Format)>, Failure> {
    if args.coyote_log.is_some() && !cells.iter().any(|cell| coyote::holds(cell.workload)) {
        return Err(Failure::refused("--coyote-log would be empty: that log has no barrier or bandwidth"));
    }
    let formats: [(_, Format); 3] = [
        (&args.csv, Report::write_csv),
        (&args.json, Report::write_json),
        (&args.coyote_log, coyote::write_log),
    ];
    distinct(formats.iter().flat_map(|(path, _)| *path)).map_err(Failure::refused)?;
    let wanted = formats.into_iter().filter_map(|(path, format)| Some((path.as_ref()?, format)));
    wanted.map(|(path, format)| Ok((Destination::open(path).map_err(Failure::refused)?, format))).collect()
}

/// Pins this process to one of the cores that it may use, taking them in turn.
fn pin(rank: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut own = CpuSet::new();
    (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .cycle()
        .nth(rank)
        .into_iter()
        .for_each(|core| own.set(core));
    sched_setaffinity(None, &own)
}

/// A product of the checked inputs would not be exact.
fn function(text: &str) -> Result<Function, String> {
    let exact = |function: &Function| matches!(function, Function::Sum | Function::Max | Function::Min);
    text.parse().ok().filter(exact).ok_or_else(|| "the choices are sum, max and min".into())
}

fn sizes(text: &str) -> Result<Sizes, String> {
    let (from, to, factor) = match *text.split(':').map(size).collect::<Result<Vec<_>, _>>()? {
        [only] => (only, only, 2),
        [from, to] => (from, to, 2),
        [from, to, factor] => (from, to, factor),
        _ => return Err("a range is FROM:TO or FROM:TO:FACTOR".into()),
    };
    if from == 0 || to < from || factor < 2 {
        return Err("sizes start from 1 and grow by a factor of at least 2".into());
    }
    Ok(Sizes(
        std::iter::successors(Some(from), |size| size.checked_mul(factor))
            .take_while(|&size| size <= to)
            .collect(),
    ))
}

/// The rows on standard output, above a progress bar on standard error.
struct Table(ProgressBar);

impl Table {
    fn new(cluster: &Cluster, cells: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let table = Self(ProgressBar::new(cells as u64).with_style(style));
        let (ranks, family) = (cluster.ranks.len(), cluster.roster().family());
        table.print(format_args!(
            "# {ranks} ranks, transport {}, {family} schedules; every row is checked",
            cluster.transport
        ));
        table.print(format_args!(
            "{:<15}{:>11} {:<5}{:>12}{:>12}{:>12}{:>12}  algorithm",
            "op", "bytes", "type", "median_us", "p99_us", "algbw_GB/s", "busbw_GB/s"
        ));
        table
    }

    fn add(&self, row: &Row) {
        let Row { op, bytes, dtype, median_us, p99_us, algbw_gb_s, busbw_gb_s, algorithm, .. } = row;
        self.0.inc(1);
        self.print(format_args!(
            "{op:<15}{bytes:>11} {dtype:<5}{median_us:>12.2}{p99_us:>12.2}{algbw_gb_s:>12.3}{busbw_gb_s:>12.3}  {algorithm}"
        ));
    }

    fn print(&self, line: std::fmt::Arguments<'_>) {
        // A reader that has gone must not stop the ranks, or the files from being written.
        self.0.suspend(|| _ = writeln!(io::stdout(), "{line}"));
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
