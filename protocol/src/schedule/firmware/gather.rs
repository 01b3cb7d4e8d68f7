//! Gather (C5).

use crate::call::Call;
use crate::roster::Roster;
use crate::schedule::ring::Ring;
use crate::schedule::{After, Landing, Place, Role, Round};

/// Blocks travel round the ring to the root. Each rank sends its own, then passes on the block of
/// every rank between the root and itself, nearest first.
pub(super) fn eager(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let (ring, count) = (Ring::of_ranks(role), role.count);
    if index >= if role.is_root() { role.size } else { role.depth() } {
        return false;
    }
    let block = role.output.skip(ring.before(role.rank, index) * count);
    match (role.is_root(), index) {
        (true, 0) => round.copy(role.input, block, count),
        (true, _) => round.recv(ring.previous, Landing::store(block), count),
        (false, 0) => round.send(ring.next, role.input, count),
        (false, _) => {
            let received = round.recv(ring.previous, Landing::store(Place::scratch(0)), count);
            round.after(received).send(ring.next, Place::scratch(0), count)
        }
    };
    true
}

/// The root offers each rank its block, in rank order, with a limit on the writes under way.
pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    if !role.is_root() {
        round.write(role.root, role.input, role.count);
        return;
    }
    let block = |rank| role.output.skip(rank * role.count);
    let fan_in = gather_fan_in(role.roster, role.call).max(1);
    for (index, from) in role.others().enumerate() {
        // Each pull is two steps, the second of which takes the write.
        let freed =
            index.checked_sub(fan_in).map_or(After::Nothing, |earlier| After::Step(2 * earlier as u32 + 1));
        round.after(freed).pull(from, Landing::store(block(from)), role.count);
    }
    round.copy(role.input, block(role.root), role.count);
}

/// How many writes the root of a rendezvous gather has under way at once.
pub(crate) fn gather_fan_in(roster: &Roster, call: &Call) -> usize {
    let tuning = roster.firmware().tuning;
    match call.count * call.types.full().width() > tuning.gather_flat_tree_max_bytes {
        true => tuning.gather_flat_tree_max_fanin,
        false => roster.size() - 1,
    }
}
