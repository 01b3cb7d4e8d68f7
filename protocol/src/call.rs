//! One call, described without its buffers.

mod invalid;
mod op;

use std::fmt;

pub use invalid::InvalidCall;
pub use op::Op;

use crate::Rank;
use crate::element::{DType, Function};
use crate::header::{MAX_STREAM_ID, TAG_ANY};

/// As the peer of a recv or a probe, any rank.
pub const ANY_SOURCE: Rank = Rank::MAX;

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
