//! Reduce-scatter (C8).

use super::{reduce, scatter};
use crate::schedule::ring::Ring;
use crate::schedule::{Place, Role, Round};

/// Block `i` starts at rank `i + 1` and goes round the ring.
pub(super) fn eager(role: &Role<'_>, hop: usize, round: &mut Round) -> bool {
    let (ring, count) = (Ring::of_ranks(role), role.count);
    if hop >= ring.hops() {
        return false;
    }
    ring.reduce(round, hop, (role.rank, role.output), count, |block| (role.input.skip(block * count), count));
    true
}

/// A reduce of all blocks to rank 0, then a scatter. The firmware reduces into rank 0's input.
pub(super) fn rendezvous(role: &Role<'_>, tree: bool, round: &mut Round) {
    let whole = Place::scratch(0);
    reduce::rendezvous(&Role { count: role.count * role.size, output: whole, ..*role }, tree, round);
    round.fence();
    scatter::rendezvous(&Role { input: whole, ..*role }, round);
}
