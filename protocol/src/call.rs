//! One call, described without its buffers.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantArray, VariantNames};

use crate::Rank;
use crate::element::{DType, Function};
use crate::endpoint::MAX_HELD_BYTES;
use crate::header::{MAX_STREAM_ID, TAG_ANY};
use crate::layout::LayoutProblem;

/// As the peer of a recv or a probe, any rank.
pub const ANY_SOURCE: Rank = Rank::MAX;

/// What a call does. The numbers up to 13, and that of nop, are upstream's opcodes.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    FromRepr,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
#[non_exhaustive]
pub enum Op {
    /// Copies the input to the output, on this rank (C12).
    Copy = 1,
    /// Reduces the input with a second operand, on this rank (C12).
    Combine = 2,
    /// Sends to one rank (C1).
    Send = 3,
    /// Receives from one rank (C1).
    Recv = 4,
    /// Gives the root's elements to every rank (C3).
    Bcast = 5,
    /// Gives block `i` of the root's input to rank `i` (C4).
    Scatter = 6,
    /// Puts rank `i`'s input in block `i` of the root's output (C5).
    Gather = 7,
    /// Reduces all inputs into the root's output (C7).
    Reduce = 8,
    /// Puts rank `i`'s input in block `i` of every output (C6).
    Allgather = 9,
    /// Reduces all inputs into every output (C9).
    Allreduce = 10,
    /// Reduces block `i` of all inputs into rank `i`'s output (C8).
    ReduceScatter = 11,
    /// Returns once every rank has entered (C11).
    Barrier = 12,
    /// Puts block `j` of rank `i`'s input in block `i` of rank `j`'s output (C10).
    Alltoall = 13,
    /// Sends to a stream of one rank, which makes no call for it (C2).
    StreamPut = 14,
    /// Reduces the inputs of ranks 0 to `i` into rank `i`'s output.
    Scan = 15,
    /// Reduces the inputs of the ranks before `i` into rank `i`'s output. Rank 0's is left alone.
    Exscan = 16,
    /// A scatter with a count for each rank.
    Scatterv = 17,
    /// A gather with a count for each rank.
    Gatherv = 18,
    /// An allgather with a count for each rank.
    Allgatherv = 19,
    /// A reduce_scatter with a count for each rank.
    ReduceScatterv = 20,
    /// An alltoall with a count for each pair of ranks.
    Alltoallv = 21,
    /// Does nothing (C12).
    Nop = 255,
}

/// Whether `$op` is one of those named, in one test of a mask. Each call asks this some twenty times.
macro_rules! is_one_of {
    ($op:expr; $($name:ident)|*) => {
        1u32.wrapping_shl($op as u32) & const { 0 $(| 1u32.wrapping_shl(Op::$name as u32))* } != 0
    };
}

impl Op {
    /// Whether every rank of the communicator makes the call.
    #[inline]
    pub fn is_collective(self) -> bool {
        !is_one_of!(self; Send | Recv | StreamPut | Copy | Combine | Nop)
    }

    /// Whether it involves one other rank, its `peer`.
    #[inline]
    pub fn is_point_to_point(self) -> bool {
        is_one_of!(self; Send | Recv | StreamPut)
    }

    /// Whether it has a `root`.
    #[inline]
    pub fn is_rooted(self) -> bool {
        is_one_of!(self; Bcast | Scatter | Gather | Reduce | Scatterv | Gatherv)
    }

    /// Whether it has a `function`.
    #[inline]
    pub fn reduces(self) -> bool {
        is_one_of!(self; Combine | Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
    }

    /// Whether its blocks may differ in length, as [`Layout`](crate::layout::Layout)s say. With no
    /// layout they are all `count` elements.
    #[inline]
    pub fn is_varied(self) -> bool {
        is_one_of!(self; Scatterv | Gatherv | Allgatherv | ReduceScatterv | Alltoallv)
    }

    /// The same call with blocks of one length.
    #[inline]
    pub fn even(self) -> Self {
        match self {
            Self::Scatterv => Self::Scatter,
            Self::Gatherv => Self::Gather,
            Self::Allgatherv => Self::Allgather,
            Self::ReduceScatterv => Self::ReduceScatter,
            Self::Alltoallv => Self::Alltoall,
            other => other,
        }
    }
}

/// The element types of a call. They are all the same, or a mix of f32 and f16 (A2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types {
    /// Of the input.
    pub input: DType,
    /// Of the second operand of a combine.
    pub operand: DType,
    /// Of the output.
    pub output: DType,
    /// On the wire.
    pub wire: DType,
}

