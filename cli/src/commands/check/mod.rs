//! `accl check`: what a call would do on a cluster, from the simulator.

mod report;

use std::fmt::Write;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use accl_peer::cluster::values::{choice, size};
use accl_peer::cluster::{CLUSTER_VARIABLE, Cluster};
use accl_peer::{Call, DType, Function, Op, Types};
use accl_protocol::simulator::{MAX_COUNT, MAX_RANKS};

use crate::call_args;
use crate::cluster_args::Settings;
use crate::failure::Failure;
use report::Report;

/// The most counts in one sweep.
const MAX_SWEEP: usize = 1 << 16;

/// Simulate a call on a cluster, with no network
///
/// Shows the settings, the algorithm, the messages on each link, the most receive buffers that each
/// FPGA can need, and any firmware fault, deadlock or overflow. Several counts give a table.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// send, recv, stream_put, bcast, scatter, gather, allgather, reduce, allreduce, reduce_scatter,
    /// alltoall or barrier; among CPU ranks also scan or exscan
    #[arg(value_parser = call_args::op)]
    op: Op,
    /// Elements in one block: a count, or a sweep such as 1..300 or 256,1K,4K
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = counts)]
    count: Vec<RangeInclusive<usize>>,
    /// f16, f32, f64, i32 or i64; among CPU ranks also bf16, i8, u8, u32 or u64
    #[arg(long, value_name = "T", default_value = "f32", value_parser = choice::<DType>)]
    dtype: DType,
    /// The type of the output, to mix f16 and f32 [default: --dtype]
    #[arg(long, value_name = "T", value_parser = choice::<DType>)]
    output_dtype: Option<DType>,
    /// The type on the wire: f16 compresses f32 [default: the wider of the two]
    #[arg(long, value_name = "T", value_parser = choice::<DType>)]
    wire_dtype: Option<DType>,
    /// The reduction: sum or max; among CPU ranks also min or product
    #[arg(long, value_name = "F", default_value = "sum", value_parser = call_args::function)]
    function: Function,
    /// The root of a bcast, scatter, gather or reduce
    #[arg(long, value_name = "R", default_value_t = 0)]
    root: usize,
    /// The other rank of a send, recv or stream_put
    #[arg(long, value_name = "R")]
    peer: Option<usize>,
    /// Run only on the simulated network with this seed, as a failure names it
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// A TOML cluster file, or upstream's {"ips": [...]} or address list
    #[arg(long, value_name = "FILE", env = CLUSTER_VARIABLE, help_heading = "Cluster")]
    cluster: Option<PathBuf>,
    /// This many CPU ranks on one host, in place of a file
    #[arg(short = 'n', long, value_name = "N", help_heading = "Cluster")]
    ranks: Option<usize>,
    /// The rank that sends or receives, and in an address list a CPU [default: the first CPU, or 0]
    #[arg(long, value_name = "R", help_heading = "Cluster")]
    rank: Option<usize>,
    #[command(flatten)]
    settings: Settings,
}

const EXAMPLES: &str = "\
Examples:
  accl check allreduce --cluster cluster.toml --count 256
  accl check allreduce --cluster cluster.toml --count 1..300
  accl check allgather -n 1024 --count 1K,64K

Exit status: 0 safe; 1 it would deadlock or lose data; 2 it would be refused, or is past a limit.";

pub fn run(args: Args) -> Result<(), Failure> {
    let (cluster, calls) = (args.cluster()?, args.calls()?);
    let roster = cluster.roster();
    let rank = args.rank.or((0..roster.size()).find(|&rank| !roster.is_fpga(rank))).unwrap_or(0);
    let peer = args.peer.filter(|_| args.op.is_point_to_point());
    if let Some(rank) = [rank].into_iter().chain(peer).find(|&rank| rank >= roster.size()) {
        return Err(Failure::refused(format!("there is no rank {rank} in a cluster of {}", roster.size())));
    } else if matches!(args.op, Op::Send | Op::Recv) && args.peer == Some(rank) && roster.is_fpga(rank) {
        return Err(Failure::refused(format!("FPGA rank {rank} would hang on a send to itself")));
    }
    calls.iter().try_for_each(|call| roster.validate(call)).map_err(Failure::refused)?;

    let reports = calls.iter().map(|&call| Report::new(&cluster, &roster, rank, call, args.seed));
    match report::print(&mut io::stdout().lock(), &cluster, reports) {
        Ok(0) => Ok(()),
        Ok(status) => Err(Failure::Reported(status)),
        Err(error) => Err(Failure::output(error)),
    }
}

impl Args {
    fn cluster(&self) -> Result<Cluster, Failure> {
        let builder = self.settings.builder().own_rank(self.rank);
        let cluster = match (self.ranks, &self.cluster) {
            (Some(ranks @ 1..=MAX_RANKS), _) => {
                // The ports are never opened.
                let mut file = String::new();
                for port in (5500..).take(ranks) {
                    let _ = writeln!(file, "[[rank]]\nkind = \"cpu\"\naddress = \"127.0.0.1:{port}\"");
                }
                builder.parse(&file)?
            }
            (Some(_), _) => return Err(Failure::refused(format!("-n takes 1 to {MAX_RANKS} ranks"))),
            (None, Some(path)) => builder.load(path)?,
            (None, None) => return Err(Failure::refused("no cluster: give --cluster, or -n for CPU ranks")),
        };
        Ok(cluster)
    }

    fn calls(&self) -> Result<Vec<Call>, Failure> {
        let mut call = Call::new(self.op, 0, self.dtype);
        call.types = Types::between(self.dtype, self.output_dtype.unwrap_or(self.dtype));
        (call.types.wire, call.root) = (self.wire_dtype.unwrap_or(call.types.wire), self.root);
        call.function = self.function;
        if self.op.is_point_to_point() {
            call.peer = self.peer.ok_or_else(|| Failure::refused("give the other rank with --peer"))?;
        }
        let with_count = |count| {
            call.count = count;
            call
        };
        let calls: Vec<Call> =
            self.count.iter().cloned().flatten().take(MAX_SWEEP + 1).map(with_count).collect();
        match calls.len() {
            _ if matches!(self.op, Op::Barrier | Op::Nop) => Ok(vec![call]),
            0 => Err(Failure::refused("give the number of elements with --count")),
            1..=MAX_SWEEP => Ok(calls),
            _ => Err(Failure::refused(format!("a sweep has at most {MAX_SWEEP} counts"))),
        }
    }
}

/// Reads `N`, or `FIRST..LAST` with both ends included.
fn counts(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    match (size(first), size(last)) {
        _ if text.contains(['b', 'B']) => Err("a count is in elements, not bytes".into()),
        (_, Ok(last)) if last > MAX_COUNT => Err(format!("the simulator's limit is {MAX_COUNT} elements")),
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a count such as 256 or 4K, or a rising range such as 1..300".into()),
    }
}
