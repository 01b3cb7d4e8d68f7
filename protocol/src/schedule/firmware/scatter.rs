//! Scatter (C4): the root serves each rank directly.

use crate::schedule::{Landing, Role, Round};

/// A block is one transfer, whatever its size.
pub(super) fn eager(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let block = |rank| role.input.skip(rank * role.count);
    if index > 0 {
        return false;
    } else if role.is_root() {
        role.others().for_each(|to| _ = round.send(to, block(to), role.count));
        round.copy(block(role.root), role.output, role.count);
    } else {
        round.recv(role.root, Landing::store(role.output), role.count);
    }
    true
}

pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    let block = |rank| role.input.skip(rank * role.count);
    if role.is_root() {
        role.others().for_each(|to| _ = round.write(to, block(to), role.count));
        round.copy(block(role.root), role.output, role.count);
    } else {
        round.pull(role.root, Landing::store(role.output), role.count);
    }
}
