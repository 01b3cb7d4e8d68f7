//! `accl call`: one call as one rank, from files to a file.

use std::io::{self, BufWriter, ErrorKind};
use std::path::{Path, PathBuf};

use accl_peer::cluster::values::choice;
use accl_peer::{Call, DType, Function, Op, Operation, Types, Untyped};

use crate::arrays::Array;
use crate::call_args;
use crate::cluster_args::ClusterArgs;
use crate::destination::Destination;
use crate::failure::Failure;

/// Make one call as one rank of a cluster
///
/// Files hold raw little-endian elements, or are NumPy files if their names end in .npy. In a file
/// name, {rank} stands for this rank. A rank that has no input or no output in the call leaves that
/// file alone, so that every rank can run the same command.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// send, recv, stream_put, bcast, scatter, gather, allgather, reduce, allreduce, reduce_scatter,
    /// alltoall, barrier, copy, combine or nop; among CPU ranks also scan or exscan
    #[arg(value_parser = call_args::op)]
    op: Op,
    /// Elements; where a buffer has a block per rank, in one block [default: from the input]
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// f16, f32, f64, i32 or i64; among CPU ranks also bf16, i8, u8, u32 or u64 [default: from a .npy input]
    #[arg(long, value_name = "T", value_parser = choice::<DType>)]
    dtype: Option<DType>,
    /// The type on the wire: f16 compresses f32 [default: --dtype]
    #[arg(long, value_name = "T", value_parser = choice::<DType>)]
    wire_dtype: Option<DType>,
    /// The root of a bcast, scatter, gather or reduce [default: 0]
    #[arg(long, value_name = "R")]
    root: Option<usize>,
    /// The other rank of a send, recv or stream_put
    #[arg(long, value_name = "R")]
    peer: Option<usize>,
    /// The tag of a send or recv [default: 4294967295, the any-tag]
    #[arg(long, value_name = "N")]
    tag: Option<u32>,
    /// The stream of a stream_put [default: 0]
    #[arg(long, value_name = "N")]
    stream_id: Option<u8>,
    /// The reduction: sum or max; among CPU ranks also min or product [default: sum]
    #[arg(long, value_name = "F", value_parser = call_args::function)]
    function: Option<Function>,
    /// This rank's input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The second input of a combine
    #[arg(long, value_name = "FILE")]
    operand: Option<PathBuf>,
    /// This rank's output, written only on success [default: as text, to standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

const EXAMPLES: &str = "\
Examples:
  accl call allreduce --cluster cluster.toml --rank 1 --input x.npy --output sum.npy
  accl call recv --cluster ips.json --transport tcp --preset test --rank 1 --peer 0 --count 16 --dtype f32
  accl run -n 4 -- accl call gather --input 'part{rank}.npy' --output all.npy";

pub fn run(args: Args) -> Result<(), Failure> {
    let (cluster, rank) = args.cluster.resolve()?;
    let refuse = |reason| Failure::refused(format!("rank {rank}: {}: {reason}", args.op));
    let (call, input, operand) = args.inputs(rank, cluster.ranks.len()).map_err(refuse)?;
    cluster.check(rank, &call)?;
    let (mut output, destination) = args.output(&call, &input, rank, cluster.ranks.len()).map_err(refuse)?;

    let world = accl_peer::join(&cluster, rank)?;
    let inputs = (Untyped(input.dtype, &input.bytes), Untyped(operand.dtype, &operand.bytes));
    world.run(Operation::new(call, inputs, Untyped(output.dtype, &mut output.bytes)))?;
    world.close()?;

    let written = match destination {
        Some(destination) => {
            let (path, array) =
                (destination.path().to_owned(), if is_bcast_root(&call, rank) { &input } else { &output });
            destination.write(|file| array.write(&path, file))
        }
        None => output.print(&mut BufWriter::new(io::stdout().lock())),
    };
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::failed(format!(
            "rank {rank}: the call is done, but its output was not written: {error}"
        ))),
        _ => Ok(()),
    }
}

