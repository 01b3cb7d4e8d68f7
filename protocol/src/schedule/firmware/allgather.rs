//! Allgather (C6): every block goes round the ring.

use crate::schedule::ring::Ring;
use crate::schedule::{Action, Landing, Role, Round};

pub(super) fn eager(role: &Role<'_>, hop: usize, round: &mut Round) -> bool {
    let (ring, count) = (Ring::of_ranks(role), role.count);
    if hop >= ring.hops() {
        return false;
    }
    ring.gather(round, hop, (role.rank, role.input), |block| (role.output.skip(block * count), count));
    if hop == 0 {
        round.copy(role.input, role.output.skip(role.rank * count), count);
    }
    true
}

/// Each rank offers its whole output once, and each block is written at its own offset.
pub(super) fn rendezvous(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let (ring, count) = (Ring::of_ranks(role), role.count);
    match index.checked_sub(1) {
        None => {
            round.push(Action::Offer { to: ring.previous, count }, role.size * count);
            round.copy(role.input, role.output.skip(role.rank * count), count);
            round.push(Action::AwaitOffer { from: ring.next }, count);
        }
        Some(hop) if hop < ring.hops() => {
            let offset = ring.before(role.rank, hop) * count;
            round.push(Action::Write { to: ring.next, from: role.output.skip(offset), offset }, count);
            let offset = ring.before(role.rank, hop + 1) * count;
            let landing = Landing::store(role.output.skip(offset));
            round
                .push(Action::AwaitWrite { from: ring.previous, landing, offset, takes_turns: false }, count);
        }
        Some(_) => return false,
    }
    true
}
