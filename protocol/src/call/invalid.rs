//! What can be wrong with a call, whoever the other ranks are.

use crate::Rank;
use crate::element::DType;
use crate::endpoint::MAX_HELD_BYTES;
use crate::header::MAX_STREAM_ID;
use crate::layout::LayoutProblem;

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
