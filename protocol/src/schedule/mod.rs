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
use crate::group::Channel;
use crate::layout::Layouts;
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
    /// The algorithm for `call` as `rank` makes it. The call must be valid on `roster`.
    #[inline]
    pub fn choose(roster: &Roster, rank: Rank, call: &Call) -> Self {
        let pair = call.op.is_point_to_point();
        let empty = call.count == 0 && call.op != Op::Barrier && !call.op.is_varied();
        match roster.channel(rank, call) {
            // An empty send is a message here, since a receive can learn something from it.
            Channel::Matched => Self::Tuned(TunedAlgorithm::choose(roster, call)),
            _ if empty || (!pair && (roster.size() == 1 || !call.op.is_collective())) => Self::Local,
            Channel::Firmware if roster.family() == Family::Firmware => match pair && call.peer == rank {
                // A rank cannot answer its own offer while it sends, so it sends to itself eagerly.
                true => Self::Firmware(FirmwareAlgorithm::Eager),
                false => Self::Firmware(FirmwareAlgorithm::choose(roster, call)),
            },
            _ => Self::Tuned(TunedAlgorithm::choose(roster, call)),
        }
    }

    /// Whether data goes to offered addresses (E1).
    #[inline]
    pub fn is_rendezvous(self) -> bool {
        matches!(self, Self::Firmware(FirmwareAlgorithm::Rendezvous | FirmwareAlgorithm::Tree))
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

    /// See [`Plan::layouts`].
    fn layouts(&self) -> &Layouts {
        &[None, None]
    }

    /// The algorithm, if that and the call are all that the rounds depend on in a communicator.
    fn algorithm(&self) -> Option<Algorithm> {
        None
    }

    /// Replaces the steps of `round` with those of round `index`, which may be none. False past the end.
    fn fill(&self, roster: &Roster, index: usize, round: &mut Round) -> bool;
}

/// One rank's part in a call.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The call, which must be valid on the roster.
    pub call: Call,
    /// This rank.
    pub rank: Rank,
    /// How the call is carried out.
    pub algorithm: Algorithm,
    /// Where the blocks of a varied call are, on the sides where this rank has one for each rank.
    pub layouts: Layouts,
}

impl Plan {
    /// The part of `rank` in `call`, by the algorithm that suits it.
    #[inline(always)]
    pub fn new(roster: &Roster, rank: Rank, call: Call) -> Self {
        Self { call, rank, algorithm: Algorithm::choose(roster, rank, &call), layouts: [None, None] }
    }
}

impl Schedule for Plan {
    #[inline]
    fn call(&self) -> &Call {
        &self.call
    }

    #[inline]
    fn layouts(&self) -> &Layouts {
        &self.layouts
    }

    #[inline]
    fn algorithm(&self) -> Option<Algorithm> {
        Some(self.algorithm).filter(|_| !self.call.op.is_varied())
    }

    #[inline]
    fn fill(&self, roster: &Roster, index: usize, round: &mut Round) -> bool {
        round.steps.clear();
        round.next_after = After::Nothing;
        round.signals =
            self.call.op == Op::Barrier || (self.call.count == 0 && self.call.op.is_point_to_point());
        let role = Role::new(roster, self);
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
                    Op::Bcast | Op::Nop | Op::Exscan => After::Nothing,
                    _ => round.copy(role.block(0, 0).0, role.block(1, 0).0, role.count),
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
    layouts: &'a Layouts,
    rank: Rank,
    size: usize,
    root: Rank,
    count: usize,
    input: Place,
    output: Place,
}

impl<'a> Role<'a> {
    #[inline]
    fn new(roster: &'a Roster, plan: &'a Plan) -> Self {
        let (Plan { call, layouts, .. }, rank, size) = (plan, plan.rank, roster.size());
        let mut input = Place { buffer: Buffer::Input, at: 0 };
        let mut output = Place { buffer: Buffer::Output, at: 0 };
        if call.in_place {
            input = output;
            match (call.blocks(rank, size), layouts) {
                (_, [None, Some(layout)]) => input.at = layout.block(rank).0,
                (_, [Some(layout), None]) => output.at = layout.block(rank).0,
                ((1, 2..), _) => input.at = rank * call.count,
                ((2.., 1), _) => output.at = rank * call.count,
                _ => {}
            }
        }
        let root = if call.op.is_rooted() { call.root } else { 0 };
        let count = if call.op == Op::Barrier { 0 } else { call.count };
        Self { roster, call, layouts, rank, size, root, count, input, output }
    }

    #[inline]
    fn is_root(&self) -> bool {
        self.rank == self.root
    }

    /// The place and length of the block for `rank` in the input, which is `side` 0, or the output.
    #[inline]
    fn block(&self, side: usize, rank: Rank) -> (Place, usize) {
        let (at, len) =
            self.layouts[side].as_ref().map_or((rank * self.count, self.count), |layout| layout.block(rank));
        ([self.input, self.output][side].skip(at), len)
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
