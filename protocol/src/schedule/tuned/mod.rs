//! Schedules for communicators of CPU ranks.
//!
//! A large call is cut into *chunks* that move as a pipeline, so memory stays flat. Every
//! reduction has a fixed order, so floats come out the same on each rank and in each run.

mod direct;
mod doubling;
mod exchange;
mod ring;
mod scan;
mod star;
mod table;
mod tree;

use std::fmt;

use super::{After, Landing, Place, Role, Round, firmware, slice};
use crate::call::Op;

/// The ways to move a call's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Each element goes straight to the rank that needs it, or that reduces it for all.
    Direct,
    /// Allreduce, scan or barrier in one step: every rank sends everything to every other.
    Exchange,
    /// Along a tree in which a rank serves up to `radix - 1` others per level; radix 1 is a chain.
    Tree {
        /// The tree's radix.
        radix: usize,
    },
    /// Allreduce, allgather, reduce_scatter, scan or barrier between partners twice as far apart in each round.
    Doubling,
    /// Allreduce, allgather or reduce_scatter round a ring that visits each host once.
    Ring,
    /// Allgather, reduce_scatter or alltoall through one rank of each site, in the fewest messages.
    Star,
}

impl Method {
    /// Whether the method can carry out `op`.
    pub fn serves(self, op: Op) -> bool {
        match self {
            _ if matches!(op, Op::Scan | Op::Exscan) => {
                matches!(self, Self::Exchange | Self::Doubling | Self::Tree { radix: 1 })
            }
            Self::Direct => !matches!(op, Op::Bcast | Op::Barrier),
            Self::Exchange => matches!(op, Op::Allreduce | Op::Barrier),
            Self::Tree { .. } => matches!(op, Op::Bcast | Op::Reduce | Op::Allreduce | Op::Barrier),
            Self::Doubling => matches!(op, Op::Allreduce | Op::Allgather | Op::ReduceScatter | Op::Barrier),
            Self::Ring => matches!(op, Op::Allreduce | Op::Allgather | Op::ReduceScatter),
            Self::Star => matches!(op, Op::Allgather | Op::ReduceScatter | Op::Alltoall),
        }
    }
}

/// A method and the size of its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunedAlgorithm {
    /// How data moves. It must serve the call.
    pub method: Method,
    /// The most elements in one message, where the method is a pipeline. At least 1.
    pub chunk: usize,
}

impl TunedAlgorithm {
    #[inline]
    pub(super) fn fill(self, role: &Role<'_>, index: usize, round: &mut Round) -> bool {
        let Self { method, chunk } = self;
        match method {
            _ if role.call.op.is_point_to_point() => firmware::in_pieces(role, chunk, index, round),
            _ if matches!(role.call.op, Op::Scan | Op::Exscan) => {
                scan::fill(role, method, chunk, index, round)
            }
            Method::Direct => direct::fill(role, chunk, index, round),
            Method::Exchange => exchange::fill(role, chunk, index, round),
            Method::Tree { radix } => tree::fill(role, radix, chunk, index, round),
            Method::Doubling => doubling::fill(role, chunk, index, round),
            Method::Ring => ring::fill(role, chunk, index, round),
            Method::Star => index == 0 && star::fill(role, round),
        }
    }
}

impl fmt::Display for TunedAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.method {
            Method::Direct => f.write_str("direct"),
            Method::Exchange => f.write_str("exchange"),
            Method::Tree { radix: 1 } => f.write_str("chain"),
            Method::Tree { radix } => write!(f, "tree of radix {radix}"),
            Method::Doubling => f.write_str("recursive doubling"),
            Method::Ring => f.write_str("ring"),
            Method::Star => f.write_str("star"),
        }
    }
}

/// The start and length of the chunk that entered the pipeline `lag` rounds before round `index`.
///
/// A barrier has one chunk, which is empty.
#[inline]
fn stage(role: &Role<'_>, chunk: usize, index: usize, lag: usize) -> Option<(usize, usize)> {
    let number = index.checked_sub(lag)?;
    let (start, len) = slice(role.count, chunk, number);
    (len > 0 || number == 0).then_some((start, len))
}

/// How many rounds after sending a chunk a rank receives its peers' chunks.
///
/// One round behind, their data is usually in shared memory by the time that it is wanted, and in
/// place the input has left before it is overwritten. It does not change the messages.
#[inline]
fn lag(role: &Role<'_>, chunk: usize) -> usize {
    usize::from(role.call.in_place || (role.count > chunk && role.roster.in_memory()))
}

/// Reduces the inputs of the first `ranks` ranks, of which this is one, in rank order.
#[inline]
fn reduce_in_order(
    role: &Role<'_>,
    ranks: usize,
    input: Place,
    output: Place,
    len: usize,
    round: &mut Round,
) -> After {
    let mut last = match role.rank {
        0 if ranks == 1 => round.copy(input, output, len),
        0 => After::Nothing,
        1 => round.recv(0, Landing::reduce_after(input, output), len),
        _ => {
            let lower = if role.call.in_place { Place::scratch(0) } else { output };
            let mut last = round.recv(0, Landing::store(lower), len);
            for from in 1..role.rank {
                last = round.after(last).recv(from, Landing::reduce(lower, lower), len);
            }
            round.after(last).combine(lower, input, output, len)
        }
    };
    for from in role.rank + 1..ranks {
        last = round.after(last).recv(
            from,
            Landing::reduce(if from == 1 { input } else { output }, output),
            len,
        );
    }
    last
}

/// The other ranks, starting after this one, so that no rank is everyone's first.
#[inline]
fn onwards(role: &Role<'_>) -> impl DoubleEndedIterator<Item = usize> + use<> {
    (role.rank + 1..role.size).chain(0..role.rank)
}