impl Args {
    /// The call, its input and its second operand. Those that `rank` does not read are empty.
    fn inputs(&self, rank: usize, size: usize) -> Result<(Call, Array, Array), String> {
        let mut call = self.outline()?;
        call.validate(size).map_err(|invalid| invalid.to_string())?;
        let (reads, writes) = call.blocks(rank, size);
        let input = match (reads, writes, self.count, self.dtype) {
            (1.., ..) => read("--input", self.input.as_deref(), rank, self.dtype, self.count, reads)?,
            (0, 0, ..) => Array::zeros(DType::F32, 0)?,
            (0, _, Some(_), Some(dtype)) => Array::zeros(dtype, 0)?,
            _ => return Err("this rank has no input, so it needs --count and --dtype".into()),
        };
        call.count = self.count.filter(|_| writes > 0).unwrap_or(input.elements() / reads.max(1));
        call.types = Types { wire: self.wire_dtype.unwrap_or(input.dtype), ..Types::all(input.dtype) };
        let operand = match self.op {
            Op::Combine => {
                read("--operand", self.operand.as_deref(), rank, Some(input.dtype), Some(call.count), 1)?
            }
            _ => Array::zeros(input.dtype, 0)?,
        };
        self.warn_of_unused_flags();
        Ok((call, input, operand))
    }

    /// The call without its count and types, which is enough to say what each rank reads.
    fn outline(&self) -> Result<Call, String> {
        let mut call = Call::new(self.op, 0, DType::F32);
        if self.op.is_point_to_point() {
            call.peer = self.peer.ok_or("give the other rank with --peer")?;
        }
        call.root = self.root.unwrap_or(call.root);
        call.tag = self.tag.unwrap_or(call.tag);
        call.stream_id = self.stream_id.unwrap_or(call.stream_id);
        call.function = self.function.unwrap_or(call.function);
        Ok(call)
    }

    /// The output buffer, shaped like the input if it is as large, and the file that will take it.
    fn output(
        &self,
        call: &Call,
        input: &Array,
        rank: usize,
        size: usize,
    ) -> Result<(Array, Option<Destination>), String> {
        let mut output = Array::zeros(input.dtype, call.lengths(rank, size).1)?;
        if output.elements() == input.elements() {
            output.shape.clone_from(&input.shape);
        }
        let has_output = call.blocks(rank, size).1 > 0 || is_bcast_root(call, rank);
        let path = self.output.as_deref().filter(|_| has_output).map(|path| of_rank(path, rank));
        let open = |path: PathBuf| {
            output.fits(&path)?;
            Destination::open(&path).map_err(|error| format!("--output {error}"))
        };
        let destination = path.map(open).transpose()?;
        Ok((output, destination))
    }

    fn warn_of_unused_flags(&self) {
        let op = self.op;
        for (flag, given, used) in [
            ("--root", self.root.is_some(), op.is_rooted()),
            ("--peer", self.peer.is_some(), op.is_point_to_point()),
            ("--tag", self.tag.is_some(), matches!(op, Op::Send | Op::Recv)),
            ("--stream-id", self.stream_id.is_some(), op == Op::StreamPut),
            ("--function", self.function.is_some(), op.reduces()),
            ("--operand", self.operand.is_some(), op == Op::Combine),
            ("--input", self.input.is_some(), !matches!(op, Op::Recv | Op::Barrier | Op::Nop)),
            (
                "--output",
                self.output.is_some(),
                !matches!(op, Op::Send | Op::StreamPut | Op::Barrier | Op::Nop),
            ),
        ] {
            if given && !used {
                tracing::warn!("{op} has no use for {flag}");
            }
        }
    }
}

/// Reads the file of `flag`, which must hold `blocks` blocks of `count` elements.
fn read(
    flag: &str,
    path: Option<&Path>,
    rank: usize,
    dtype: Option<DType>,
    count: Option<usize>,
    blocks: usize,
) -> Result<Array, String> {
    let path = of_rank(path.ok_or_else(|| format!("this rank needs {flag}"))?, rank);
    let sized = |array: Array| {
        let (found, dtype) = (array.elements(), array.dtype);
        let holds = format!("it holds {found} {dtype} ({} bytes)", array.bytes.len());
        match count.map(|count| count as u128 * blocks as u128) {
            Some(needed) if needed != found as u128 => {
                let shares =
                    if blocks > 1 { format!(", a block for each of {blocks} ranks") } else { String::new() };
                Err(format!(
                    "{holds}, but the call needs {needed} ({} bytes){shares}",
                    needed * dtype.width() as u128
                ))
            }
            None if !found.is_multiple_of(blocks) => {
                Err(format!("{holds}, which {blocks} ranks cannot share equally"))
            }
            _ => Ok(array),
        }
    };
    Array::read(&path, dtype).and_then(sized).map_err(|reason| format!("{flag} {}: {reason}", path.display()))
}

/// A broadcast has one buffer, so the root's output is its input.
fn is_bcast_root(call: &Call, rank: usize) -> bool {
    call.op == Op::Bcast && call.root == rank
}

fn of_rank(path: &Path, rank: usize) -> PathBuf {
    path.to_str().map_or_else(|| path.to_owned(), |name| name.replace("{rank}", &rank.to_string()).into())
}
