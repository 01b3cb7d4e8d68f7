//! One rank's running state in a communicator.

use std::sync::Arc;

use crate::Rank;
use crate::roster::Roster;

/// The next eager sequence numbers between this rank and one other (H5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    /// Of the next message from it.
    pub inbound: u32,
    /// Of the next message to it.
    pub outbound: u32,
}

/// A communicator as one rank holds it.
#[derive(Debug)]
pub struct Group {
    pub(crate) roster: Arc<Roster>,
    pub(crate) rank: Rank,
    /// Names the communicator to CPU ranks (X1). Its lowest bit is left for the channel.
    pub(crate) context: u64,
    /// Collectives started so far.
    pub(crate) serial: u32,
    /// By rank, then by channel: `tuned` collectives have the second to themselves.
    pub(crate) sequences: Vec<[Sequence; 2]>,
    /// By rank: an FPGA that has the same number in another communicator of ours (M4).
    pub(crate) aliased: Vec<bool>,
}

impl Group {
    /// Takes the seat `rank`. `generation` counts the earlier communicators with these same members.
    pub fn new(roster: Arc<Roster>, rank: Rank, generation: u64) -> Self {
        let nodes = roster.seats().iter().map(|seat| seat.node as u64);
        let hash = nodes
            .chain([generation])
            .flat_map(u64::to_le_bytes)
            .fold(FNV_BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
        let size = roster.size();
        Self {
            roster,
            rank,
            context: hash << 2 | 2,
            serial: 0,
            sequences: vec![Default::default(); size],
            aliased: vec![false; size],
        }
    }

    /// What all ranks know of the communicator.
    #[inline]
    pub fn roster(&self) -> &Arc<Roster> {
        &self.roster
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The sequence numbers shared with `rank`.
    pub fn sequence(&mut self, rank: Rank) -> &mut Sequence {
        &mut self.sequences[rank][0]
    }

    /// Notes the FPGAs that have the same rank in both communicators.
    ///
    /// Only sequence numbers and the order of calls tell such an FPGA's messages apart (M4).
    pub fn overlap(&mut self, other: &mut Self) {
        for (rank, (ours, theirs)) in self.roster.seats().iter().zip(other.roster.seats()).enumerate() {
            if ours.node == theirs.node && self.roster.is_fpga(rank) {
                (self.aliased[rank], other.aliased[rank]) = (true, true);
            }
        }
    }
}

// FNV-1a, which the wire fixes (X1), so it must not follow a library's or Rust's version.
const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;
