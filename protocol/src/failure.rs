//! Why a call failed while it ran.

use crate::Rank;
use crate::faults::DATAGRAM_ORDER_ADVICE;
use crate::header::TAG_ANY;
use crate::links::LinkError;

/// A failure, and where in the call it came.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("while {step}: {cause}")]
#[non_exhaustive]
pub struct Failure {
    /// The other rank, within the communicator.
    pub peer: Rank,
    /// What this rank was doing, such as `receiving 4 elements from rank 1`.
    pub step: String,
    /// What went wrong.
    pub cause: Cause,
}

impl Failure {
    /// A failure with `peer` in `step`.
    pub fn new(peer: Rank, step: String, cause: Cause) -> Self {
        Self { peer, step, cause }
    }
}

/// What went wrong with a peer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The link failed.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// The peer is in another call (X1), or offered room for another count (R1).
    #[error("the ranks disagree on the {what}: {ours} here, {theirs} there")]
    Mismatch {
        /// The argument that differs.
        what: &'static str,
        /// This rank's value.
        ours: String,
        /// The peer's value.
        theirs: String,
    },
    /// The peer made another call in place of one that this rank has finished, having only sent (X1).
    #[error("in an earlier {op}, the ranks disagreed on the {what}: {ours} here, {theirs} there")]
    EarlierMismatch {
        /// This rank's call.
        op: String,
        /// The argument that differed.
        what: &'static str,
        /// This rank's value.
        ours: String,
        /// The peer's value.
        theirs: String,
    },
    /// The next message has another tag (M2).
    #[error(
        "expected {}, but the next message has {}; by the firmware's rule, which links to FPGAs and \
         the `firmware` schedules keep, messages are taken in order, and only a sender's any-tag in an eager \
         call matches other tags",
        tag(*expected),
        tag(*arrived)
    )]
    Tag {
        /// The call's tag.
        expected: u32,
        /// The message's tag.
        arrived: u32,
    },
    /// A message was lost or repeated (M1).
    #[error("expected sequence number {expected}, but {arrived} arrived; a message was lost or repeated")]
    Sequence {
        /// The number that was due.
        expected: u32,
        /// The number that came.
        arrived: u32,
    },
    /// A message runs past the end of the receive (M3).
    #[error("expected at most {expected} more bytes, but a message of {arrived} arrived")]
    Overlong {
        /// Bytes that the receive still lacked.
        expected: usize,
        /// Bytes in the message.
        arrived: usize,
    },
    /// An FPGA's message is too long for a network that may reorder datagrams (U4).
    #[error(
        "it sent a message of {len} bytes, whose datagrams could have changed places unnoticed; \
         {DATAGRAM_ORDER_ADVICE}"
    )]
    Unordered {
        /// Bytes in the message.
        len: usize,
    },
    /// A write or its end does not fit what was offered (R3, R4).
    #[error("it wrote {len} bytes at {address:#x}, which is not what this rank offered it")]
    StrayWrite {
        /// Where the write starts.
        address: u64,
        /// Its length.
        len: usize,
    },
    /// Messages that no call has asked for have reached their limit.
    #[error("{limit} bytes of messages are waiting for calls or stream readers, which is the limit")]
    Full {
        /// The limit, in bytes.
        limit: usize,
    },
    /// An earlier call failed halfway through a message on this link.
    #[error("an earlier call failed in the middle of a message to it")]
    Torn,
}

/// A tag in words.
pub(crate) fn tag(tag: u32) -> String {
    if tag == TAG_ANY { "the any-tag".into() } else { format!("tag {tag}") }
}
