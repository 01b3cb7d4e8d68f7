//! Barrier (C11): an empty offer from every rank to rank 0, then one back.

use crate::schedule::{Action, Role, Round};

pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    if role.is_root() {
        role.others().for_each(|from| _ = round.push(Action::AwaitOffer { from }, 0));
        round.fence();
        role.others().for_each(|to| _ = round.push(Action::Offer { to, count: 0 }, 0));
    } else {
        round.push(Action::Offer { to: role.root, count: 0 }, 0);
        round.push(Action::AwaitOffer { from: role.root }, 0);
    }
}