impl Types {
    /// One type throughout.
    #[inline]
    pub const fn all(dtype: DType) -> Self {
        Self { input: dtype, operand: dtype, output: dtype, wire: dtype }
    }

    /// An input and an output that may differ. The wire carries the wider.
    #[inline]
    pub const fn between(input: DType, output: DType) -> Self {
        let wire = if input.width() >= output.width() { input } else { output };
        Self { input, operand: input, output, wire }
    }

    /// Whether anything is compressed.
    #[inline]
    pub fn compressed(self) -> bool {
        self != Self::all(self.wire)
    }

    /// The uncompressed type, in which the firmware measures a call (E1, E2).
    #[inline]
    pub fn full(self) -> DType {
        if self.compressed() { DType::F32 } else { self.wire }
    }

    /// The type that reductions are computed in (A2).
    #[inline]
    pub fn arithmetic(self) -> DType {
        if self.compressed() { DType::F16 } else { self.wire }
    }
}

/// A call. Fields that its `op` has no use for are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What it does.
    pub op: Op,
    /// Elements; where a buffer holds a block per rank, elements in this rank's block.
    pub count: usize,
    /// The element types.
    pub types: Types,
    /// The root of a bcast, scatter, gather or reduce.
    pub root: Rank,
    /// The other rank of a send, recv or stream_put. That of a recv may be [`ANY_SOURCE`].
    pub peer: Rank,
    /// The tag of a send or recv.
    pub tag: u32,
    /// The stream of a stream_put.
    pub stream_id: u8,
    /// The reduction.
    pub function: Function,
    /// Whether one buffer, passed as the output, also holds the input. Where only one of the two
    /// has a block per rank, the other is this rank's block of it.
    pub in_place: bool,
    /// Whether the input or output is a stream, which makes the call eager at any size (E1).
    pub streamed: bool,
    /// Whether a recv also takes fewer than `count` elements.
    pub up_to: bool,
}

/// Why a call makes no sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidCall {
    /// The root or peer is not in the communicator.
    #[error("there is no rank {rank} in a communicator of {size}")]
    NoSuchRank {
        /// The rank named.
        rank: Rank,
        /// The communicator's size.
        size: usize,
    },
    /// Two types that cannot be mixed.
    #[error("{0} and {1} cannot be mixed; the only compression is f32 to f16")]
    Types(DType, DType),
    /// The wire is f32 though every buffer is f16.
    #[error("f16 buffers cannot be sent as f32; the only compression is f32 to f16")]
    Expansion,
    /// The stream id is too high.
    #[error("stream id {0} is over the highest, {MAX_STREAM_ID}")]
    StreamId(u8),
    /// The call is larger than its schedule can describe.
    #[error("{count} elements are too many; the limit is {limit}")]
    TooLarge {
        /// The call's count.
        count: usize,
        /// The largest count.
        limit: usize,
    },
    /// A buffer has the wrong length.
    #[error("the {name} holds {}, but the call needs {}", held(*bytes, *dtype), needed(*blocks, *count))]
    Length {
        /// Which buffer.
        name: &'static str,
        /// Its length in bytes.
        bytes: usize,
        /// Its element type.
        dtype: DType,
        /// The blocks that it must hold.
        blocks: usize,
        /// Elements in each.
        count: usize,
    },
    /// A caller's own reduction is missing, or does not fit the elements.
    #[error(
        "a reduction of the caller's own must be supplied, for the buffers' type and with no compression"
    )]
    Reduction,
    /// A layout does not suit its buffer.
    #[error("the layout of the {name} {problem}")]
    Layout {
        /// Which buffer.
        name: &'static str,
        /// What is wrong.
        problem: LayoutProblem,
    },
    /// A recv leaves its sender or count open where messages do not say which they are.
    #[error(
        "the `firmware` schedules cannot receive from any source or an unknown count; use the `tuned` ones"
    )]
    Open,
    /// A stream is asked for more than it holds.
    #[error("{0} bytes are more than a stream holds, which is {MAX_HELD_BYTES}")]
    StreamLength(usize),
    /// The one buffer of an in-place call is a stream.
    #[error("a stream cannot be the buffer of an in-place call")]
    StreamInPlace,
}

fn held(bytes: usize, dtype: DType) -> String {
    match bytes % dtype.width() {
        0 => format!("{} elements", bytes / dtype.width()),
        _ => format!("{bytes} bytes, which are no whole number of {dtype}"),
    }
}

fn needed(blocks: usize, count: usize) -> String {
    match blocks {
        1 => count.to_string(),
        _ => format!("{}: {count} for each of {blocks} ranks", count.saturating_mul(blocks)),
    }
}

