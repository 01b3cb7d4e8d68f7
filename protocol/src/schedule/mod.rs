//! Collectives as schedules: pure functions from a rank, a roster and a call to rounds of steps.

mod firmware;
mod ring;
mod step;
mod tuned;

use std::fmt;

pub use firmware::FirmwareAlgorithm;
pub(crate) use firmware::{allreduce_piece, bcast_is_flat, gather_fan_in, piece};
pub use step::{Action, After, Buffer, Landing, Place, Round, Step};
pub use tuned::{Method, TunedAlgorithm};

use crate::Rank;
use crate::call::{Call, Op};
use crate::roster::Roster;
use crate::settings::Family;

/// How a call is carried out. Every rank of the call picks the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// With no message.
    Local,
    /// As the firmware does.
    Firmware(FirmwareAlgorithm),
    /// As suits CPU ranks.
    Tuned(TunedAlgorithm),
}

impl Algorithm {
    /// The algorithm for `call`, which must be valid on `roster`.
    #[inline]
    pub fn choose(roster: &Roster, call: &Call) -> Self {
        let alone = if call.op.is_collective() { roster.size() == 1 } else { !call.op.is_point_to_point() };
        if alone || (call.count == 0 && call.op != Op::Barrier) {
            Self::Local
        } else if roster.family() == Family::Tuned {
            Self::Tuned(TunedAlgorithm::choose(roster, call))
        } else {
            Self::Firmware(FirmwareAlgorithm::choose(roster, call))
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.write_str("local"),
            Self::Firmware(algorithm) => algorithm.fmt(f),
            Self::Tuned(algorithm) => algorithm.fmt(f),
        }
    }
}

/// Yields the rounds of one rank's part in a call.
pub trait Schedule {
    /// The call.
    fn call(&self) -> &Call;

    /// Replaces the steps of `round` with those of round `index`, which may be none. False past the end.
    fn fill(&self, roster: &Roster, index: usize, round: &mut Round) -> bool;
}

/// One rank's part in a call.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The call, which must be valid on the roster.
    pub call: Call,
    /// This rank.
    pub rank: Rank,
    /// How the call is carried out.
    pub algorithm: Algorithm,
}

impl Plan {
    /// The part of `rank` in `call`, by the algorithm that suits it.
    #[inline(always)]
    pub fn new(roster: &Roster, rank: Rank, call: Call) -> Self {
        let to_self = call.op.is_point_to_point() && call.peer == rank;
        // A rank cannot answer its own offer while it sends, so it sends to itself eagerly.
        let algorithm = match Algorithm::choose(roster, &call) {
            Algorithm::Firmware(_) if to_self => Algorithm::Firmware(FirmwareAlgorithm::Eager),
            algorithm => algorithm,
        };
        Self { call, rank, algorithm }
    }
}

impl Schedule for Plan {
    #[inline]
    fn call(&self) -> &Call {
        &self.call
    }

    #[inline]
    fn fill(&self, roster: &Roster, index: usize, round: &mut Round) -> bool {
        round.steps.clear();
        round.next_after = After::Nothing;
        round.signals = self.call.op == Op::Barrier;
        let role = Role::new(roster, self.rank, &self.call);
        match self.algorithm {
            Algorithm::Local if index > 0 => false,
            Algorithm::Local => {
                match self.call.op {
                    Op::Combine => round.combine(
                        role.input,
                        Place { buffer: Buffer::Operand, at: 0 },
                        role.output,
                        role.count,
                    ),
                    Op::Bcast | Op::Nop => After::Nothing,
                    _ => round.copy(role.input, role.output, role.count),
                };
                true
            }
            Algorithm::Firmware(algorithm) => algorithm.fill(&role, index, round),
            Algorithm::Tuned(algorithm) => algorithm.fill(&role, index, round),
        }
    }
}

/// What a schedule is a function of.
#[derive(Clone, Copy)]
struct Role<'a> {
    roster: &'a Roster,
    call: &'a Call,
    rank: Rank,
    size: usize,
    root: Rank,
    count: usize,
    input: Place,
    output: Place,
}

impl<'a> Role<'a> {
    #[inline]
    fn new(roster: &'a Roster, rank: Rank, call: &'a Call) -> Self {
        let size = roster.size();
        let mut input = Place { buffer: Buffer::Input, at: 0 };
        let mut output = Place { buffer: Buffer::Output, at: 0 };
        if call.in_place {
            input = output;
            match call.blocks(rank, size) {
                (1, 2..) => input.at = rank * call.count,
                (2.., 1) => output.at = rank * call.count,
                _ => {}
            }
        }
        let root = if call.op.is_rooted() { call.root } else { 0 };
        let count = if call.op == Op::Barrier { 0 } else { call.count };
        Self { roster, call, rank, size, root, count, input, output }
    }

    #[inline]
    fn is_root(&self) -> bool {
        self.rank == self.root
    }

    /// This rank's distance after the root.
    fn depth(&self) -> usize {
        (self.rank + self.size - self.root) % self.size
    }

    /// The rank `distance` places after the root.
    fn at_depth(&self, distance: usize) -> Rank {
        (self.root + distance) % self.size
    }

    /// The other ranks in rank order.
    #[inline]
    fn others(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.rank).chain(self.rank + 1..self.size)
    }

    /// Where a broadcast's elements are on this rank.
    #[inline]
    fn broadcast_place(&self) -> Place {
        if self.is_root() { self.input } else { self.output }
    }
}

/// The start and length of slice `index`, when `total` elements are cut every `each`.
#[inline]
fn slice(total: usize, each: usize, index: usize) -> (usize, usize) {
    let start = total.min(index.saturating_mul(each));
    (start, each.min(total - start))
}
