//! All-to-all (C10): every rank offers each other rank a block, and writes as the offers come.

use crate::schedule::{Action, Landing, Place, Role, Round};

pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    let count = role.count;
    let mut input = role.input;
    if role.call.in_place || role.call.types.input != role.call.types.wire {
        // In place, a peer's block may come before ours has left. And a write converts nothing.
        input = Place::scratch(0);
        round.copy(role.input, input, role.size * count);
        round.fence();
    }
    role.others().for_each(|to| _ = round.push(Action::Offer { to, count }, count));
    round.copy(role.input.skip(role.rank * count), role.output.skip(role.rank * count), count);
    for peer in role.others() {
        round.write(peer, input.skip(peer * count), count);
        let landing = Landing::store(role.output.skip(peer * count));
        round.push(Action::AwaitWrite { from: peer, landing, offset: 0, takes_turns: false }, count);
    }
}
