//! The schedules of upstream's firmware, message for message, without its faults.
//!
//! Each file holds one collective. An `eager` function fills round `index` and says whether there
//! is one; most rendezvous forms are a single round.

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod bcast;
mod gather;
mod point_to_point;
mod reduce;
mod reduce_scatter;
mod scatter;

pub(crate) use allreduce::allreduce_piece;
pub(crate) use bcast::is_flat as bcast_is_flat;
pub(crate) use gather::gather_fan_in;

use super::{Role, Round};
use crate::Rank;
use crate::call::{Call, Op};
use crate::element::DType;
use crate::header::WORD;
use crate::roster::Roster;

/// The forms that the firmware's calls take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum FirmwareAlgorithm {
    /// Messages go to the receiver's buffers, unasked.
    #[strum(to_string = "eager")]
    Eager,
    /// The receiver offers an address. A reduction or broadcast is a flat tree.
    #[strum(to_string = "rendezvous")]
    Rendezvous,
    /// Rendezvous, in which the reduction, or the broadcast if there is none, is a binary tree.
    #[strum(to_string = "rendezvous, binary tree")]
    Tree,
}

impl FirmwareAlgorithm {
    /// E1, and the thresholds of C3 and C7.
    pub(super) fn choose(roster: &Roster, call: &Call) -> Self {
        let (firmware, size) = (roster.firmware(), roster.size());
        let bytes = call.count * call.types.full().width();
        let reduce_is_flat = |bytes| {
            size <= firmware.tuning.reduce_flat_tree_max_ranks
                || bytes <= firmware.tuning.reduce_flat_tree_max_bytes
        };
        match call.op {
            Op::Barrier | Op::Alltoall => Self::Rendezvous,
            Op::StreamPut => Self::Eager,
            _ if bytes <= firmware.max_eager_bytes || call.types.compressed() || call.streamed => Self::Eager,
            Op::Bcast if !bcast::is_flat(roster) => Self::Tree,
            Op::Reduce | Op::Allreduce if !reduce_is_flat(bytes) => Self::Tree,
            Op::ReduceScatter if !reduce_is_flat(bytes * size) => Self::Tree,
            _ => Self::Rendezvous,
        }
    }

    pub(super) fn fill(self, role: &Role<'_>, index: usize, round: &mut Round) -> bool {
        let (op, tree) = (role.call.op, self == Self::Tree);
        if self == Self::Eager {
            return match op {
                Op::Bcast => bcast::eager(role, index, round),
                Op::Scatter => scatter::eager(role, index, round),
                Op::Gather => gather::eager(role, index, round),
                Op::Allgather => allgather::eager(role, index, round),
                Op::Reduce => reduce::eager(role, index, round),
                Op::ReduceScatter => reduce_scatter::eager(role, index, round),
                Op::Allreduce => allreduce::eager(role, index, round),
                Op::Send => point_to_point::send(role, index, round),
                _ => point_to_point::eager(role, own_piece(role, op == Op::Recv), index, round),
            };
        }
        match op {
            Op::Allgather => return allgather::rendezvous(role, index, round),
            _ if index > 0 => return false,
            Op::Bcast => bcast::rendezvous(role, round),
            Op::Scatter => scatter::rendezvous(role, round),
            Op::Gather => gather::rendezvous(role, round),
            Op::Reduce => reduce::rendezvous(role, tree, round),
            Op::ReduceScatter => reduce_scatter::rendezvous(role, tree, round),
            Op::Allreduce => allreduce::rendezvous(role, tree, round),
            Op::Alltoall => alltoall::rendezvous(role, round),
            Op::Barrier => barrier::rendezvous(role, round),
            _ => point_to_point::rendezvous(role, round),
        }
        true
    }
}

pub(super) use point_to_point::eager as in_pieces;

/// The elements that a rank sends or `receives` at a time, in a send, recv or broadcast.
///
/// On an f16 wire the sender's pieces depend on its own buffers' type, which the receiver does not
/// know. So a CPU rank beside FPGAs takes them in one receive, however they are cut (M3).
fn own_piece(role: &Role<'_>, receives: bool) -> usize {
    let Role { roster, call, .. } = *role;
    if receives && call.types.wire == DType::F16 && roster.has_fpga() && !roster.is_fpga(role.rank) {
        role.count
    } else {
        piece(roster, call)
    }
}

/// The elements that a rank hands at a time to the ranks `to`, which get them in pieces of `piece`.
///
/// A CPU rank sends a run of pieces in one step, which saves most of the work for each message. Only a
/// segment size that is no multiple of a word makes a short last piece be cut differently (F8).
fn sent_at_once(role: &Role<'_>, piece: usize, mut to: impl Iterator<Item = Rank>) -> usize {
    const RUN: usize = 64 << 10;
    let Role { roster, call, .. } = *role;
    let bytes = piece * call.types.wire.width();
    let is_whole = |rank: Rank| roster.seats()[rank].max_segment_size.is_multiple_of(WORD);
    if role.count > piece && !roster.is_fpga(role.rank) && to.all(is_whole) {
        piece * (RUN / bytes).max(1)
    } else {
        piece
    }
}

/// Elements in one piece of an eager call (E2).
pub(crate) fn piece(roster: &Roster, call: &Call) -> usize {
    (roster.firmware().rx_buffer_size / call.types.full().width()).max(1)
}
