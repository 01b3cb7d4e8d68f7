//! Noticing that an FPGA has another eager limit than this rank (E1, V2, V3).
//!
//! The two then choose different protocols for a call, and each waits for what the other never
//! sends. No message proves it, since an FPGA may be busy with another call. So this only explains
//! a call that has failed, or an offer that is left over at the end.

use std::fmt;

use crate::Rank;
use crate::call::{Call, Op};
use crate::endpoint::Endpoint;
use crate::group::Group;
use crate::header::{Header, Kind, TAG_ANY};
use crate::schedule::{Algorithm, Plan};
use crate::settings::CARD_EAGER_LIMIT;
use crate::stamp::protocol;

/// A likely disagreement on the eager limit. It displays as a sentence with no full stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disagreement {
    /// The FPGA, within the communicator.
    rank: Rank,
    /// Whether it has sent a message of the other protocol.
    witnessed: bool,
    /// The size of a call that is on different sides of the two limits.
    bytes: usize,
    /// This rank's limit.
    limit: usize,
    cards: bool,
}

impl Disagreement {
    /// The one that would explain why the call of `plan` does not move.
    pub fn behind(group: &Group, endpoint: &Endpoint, plan: &Plan) -> Option<Self> {
        Self::unanswered_offer(group, endpoint).or_else(|| Self::in_call(group, endpoint, plan))
    }

    /// An FPGA's offer for what this rank may have sent eagerly. That FPGA is waiting for a write.
    pub fn unanswered_offer(group: &Group, endpoint: &Endpoint) -> Option<Self> {
        let LargestEager { elements, bytes } = group.largest_eager;
        let fits =
            |header: &Header| header.kind == Kind::Offer && (1..=elements).contains(&(header.count as usize));
        let rank = fpgas(group).find(|&rank| untaken(group, endpoint, rank).any(fits))?;
        Some(Self::new(group, rank, true, bytes))
    }

    fn in_call(group: &Group, endpoint: &Endpoint, Plan { call, algorithm, .. }: &Plan) -> Option<Self> {
        let bytes = deciding_size(call).filter(|_| matches!(algorithm, Algorithm::Firmware(_)))?;
        let involved = || fpgas(group).filter(|&rank| call.op.is_collective() || rank == call.peer);
        let is_its_data = |header: &Header| {
            let tagged = header.tag == TAG_ANY || (call.op == Op::Recv && header.tag == call.tag);
            header.kind == Kind::Eager && header.stream.is_none() && call.op != Op::Send && tagged
        };
        let eager_sender = involved().find(|&rank| untaken(group, endpoint, rank).any(is_its_data));
        match eager_sender {
            Some(rank) if algorithm.is_rendezvous() => Some(Self::new(group, rank, true, bytes)),
            _ => Some(Self::new(group, involved().next()?, false, bytes)).filter(Self::suits_a_card),
        }
    }

    fn new(group: &Group, rank: Rank, witnessed: bool, bytes: usize) -> Self {
        let roster = group.roster();
        Self {
            rank,
            witnessed,
            bytes,
            limit: roster.firmware().max_eager_bytes,
            cards: roster.medium().cards,
        }
    }

    /// Whether a card with its usual limit would choose the other protocol.
    fn suits_a_card(&self) -> bool {
        self.cards && (self.bytes > CARD_EAGER_LIMIT) != (self.bytes > self.limit)
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, bytes, limit, .. } = *self;
        let rendezvous = bytes > limit;
        write!(f, "FPGA rank {rank} probably has another eager limit: ")?;
        write!(f, "max_eager_bytes = {limit} makes a call of {bytes} bytes {} here", protocol(rendezvous))?;
        if self.witnessed {
            write!(f, ", but it has sent {}", if rendezvous { "eager data" } else { "a rendezvous offer" })?;
        }
        if self.suits_a_card() {
            return write!(
                f,
                ". A card's limit is {CARD_EAGER_LIMIT} whatever its host passes to initialize(), so set \
                 max_eager_bytes to that or leave it out"
            );
        }
        write!(f, ". Its limit is then {} {bytes}", if rendezvous { "at least" } else { "below" })?;
        f.write_str(match self.cards {
            true => ": a Coyote card takes it from the count of its last call before initialize()",
            false => ": set max_eager_bytes to what its host passes to initialize()",
        })
    }
}

/// The largest of a communicator's calls that were eager only because of their size.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LargestEager {
    /// The count that an offer for it would have (R1).
    elements: usize,
    bytes: usize,
}

impl LargestEager {
    /// Takes note of an eager call among `ranks`.
    #[inline]
    pub fn include(&mut self, call: &Call, ranks: usize) {
        if let Some(bytes) = deciding_size(call) {
            let blocks = if call.op == Op::ReduceScatter { ranks } else { 1 };
            self.elements = self.elements.max(call.count * blocks);
            self.bytes = self.bytes.max(bytes);
        }
    }
}

/// The bytes of a call whose protocol depends on the limit.
#[inline]
fn deciding_size(call: &Call) -> Option<usize> {
    let fixed =
        matches!(call.op, Op::Barrier | Op::Alltoall | Op::StreamPut | Op::Copy | Op::Combine | Op::Nop);
    (!fixed && !call.types.compressed() && !call.streamed).then(|| call.count * call.types.full().width())
}

fn fpgas(group: &Group) -> impl Iterator<Item = Rank> {
    (0..group.roster().size()).filter(|&rank| group.roster().is_fpga(rank))
}

/// The messages of this communicator that wait from the FPGA `rank` (M4).
fn untaken<'a>(group: &Group, endpoint: &'a Endpoint, rank: Rank) -> impl Iterator<Item = &'a Header> {
    endpoint.untaken(group.roster().seats()[rank].node).filter(move |header| header.src as usize == rank)
}
