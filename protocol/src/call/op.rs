//! The kinds of call.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantArray, VariantNames};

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
