//! Allreduce (C9).

use super::{bcast, piece, reduce};
use crate::call::Call;
use crate::roster::Roster;
use crate::schedule::ring::Ring;
use crate::schedule::{Role, Round, slice};

/// Piece by piece, a ring reduce-scatter and then a ring allgather. Block `i` starts at rank `i`.
///
/// Blocks that come out empty are left out, where the firmware hangs (F1).
pub(super) fn eager(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let ring = Ring::of_ranks(role);
    let (number, hop) = (index / (2 * ring.hops()), index % (2 * ring.hops()));
    let piece = slice(role.count, allreduce_piece(role.roster, role.call).max(role.size), number);
    ring.allreduce(role, round, hop, ring.next, piece);
    piece.1 > 0
}

/// A reduce to rank 0, then a broadcast.
pub(super) fn rendezvous(role: &Role<'_>, tree: bool, round: &mut Round) {
    reduce::rendezvous(role, tree, round);
    round.fence();
    bcast::rendezvous(&Role { input: role.output, ..*role }, round);
}

/// Elements in one piece: zero if a buffer holds fewer elements than there are ranks (E2).
pub(crate) fn allreduce_piece(roster: &Roster, call: &Call) -> usize {
    piece(roster, call) / roster.size() * roster.size()
}
