//! Reduce (C7).

use super::piece;
use crate::schedule::ring::Ring;
use crate::schedule::{Action, Landing, Place, Role, Round, slice};

/// A chain that starts after the root and ends at it. Only its first link is cut into pieces.
pub(super) fn eager(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let (ring, count) = (Ring::of_ranks(role), role.count);
    if role.depth() == 1 {
        let (start, len) = slice(count, piece(role.roster, role.call), index);
        round.send(ring.next, role.input.skip(start), len);
        return len > 0;
    } else if index > 0 {
        return false;
    }
    let into = if role.is_root() { role.output } else { Place::scratch(0) };
    let reduced = round.recv(ring.previous, Landing::reduce(role.input, into), count);
    if !role.is_root() {
        round.after(reduced).send(ring.next, into, count);
    }
    true
}

pub(super) fn rendezvous(role: &Role<'_>, tree: bool, round: &mut Round) {
    match tree {
        true => binary_tree(role, round),
        false => flat_tree(role, round),
    }
}

/// Every rank writes to the root, which reduces the writes in the order that they arrive.
fn flat_tree(role: &Role<'_>, round: &mut Round) {
    let count = role.count;
    if !role.is_root() {
        round.write(role.root, role.input, count);
        return;
    }
    role.others().for_each(|to| _ = round.push(Action::Offer { to, count }, count));
    round.copy(role.input, role.output, count);
    round.fence();
    let landing = Landing::reduce(role.output, role.output);
    for from in role.others() {
        round.push(Action::AwaitWrite { from, landing, offset: 0, takes_turns: true }, count);
    }
}

/// A rank at *depth* d after the root takes from d plus each power of two below its lowest set
/// bit, nearest first, then writes the result to d less that bit.
fn binary_tree(role: &Role<'_>, round: &mut Round) {
    let depth = role.depth();
    let into = if role.is_root() { role.output } else { Place::scratch(0) };
    let mut partial = role.input;
    let children = (0..depth.trailing_zeros().min(usize::BITS - 1)).map(|level| depth + (1 << level));
    for child in children.take_while(|&child| child < role.size) {
        round.pull(role.at_depth(child), Landing::reduce(partial, into), role.count);
        round.fence();
        partial = into;
    }
    if depth > 0 {
        round.write(role.at_depth(depth & (depth - 1)), partial, role.count);
    }
}