impl Call {
    /// A call with root and peer 0, the any-tag, and sum.
    #[inline]
    pub const fn new(op: Op, count: usize, dtype: DType) -> Self {
        Self {
            op,
            count,
            types: Types::all(dtype),
            root: 0,
            peer: 0,
            tag: TAG_ANY,
            stream_id: 0,
            function: Function::Sum,
            in_place: false,
            streamed: false,
            up_to: false,
        }
    }

    /// Blocks of `count` elements that `rank` of `size` reads and writes: `(input, output)`.
    #[inline]
    pub fn blocks(&self, rank: Rank, size: usize) -> (usize, usize) {
        let at_root = usize::from(rank == self.root);
        match self.op {
            Op::Copy | Op::Combine | Op::Allreduce | Op::Scan => (1, 1),
            Op::Exscan => (1, usize::from(rank > 0)),
            Op::Send | Op::StreamPut => (1, 0),
            Op::Recv => (0, 1),
            Op::Bcast => (at_root, 1 - at_root),
            Op::Scatter | Op::Scatterv => (size * at_root, 1),
            Op::Gather | Op::Gatherv => (1, size * at_root),
            Op::Reduce => (1, at_root),
            Op::Allgather | Op::Allgatherv => (1, size),
            Op::ReduceScatter | Op::ReduceScatterv => (size, 1),
            Op::Alltoall | Op::Alltoallv => (size, size),
            Op::Barrier | Op::Nop => (0, 0),
        }
    }

    /// Elements in the buffers of `rank` of `size`: `(input, output)`. In place there is only an output.
    #[inline]
    pub fn lengths(&self, rank: Rank, size: usize) -> (usize, usize) {
        let (input, output) = self.blocks(rank, size);
        let (input, output) = if self.in_place { (0, input.max(output)) } else { (input, output) };
        (input.saturating_mul(self.count), output.saturating_mul(self.count))
    }

    /// Whether the firmware has a schedule for it.
    #[inline]
    pub fn has_firmware_schedule(&self) -> bool {
        !(self.op.is_varied()
            || matches!(self.op, Op::Scan | Op::Exscan)
            || (self.function == Function::Ordered && self.op.reduces()))
    }

    /// Whether it is a recv that learns its sender or its count from the message.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.op == Op::Recv && (self.up_to || self.peer == ANY_SOURCE)
    }

    /// Checks what does not depend on buffers or on the firmware.
    #[inline]
    pub fn validate(&self, size: usize) -> Result<(), InvalidCall> {
        for (used, rank) in [(self.op.is_rooted(), self.root), (self.op.is_point_to_point(), self.peer)] {
            if used && rank >= size && (rank != ANY_SOURCE || self.op != Op::Recv) {
                return Err(InvalidCall::NoSuchRank { rank, size });
            }
        }
        if self.op == Op::StreamPut && self.stream_id > MAX_STREAM_ID {
            return Err(InvalidCall::StreamId(self.stream_id));
        }
        if self.types.compressed() {
            if self.function.is_custom() && self.op.reduces() {
                return Err(InvalidCall::Reduction);
            }
            let Types { input, operand, output, wire } = self.types;
            let float = |dtype| matches!(dtype, DType::F16 | DType::F32);
            let odd = |&other: &DType| other != input && !(float(input) && float(other) && !self.in_place);
            if let Some(other) = [operand, output].into_iter().find(odd) {
                return Err(InvalidCall::Types(input, other));
            } else if !(float(input) && float(wire)) {
                return Err(InvalidCall::Types(input, wire));
            } else if [input, operand, output] == [DType::F16; 3] {
                return Err(InvalidCall::Expansion);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.op)?;
        if matches!(self.op, Op::Barrier | Op::Nop) {
            return Ok(());
        }
        if self.op.reduces() {
            write!(f, " ({})", self.function)?;
        }
        // An invalid mix of types has no uncompressed type.
        let dtype = if self.types.input == DType::F16 { self.types.full() } else { self.types.input };
        write!(f, " of {} {dtype}", self.count)?;
        if self.types.wire != dtype {
            write!(f, " as {}", self.types.wire)?;
        }
        match self.op {
            Op::StreamPut => write!(f, " to stream {} of rank {}", self.stream_id, self.peer),
            Op::Send | Op::Recv => {
                match self.peer {
                    ANY_SOURCE => f.write_str(" from any rank")?,
                    peer => write!(f, " {} rank {peer}", if self.op == Op::Send { "to" } else { "from" })?,
                }
                if self.tag == TAG_ANY { Ok(()) } else { write!(f, " with tag {}", self.tag) }
            }
            op if op.is_rooted() => write!(f, " with root {}", self.root),
            _ => Ok(()),
        }
    }
}
